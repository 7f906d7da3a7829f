#!/bin/bash
# What the loopback tests cannot have: hugepages, a drive's mappings of buffers that come and go, and cgroup v2.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

descriptors() { find "/proc/$target_pid/fd" -mindepth 1 -not -lname 'socket:*' | wc -l; }
hugepages_are_below() { (($(target_hugepage_kib) < $1 * 1024)); } # MIB
attach() { rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)" >/dev/null; }

# A delay keeps 24 MiB of writes in buffers at once, and the drive then reads them from there.
serve_slowly() {
    attach
    rpc bdev_delay_create -b Nvme0n1 -d Slow -r 0 -t 0 -w 1500000 -n 1500000 >/dev/null
}

write_a_burst() {
    random_file data 24M
    dd if=data of="$(remote_disk 1)" bs=24M oflag=direct status=none
}

step "buffers in hugepages take no descriptors, and go back"
HUGEMEM=96 "$SETUP"
start_target
serve_slowly
export_bdevs Slow
connect --reconnect-delay=1
before=$(descriptors)
write_a_burst
not hugepages_are_below 24 || fail "the burst took only $(target_hugepage_kib) KiB of hugepages"
expect_equal "the number of descriptors" "$(descriptors)" "$before"
wait_until "the pool has shrunk" hugepages_are_below 21
expect_file_at "$(remote_disk 1)" 0 data

step "a drive that is attached again reaches pages that come and go"
rpc nvmf_subsystem_remove_ns "$NQN" 1
wait_until "the namespace is gone" not has_namespace 1
rpc bdev_delay_delete Slow
rpc bdev_nvme_detach_controller Nvme0
serve_slowly
rpc nvmf_subsystem_add_ns "$NQN" Slow -n 1 >/dev/null
forget_kernel_log
for _ in 1 2; do
    write_a_burst
    wait_until "the pool has shrunk" hugepages_are_below 21
    expect_file_at "$(remote_disk 1)" 0 data
done
expect_clean_kernel_log
[[ $(<"$TARGET_LOG") != *DPDK* ]] || fail "DPDK has complained"
disconnect
stop_target

step "--huge-dir keeps few descriptors, and leaves no file"
mkdir huge
mount -t hugetlbfs none huge
start_target --huge-dir "$PWD/huge" -s 48
(($(descriptors) < 24)) || fail "the target has $(descriptors) descriptors"
not hugepages_are_below 48 || fail "-s took only $(target_hugepage_kib) KiB"
expect_equal "the list of files" "$(ls huge)" ""

step "an upgrade keeps a RAM disk in hugepages, even if those for -s have gone"
rpc bdev_malloc_create -b Ram0 8 4096
export_bdevs Ram0
connect --keep-alive-tmo=120
random_file data 1M
write_file_at "$(remote_disk 1)" 0 data
echo 12 >/proc/sys/vm/nr_hugepages
expect_match "$(rpc framework_upgrade)" '"closed_count": 0'
expect_match "$(<"$TARGET_LOG")" 'hugepages for --mem-size or --huge-dir are no longer there'
not hugepages_are_below 8 || fail "the RAM disk is not in hugepages"
expect_file_at "$(remote_disk 1)" 0 data
disconnect
stop_target

step "with physical addresses, an upgrade gets all the hugepages back"
pages_are_free() { (($(awk '$1 == "HugePages_Free:" { print $2 }' /proc/meminfo) == $(hugepage_count))); }
wait_until "the kernel has freed the hugepages" pages_are_free
echo 24 >/proc/sys/vm/nr_hugepages # just enough for one reactor
start_target --iova-mode pa
rpc framework_upgrade >/dev/null
[[ $(<"$TARGET_LOG") != *'the memory limit leaves'* ]] || fail "the target plans with too little memory"
stop_target

step "a cgroup that allows no hugepages and little memory"
mkdir cgroup
mount -t cgroup2 none cgroup
echo +memory +hugetlb >cgroup/cgroup.subtree_control
mkdir -p cgroup/outer/inner
echo 0 >cgroup/outer/hugetlb.2MB.max
echo 200M >cgroup/outer/memory.max
echo $$ >cgroup/outer/inner/cgroup.procs
start_target
expect_refusal "the cgroup's memory limit is 200 MiB" rpc bdev_malloc_create 180 4096
rpc bdev_malloc_create 8 4096
expect_equal "HugetlbPages" "$(target_hugepage_kib)" 0
stop_target
