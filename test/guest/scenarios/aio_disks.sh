#!/bin/bash
# aio disks: a file on ext4 (namespace 1), a block device (2) and a file on tmpfs (3).
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly MIB=1048576

allocated_kib() { sync "$1"; du -k "$1" | cut -f 1; }
size_is() { (($(blockdev --getsize64 "$1") == $2)); } # DISK BYTES

# Clears the middle 2 MiB of the first 4, after which the disk must match the file "holed".
expect_clearing() { # DISK [BLKDISCARD_OPTION]
    blkdiscard --force "${@:2}" --offset "$MIB" --length $((2 * MIB)) "$1" 2>blkdiscard.log ||
        fail "$(<blkdiscard.log)"
    expect_file_at "$1" 0 holed
}

step "make the disks"
modprobe -a loop crc32c_generic ext4
truncate -s 128M ext4.img
mkfs.ext4 -q -b 4096 ext4.img
mounted=$(losetup --find --show ext4.img)
mkdir mnt
mount "$mounted" mnt
files=([1]=/tmp/mnt/file.img [2]=/tmp/loop.img [3]=/tmp/tmpfs.img)
truncate -s 32M "${files[@]}"
device=$(losetup --find --show --sector-size 4096 "${files[2]}")
start_target -m 0x3

step "a mounted device is refused"
expect_refusal 'mounted|in use' rpc bdev_aio_create "$mounted" Mounted
expect_match "$refusal" "$mounted"

step "connect"
rpc bdev_aio_create "${files[1]}" Aio1 512
rpc bdev_aio_create "$device" Aio2
rpc bdev_aio_create "${files[3]}" Aio3 512
export_bdevs Aio1 Aio2 Aio3
forget_kernel_log
connect --hdr-digest --data-digest
for nsid in 1 2 3; do disks[nsid]=$(remote_disk "$nsid"); done
expect_equal "the block size taken from the device" "$(blockdev --getss "${disks[2]}")" 4096

step "fio verify"
fio_verify 4m "${disks[@]}"

random_file data 4M
cp data holed
dd if=/dev/zero of=holed bs=1M seek=1 count=2 conv=notrunc status=none
head -c 64K data >start
for nsid in 1 2 3; do
    disk=${disks[nsid]} file=${files[nsid]}
    step "namespace $nsid: data reaches $file; compare, write zeroes and discard"
    write_file_at "$disk" 0 data
    nvme flush "$disk"
    cmp -n $((4 * MIB)) data "$file"
    blocks=(--block-count=$((65536 / $(blockdev --getss "$disk") - 1)) --data-size=65536 --data=start)
    nvme compare "$disk" --start-block=0 "${blocks[@]}"
    nvme write "$disk" --start-block=0 "${blocks[@]}" --force-unit-access

    (($(<"/sys/block/${disk##*/}/queue/write_zeroes_max_bytes") > 0)) || fail "no Write Zeroes on $disk"
    expect_clearing "$disk" --zeroout

    write_file_at "$disk" 0 data
    before=$(allocated_kib "$file")
    expect_clearing "$disk"
    freed=$((before - $(allocated_kib "$file")))
    # A split extent may cost the file system a block.
    ((freed >= 2040)) || fail "a discard of 2048 KiB freed $freed KiB of $file"
done

step "growth reaches the host"
truncate -s 48M "${files[1]}" "${files[2]}"
losetup --set-capacity "$device"
for nsid in 1 2; do
    rpc bdev_aio_rescan "Aio$nsid"
    wait_until "namespace $nsid has grown" size_is "${disks[nsid]}" $((48 * MIB))
    write_file_at "${disks[nsid]}" $((44 * MIB)) data
    cmp --ignore-initial=0:$((44 * MIB)) data "${files[nsid]}"
done

disconnect
expect_clean_kernel_log

map() { # NAME TABLE
    dmsetup create "$1" --noudevsync --table "$2"
    dmsetup mknodes "$1"
}

step "device-mapper on a served device"
modprobe -a dm-mod raid1 btrfs
truncate -s 16M lower.img mirror{0,1}.img
lower=$(losetup --find --show lower.img)
rpc bdev_aio_create --shared "$lower" Lower
map first "0 4096 linear $lower 0"
map across "0 4096 linear $lower 4095"
map second "0 4096 linear $lower 4096"
map striped "0 4096 striped 2 128 $lower 8192 $lower 16384"
for name in first striped; do
    expect_refusal "overlaps.*bdev 'Lower'" rpc bdev_aio_create "/dev/mapper/$name" Upper
done
rpc bdev_aio_delete Lower
for name in first second striped; do rpc bdev_aio_create "/dev/mapper/$name" "$name"; done
expect_refusal "overlaps.*bdev 'first'" rpc bdev_aio_create /dev/mapper/across Across
expect_refusal 'in use' rpc bdev_aio_create "$lower" Lower

step "md on a served file"
rpc bdev_aio_create /tmp/mirror1.img Mirror
echo md7 >/sys/module/md_mod/parameters/new_array
md=/sys/block/md7/md
echo raid1 >$md/level
echo 2 >$md/raid_disks
echo none >$md/metadata_version
for slot in 0 1; do
    member=$(losetup --find --show "mirror$slot.img")
    cat "/sys/block/${member##*/}/dev" >$md/new_dev
    echo 8192 >"$md/dev-${member##*/}/size"
    echo "$slot" >"$md/dev-${member##*/}/slot"
done
echo 8192 >$md/component_size
echo active >$md/array_state
expect_refusal "overlaps.*bdev 'Mirror'" rpc bdev_aio_create /dev/md7 Array
rpc bdev_aio_delete Mirror
rpc bdev_aio_create /dev/md7 Array
expect_refusal "overlaps.*bdev 'Array'" rpc bdev_aio_create /tmp/mirror1.img Mirror

step "btrfs on a served file"
truncate -s 128M btrfs.img
mkfs.btrfs -q --mixed btrfs.img
rpc bdev_aio_create /tmp/btrfs.img Image
mkdir btrfs
mount "$(losetup --find --show btrfs.img)" btrfs
truncate -s 1M btrfs/file.img
expect_refusal "overlaps.*bdev 'Image'" rpc bdev_aio_create /tmp/btrfs/file.img File
stop_target
