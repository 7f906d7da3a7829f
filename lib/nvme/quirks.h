/* The ways in which known drives depart from the specification. */
#pragma once

#include "nvme/nvme.h"

enum nvl_nvme_quirk {
	/* Write Zeroes can hang the drive, or leave other data than zeros. */
	NVL_QUIRK_NO_WRITE_ZEROES = 1 << 0,
	/* The drive can hang if its registers are read soon after it has been disabled. */
	NVL_QUIRK_PAUSE_AFTER_DISABLE = 1 << 1,
	/* It is not ready for a while after a PCI function reset, which VFIO does when it opens a drive. */
	NVL_QUIRK_PAUSE_AFTER_PCI_RESET = 1 << 2,
	/* A command that crosses a stripe is slow, and the drive does not say so in NOIOB. */
	NVL_QUIRK_STRIPES = 1 << 3,
	/* It claims version 1.3, but may never answer a request for a namespace's identifiers. */
	NVL_QUIRK_NO_DESCRIPTORS = 1 << 4,
	/* It takes a queue without a priority for an urgent one, and can then starve the admin queue. */
	NVL_QUIRK_MEDIUM_PRIORITY = 1 << 5,
};

/* Looks a PCI ID up, sets ctrlr->quirks, and logs them. */
void nvl_nvme_find_quirks(struct nvl_nvme_ctrlr *ctrlr, uint16_t vendor, uint16_t device);
