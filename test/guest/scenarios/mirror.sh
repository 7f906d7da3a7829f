#!/bin/bash
# fio on a volume of a mirror of two PCIe drives, through the replacement of one, and kill -9.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly RELIABILITY=4
start() { start_target -m 0x3 --state-file /tmp/state.json; }
mirror() { rpc bdev_raid_get_bdevs all; }
mirror_has() { [[ $(mirror | jq ".[0] | $1") == true ]]; } # JQ_CONDITION
wait_until_whole() { wait_until "the members are equal" mirror_has '.state == "online" and .degraded == false and .process == null'; }
expect_warning() { expect_json "$(nvme smart-log "$controller" -o json)" ".critical_warning == $1"; }
present() { [[ -e /sys/bus/pci/devices/$(drive "$1") ]]; } # NUMBER

unplug() { # NUMBER
    qmp device_del "{\"id\": \"nvme$(($1 - 1))\"}"
    wait_until "the mirror is degraded" mirror_has .degraded
    wait_for_io "$disk"
}

crash() {
    wait_for_io "$disk"
    kill -KILL "$target_pid"
    wait "$target_pid" 2>/dev/null || true
    start
    wait_until "the host has reconnected" controller_is live
    wait_for_io "$disk"
}

step "a volume on a mirror"
HUGEMEM=0 "$SETUP"
start
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
rpc bdev_nvme_attach_controller -b Nvme1 -t pcie -a "$(drive 2)"
rpc bdev_raid_create -n Mirror0 -r raid1 -s -b 'Nvme0n1 Nvme1n1'
rpc bdev_lvol_create_lvstore Mirror0 pool -c 1048576
rpc bdev_lvol_create -l pool -t raw 24
export_bdevs pool/raw
connect --reconnect-delay=1 --ctrl-loss-tmo=120
disk=$(remote_disk 1)
random_file before 1M
random_file meanwhile 1M
write_file_at "$disk" 0 before
wait_until_whole
expect_warning 0
start_verifying "$disk"

step "a drive is unplugged"
wait_for_io "$disk"
unplug 2
expect_warning "$RELIABILITY"
write_file_at "$disk" 1M meanwhile

step "its replacement"
wait_until "the drive has gone" not present 2
rpc bdev_raid_remove_base_bdev Nvme1n1
rpc bdev_nvme_detach_controller Nvme1
qmp device_add '{"driver": "nvme", "id": "nvme1", "bus": "port1", "drive": "spare", "serial": "spare"}'
wait_until "the new drive is there" present 2
PCI_ALLOWED=$(drive 2) HUGEMEM=0 "$SETUP"
rpc bdev_nvme_attach_controller -b Nvme1 -t pcie -a "$(drive 2)"
rpc bdev_raid_set_options --process-max-bandwidth-mb-sec 1
rpc bdev_raid_add_base_bdev Mirror0 Nvme1n1
wait_until "the rebuild has begun" mirror_has '.process.type == "rebuild" and .process.progress.blocks > 0'

step "kill -9 during the rebuild"
crash
rpc bdev_raid_set_options --process-max-bandwidth-mb-sec 0
wait_until_whole
expect_warning 0

step "kill -9 with both members"
crash
wait_until_whole
rpc bdev_raid_start_scrub Mirror0
wait_until "the scrub has ended" mirror_has '.scrub.state == "complete"'
expect_json "$(mirror)" '.[0].scrub.differing_blocks == 0'

step "the new drive alone has the data"
unplug 1
stop_verifying
expect_file_at "$disk" 0 before
expect_file_at "$disk" 1M meanwhile

! dmesg | grep -E 'I/O error|identifiers changed' || fail "the host saw an error"
disconnect
stop_target
