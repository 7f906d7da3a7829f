/* A PCI device that is behind no IOMMU, owned through uio_pci_generic. Private to lib/env. */
#pragma once

#include "env/pci.h"

#define NVL_UIO_DRIVER "uio_pci_generic"

/* `device` has its address. */
int nvl_uio_open(struct nvl_pci_device *device, struct nvl_error *err);
void nvl_uio_close(struct nvl_pci_device *device);
bool nvl_uio_is_bound(const struct nvl_pci_device *device);
bool nvl_uio_reset(const struct nvl_pci_device *device);
