#!/bin/bash
# Linux's multipath over two gateways outside the guest, which test/ceph/test_linux_host.py kills and starts on
# request. One image has Ceph's lock and one optimized path; the other has no lock, and takes both paths in turn.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly KINDS=(locked plain) PREFIX=nqn.2026-01.com.example
address=198.18.0.1

# Controllers are numbered as they are made: two for each image, in the order of the gateways.
path_of() { echo /sys/block/nvme*c$((2 * $1 + $2))n1; } # IMAGE GATEWAY
is_live() { [[ $(<"/sys/class/nvme/nvme$((2 * $1 + $2))/state") == live && $(path_of "$@") ]]; }
first_path_is() { [[ $(cat /sys/block/nvme*c0n1/ana_state /dev/null) == "$1" ]]; } # STATE
has_mib() { (($(<"/sys/block/${1##*/}/size") == $2 * 2048)); } # DISK MIB

step "one disk with two paths, for each image"
ask gateways "mend 0" # if the emulator has ended an earlier boot
ask gateways "start 0"
ask gateways "start 1"
disks=()
for image in 0 1; do
    for gateway in 0 1; do
        port=$((4420 + gateway)) fabrics connect -n "$PREFIX:${KINDS[image]}" -i 1 --reconnect-delay 1
        wait_until "the path is there" is_live "$image" "$gateway"
    done
    wait_until "it has a block device" find_disk subsysnqn "$PREFIX:${KINDS[image]}" 1
    disks+=("$(find_disk subsysnqn "$PREFIX:${KINDS[image]}" 1)")
done
expect_equal "the disks" "$(echo /dev/nvme*n*)" "${disks[*]}"
echo round-robin >"/sys/block/${disks[1]##*/}/device/iopolicy"

step "data, a discard and zeroes"
random_file data 1M
for disk in "${disks[@]}"; do
    for mib in 0 2 4; do write_file_at "$disk" "${mib}M" data; done
    blkdiscard --force --offset 4M --length 4M "$disk" 2>/dev/null
    blkdiscard --force --zeroout --offset 2M --length 1M "$disk" 2>/dev/null
done
expect_clean_kernel_log

start_verifying "${disks[@]}"
for gateway in 0 1; do
    wait_for_io "$(path_of 0 0)"
    wait_for_io "$(path_of 1 "$gateway")"
    step "gateway $gateway is killed"
    ask gateways "kill $gateway"
    for image in 0 1; do wait_for_io "$(path_of "$image" $((1 - gateway)))"; done
    step "it starts again"
    ask gateways "start $gateway"
    for image in 0 1; do wait_until "its path is back" is_live "$image" "$gateway"; done
done

step "a resize"
ask gateways "resize 1"
for disk in "${disks[@]}"; do
    wait_until "$disk has grown" has_mib "$disk" 28
    write_file_at "$disk" 27M data
    wait_for_io "$disk"
done
stop_verifying

step "the optimized gateway loses Ceph"
sleep 2 # until its membership lease has expired
ask gateways "cut 0"
write_file_at "${disks[0]}" 26M data
wait_until "the host has been told" first_path_is inaccessible
step "it is back"
ask gateways "mend 0"
wait_until "its path is optimized again" first_path_is optimized
expect_file_at "${disks[0]}" 26M data
expect_equal "the I/O errors" "$(dmesg | grep -E 'I/O error, dev nvme[0-9]+n1,' || :)" ""

step "what the host reads, for rbd export"
for image in 0 1; do
    expect_file_at "${disks[image]}" 0 data
    expect_zeros_at "${disks[image]}" 2M 1M
    dd if="${disks[image]}" of="$SHARE/${KINDS[image]}.img" bs=1M iflag=direct status=none
done
nvme disconnect-all
