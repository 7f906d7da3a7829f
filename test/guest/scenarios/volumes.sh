#!/bin/bash
# ext4 and fio on volumes of a PCIe drive, through snapshots, growth and kill -9.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

rounds=$(<"$SHARE/rounds")
start() { start_target -m 0x3 --state-file /tmp/state.json; }
has_size() { (($(<"/sys/block/${1##*/}/size") == $2 * 2048)); } # DISK MIB
clusters_of() { rpc bdev_get_bdevs -b "$1" | jq '.[0].driver_specific.lvol.num_allocated_clusters'; }

# Keeps the file system's journal and its directories busy, until there is a file "stop".
churn() {
    local number=0
    until [[ -e /tmp/stop ]]; do
        echo $((++number)) >"/mnt/file$((number % 16))"
        sync "/mnt/file$((number % 16))"
    done
}

step "a store on a drive"
HUGEMEM=0 "$SETUP"
start
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
rpc bdev_lvol_create_lvstore Nvme0n1 pool -c 1048576
rpc bdev_lvol_create -l pool -t files 32
rpc bdev_lvol_create -l pool -t raw 32
export_bdevs pool/files pool/raw
connect --reconnect-delay=1 --ctrl-loss-tmo=120
files=$(remote_disk 1) raw=$(remote_disk 2)
expect_json "$(nvme id-ns "$raw" -o json)" '.nsfeat % 2 == 1 and .nuse == 0 and .npdg == 2047'

step "ext4, where discard gives space back"
mkfs.ext4 -q -b 4096 "$files"
mount "$files" /mnt
random_file kept 300K
cp kept /mnt/kept
dd if=/dev/zero of=/mnt/deleted bs=1M count=4 conv=fsync status=none
before=$(clusters_of pool/files)
rm /mnt/deleted
sync -f /mnt
fstrim /mnt
(($(clusters_of pool/files) <= before - 3)) || fail "the volume has kept its $before clusters"

churn &
churn_pid=$!
start_verifying "$raw"
for ((round = 1; round <= rounds; round++)); do
    step "a snapshot, growth and kill -9, round $round"
    wait_for_io "$raw"
    wait_for_io "$files"
    rpc bdev_lvol_snapshot_group pool/files,pool/raw --suffix "$round"
    ((round < 3)) || rpc bdev_lvol_delete "pool/files$((round - 1))"
    ((round < 2)) || rpc bdev_lvol_delete "pool/raw$((round - 1))"
    size=$((32 + 4 * round))
    rpc bdev_lvol_resize pool/files "$size"
    wait_until "the host has the new size" has_size "$files" "$size"
    resize2fs "$files" &>/dev/null
    wait_for_io "$raw"
    kill -KILL "$target_pid"
    wait "$target_pid" 2>/dev/null || true
    start
    wait_until "the host has reconnected" controller_is live
done
step "the file system and the data"
wait_for_io "$raw"
stop_verifying
touch stop
wait "$churn_pid"
(($(stat -f -c %b /mnt) > 32 * 256 - 1024)) || fail "the file system has not grown"
umount /mnt
e2fsck -fn "$files"

step "a snapshot that was taken under load"
rpc bdev_lvol_clone pool/files1 restored
rpc nvmf_subsystem_add_ns "$NQN" pool/restored
restored=$(remote_disk 3)
e2fsck -p -E journal_only "$restored"
e2fsck -fn "$restored"
debugfs -R 'cat /kept' "$restored" 2>/dev/null | cmp - kept

! dmesg | grep -E 'I/O error|identifiers changed|EXT4-fs error' || fail "the host saw an error"
disconnect
stop_target
