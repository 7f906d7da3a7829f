#!/bin/bash
# Without an IOMMU setup.sh leaves the drive alone and says how to turn one on.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

modprobe nvme
wait_until "the drive has a block device" find_disk serial plain 1
HUGEMEM=16 expect_refusal 'not behind an IOMMU.*intel_iommu=on' "$SETUP"
find_disk serial plain 1 >/dev/null || fail "the drive was taken from the kernel"

step "hugepages alone"
HUGEMEM=32 PCI_ALLOWED=none "$SETUP"
expect_equal "the hugepage count" "$(hugepage_count)" 16
