/* The I/O commands that the monitor sends itself: probes of unreachable namespaces, the reads that verify a
 * cache, and the flushes that empty the journals. The monitor never waits for them, so one stuck namespace
 * delays no other. Private to lib/nvme. */
#pragma once

#include "nvme/transport.h"

/* Takes the results of finished checks, and begins those that are due. Returns the time at which it must be
 * called again. The caller holds the monitor's lock. */
uint64_t nvl_nvme_run_checks(struct nvl_nvme_ctrlr *ctrlr);

/* The controller must be closed. */
void nvl_nvme_free_checks(struct nvl_nvme_ctrlr *ctrlr);
