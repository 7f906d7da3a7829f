/* What the controller core asks of a transport, and the core's own parts. Private to lib/nvme. */
#pragma once

#include "nvme/nvme.h"
#include "spec/log_pages.h"

/* No command moves more, whatever the drive allows. */
#define NVL_NVME_MAX_TRANSFER (256 * KIB)

#define NVL_NVME_ADMIN_ENTRIES 32U
#define NVL_NVME_NEVER UINT64_MAX

struct nvl_nvme_transport {
	/* A fabric's `open` makes and connects the admin queue, and its only reset is to close and open. */
	bool is_fabric;
	uint32_t (*read32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg);
	void (*write32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, uint32_t value);
	int (*open)(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err);
	/* After this the controller cannot reach our memory, whatever state it is in. */
	void (*close)(struct nvl_nvme_ctrlr *ctrlr);
	/* For a controller that ignores its registers. False if there is no such means, or it failed. */
	bool (*hard_reset)(struct nvl_nvme_ctrlr *ctrlr);
	/* Becomes readable when the system wants the device back, or a fabric's admin queue has input. */
	int (*watched_fd)(struct nvl_nvme_ctrlr *ctrlr);

	struct nvl_nvme_queue *(*alloc_queue)(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					      int node);
	/* Empties the queue and makes it known to the controller, which is disabled for the admin queue. */
	int (*connect_queue)(struct nvl_nvme_queue *queue, struct nvl_error *err);
	int (*disconnect_queue)(struct nvl_nvme_queue *queue);
	void (*free_queue)(struct nvl_nvme_queue *queue);
	/* Optional, and on the queue's own thread: it has been connected, and it is being frozen. */
	void (*enter)(struct nvl_nvme_queue *queue);
	void (*leave)(struct nvl_nvme_queue *queue);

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
void nvl_nvme_wake_monitor(struct nvl_nvme_ctrlr *ctrlr);
/* For a fabric whose connection has ended. `reason` is never freed. From any thread. */
void nvl_nvme_report_link_error(struct nvl_nvme_ctrlr *ctrlr, const char *reason);

/* Whether the monitor's attempt to reconnect must end now, for a deadline or for a detach. */
bool nvl_nvme_is_cancelled(struct nvl_nvme_ctrlr *ctrlr);

/* With the monitor's lock. The first two find out whether anything is wrong with a controller, and deal with
 * it; the second returns when it wants its next call. */
void nvl_nvme_examine(struct nvl_nvme_ctrlr *ctrlr);
uint64_t nvl_nvme_examine_remote(struct nvl_nvme_ctrlr *ctrlr);
int nvl_nvme_reset_pcie(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err);
int nvl_nvme_reset_remote(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

/* Steps that those share. */
void nvl_nvme_close(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_freeze(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_thaw(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_give_up(struct nvl_nvme_ctrlr *ctrlr, const char *reason);
/* Returns whether only a reset can help. */
bool nvl_nvme_handle_timeouts(struct nvl_nvme_ctrlr *ctrlr);

static inline void nvl_nvme_visit(struct nvl_nvme_ctrlr *ctrlr, nvl_nvme_queue_fn *fn, void *arg)
{
	ctrlr->monitor.user->visit(ctrlr->monitor.user, fn, arg);
}

/* Asks to be told of one event; and looks for the answer, which sets link.event_arrived. */
void nvl_nvme_request_event(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_poll_admin(struct nvl_nvme_ctrlr *ctrlr);

/* Sets the time of the next Keep Alive; and sends one if that time has come. */
void nvl_nvme_plan_keep_alive(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_keep_alive(struct nvl_nvme_ctrlr *ctrlr);

struct nvl_nvme_command {
	const char *what;
	struct nvl_sqe sqe;
	void *data;
	uint32_t len;
	uint64_t timeout;   /* 0 for the admin timeout */
	struct nvl_cqe cqe; /* the answer */
};

/* Runs a command on a queue that no other thread uses, and waits. A status other than success gives -EIO. */
int nvl_nvme_execute(struct nvl_nvme_queue *queue, struct nvl_nvme_command *command, struct nvl_error *err);

/* The same on the admin queue. The data, if any, is `len` bytes at ctrlr->admin_data. */
int nvl_nvme_admin(struct nvl_nvme_ctrlr *ctrlr, const char *what, struct nvl_sqe sqe, uint32_t len,
		   uint32_t *result, struct nvl_error *err);

int nvl_nvme_read_log(struct nvl_nvme_ctrlr *ctrlr, enum nvl_log_page page, uint64_t offset, uint32_t len,
		      struct nvl_error *err);

int nvl_nvme_identify(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *out, struct nvl_error *err);
/* Gives -ESTALE unless this is the drive of ctrlr->id, and can do all that it could. A remote controller's
 * namespaces may differ, and are brought up to date. */
int nvl_nvme_check_identity(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

bool nvl_nvme_queue_init(struct nvl_nvme_queue *queue, int node);
void nvl_nvme_queue_destroy(struct nvl_nvme_queue *queue);

/* For a transport that learns of a completion outside `reap`. */
void nvl_nvme_queue_complete(struct nvl_nvme_queue *queue, const struct nvl_cqe *cqe, uint64_t now);

/* A frozen queue leaves the device alone. It thaws once the controller has forgotten its commands, and issues
 * them again; or it fails, once the controller is closed. */
nvl_nvme_queue_fn nvl_nvme_queue_freeze, nvl_nvme_queue_thaw, nvl_nvme_queue_fail;
