#!/bin/bash
# setup.sh passes over every kind of drive in use, and says why. Drive 8 has a multipath head.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

hold_open() { # NODE; sets $holder
    exec 3<"$1"
    sleep 600 &
    holder=$!
    exec 3<&-
}

end_process() { kill "$1"; wait "$1" || :; }

expect_skipped() { # DRIVE_NUMBER REGEX
    expect_match "$report" "^$(drive "$1"): skipped: .*$2"
    expect_driver nvme "$1"
}

export HUGEMEM=0
modprobe -a nvme crc32c_generic ext4 btrfs dm-mod loop nvmet
for number in {1..8}; do
    disks[number]=$(local_disk "$number")
    mkdir "mnt$number"
done
paths=("/sys/bus/pci/devices/$(drive 8)"/nvme/nvme*/nvme*c*n1)
((${#paths[@]})) || fail "drive 8 has no multipath head"

step "mounts and swap"
addpart "${disks[1]}" 1 2048 32768
for disk in "${disks[1]}p1" "${disks[2]}" "${disks[3]}" "${disks[8]}"; do mkfs.ext4 -q "$disk" 8M; done
mount "${disks[1]}p1" mnt1
# shellcheck disable=SC2016 # the inner shell expands it
unshare --mount sh -c 'mount "$1" mnt2 && touch mounted && exec sleep 600' sh "${disks[2]}" &
container=$!
wait_until "the other mount namespace is ready" test -e mounted
mount "${disks[3]}" mnt3
hold_open mnt3
umount --lazy mnt3
mkfs.btrfs -q -K -d single -m single "${disks[4]}" "${disks[5]}"
mount -o "device=${disks[5]}" "${disks[4]}" mnt4
mkswap -q "${disks[6]}"
swapon "${disks[6]}"
dmsetup create --noudevsync volume --table "0 2048 linear ${disks[7]} 0"
mount "${disks[8]}" mnt8

report=$("$SETUP")
echo "$report"
expect_skipped 1 'p1 is mounted on /tmp/mnt1$'
expect_skipped 2 "mounted on /tmp/mnt2 in the mount namespace of process $container"
expect_skipped 3 'claimed exclusively'
expect_skipped 4 btrfs
expect_skipped 5 btrfs
expect_skipped 6 swap
expect_skipped 7 'held by dm-0'
expect_skipped 8 'mounted on /tmp/mnt8$'

step "status without root"
report=$(setpriv --reuid=nobody --regid=nogroup --clear-groups bash -s status <"$SETUP")
expect_match "$report" "^$(drive 1) .* nvme .*mounted on /tmp/mnt1"

step "naming a drive does not override the guard"
PCI_ALLOWED=$(drive 1) expect_refusal "$(drive 1): skipped: .*mounted" "$SETUP"
expect_driver nvme {1..8}

step "users that claim nothing"
end_process "$container"
end_process "$holder"
umount mnt1 mnt4 mnt8
swapoff "${disks[6]}"
dmsetup remove --noudevsync volume

hold_open "${disks[1]}p1"
partition_holder=$holder
hold_open "${disks[2]%n1}"
hold_open "${disks[3]/nvme/ng}"
read -r major minor < <(stat -c '%Hr %Lr' "${disks[4]}")
mknod other-name b "$major" "$minor"
hold_open other-name
losetup --find "${disks[5]}"
mount -t configfs configfs /sys/kernel/config
exported=/sys/kernel/config/nvmet/subsystems/$NQN/namespaces/1
mkdir -p "$exported"
echo -n "${disks[6]}" >"$exported/device_path"
echo 1 >"$exported/enable"
hold_open "${disks[8]}"

report=$("$SETUP")
echo "$report"
expect_skipped 1 "p1 is open in process $partition_holder \(sleep\)"
expect_skipped 2 'nvme[0-9]+ is open in process'
expect_skipped 3 'ng[0-9]+n1 is open in process'
expect_skipped 4 'open in process'
expect_skipped 5 'behind loop0'
expect_skipped 6 "kernel's NVMe target"
expect_skipped 8 "open in process $holder"
expect_driver vfio-pci 7
