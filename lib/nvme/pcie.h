/* The PCIe transport, apart from how its device was opened. */
#pragma once

#include "env/pci.h"
#include "nvme/transport.h"

struct nvl_pcie_ctrlr {
	struct nvl_nvme_ctrlr base; /* first, because the core frees it */
	struct nvl_pci_device device;
};

extern const struct nvl_nvme_transport nvl_pcie_transport;
