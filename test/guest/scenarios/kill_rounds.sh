#!/bin/bash
# kill -9 and restart from the state file, again and again, while the Linux host writes and verifies.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

rounds=$(<"$SHARE/rounds")
start() { start_target -m 0x3 --state-file /tmp/state.json; }

step "a PCIe drive and a file"
HUGEMEM=0 "$SETUP"
truncate -s 32M /tmp/disk.img
start
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
rpc bdev_aio_create /tmp/disk.img File
export_bdevs Nvme0n1 File
connect --reconnect-delay=1 --ctrl-loss-tmo=120 --data-digest
disks=("$(remote_disk 1)" "$(remote_disk 2)")

start_verifying "${disks[@]}"
for ((round = 0; round <= rounds; round++)); do
    for disk in "${disks[@]}"; do wait_for_io "$disk"; done
    ((round < rounds)) || break
    step "kill -9, round $((round + 1))"
    kill -KILL "$target_pid"
    wait "$target_pid" 2>/dev/null || true
    start
    wait_until "the host has reconnected" controller_is live
done

stop_verifying
! dmesg | grep -E 'I/O error|identifiers changed' || fail "the host saw an error"
disconnect
stop_target
