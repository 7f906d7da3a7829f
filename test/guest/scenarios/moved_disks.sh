#!/bin/bash
# Restarts from the state file after block devices and PCIe drives have changed places or been replaced.
# Namespaces 1 and 2 are block devices, and 3 and 4 are drives.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly VFIO=/sys/bus/pci/drivers/vfio-pci VIRTIO=/sys/bus/virtio/drivers/virtio_blk

start() {
    : >"$TARGET_LOG"
    start_target -m 0x1 --state-file /tmp/state.json --pci-blocked "$(drive 4)"
    [[ -z ${controller-} ]] || wait_until "the host has reconnected" controller_is live
}

stop() {
    stop_target
    wait_until "the host notices" controller_is connecting
}

expect_own_data() { # NSID...
    local nsid
    for nsid; do expect_file_at "${disks[nsid]}" 0 "data$nsid"; done
}

expect_drive_at() { # CONTROLLER DRIVE_NUMBER
    expect_json "$(rpc bdev_nvme_get_controllers -n "$1")" ".[0].ctrlrs[0].trid.traddr == \"$(drive "$2")\""
}

# Linux names virtio disks in the order in which it takes them.
name_devices() { # SERIAL...
    local device serial
    for device in "$VIRTIO"/virtio*; do echo "${device##*/}" >"$VIRTIO/unbind"; done
    for serial; do echo "${virtio[$serial]}" >"$VIRTIO/bind"; done
    expect_equal "the serial number of vda" "$(</sys/block/vda/serial)" "$1"
}

is_open() { [[ $(<"/sys/bus/pci/devices/$(drive "$1")/enable") != 0 ]]; } # NUMBER
present() { [[ -e /sys/bus/pci/devices/$(drive "$1") ]]; } # NUMBER

unplug() { # NUMBER...
    local number
    for number; do qmp device_del "{\"id\": \"nvme$((number - 1))\"}"; done
    for number; do wait_until "drive $number has gone" not present "$number"; done
}

# QEMU's drives come with the serial number nvmeN and the image diskN, in the slot N + 1.
plug() { # NUMBER N
    qmp device_add "{\"driver\": \"nvme\", \"id\": \"nvme$(($1 - 1))\", \"bus\": \"port$(($1 - 1))\",
        \"drive\": \"disk$2\", \"share-rw\": true, \"serial\": \"nvme$2\"}"
    wait_until "drive $1 is there" present "$1"
}

bind_drive() { # NUMBER
    echo vfio-pci >"/sys/bus/pci/devices/$(drive "$1")/driver_override"
    wait_until "drive $1 is bound" try_to_bind "$1"
}
try_to_bind() { [[ -e $VFIO/$(drive "$1") ]] || { drive "$1" >"$VFIO/bind"; } 2>/dev/null; }

# Linux drops the device of a namespace whose UUID has changed, and makes the new one only in its next scan.
holds_strange_data() { # NSID
    local disk
    nvme ns-rescan "$controller"
    disk=$(has_namespace "$1") && head -c 64K "$disk" 2>/dev/null | cmp -s - "$SHARE/strange"
}

step "two block devices and two drives"
modprobe -a virtio_blk vfio-pci
declare -A virtio
for device in /sys/block/vd*; do virtio[$(<"$device/serial")]=$(basename "$(readlink "$device/device")"); done
name_devices first second
for number in 1 2 3 4; do bind_drive "$number"; done
start
rpc bdev_aio_create /dev/vda First
rpc bdev_aio_create /dev/vdb Second
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
rpc bdev_nvme_attach_controller -b Nvme1 -t pcie -a "$(drive 2)"
export_bdevs First Second Nvme0n1 Nvme1n1
connect --reconnect-delay=1 --ctrl-loss-tmo=300
for nsid in 1 2 3 4; do
    disks[nsid]=$(remote_disk "$nsid")
    random_file "data$nsid" 64K
    write_file_at "${disks[nsid]}" 0 "data$nsid"
done

step "the devices swap their names, and the drives their slots; one drive is bound late"
stop
name_devices second first
unplug 1 2
plug 1 1
plug 2 0
bind_drive 1
start
expect_waiting controller Nvme0
bind_drive 2
wait_until "nothing waits" nothing_waits
expect_own_data 1 2 3 4
expect_drive_at Nvme0 2
expect_drive_at Nvme1 1

step "a drive moves to a slot that no controller names, and a device to a new name"
stop
name_devices stranger second first
unplug 2 3
plug 3 0
bind_drive 3

step "it is left alone for as long as another process has it"
"$NVL_BUILD/bin/nvmf_tgt" -m 0x2 -r /tmp/other.sock -c "$SHARE/other.json" >other.log 2>&1 &
other_pid=$!
wait_until "the other process has the drive" grep -q 'attached .* as Other' other.log
is_open 3 || fail "sysfs does not show that the drive is open"
start
expect_waiting controller Nvme0
expect_own_data 1 2 4
! grep -iE 'reset|fail' other.log || fail "the other process was disturbed"
! grep -E "vfio/[0-9]|at $(drive 3)" "$TARGET_LOG" || fail "the search has tried a drive that is in use"
kill -TERM "$other_pid"
wait "$other_pid"
wait_until "nothing waits" nothing_waits
expect_own_data 1 2 3 4
expect_drive_at Nvme0 3
expect_refusal "already attached" rpc bdev_nvme_attach_controller -b Again -t pcie -a "$(drive 3)"

step "strangers take the places of a device and of a drive, which moves to a blocked slot"
stop
name_devices stranger second
unplug 1 4
plug 2 2
plug 4 1
bind_drive 2
bind_drive 4
start
expect_waiting bdev First replaced
expect_waiting controller Nvme1 replaced
wait_until "the target has let the stranger go" not is_open 2
! grep "at $(drive 4)" "$TARGET_LOG" || fail "the search has asked a blocked drive"
readers=()
for nsid in 1 4; do
    dd if="${disks[nsid]}" of="read$nsid" bs=4k count=1 iflag=direct status=none 2>/dev/null &
    readers+=($!)
done
expect_own_data 2 3
sleep 2
for reader in "${readers[@]}"; do kill -0 "$reader" || fail "a read of a replaced disk has not waited"; done
! dmesg | grep -E 'I/O error|identifiers changed' || fail "the host saw an error"

step "the strangers are accepted"
rpc bdev_accept_replacement First
rpc bdev_accept_replacement Nvme1n1
for reader in "${readers[@]}"; do ! wait "$reader" || fail "a read of the old disk got the new one's data"; done
for nsid in 1 4; do wait_until "namespace $nsid is the stranger" holds_strange_data "$nsid"; done

step "they stay accepted, even when the old ones are back"
stop
name_devices stranger second first
start_target -m 0x1 --state-file /tmp/state.json
wait_until "the host has reconnected" controller_is live
wait_until "nothing waits" nothing_waits
for nsid in 1 4; do expect_file_at "$(remote_disk "$nsid")" 0 "$SHARE/strange"; done
disconnect
stop_target
