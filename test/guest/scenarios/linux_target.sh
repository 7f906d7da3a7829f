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

# Port N listens on 127.0.0.N.
add_far_port() { # NUMBER
    local far_port=${PORT%/*}/$1
    mkdir "$far_port"
    echo tcp >"$far_port/addr_trtype"
    echo ipv4 >"$far_port/addr_adrfam"
    echo "127.0.0.$1" >"$far_port/addr_traddr"
    echo "$FAR_PORT" >"$far_port/addr_trsvcid"
    ln -s "$SUBSYSTEM" "$far_port/subsystems/"
}

set_ana() { echo "$2" >"${PORT%/*}/$1/ana_groups/1/ana_state"; } # PORT STATE

# The values of the two paths, in the first poll group.
paths_have() { # KEY FIRST SECOND
    [[ $(rpc bdev_nvme_get_io_paths -n Farn1) =~ \"$1\":\ \"?([a-z_]+).*\"$1\":\ \"?([a-z_]+) ]] &&
        [[ ${BASH_REMATCH[1]} == "$2" && ${BASH_REMATCH[2]} == "$3" ]]
}

expect_io_with() { # KEY FIRST SECOND
    wait_until "the paths have $*" paths_have "$@"
    wait_for_reads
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
rpc nvmf_subsystem_remove_ns "$NQN" 1
rpc bdev_nvme_detach_controller Far

step "a second path, added under verified I/O"
losses=$(grep -c 'may be lost' "$TARGET_LOG" || :)
add_far_port 2
add_far_port 3
rpc bdev_nvme_set_options --keep-alive-timeout-ms 2000
attach -a 127.0.0.2 -x multipath
rpc nvmf_subsystem_add_ns "$NQN" Farn1
start_load 32768
attach -a 127.0.0.3 -x multipath
expect_io_with current true false

step "changes of ANA state"
set_ana 2 non-optimized
expect_io_with current false true
set_ana 3 inaccessible
expect_io_with current true false
set_ana 2 change
set_ana 3 optimized
expect_io_with ana_state change optimized
set_ana 2 optimized
expect_io_with current true false

step "the first path falls silent"
ip route add blackhole 127.0.0.2 table local
expect_io_with connected false true
ip route delete blackhole 127.0.0.2 table local
expect_io_with connected true true

step "the second path's port is closed while both are in use"
rpc bdev_nvme_set_multipath_policy -b Farn1 -p active_active
expect_io_with current true true
rm "${PORT%/*}/3/subsystems/$FAR_NQN"
expect_io_with connected true false
ln -s "$SUBSYSTEM" "${PORT%/*}/3/subsystems/"
expect_io_with current true true

step "one path is detached"
rpc bdev_nvme_detach_controller Far -a 127.0.0.2
wait_for_reads
stop_load
expect_equal "the number of lost writes" "$(grep -c 'may be lost' "$TARGET_LOG" || :)" "$losses"
rpc nvmf_subsystem_remove_ns "$NQN" 1
rpc bdev_nvme_detach_controller Far

step "two discovery services, each of which lists only its own port"
rpc bdev_nvme_start_discovery -b One -t tcp -a 127.0.0.2 -s "$FAR_PORT" -w
rpc bdev_nvme_start_discovery -b Two -t tcp -a 127.0.0.3 -s "$FAR_PORT" -w
expect_json "$(rpc bdev_nvme_get_controllers)" 'map([.name, .ctrlrs[].trid.traddr]) == [["One0", "127.0.0.2", "127.0.0.3"]]'
stop_target
