#!/bin/bash
# nvmf_tgt attaches a namespace of Linux's nvmet-tcp and exports it again, and the load generator verifies it.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly FAR_NQN=nqn.2026-01.org.example:linux FAR_PORT=4430
readonly SUBSYSTEM=/sys/kernel/config/nvmet/subsystems/$FAR_NQN PORT=/sys/kernel/config/nvmet/ports/1

add_far_namespace() { # NSID
    mkdir "$SUBSYSTEM/namespaces/$1"
    truncate -s 2M "/tmp/far$1.img"
    echo -n "/tmp/far$1.img" >"$SUBSYSTEM/namespaces/$1/device_path"
    echo 1 >"$SUBSYSTEM/namespaces/$1/buffered_io"
    echo "6e766c61-6e65-4000-8000-00000000010$1" >"$SUBSYSTEM/namespaces/$1/device_uuid"
    echo 1 >"$SUBSYSTEM/namespaces/$1/enable"
}

start_far() {
    mkdir "$SUBSYSTEM" "$PORT"
    echo 1 >"$SUBSYSTEM/attr_allow_any_host"
    add_far_namespace 1
    echo tcp >"$PORT/addr_trtype"
    echo ipv4 >"$PORT/addr_adrfam"
    echo "$address" >"$PORT/addr_traddr"
    echo "$FAR_PORT" >"$PORT/addr_trsvcid"
    ln -s "$SUBSYSTEM" "$PORT/subsystems/"
}

stop_far() {
    rm "$PORT/subsystems/$FAR_NQN"
    rmdir "$PORT" "$SUBSYSTEM"/namespaces/* "$SUBSYSTEM"
}

attach() { rpc bdev_nvme_attach_controller -b Far -t tcp -a "$address" -s "$FAR_PORT" -n "$FAR_NQN" "$@"; }

# These are polled, and jq is slow to start.
reads() { [[ $(rpc bdev_get_iostat -b Farn1) =~ num_read_ops\":\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }
has_read_more() { (($(reads) > $1 + 20)); } # COUNT
wait_for_reads() { wait_until "the load reads" has_read_more "$(reads)"; }
far_is() { [[ $(rpc bdev_nvme_get_controllers) =~ $1 ]]; } # REGEX

start_load() { # SIZE
    "$NVL_BUILD/test/load" -p "$port" -n "$NQN" -V -y -c 2 -q 4 -r 50 -t 300 -s "$1" >load.json &
    load_pid=$!
    wait_for_reads
}

stop_load() {
    kill -TERM "$load_pid"
    wait "$load_pid"
    expect_match "$(<load.json)" '"verified": [1-9]'
}

# Linux takes up to 16 KiB in a capsule, and asks for more with an R2T.
verify_both_sizes() {
    local size
    for size in 4096 131072; do
        start_load "$size"
        stop_load
    done
    far_is '"resets": 0'
}

modprobe -a crc32c_generic nvmet-tcp
mount -t configfs configfs /sys/kernel/config
start_far
start_target -m 0x1

step "without digests"
attach
export_bdevs Farn1
verify_both_sizes
rpc nvmf_subsystem_remove_ns "$NQN" 1
rpc bdev_nvme_detach_controller Far

step "with digests"
attach --hdgst --ddgst --separate-write-queues
rpc nvmf_subsystem_add_ns "$NQN" Farn1
verify_both_sizes

step "a new namespace"
add_far_namespace 2
wait_until "it has a bdev" rpc bdev_get_bdevs -b Farn2
expect_clean_kernel_log

step "a restart under verified I/O"
start_load 32768
stop_far
wait_until "the outage is seen" far_is '"resetting"'
start_far
wait_until "the controller is back" far_is '"enabled".*"resets": [1-9]'
wait_for_reads
stop_load
stop_target
