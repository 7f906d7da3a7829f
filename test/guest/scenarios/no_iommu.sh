#!/bin/bash
# A machine without an IOMMU, whose first drive has namespaces with protection information: 2 and 3 can be
# served, with a 16-bit and a 64-bit guard, and 4 cannot. Linux's own driver checks what nvlane has written.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

attach() { rpc bdev_nvme_attach_controller -b "$1" -t pcie -a "$(drive "$2")"; } # NAME NUMBER
has_failed() { [[ $(rpc bdev_nvme_get_controllers -n "$1") == *'"failed"'* ]]; } # NAME
kernel_disk() { wait_until "Linux has namespace $1" find_disk serial nvme0 "$1"; find_disk serial nvme0 "$1"; } # NSID
may_do_dma() { (($(od -An -tu1 -j4 -N1 "/sys/bus/pci/devices/$(drive "$1")/config") & 4)); } # NUMBER
status_kib() { awk -v key="$1:" '$1 == key { print $2 }' "/proc/$target_pid/status"; } # KEY
nvme_perf() { "$NVL_BUILD/bin/nvme_perf" --json --iova-mode pa "$@"; }

step "Linux writes, with protection information of its own"
modprobe nvme
random_file before 256K
random_file after 256K
for nsid in 2 3; do write_file_at "$(kernel_disk "$nsid")" 30M before; done
nvme get-log "$(kernel_disk 1)" --log-id 3 --log-len 512 --raw-binary >firmware-log

step "the drives are taken only on request"
HUGEMEM=16 expect_refusal 'not behind an IOMMU.*intel_iommu=on.*DRIVER_OVERRIDE' "$SETUP"
expect_driver nvme 1 2
HUGEMEM=32 PCI_ALLOWED=none "$SETUP"
expect_equal "the hugepage count" "$(hugepage_count)" 16
HUGEMEM=256 DRIVER_OVERRIDE=uio_pci_generic "$SETUP"
expect_driver uio_pci_generic 1 2
start_target
expect_refusal 'needs --iova-mode pa' attach Nvme0 1
stop_target

step "verified I/O"
start_target -m 0x3 --iova-mode pa
expect_equal "the list of disks" "$(attach Nvme0 1)" "Nvme0n1 Nvme0n2 Nvme0n3"
attach Nvme1 2
expect_match "$(<"$TARGET_LOG")" 'nothing keeps it from' '8086:5845, which needs: no Write Zeroes'
export_bdevs Nvme0n1 Nvme0n2 Nvme0n3 Nvme1n1
connect --reconnect-delay=1
for nsid in 1 2 3 4; do disks[nsid]=$(remote_disk "$nsid"); done
fio_verify 1m "${disks[@]:1:3}"
(($(status_kib VmPin) >= $(status_kib HugetlbPages) && $(status_kib VmPin) > 0)) || fail "some hugepages are not pinned"
for nsid in 2 3 4; do
    ((nsid == 4)) || expect_file_at "${disks[nsid]}" 30M before
    write_file_at "${disks[nsid]}" 31M after
    write_file_at "${disks[nsid]}" 32M after
    blkdiscard --force --zeroout --offset 32M --length 256K "${disks[nsid]}" 2>/dev/null
    expect_zeros_at "${disks[nsid]}" 32M 256K
done

step "maintenance under the host"
rpc_process bdev_nvme_get_log_page Nvme0 3 --raw-binary | cmp - firmware-log
expect_refusal "bdev 'Nvme0n2' is used by" rpc bdev_nvme_format Nvme0 2 --lbaf 0
advice=$(grep -m1 -o 'namespace 4 is left out: .* 64 bytes of metadata .*' "$TARGET_LOG")
rpc bdev_nvme_format Nvme0 4 --lbaf "${advice##* }"
rpc nvmf_subsystem_add_ns "$NQN" Nvme0n4 >/dev/null
rpc bdev_nvme_reset_controller Nvme0
write_file_at "$(remote_disk 5)" 31M after

step "nobody else gets a drive that is attached"
expect_refusal 'already attached' nvme_perf --identify -r "trtype:PCIe traddr:$(drive 1)"
PCI_ALLOWED=$(drive 1) expect_refusal "not reset: .*process $target_pid" "$SETUP" reset
may_do_dma 1 || fail "the drive has lost its DMA"

step "the removal of a drive ends only that drive"
qmp device_del '{"id": "nvme1"}'
wait_until "Nvme1 has failed" has_failed Nvme1
expect_file_at "${disks[2]}" 31M after
disconnect

step "a crash ends the drive's DMA"
kill -KILL "$target_pid"
wait "$target_pid" || :
! may_do_dma 1 || fail "the drive can still write to memory"

step "buffers that lie in two hugepages"
expect_json "$(nvme_perf -q 16 -o 384k -w randrw -M 50 -d 48 --verify -r "trtype:PCIe traddr:$(drive 1) ns:1")" \
    '.ios == 48 and .verified > 0 and .errors == 0'

step "Linux reads, and checks the protection information"
"$SETUP" reset
forget_kernel_log
for nsid in 2 3 4; do expect_file_at "$(kernel_disk "$nsid")" 31M after; done
for nsid in 2 3; do
    disk=$(kernel_disk "$nsid")
    expect_equal "read_verify of $disk" "$(<"/sys/block/${disk##*/}/integrity/read_verify")" 1
    expect_zeros_at "$disk" 32M 256K
done
expect_clean_kernel_log
