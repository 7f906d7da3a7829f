/* What the controller core asks of a transport, and the core's own parts. Private to lib/nvme. */
#pragma once

#include "nvme/nvme.h"

/* No command moves more, whatever the drive allows. */
#define NVL_NVME_MAX_TRANSFER (256 * KIB)

struct nvl_nvme_transport {
	uint32_t (*read32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg);
	void (*write32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, uint32_t value);
	void (*close)(struct nvl_nvme_ctrlr *ctrlr);

	struct nvl_nvme_queue *(*alloc_queue)(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					      int node);
	/* Empties the queue and makes it known to the controller, which is disabled for the admin queue. */
	int (*connect_queue)(struct nvl_nvme_queue *queue, struct nvl_error *err);
	void (*disconnect_queue)(struct nvl_nvme_queue *queue);
	void (*free_queue)(struct nvl_nvme_queue *queue);

	/* Fills in the data pointer. The command's ID is below the queue's number of entries. */
	void (*submit)(struct nvl_nvme_queue *queue, const struct nvl_sqe *sqe, void *data, uint32_t len);
	void (*ring)(struct nvl_nvme_queue *queue);
	unsigned (*reap)(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room);
};

/* Brings up a controller whose transport, address, node and options are set. Closes it on failure. */
int nvl_nvme_start(struct nvl_nvme_ctrlr *ctrlr, unsigned queues, const int *nodes, struct nvl_error *err);

/* Runs one admin command. Its data, if any, is `len` bytes at ctrlr->admin_data. A status other than success
 * gives -EIO, and no answer -ETIMEDOUT. */
int nvl_nvme_admin(struct nvl_nvme_ctrlr *ctrlr, const char *what, struct nvl_sqe sqe, uint32_t len,
		   uint32_t *result, struct nvl_error *err);

int nvl_nvme_identify(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

bool nvl_nvme_queue_init(struct nvl_nvme_queue *queue, int node);
void nvl_nvme_queue_destroy(struct nvl_nvme_queue *queue);
