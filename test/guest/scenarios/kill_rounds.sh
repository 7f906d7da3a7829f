#!/bin/bash
# kill -9 and restart from the state file, again and again, while the Linux host writes and verifies.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

rounds=$(<"$SHARE/rounds")
start() { start_target -m 0x3 --state-file /tmp/state.json; }
completed() { awk '{ print $1 + $5 }' "/sys/block/${1##*/}/stat"; } # DISK
has_done_more() { (($(completed "$1") > $2 + 20)); }              # DISK COUNT

step "a PCIe drive and a file"
HUGEMEM=0 "$SETUP"
truncate -s 32M /tmp/disk.img
start
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
rpc bdev_aio_create /tmp/disk.img File
export_bdevs Nvme0n1 File
connect --reconnect-delay=1 --ctrl-loss-tmo=120 --data-digest
disks=("$(remote_disk 1)" "$(remote_disk 2)")

fio --thread --direct=1 --rw=randwrite --verify=crc32c --verify_fatal=1 --verify_backlog=32 \
    --verify_state_save=0 --ioengine=libaio --iodepth=8 --size=16m --bsrange=4k-64k --time_based \
    --runtime=1h --exitall_on_error --output-format=json --output=fio.json \
    --name=drive --filename="${disks[0]}" --name=file --filename="${disks[1]}" 2>fio.errors &
fio_pid=$!

for ((round = 0; round <= rounds; round++)); do
    for disk in "${disks[@]}"; do
        wait_until "$disk does I/O ($(<fio.errors))" has_done_more "$disk" "$(completed "$disk")"
    done
    ((round < rounds)) || break
    step "kill -9, round $((round + 1))"
    kill -KILL "$target_pid"
    wait "$target_pid" 2>/dev/null || true
    start
    wait_until "the host has reconnected" controller_is live
done

kill -0 "$fio_pid" || fail "fio has ended: $(<fio.errors)"
kill -INT "$fio_pid"
wait "$fio_pid" || true
expect_json "$(sed -n '/^{/,$p' fio.json)" 'all(.jobs[]; .error == 0 and .read.io_bytes > 0)'
! dmesg | grep -E 'I/O error|identifiers changed' || fail "the host saw an error"
disconnect
stop_target
