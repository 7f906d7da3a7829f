#!/bin/bash
# The two published RDMA set-ups, line by line; test_target.py checks the drives' images.
# shellcheck source-path=SCRIPTDIR source=../rdma_target_lib.sh
. "$(dirname "$0")/../rdma_target_lib.sh"

readonly PAYLOAD_OFFSET=$((60 * 1048576 + 4096))
nqn_of() { echo "nqn.2018-09.io.spdk:cnode$1"; }

# Sets $disk.
connect_to() { # NQN
    fabrics connect -n "$1" --nr-io-queues=2
    wait_until "the host sees the disk of $1" find_disk subsysnqn "$1" 1
    disk=$(find_disk subsysnqn "$1" 1)
}

step "four drives, a subsystem each"
HUGEMEM=512 "$SETUP"
start_target -m 0x3
note_idle_buffers
for n in {0..3}; do rpc bdev_nvme_attach_controller -t PCIe -b "Nvme$n" -a "$(drive $((n + 1)))"; done
rpc nvmf_create_transport -t RDMA -n 8192
for n in {1..4}; do
    rpc nvmf_subsystem_create "$(nqn_of "$n")" -s "SPDK00$n" -a -m 8
    rpc nvmf_subsystem_add_ns "$(nqn_of "$n")" "Nvme$((n - 1))n1"
    rpc nvmf_subsystem_add_listener "$(nqn_of "$n")" -t rdma -f ipv4 -s 4420 -a "$address"
done
expect_json "$(fabrics discover -o json)" '[.records[] | select(.subnqn | test("cnode"))] | length == 4'
disks=()
for n in {1..4}; do
    connect_to "$(nqn_of "$n")"
    disks+=("$disk")
    write_file_at "$disk" "$PAYLOAD_OFFSET" "$SHARE/payload-$n"
done
fio_verify 2m "${disks[@]}"
(($(target_hugepage_kib) > 0)) || fail "the target uses no hugepages"
nvme disconnect-all
expect_nothing_held 0
stop_target

step "the null disk"
start_target
rpc nvmf_create_transport -t RDMA
rpc bdev_null_create Nvme0n1 10240 4096
rpc nvmf_subsystem_create "$(nqn_of 1)" -s SPDK001 -a -m 8
rpc nvmf_subsystem_add_ns "$(nqn_of 1)" Nvme0n1
rpc nvmf_subsystem_add_listener "$(nqn_of 1)" -t rdma -f ipv4 -s 4420 -a "$address"
connect_to "$(nqn_of 1)"
expect_equal "the disk's size" "$(blockdev --getsize64 "$disk")" $((10240 * 1048576))
write_file_at "$disk" 0 "$SHARE/payload-1"
expect_zeros_at "$disk" 0 1M
nvme disconnect-all
stop_target
expect_clean_kernel_log
