/* Commands that an admin has put together. These functions block, and need the monitor to run. */
#pragma once

#include "nvme/nvme.h"

struct nvl_nvme_raw {
	bool is_io;
	struct nvl_sqe sqe; /* the driver replaces its command ID and its pointers */
	void *data;	    /* any memory; it is copied to the controller, and back */
	uint32_t len;
	uint64_t timeout;   /* 0 for 60 s, or 10 minutes for a Format or Namespace Management */
	struct nvl_cqe cqe; /* the answer */
};

/* What a command may do to namespaces. */
enum nvl_nvme_harm {
	NVL_NVME_HARMLESS,
	NVL_NVME_NEEDS_RESCAN, /* it is harmless too, but may add a namespace or change the firmware */
	NVL_NVME_HARMS_NS,     /* it may destroy or reshape the one that it names */
	NVL_NVME_HARMS_ALL,
};

/* Fails for a command that may never be sent. One that is unknown counts as harming all namespaces. */
int nvl_nvme_judge_raw(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_raw *raw, enum nvl_nvme_harm *harm,
		       struct nvl_error *err);

/* Sends the command at most once. Returns 0 if the controller has answered, with whatever status. If a reset
 * comes first, the result is -ECONNRESET. After the timeout this function itself resets the controller, and
 * gives -ETIMEDOUT. A controller has one such command at a time, and the monitor goes on working meanwhile.
 */
int nvl_nvme_send_raw(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_raw *raw, struct nvl_error *err);

/* Identifies the namespaces again. The second then calls the user's `namespaces_changed` without delay. */
void nvl_nvme_rescan(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_report_changes(struct nvl_nvme_ctrlr *ctrlr);

static inline uint16_t nvl_nvme_raw_status(const struct nvl_nvme_raw *raw)
{
	return raw->cqe.status >> 1 & NVL_SC_MASK;
}

/* Downloads an image and commits it, to be activated at the next reset. `*needs` is NULL if a reset of the
 * controller will do, and otherwise names the reset that the controller has asked for. */
int nvl_nvme_commit_firmware(struct nvl_nvme_ctrlr *ctrlr, const void *image, size_t size, const char **needs,
			     struct nvl_error *err);
