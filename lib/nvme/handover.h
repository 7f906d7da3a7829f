/* A controller in an upgrade. The new program attaches it anew, so it must be left with nothing to remember:
 * no write that only its cache has, and no way to reach the old program's memory. */
#pragma once

#include "handover/record.h"
#include "nvme/nvme.h"

/* Has the monitor flush the controller, unless the namespace's writes up to `epoch` are durable already.
 * Returns whether they are, or have been reported as lost. Call it repeatedly. */
bool nvl_nvme_poll_flush(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *ns, uint64_t epoch);

/* The controller must have no I/O. A PCIe drive loses its access to memory. It fails with EINPROGRESS if it
 * may succeed later. Resuming resets such a drive in the background, and does nothing to other controllers.
 */
int nvl_nvme_release(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);
void nvl_nvme_take_back(struct nvl_nvme_ctrlr *ctrlr);

/* Adds the counters, and a drive's descriptor, to the open object. */
void nvl_nvme_save(const struct nvl_nvme_ctrlr *ctrlr, struct nvl_writer *writer);
/* For a controller or path whose monitor has not started, or for a head whose monitor's lock is held. */
void nvl_nvme_restore(struct nvl_nvme_ctrlr *ctrlr, struct nvl_reader saved);

/* The host that a controller without a hostnqn connects as. Its target may have been told to admit only that
 * one. Restoring comes before any controller is attached. */
void nvl_nvme_save_default_host(struct nvl_writer *writer);
void nvl_nvme_restore_default_host(struct nvl_reader saved);

bool nvl_nvme_is_preferred_path(const struct nvl_nvme_ctrlr *path, const struct nvl_nvme_ns *ns);
