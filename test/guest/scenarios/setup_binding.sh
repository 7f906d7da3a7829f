#!/bin/bash
# setup.sh's settings, hugepages and reset, on two NUMA nodes. Drive 3 shares its IOMMU group.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

pages_by_node() { cat /sys/devices/system/node/node[01]/hugepages/hugepages-2048kB/nr_hugepages | xargs; }

modprobe nvme
for number in 1 2 3; do local_disk "$number" >/dev/null; done
echo 6 >/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages

step "bad settings change nothing"
HUGEMEM=2G expect_refusal "HUGEMEM is '2G'" "$SETUP"
PCI_ALLOWED=nvme0 expect_refusal "PCI_ALLOWED holds 'nvme0'" "$SETUP"
PCI_BLOCKED=7f:00.0 expect_refusal 'PCI_BLOCKED names 0000:7f:00.0' "$SETUP"
TARGET_USER=no-such-user expect_refusal "TARGET_USER is 'no-such-user'" "$SETUP"
expect_refusal "unknown command 'bind'" "$SETUP" bind
expect_refusal 'needs root' setpriv --reuid=nobody bash -s config <"$SETUP"
expect_driver nvme 1 2 3
expect_equal "the hugepages by node" "$(pages_by_node)" "0 6"

step "PCI_ALLOWED, PCI_BLOCKED, TARGET_USER and NRHUGE"
NRHUGE=26 PCI_ALLOWED="01:00.0, $(drive 2)" PCI_BLOCKED=$(drive 2) TARGET_USER=nobody "$SETUP"
expect_driver vfio-pci 1
expect_driver nvme 2 3
expect_equal "the owner of the VFIO node" "$(stat -c %U "$(vfio_node 1)")" nobody
expect_equal "the hugepages by node" "$(pages_by_node)" "10 16"

step "more hugepages than there is memory, and a shared IOMMU group"
HUGEMEM=32768 expect_refusal "$(drive 3): skipped: .*IOMMU group .*0000:03:00.1 \(virtio-pci\)" "$SETUP"
expect_match "$refusal" '32768 MiB would leave .* too little' "$(drive 1): already bound"
expect_driver vfio-pci 1 2
expect_driver nvme 3
reserved=$(hugepage_count)
((reserved > 256)) || fail "only $reserved hugepages were reserved"
available_mib=$(awk '$1 == "MemAvailable:" { print int($2 / 1024) }' /proc/meminfo)
((available_mib > 600)) || fail "only $available_mib MiB are left"

step "reset while a process holds a drive"
exec 3<"$(vfio_node 1)"
sleep 600 &
holder=$!
exec 3<&-
expect_refusal "$(drive 1): not reset: .*process $holder" "$SETUP" reset
expect_driver vfio-pci 1
expect_driver nvme 2
expect_equal "the hugepage count" "$(hugepage_count)" "$reserved"

step "reset"
kill "$holder"
wait "$holder" || :
"$SETUP" reset
expect_driver nvme 1 2 3
local_disk 1 >/dev/null
expect_equal "the hugepages by node" "$(pages_by_node)" "0 6"
