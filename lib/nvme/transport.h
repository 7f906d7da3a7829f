/* What the controller core asks of a transport, and the core's own parts. Private to lib/nvme. */
#pragma once

#include "nvme/nvme.h"

/* No command moves more, whatever the drive allows. */
#define NVL_NVME_MAX_TRANSFER (256 * KIB)

struct nvl_nvme_transport {
	uint32_t (*read32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg);
	void (*write32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, uint32_t value);
	int (*open)(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err);
	/* After this the controller cannot reach our memory, whatever state it is in. */
	void (*close)(struct nvl_nvme_ctrlr *ctrlr);
	/* For a controller that ignores its registers. False if there is no such means, or it failed. */
	bool (*hard_reset)(struct nvl_nvme_ctrlr *ctrlr);
	/* Becomes readable when the system wants the device back. */
	int (*release_fd)(struct nvl_nvme_ctrlr *ctrlr);

	struct nvl_nvme_queue *(*alloc_queue)(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					      int node);
	/* Empties the queue and makes it known to the controller, which is disabled for the admin queue. */
	int (*connect_queue)(struct nvl_nvme_queue *queue, struct nvl_error *err);
	int (*disconnect_queue)(struct nvl_nvme_queue *queue);
	void (*free_queue)(struct nvl_nvme_queue *queue);

	/* Fills in the data pointer. The command's ID is below the queue's number of entries. */
	void (*submit)(struct nvl_nvme_queue *queue, const struct nvl_sqe *sqe, void *data, uint32_t len);
	void (*ring)(struct nvl_nvme_queue *queue);
	unsigned (*reap)(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room);
};

/* What a removed device's registers read as. */
#define NVL_NVME_GONE UINT32_MAX

static inline uint32_t nvl_nvme_read_status(struct nvl_nvme_ctrlr *ctrlr)
{
	return ctrlr->transport->read32(ctrlr, NVL_REG_CSTS);
}

/* Brings up an open controller whose options are set. Closes and frees it on failure. */
int nvl_nvme_start(struct nvl_nvme_ctrlr *ctrlr, unsigned queues, const int *nodes, struct nvl_error *err);

/* Brings it up again, with the queues that it has, emptied. They must be frozen for these two. */
int nvl_nvme_restart(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);
/* Has the drive write its cache out, and returns whether it did. */
bool nvl_nvme_shut_down(struct nvl_nvme_ctrlr *ctrlr);

/* From any thread; it never blocks. */
void nvl_nvme_wake_keeper(struct nvl_nvme_ctrlr *ctrlr);
/* Finds out whether anything is wrong with the controller, and deals with it. With the keeper's lock. */
void nvl_nvme_examine(struct nvl_nvme_ctrlr *ctrlr);

/* Runs one admin command. Its data, if any, is `len` bytes at ctrlr->admin_data. A status other than success
 * gives -EIO, and no answer -ETIMEDOUT. */
int nvl_nvme_admin(struct nvl_nvme_ctrlr *ctrlr, const char *what, struct nvl_sqe sqe, uint32_t len,
		   uint32_t *result, struct nvl_error *err);

int nvl_nvme_identify(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *out, struct nvl_error *err);
/* Gives -ESTALE unless this is the drive of ctrlr->id, and can do all that it could. */
int nvl_nvme_check_identity(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

bool nvl_nvme_queue_init(struct nvl_nvme_queue *queue, int node);
void nvl_nvme_queue_destroy(struct nvl_nvme_queue *queue);

/* A frozen queue leaves the device alone. It thaws once the controller has forgotten its commands, and issues
 * them again; or it fails, once the controller is closed. */
nvl_nvme_queue_fn nvl_nvme_queue_freeze, nvl_nvme_queue_thaw, nvl_nvme_queue_fail;
