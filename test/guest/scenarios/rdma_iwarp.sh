#!/bin/bash
# The target's way with iWARP, on a soft-RoCE device that passes for it.
# shellcheck source-path=SCRIPTDIR source=../rdma_target_lib.sh
. "$(dirname "$0")/../rdma_target_lib.sh"

export NVL_OPEN_REGIONS=/tmp/open-regions

step "no host can write to another's buffers"
modprobe nvme-rdma
LD_PRELOAD=$NVL_BUILD/test/as_iwarp.so start_target -m 0x3
note_idle_buffers
rpc nvmf_create_transport -t rdma
make_subsystems
listen "$NQN"
listen "$RAW_NQN"
raw_host isolation

step "data arrives whole"
raw_host segments one-read-at-a-time invalidation wrong-keys
random_file payload 1M
connect --nr-io-queues=1
write_file_at "$(remote_disk 2)" 4096 payload
cmp --bytes 1048576 --ignore-initial 4096:0 file.img payload
expect_file_at "$(remote_disk 2)" 4096 payload
disconnect

step "connections that end under load leave nothing behind"
start_load flood
kill -KILL "$load_pid"
wait "$load_pid" 2>/dev/null || :
expect_nothing_held 0
wait_until "no memory is registered" grep -Eq '^VmPin:\s+0 kB' "/proc/$target_pid/status"
stop_target
