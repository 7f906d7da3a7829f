#!/bin/bash
# Linux's host verifies its data, beside a raw host that breaks the rules, and through lost connections.
# shellcheck source-path=SCRIPTDIR source=../rdma_target_lib.sh
. "$(dirname "$0")/../rdma_target_lib.sh"

read -ra transport_options <"$SHARE/transport-options"
disconnects=$(<"$SHARE/disconnects")

start_target -m 0x3
note_idle_buffers
rpc nvmf_create_transport -t rdma --data-timeout-sec 5 -i 1048576 "${transport_options[@]}"
make_subsystems
listen "$NQN"
listen "$RAW_NQN"

step "fio verify"
connect --reconnect-delay=1 --nr-io-queues=2 --keep-alive-tmo=60
disks=("$(remote_disk 1)" "$(remote_disk 2)")
fio_verify 6m "${disks[@]}"
expect_nothing_held 3

step "what Linux's host never sends"
raw_host segments invalidation one-read-at-a-time
start_verifying "${disks[0]}"
wait_for_io "${disks[0]}"
raw_host rejections bad-descriptors wrong-keys bad-capsules overrun

step "hosts that stop"
raw_host no-connect &
raw_host no-receives silence
wait $!
start_load flood
kill -KILL "$load_pid"
wait "$load_pid" 2>/dev/null || :
wait_until "only Linux's connections are left" connections_are 3
wait_for_io "${disks[0]}"
stop_verifying
expect_nothing_held 3
expect_clean_kernel_log

step "$disconnects disconnects under load"
start_verifying "${disks[@]}"
for ((round = 1; round <= disconnects; round++)); do
    wait_for_io "${disks[round % 2]}"
    if ((round % 5)); then
        echo 1 >"/sys/class/nvme/${controller##*/}/reset_controller"
    else # the target's turn
        rpc nvmf_subsystem_remove_listener "$NQN" -t rdma -a "$address" -s "$port"
        wait_until "the host has lost its connection" not controller_is live
        listen "$NQN"
    fi
    wait_until "the host has reconnected" controller_is live
done
wait_for_io "${disks[0]}"
stop_verifying
! dmesg | grep -E 'I/O error, dev|identifiers changed' || fail "the host saw an error"
disconnect
expect_nothing_held 0
stop_target
