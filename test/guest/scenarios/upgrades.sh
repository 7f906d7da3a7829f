#!/bin/bash
# fio through upgrades: on a file, a RAM disk, and a volume on a mirror of two PCIe drives.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

rounds=$(<"$SHARE/rounds")
mirror_has() { [[ $(rpc bdev_raid_get_bdevs all | jq ".[0] | $1") == true ]]; } # JQ_CONDITION
is_whole() { mirror_has '.state == "online" and .degraded == false and .process == null'; }
huge_shared_kib() { awk '$1 == "ShmemPmdMapped:" { print $2 }' "/proc/$target_pid/smaps_rollup"; }
descriptors() { find "/proc/$target_pid/fd" -lname '*vfio*' | wc -l; }

step "three disks"
HUGEMEM=0 "$SETUP"
mkdir bin
cp "$NVL_BUILD/bin/nvmf_tgt" bin # the shared folder is slow
NVL_BUILD=/tmp start_target -m 0x3 --state-file /tmp/state.json
truncate -s 24M file
rpc bdev_aio_create /tmp/file File0 512
rpc bdev_malloc_create -b Ram0 24 512
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
rpc bdev_nvme_attach_controller -b Nvme1 -t pcie -a "$(drive 2)"
rpc bdev_raid_create -n Mirror0 -r raid1 -s -b 'Nvme0n1 Nvme1n1'
rpc bdev_lvol_create_lvstore Mirror0 pool -c 1048576
rpc bdev_lvol_create -l pool -t raw 24
export_bdevs File0 Ram0 pool/raw
# On a busy machine the emulator takes many seconds to start a program and its drives.
modprobe nvme-core
echo 120 >/sys/module/nvme_core/parameters/io_timeout
connect --keep-alive-tmo=30
disks=("$(remote_disk 1)" "$(remote_disk 2)" "$(remote_disk 3)")
random_file before 1M
for disk in "${disks[@]}"; do write_file_at "$disk" 0 before; done
wait_until "the members are equal" is_whole
huge_before=$(huge_shared_kib) descriptors_before=$(descriptors)
forget_kernel_log

# Without breaks, fio and the reactors would leave the emulator no time to start a program.
start_verifying --thinktime=200ms --thinktime_blocks=8 "${disks[@]}"
for ((round = 1; round <= rounds; round++)); do
    wait_for_io "${disks[2]}"
    result=$(rpc framework_upgrade)
    step "upgrade $round: ${result//[$'\n ']/}"
    expect_match "$result" '"closed_count": 0'
done

step "the data and the mirror"
for disk in "${disks[@]}"; do wait_for_io "$disk"; done
stop_verifying
for disk in "${disks[@]}"; do expect_file_at "$disk" 0 before; done
wait_until "the members are equal" is_whole
rpc bdev_raid_start_scrub Mirror0
wait_until "the scrub has ended" mirror_has '.scrub.state == "complete"'
mirror_has '.scrub.differing_blocks == 0' || fail "the members differ"
expect_equal "the number of VFIO descriptors" "$(descriptors)" "$descriptors_before"
step "the RAM disk had $huge_before KiB in huge pages, and has $(huge_shared_kib)"
(($(huge_shared_kib) >= huge_before)) || fail "the RAM disk has lost huge pages"
# Hosts are told of a disk that takes over 15 s, as it can on such a machine.
grep 'has not come back' "$TARGET_LOG" || ! dmesg | grep nvme || fail "the host has noticed"
expect_clean_kernel_log
disconnect
stop_target
