/* What the controller core asks of a transport, and the core's own parts. Private to lib/nvme. */
#pragma once

#include "nvme/nvme.h"
#include "nvme/quirks.h"
#include "nvme/raw.h"
#include "spec/log_pages.h"

/* The largest transfer of one command, even if the controller allows more. */
#define NVL_NVME_MAX_TRANSFER (256 * KIB)

#define NVL_NVME_ADMIN_ENTRIES 32U
#define NVL_NVME_NEVER UINT64_MAX

struct nvl_nvme_transport {
	/* For a fabric, `open` also connects the admin queue, and the only way to reset is to close and open
	 * again. */
	bool is_fabric;
	uint32_t (*read32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg);
	void (*write32)(struct nvl_nvme_ctrlr *ctrlr, enum nvl_register reg, uint32_t value);
	int (*open)(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err);
	/* After this the controller cannot reach our memory, whatever state it is in. */
	void (*close)(struct nvl_nvme_ctrlr *ctrlr);
	/* Resets a controller that ignores its registers. Returns false if that is unsupported or fails. */
	bool (*hard_reset)(struct nvl_nvme_ctrlr *ctrlr);
	/* Returns a descriptor that becomes readable when the kernel wants a PCIe device back, or when a
	 * fabric's admin queue has input. */
	int (*watched_fd)(struct nvl_nvme_ctrlr *ctrlr);

	struct nvl_nvme_queue *(*alloc_queue)(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					      int node);
	/* Empties the queue and makes it known to the controller. For the admin queue, this is called while
	 * the controller is disabled. */
	int (*connect_queue)(struct nvl_nvme_queue *queue, struct nvl_error *err);
	int (*disconnect_queue)(struct nvl_nvme_queue *queue);
	void (*free_queue)(struct nvl_nvme_queue *queue);
	/* Optional. Called on the queue's own thread when the connected queue is thawed. */
	void (*enter)(struct nvl_nvme_queue *queue);
	/* Optional. Called on the queue's own thread when the queue is frozen. */
	void (*leave)(struct nvl_nvme_queue *queue);

	/* Fills in the data pointer. The command's ID is below the queue's number of entries. */
	void (*submit)(struct nvl_nvme_queue *queue, const struct nvl_sqe *sqe, void *data, uint32_t len);
	void (*ring)(struct nvl_nvme_queue *queue);
	unsigned (*reap)(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room);
	/* Optional, and only for the admin queue. Any thread may call it. Finds the completion of `cid` among
	 * those that have not been reaped, or that the latest call of `reap` has returned. */
	bool (*peek)(struct nvl_nvme_queue *queue, uint16_t cid, struct nvl_cqe *cqe);
};

/* What a removed device's registers read as. */
#define NVL_NVME_GONE UINT32_MAX

static inline uint32_t nvl_nvme_read_status(struct nvl_nvme_ctrlr *ctrlr)
{
	return ctrlr->transport->read32(ctrlr, NVL_REG_CSTS);
}

/* Waits without touching the controller, if it has this quirk. */
void nvl_nvme_pause_for(struct nvl_nvme_ctrlr *ctrlr, enum nvl_nvme_quirk quirk);

/* Sets up its locks and lists. */
void nvl_nvme_init(struct nvl_nvme_ctrlr *ctrlr);
/* Brings up an open controller whose options are set. Closes and frees it on failure. */
int nvl_nvme_start(struct nvl_nvme_ctrlr *ctrlr, unsigned queues, const int *nodes, struct nvl_error *err);

/* Brings the controller up again, and reconnects its existing queues. The queues must be frozen. */
int nvl_nvme_restart(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);
/* Asks the controller to shut down, which writes its cache out. Returns whether it did. The queues must be
 * frozen. */
bool nvl_nvme_shut_down(struct nvl_nvme_ctrlr *ctrlr);

/* Any thread may call this. It never blocks. */
void nvl_nvme_wake_monitor(struct nvl_nvme_ctrlr *ctrlr);
/* Records that a connection to a remote controller has failed, and wakes the monitor. Only the first reason
 * is kept, and it must be a static string. Any thread may call this. */
void nvl_nvme_report_link_error(struct nvl_nvme_ctrlr *ctrlr, const char *reason);

/* Returns whether the monitor must abandon its attempt to reconnect, because the attempt's deadline has
 * passed or the controller is being detached. */
bool nvl_nvme_is_cancelled(struct nvl_nvme_ctrlr *ctrlr);

/* One round of the monitor, which holds its lock. Returns the time at which it must be called again. */
uint64_t nvl_nvme_tend(struct nvl_nvme_ctrlr *ctrlr);

/* Checks a PCIe drive for removal, a fatal status and timeouts, and recovers. Returns the time at which it
 * must be called again. This function and the next three need the monitor's lock. */
uint64_t nvl_nvme_examine(struct nvl_nvme_ctrlr *ctrlr);
/* Does the same for a remote controller. */
uint64_t nvl_nvme_examine_remote(struct nvl_nvme_ctrlr *ctrlr);
int nvl_nvme_reset_pcie(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err);
int nvl_nvme_reset_remote(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

/* Steps of recovery that PCIe drives and remote controllers share. */
void nvl_nvme_close(struct nvl_nvme_ctrlr *ctrlr);
/* I/O then waits for the reset, until `fails_io_at`. */
void nvl_nvme_freeze(struct nvl_nvme_ctrlr *ctrlr, uint64_t fails_io_at);
void nvl_nvme_thaw(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_give_up(struct nvl_nvme_ctrlr *ctrlr, const char *reason);
/* Logs or aborts overdue commands, as the options say, and watches for silence. Returns whether the
 * controller must be reset. */
bool nvl_nvme_handle_timeouts(struct nvl_nvme_ctrlr *ctrlr);
/* Its second half. */
bool nvl_nvme_handle_silence(struct nvl_nvme_ctrlr *ctrlr);

/* If more commands than this are overdue, the controller is reset instead of aborting each one. */
#define NVL_NVME_ABORTS_MAX 32U

/* The commands to abort. Several queues' threads may add to them at once. */
struct nvl_nvme_overdue {
	unsigned count;
	uint32_t commands[NVL_NVME_ABORTS_MAX]; /* in the format of Abort's CDW10 */
};

void nvl_nvme_add_overdue(struct nvl_nvme_overdue *overdue, const struct nvl_nvme_queue *queue,
			  struct nvl_nvme_slot *slot);
/* Returns false if there are too many, or if an Abort itself fails. Whether an Abort worked shows later: the
 * command either completes or stays overdue. A `timeout` of 0 means the admin timeout. */
bool nvl_nvme_send_aborts(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_overdue *overdue,
			  uint64_t timeout);

static inline void nvl_nvme_visit(struct nvl_nvme_ctrlr *ctrlr, nvl_nvme_queue_fn *fn, void *arg)
{
	ctrlr->monitor.is_visiting = true;
	ctrlr->monitor.user->visit(ctrlr->monitor.user, fn, arg);
	ctrlr->monitor.is_visiting = false;
}

/* Returns the sum of a PCIe drive's power cycles and unsafe shutdowns, or 0 if it has no cache. */
uint64_t nvl_nvme_count_power_events(struct nvl_nvme_ctrlr *ctrlr);

/* Sends an Asynchronous Event Request. */
void nvl_nvme_request_event(struct nvl_nvme_ctrlr *ctrlr);
/* Polls the admin queue, and sets link.event_arrived if that request has completed. */
void nvl_nvme_poll_admin(struct nvl_nvme_ctrlr *ctrlr);

/* Keeps the Identify data that a controller needs if it becomes one of several paths. */
void nvl_nvme_note_path_traits(struct nvl_nvme_link *link, const struct nvl_id_ctrlr *id);

/* Sets the time of the next Keep Alive. */
void nvl_nvme_plan_keep_alive(struct nvl_nvme_ctrlr *ctrlr);
/* Sends a Keep Alive if it is due. */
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

/* Runs a command on the admin queue, and waits. Its data, if any, is the first `len` bytes of
 * ctrlr->admin_data. */
int nvl_nvme_admin(struct nvl_nvme_ctrlr *ctrlr, const char *what, struct nvl_sqe sqe, uint32_t len,
		   uint32_t *result, struct nvl_error *err);

/* The driver's side of raw.h. The first refuses a command that may never be sent, and finds the namespace of
 * an I/O command. The last needs a controller that is closed. */
int nvl_nvme_check_raw(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_raw *raw, struct nvl_nvme_ns **ns,
		       struct nvl_error *err);
void nvl_nvme_take_raw_answer(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_cqe *cqe);
void nvl_nvme_free_raw(struct nvl_nvme_ctrlr *ctrlr);

int nvl_nvme_read_log(struct nvl_nvme_ctrlr *ctrlr, enum nvl_log_page page, uint64_t offset, uint32_t len,
		      struct nvl_error *err);

int nvl_nvme_identify(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *out, struct nvl_error *err);
/* Runs Identify again. Returns -ESTALE if the controller has lost a feature or lowered a limit, or if a PCIe
 * drive is not the one in ctrlr->id. The namespaces may have changed, and are updated; only a drive that has
 * been lost must come back with those that it had. Call nvl_nvme_resume afterwards. */
int nvl_nvme_check_identity(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);
/* Call it before the I/O queues connect. It does nothing unless the target is nvlane. */
int nvl_nvme_end_predecessors(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

bool nvl_nvme_queue_init(struct nvl_nvme_queue *queue, int node);
void nvl_nvme_queue_destroy(struct nvl_nvme_queue *queue);

/* For a transport that learns of a completion outside `reap`. */
void nvl_nvme_queue_complete(struct nvl_nvme_queue *queue, const struct nvl_cqe *cqe, uint64_t now);

/* Freezing makes a queue stop using the controller, and hold new I/O. Thawing, after a reset, issues the
 * outstanding commands again. Failing, after the controller has been closed, ends all I/O with an error. */
nvl_nvme_queue_fn nvl_nvme_queue_freeze, nvl_nvme_queue_thaw, nvl_nvme_queue_fail;
/* Looks at the paused I/O again, after the bars of a namespace have changed. */
nvl_nvme_queue_fn nvl_nvme_queue_resume;
