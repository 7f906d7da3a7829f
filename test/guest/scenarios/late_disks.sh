#!/bin/bash
# Restarts from the state file with a disk that is late, while the Linux host writes and verifies.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

# Counted from the host's return, so that the target gives up the first commands that it holds.
readonly LATE_SECONDS=20
read -ra kinds <"$SHARE/kinds"

start() { start_target -m 0x3 --state-file /tmp/state.json; }

take_file() { mv disk.img away.img; }
bring_file() { mv away.img disk.img; }
take_drive() { drive 1 >/sys/bus/pci/drivers/vfio-pci/unbind; }
bring_drive() { drive 1 >/sys/bus/pci/drivers/vfio-pci/bind; }

# A device that Linux has dropped and made again may have its old name, but never its old sequence number.
devices() { grep . /sys/block/nvme*/diskseq; }

restart_with_late() { # file|drive BDEV DISK
    local due
    step "restart without the $1"
    stop_target
    wait_until "the host notices" controller_is connecting
    "take_$1"
    start
    wait_until "the host has reconnected" controller_is live
    due=$((SECONDS + LATE_SECONDS + 1))
    while ((SECONDS < due)); do
        sleep 2
        expect_equal "the list of devices" "$(devices)" "$first_devices"
        wait_for_io "$punctual"
    done
    expect_waiting bdev "$2"

    step "the $1 comes"
    "bring_$1"
    wait_for_io "$3"
    expect_file_at "$3" 0 data
    expect_equal "the list of devices" "$(devices)" "$first_devices"
    expect_nothing_waits
}

step "a file, a PCIe drive, and a file that is never late"
HUGEMEM=0 "$SETUP"
truncate -s 32M disk.img punctual.img
start
rpc bdev_aio_create /tmp/disk.img File
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
rpc bdev_aio_create /tmp/punctual.img Punctual
export_bdevs File Nvme0n1 Punctual
connect --reconnect-delay=1 --ctrl-loss-tmo=120
declare -A bdevs=([file]=File [drive]=Nvme0n1) disks=([file]=$(remote_disk 1) [drive]=$(remote_disk 2))
punctual=$(remote_disk 3)
first_devices=$(devices)
random_file data 256K
for disk in "${disks[@]}"; do write_file_at "$disk" 0 data; done

start_verifying "${disks[@]}" "$punctual"
for disk in "${disks[@]}" "$punctual"; do wait_for_io "$disk"; done
for kind in "${kinds[@]}"; do restart_with_late "$kind" "${bdevs[$kind]}" "${disks[$kind]}"; done
stop_verifying
! dmesg | grep -E 'I/O error|identifiers changed|nvme.*timeout' || fail "the host saw an error"
disconnect

step "a host that comes while the file is late gets the other disks, and then that one"
stop_target
take_file
start
connect
expect_file_at "$(remote_disk 2)" 0 data
remote_disk 3
# The read of such a device's partition table would make every nvme command hang.
! has_namespace 1 || fail "the host has made a device for the disk that is late"
nvme list >/dev/null
bring_file
expect_file_at "$(remote_disk 1)" 0 data
disconnect
stop_target
