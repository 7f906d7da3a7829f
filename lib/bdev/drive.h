/* An attached NVMe drive. Each of its namespaces is a bdev. */
#pragma once

#include "bdev/bdev.h"
#include "nvme/nvme.h"

struct nvl_drive_opts {
	char name[NVL_BDEV_NAME_SIZE - 16];
	char trtype[16], traddr[256];
	uint32_t num_io_queues;
	bool avoid_write_zeroes;
};
extern const struct nvl_param nvl_drive_params[];

/* One I/O queue and the reactor that runs it. */
struct nvl_drive_lane {
	struct nvl_nvme_queue *queue;
	struct nvl_reactor *reactor;
	struct nvl_poller poller;
	struct nvl_task doorbell;
} NVL_OWN_LINE;

struct nvl_drive {
	struct nvl_drive_opts opts;
	struct nvl_nvme_ctrlr *ctrlr;
	struct nvl_reactors *reactors;
	struct nvl_list link;
	struct nvl_drive_lane lane[NVL_MAX_REACTORS];
};

/* `opts->traddr` is a PCI address as sysfs writes it. */
int nvl_drive_attach(const struct nvl_drive_opts *opts, const struct nvl_nvme_opts *nvme_opts,
		     struct nvl_reactors *reactors, struct nvl_drive **out, struct nvl_error *err);

/* Its bdevs must be gone. */
void nvl_drive_detach(struct nvl_drive *drive);

int nvl_drive_create_bdev(struct nvl_drive *drive, struct nvl_nvme_ns *ns, struct nvl_bdev **out,
			  struct nvl_error *err);

/* NULL for a bdev of another kind. */
struct nvl_drive *nvl_drive_of(const struct nvl_bdev *bdev);
struct nvl_nvme_ns *nvl_drive_ns_of(const struct nvl_bdev *bdev);
