#!/bin/bash
# The RDMA initiator against Linux's nvmet-rdma, and against a target that misbehaves.
# shellcheck source-path=SCRIPTDIR source=../rdma_initiator_lib.sh
. "$(dirname "$0")/../rdma_initiator_lib.sh"

readonly SUBSYSTEM=/sys/kernel/config/nvmet/subsystems/$FAR_NQN PORT=/sys/kernel/config/nvmet/ports/1

add_far_namespace() { # NSID
    mkdir "$SUBSYSTEM/namespaces/$1"
    truncate -s 8M "/tmp/far$1.img"
    echo -n "$(losetup --find --show "/tmp/far$1.img")" >"$SUBSYSTEM/namespaces/$1/device_path"
    echo 1 >"$SUBSYSTEM/namespaces/$1/enable"
}

listen() { ln -s "$SUBSYSTEM" "$PORT/subsystems/"; }
stop_listening() { rm "$PORT/subsystems/$FAR_NQN"; }

start_far() {
    modprobe -a loop nvmet-rdma
    mount -t configfs configfs /sys/kernel/config
    mkdir "$SUBSYSTEM" "$PORT"
    echo 1 >"$SUBSYSTEM/attr_allow_any_host"
    add_far_namespace 1
    echo rdma >"$PORT/addr_trtype"
    echo ipv4 >"$PORT/addr_adrfam"
    echo "$address" >"$PORT/addr_traddr"
    echo "$FAR_PORT" >"$PORT/addr_trsvcid"
    listen
}

# The kernel waits until every process has closed the device.
remove_device() { timeout -s KILL "$PATIENCE_SECONDS" rdma link delete rxe0; }

restore_device() {
    stop_listening
    add_rdma_device 0
    listen
}

open_files() { local all=("/proc/$target_pid/fd/"*); echo "${#all[@]}"; }
wakings() { cat "/proc/$target_pid/task/"*/status | awk '/ctxt_switches/ { sum += $2 } END { print sum }'; }
cpu_ticks() { awk '{ print $14 + $15 }' "/proc/$target_pid/stat"; }

is_asleep() {
    local woken ticks
    woken=$(wakings) ticks=$(cpu_ticks)
    sleep 0.5
    (($(wakings) - woken < 10 && $(cpu_ticks) - ticks < 5))
}

start_far
check_nvme_perf
check_fio_engine

step "refusals"
start_target -m 0x1
expect_refusal 'Connection refused; is a target listening' attach -s 4431
expect_refusal 'check subnqn' attach -n "$FAR_NQN-not"
expect_refusal "hostaddr 198.18.99.1: .* an RDMA device's" attach -i 198.18.99.1
files=$(open_files)
# There is room for the queues, but not for these buffers.
expect_refusal 'cannot register I/O buffers on rxe0: the locked-memory limit is 1024 KiB' \
    prlimit --memlock=1048576 setpriv --bounding-set -ipc_lock \
    "$NVL_BUILD/bin/nvme_perf" --no-huge -r "$FAR" -w read -o 1m -q 4 -t 50

step "a target that misbehaves"
misdeeds=(6 999 short long idle-id huge-id hang-up silence)
messages=('rejected the connection with status 6: it has no resources' 'status 999: its reason is unknown'
    'too short' 'did not answer Connect: local .* error' 'did not have' 'did not have' 'closed the connection' 'timed out')
exec {rogue}> >(exec "$NVL_BUILD/test/rogue_target" "$address" 4432 "${misdeeds[@]}" >rogue.log)
wait_until "it listens" grep -qs listening rogue.log
for message in "${messages[@]}"; do
    patience=$PATIENCE_SECONDS
    [[ $message != 'timed out' ]] || patience=1
    expect_refusal "$message" attach -s 4432 --fabrics-timeout "${patience}000000"
done
exec {rogue}>&-
expect_equal "the number of open files" "$(open_files)" "$files"

step "a target that looks into the buffers whose keys it gets"
exec {nosy}> >(exec "$NVL_BUILD/test/nosy_target" "$address" 4433 >nosy.log)
wait_until "it listens" grep -qs listening nosy.log
attach -b Nosy -s 4433
rpc bdev_malloc_create -b Private 1 512 >/dev/null
transport=tcp address=127.0.0.1 export_bdevs Private Nosyn1
transport=tcp address=127.0.0.1 connect -i 1
printf 'top secret %05d' {1..4096} >secret
write_file_at "$(remote_disk 1)" 0 secret
expect_zeros_at "$(remote_disk 2)" 0 64K
disconnect
stop_target
exec {nosy}>&-
expect_equal "the reads that showed another disk's data" "$(grep -c another nosy.log || :)" 0
expect_match "$(<nosy.log)" '^65536 bytes: no secret'

step "a bdev that is exported again"
start_target -m 0x1
attach --hdgst --separate-write-queues -i "$address"
expect_match "$(<"$TARGET_LOG")" "hdgst has no effect on RDMA controller 'Far'"
expect_match "$(rpc save_config)" '"trtype": "RDMA"'
export_again_over_tcp
for size in 512 131072; do
    start_load "$size"
    wait_for_reads
    stop_load
done
far_is '"trtype": "RDMA".*"resets": 0'

step "a new namespace, and sleep"
add_far_namespace 2
wait_until "it has a bdev" rpc bdev_get_bdevs -b Farn2
wait_until "the daemon sleeps" is_asleep

start_load 32768
step "the target goes away under verified I/O"
check_outage stop_listening listen
step "so does the machine's only device"
check_outage remove_device restore_device
stop_load

step "an idle initiator lets go of a device that is removed"
rpc nvmf_subsystem_remove_ns "$NQN" 1
rpc bdev_nvme_detach_controller Far
remove_device
stop_target
