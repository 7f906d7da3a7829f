#!/bin/bash
# A drive that stalls, fails fatally, is unplugged and comes back, while its neighbour and the host go on.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

attach() { rpc bdev_nvme_attach_controller -b "$1" -t pcie -a "$2"; } # NAME ADDRESS
holds() { [[ $(rpc bdev_nvme_get_controllers -n "$1" | jq ".[0].ctrlrs[0] | $2") == true ]]; } # NAME JQ_CONDITION
present() { [[ -e /sys/bus/pci/devices/$(drive "$1") ]]; } # NUMBER
read_block() { dd if="$1" of=/dev/null bs=4k count=1 iflag=direct status=none; } # DISK

# Linux would send an ordinary read again for ever, but returns the status of one that is passed through.
expect_path_error() { expect_refusal 'Internal Path Error' nvme read "$1" --data-size 512 --data /dev/null; } # DISK

limit_bytes_per_second() { # LIMIT; 0 for none
    qmp block_set_io_throttle \
        '{"id": "nvme0", "bps": '"$1"', "bps_rd": 0, "bps_wr": 0, "iops": 0, "iops_rd": 0, "iops_wr": 0}'
}

# With no bus mastering, QEMU's drive cannot fetch its next command and reports a fatal status.
forbid_dma() { # NUMBER
    printf '\2' | dd of="/sys/bus/pci/devices/$(drive "$1")/config" bs=1 seek=4 conv=notrunc status=none
}

replug() { # SERIAL
    qmp device_add \
        '{"driver": "nvme", "id": "nvme0", "bus": "port0", "drive": "disk0", "share-rw": true, "serial": "'"$1"'"}'
    wait_until "the drive is back" present 1
    PCI_ALLOWED=$(drive 1) HUGEMEM=0 "$SETUP"
}

unplug() {
    qmp device_del '{"id": "nvme0"}'
    wait_until "the kernel has let go of the drive" not present 1
}

HUGEMEM=0 "$SETUP"
start_target -m 0x3
rpc bdev_nvme_set_options --timeout-us 2000000 --action-on-timeout abort --bdev-retry-count 20
attach Nvme0 "$(drive 1)"
attach Nvme1 "$(drive 2)"
export_bdevs Nvme0n1 Nvme1n1
connect --reconnect-delay=1
disks=("$(remote_disk 1)" "$(remote_disk 2)")
random_file data 1M
forget_kernel_log

step "resets and fatal errors under verified I/O"
start_verifying "${disks[@]}"
for number in 1 2; do
    name=Nvme$((number - 1))
    wait_for_io "${disks[number - 1]}"
    rpc bdev_nvme_reset_controller "$name"
    wait_for_io "${disks[number - 1]}"
    forbid_dma "$number"
    wait_until "$name has been reset again" holds "$name" '.resets >= 2 and .state == "enabled"'
    wait_for_io "${disks[number - 1]}"
done
expect_match "$(<"$TARGET_LOG")" "drive $(drive 1) has stopped"

step "a stall: Abort, then a reset"
limit_bytes_per_second 1
wait_until "Nvme0 has been reset once more" holds Nvme0 '.aborts > 0 and .resets >= 3'
wait_for_io "${disks[1]}"
limit_bytes_per_second 0
wait_for_io "${disks[0]}"
stop_verifying
expect_clean_kernel_log

step "unplug it under load"
write_file_at "${disks[0]}" 0 data
until [[ -e enough ]]; do read_block "${disks[0]}"; done &
reader=$!
unplug
holds Nvme0 '.state == "failed"' || fail "the state of Nvme0 is not failed"
expect_path_error "${disks[0]}"
expect_refusal 'No such device' attach Nvme0 "$(drive 1)"
read_block "${disks[1]}"
controller_is live || fail "the host has lost its connection"

step "another drive in its slot is refused"
replug stranger
expect_refusal 'serial stranger, not .* serial nvme0' attach Nvme0 "$(drive 1)"
expect_path_error "${disks[0]}"
unplug

step "the same drive takes up its namespace again"
replug nvme0
attach Nvme0 "$(drive 1)"
touch enough
wait "$reader" || fail "a read has failed, instead of waiting for the drive"
expect_file_at "${disks[0]}" 0 data
write_file_at "${disks[0]}" 1M data

step "unbind the other one, and give it up"
timeout 30 tee /sys/bus/pci/drivers/vfio-pci/unbind <<<"$(drive 2)"
wait_until "Nvme1 has failed" holds Nvme1 '.state == "failed"'
rpc nvmf_subsystem_remove_ns "$NQN" 2
rpc bdev_nvme_detach_controller Nvme1
expect_file_at "${disks[0]}" 1M data
! dmesg | grep 'DMAR.*fault' || fail "a drive reached for memory that was not its own"

disconnect
stop_target
