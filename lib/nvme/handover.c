#include "nvme/handover.h"

#include "nvme/head.h"
#include "nvme/pcie.h"
#include "util/clock.h"

static struct nvl_pci_device *device_of(const struct nvl_nvme_ctrlr *ctrlr)
{
	return &nvl_container_of(ctrlr, struct nvl_pcie_ctrlr, base)->device;
}

bool nvl_nvme_poll_flush(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *ns, uint64_t epoch)
{
	if (nvl_load(ns->cache.flushed) >= epoch)
		return true;
	nvl_store(ctrlr->wants_flush, true);
	nvl_nvme_wake_monitor(ctrlr);
	return false;
}

/* The queues are frozen, and the monitor leaves the drive alone from here on. */
static int release_drive(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	if (pthread_mutex_trylock(&ctrlr->monitor.lock))
		return nvl_fail(err, EINPROGRESS, "it is busy with a reset or an admin command");
	if (ctrlr->is_open && !ctrlr->is_released) {
		nvl_nvme_freeze(ctrlr, NVL_NVME_NEVER);
		nvl_pci_allow_dma(device_of(ctrlr), false);
		nvl_pci_set_mapped(device_of(ctrlr), false);
	}
	ctrlr->is_released = true;
	pthread_mutex_unlock(&ctrlr->monitor.lock);
	return 0;
}

int nvl_nvme_release(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	if (!*ctrlr->subnqn && !nvl_nvme_is_head(ctrlr))
		return release_drive(ctrlr, err);
	if (nvl_nvme_is_head(ctrlr) && nvl_nvme_head_of(ctrlr)->first_fence > nvl_clock_now())
		return nvl_fail(err, EINPROGRESS, "writes that it was sent on a lost path can still land");
	return 0;
}

void nvl_nvme_take_back(struct nvl_nvme_ctrlr *ctrlr)
{
	if (!ctrlr->is_released)
		return;
	pthread_mutex_lock(&ctrlr->monitor.lock);
	if (ctrlr->is_open)
		nvl_pci_set_mapped(device_of(ctrlr), true);
	ctrlr->needs_reset = ctrlr->is_open;
	ctrlr->is_released = false;
	pthread_mutex_unlock(&ctrlr->monitor.lock);
	nvl_nvme_wake_monitor(ctrlr);
}

/* The last close of a VFIO device resets it, which takes 0.1 s or more. So the new program does that, after
 * the pause. */
void nvl_nvme_save(const struct nvl_nvme_ctrlr *ctrlr, struct nvl_writer *writer)
{
	const struct nvl_nvme_head *head = nvl_nvme_is_head(ctrlr) ? nvl_nvme_head_of(ctrlr) : NULL;

	nvl_save_uint(writer, "resets", head ? nvl_load(head->past_resets) : nvl_load(ctrlr->resets));
	nvl_save_uint(writer, "aborts", head ? nvl_load(head->past_aborts) : nvl_load(ctrlr->aborts));
	if (ctrlr->is_released && ctrlr->is_open && !device_of(ctrlr)->is_physical)
		nvl_save_fd(writer, "vfio_device", device_of(ctrlr)->fd);
}

void nvl_nvme_restore(struct nvl_nvme_ctrlr *ctrlr, struct nvl_reader saved)
{
	struct nvl_nvme_head *head = nvl_nvme_is_head(ctrlr) ? nvl_nvme_head_of(ctrlr) : NULL;

	if (!saved.member)
		return;
	nvl_store(*(head ? &head->past_resets : &ctrlr->resets), nvl_saved_uint(saved, "resets", INT64_MAX));
	nvl_store(*(head ? &head->past_aborts : &ctrlr->aborts), nvl_saved_uint(saved, "aborts", INT64_MAX));
}

bool nvl_nvme_is_preferred_path(const struct nvl_nvme_ctrlr *path, const struct nvl_nvme_ns *ns)
{
	return nvl_load(ns->steering.preferred) == path->path->number;
}
