#!/bin/bash
# The published ADQ set-up, line by line, on six drives; test_pcie_drives.py checks their images.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly PAYLOAD_OFFSET=$((60 * 1048576 + 4096))
port=7777

step "setup.sh"
modprobe nvme
for number in {1..6}; do local_disk "$number" >/dev/null; done
HUGEMEM=32768 "$SETUP"
expect_driver vfio-pci {1..6}
forget_kernel_log

step "start and configure the target"
start_target --wait-for-rpc '-m[1,2,3]'
rpc nvmf_set_config -r 10000 -s transport
rpc bdev_nvme_set_options -n 4 -t 0 -a none -p 100000
rpc sock_impl_set_options --enable-placement_id -i posix --enable-zerocopy-send
rpc framework_start_init
rpc nvmf_create_transport -t tcp -q 128 -m 64 -c 4096 -i 131072 -u 131072 -a 128 -n 4096 -b 32 -y 1
for n in {0..5}; do
    bdevs=$(rpc bdev_nvme_attach_controller -b "Nvme$n" -t pcie -a "$(drive $((n + 1)))")
    expect_match "$bdevs" "Nvme${n}n1"
    ((n != 1)) || expect_match "$bdevs" Nvme1n2
done
rpc nvmf_create_subsystem "$NQN" -s SPDK0000000000000000 -a
rpc nvmf_subsystem_allow_any_host -e "$NQN"
rpc nvmf_subsystem_add_listener -t tcp -a "$address" -s 7777 "$NQN"
for bdev in Nvme{0..5}n1 Nvme1n2; do rpc nvmf_subsystem_add_ns "$NQN" "$bdev" >/dev/null; done

step "discover and connect, with digests and three kinds of queue"
expect_json "$(fabrics discover --hdr-digest --data-digest -o json)" \
    "any(.records[]; .subnqn == \"$NQN\" and .traddr == \"$address\" and .trsvcid == \"7777\")"
connect --hdr-digest --data-digest --nr-io-queues=2 --nr-write-queues=2 --nr-poll-queues=2
expect_match "$(dmesg)" 'mapped 2/2/2 default/read/poll queues'
block_sizes=''
for nsid in {1..7}; do
    disks[nsid]=$(remote_disk "$nsid")
    block_sizes+=" $(blockdev --getss "${disks[nsid]}")"
done
expect_equal "the list of block sizes" "$block_sizes" " 512 512 512 512 4096 512 4096"

step "fio verify on every namespace"
fio_verify 6m "${disks[@]}"

# A job on each CPU reaches every queue and so every reactor, also those that the drive has no queue for.
step "fio verify from every CPU on the drive with two queues, polled and not"
each_cpu=(--filename="${disks[3]}" --bsrange=512-64k --size=1m --offset_increment=1m --iodepth=8
    --numjobs=4 --cpus_allowed=0-3 --cpus_allowed_policy=split)
run_fio --ioengine=libaio "${each_cpu[@]}" --name=interrupts
expect_equal "queue/io_poll" "$(<"/sys/block/${disks[3]##*/}/queue/io_poll")" 1
expect_clean_kernel_log
run_fio --ioengine=io_uring --hipri "${each_cpu[@]}" --offset=4m --name=polled
# Linux 6.12 polls under an RCU lock, and warns with a stack trace if the socket's lock then makes it
# sleep. That happens with other targets too. Polling through /dev/ng* can crash that kernel.
expect_clean_kernel_log_but 'WARNING: .* rcu_note_context_switch|Modules linked in|\]  [? ]*[a-z0-9_.]+\+0x'

step "ext4 round trip with discard"
modprobe -a crc32c_generic ext4
mkdir mnt
mkfs.ext4 -q -b 4096 "${disks[6]}" 48M
mount "${disks[6]}" mnt
cp "$SHARE/kept" "$SHARE/deleted" mnt
umount mnt
mount -o discard "${disks[6]}" mnt
cmp "$SHARE/deleted" mnt/deleted
rm mnt/deleted
sync -f mnt
fstrim mnt
umount mnt
mount "${disks[6]}" mnt
cmp "$SHARE/kept" mnt/kept
umount mnt

step "leave data for the check of the images"
for nsid in "${!disks[@]}"; do write_file_at "${disks[nsid]}" "$PAYLOAD_OFFSET" "$SHARE/payload-$nsid"; done
(($(target_hugepage_kib) > 0)) || fail "the target uses no hugepages, though there are $(hugepage_count)"

step "disconnect, stop and reset"
disconnect
stop_target
expect_clean_kernel_log
"$SETUP" reset
expect_driver nvme {1..6}
expect_equal "the hugepage count" "$(hugepage_count)" 0
expect_file_at "$(local_disk 1)" "$PAYLOAD_OFFSET" "$SHARE/payload-1"
