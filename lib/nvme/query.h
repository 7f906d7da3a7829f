/* Queries: admin commands that only read, and that no thread waits for.
 *
 * The monitor sends one at a time, with a buffer of its own, and goes on with its other work. So a controller
 * that is slow to answer delays nothing else, and need not be reset to get a buffer back. */
#pragma once

#include "spec/nvme.h"
#include "util/list.h"

#include <pthread.h>

#define NVL_NVME_QUERIES_MAX 64U

struct nvl_nvme_ctrlr;

struct nvl_nvme_query {
	struct nvl_list link;
	struct nvl_sqe sqe;
	void *data; /* any memory; it is written only if the command succeeds */
	uint32_t len;
	/* The controller's; or Command Interrupted if the deadline has passed, or the controller is away. */
	uint16_t status;
	uint64_t deadline;
	/* It runs on a thread that holds the monitor's lock, and must not block. */
	void (*done)(struct nvl_nvme_query *query);
};

struct nvl_nvme_queries {
	pthread_mutex_t lock; /* for the next three; it is never held across anything slow */
	struct nvl_list waiting;
	unsigned waiting_count;
	bool is_open;

	/* The rest is under the monitor's lock. */
	struct nvl_nvme_query *running; /* NULL once its deadline has passed */
	void *buffer;			/* NULL unless a command is outstanding */
	size_t buffer_size;
	uint64_t sent_at;
	bool is_answered;
	uint16_t status;
};

/* Any thread may call this, and it never blocks. Returns 0 if `done` will be called, and otherwise the status
 * with which the query has failed. */
uint16_t nvl_nvme_submit_query(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_query *query);

/* The rest is private to lib/nvme, and needs the monitor's lock or a monitor that does not run. */

void nvl_nvme_init_queries(struct nvl_nvme_queries *queries);
/* Closing ends all queries. Only the monitor's own are then accepted. */
void nvl_nvme_open_queries(struct nvl_nvme_ctrlr *ctrlr, bool is_open);
/* For the monitor's own query, which is never refused. */
void nvl_nvme_add_query(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_query *query);
void nvl_nvme_note_query_answer(struct nvl_nvme_ctrlr *ctrlr, uint16_t status);
/* For a controller that has been reset or closed, and so no longer has the command. */
void nvl_nvme_drop_running_query(struct nvl_nvme_ctrlr *ctrlr);
/* For a head, which has no admin queue. `path` may be NULL. */
void nvl_nvme_pass_queries_on(struct nvl_nvme_ctrlr *head, struct nvl_nvme_ctrlr *path);
/* Ends those that are overdue, or all if the controller is away. It sends nothing. */
void nvl_nvme_expire_queries(struct nvl_nvme_ctrlr *ctrlr);
/* Returns the time at which it must be called again. */
uint64_t nvl_nvme_run_queries(struct nvl_nvme_ctrlr *ctrlr);
