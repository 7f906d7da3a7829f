/* The parts of a head; see multipath.h. Private to lib/nvme. */
#pragma once

#include "nvme/multipath.h"
#include "nvme/transport.h"

/* Paths are numbered from 1, and 0 stands for none. A set of paths has this bit for each. */
#define NVL_PATH_BIT(number) (1U << ((number)-1))

/* A path that is retiring takes only the Flushes that its earlier writes need. */
enum nvl_path_phase { NVL_PATH_JOINING, NVL_PATH_IN_USE, NVL_PATH_RETIRING };

/* Queues may read all but `blocks`. Changes need the lock of the head's monitor. */
struct nvl_nvme_path {
	struct nvl_nvme_ctrlr *ctrlr;
	struct nvl_nvme_head *head;
	uint8_t number, phase, rank;
	/* For each queue of the head, one of the path's on the same reactor. */
	struct nvl_nvme_queue *queues[NVL_NVME_MAX_QUEUES];
	/* For each namespace of the head, the path's own entry or NULL, and the size that it reports. */
	struct nvl_nvme_ns *ns[NVL_NVME_MAX_NAMESPACES];
	uint64_t blocks[NVL_NVME_MAX_NAMESPACES];
};

struct nvl_nvme_head {
	struct nvl_nvme_ctrlr base; /* first, because the core frees it */
	uint32_t path_set;
	bool is_failover;
	int32_t retry_count; /* its own queues repeat nothing, so `opts` has 0 */
	struct nvl_nvme_path *paths[1 + NVL_HEAD_PATHS_MAX];
	/* Before there was a head, the first path may have failed writes that can land until then. Their
	 * hosts will send them again, so no other path takes any write before this time. */
	uint64_t first_fence;
	uint8_t first_path;
	uint64_t past_resets, past_aborts;		  /* of the paths that have been dropped */
	uint64_t pathless_since[NVL_NVME_MAX_NAMESPACES]; /* in running time, or 0 */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `path` is the name of a variable */
#define nvl_nvme_for_each_path(path, head)                                                                   \
	for (uint32_t nvl_left = nvl_load((head)->path_set); nvl_left; nvl_left &= nvl_left - 1)             \
		for (struct nvl_nvme_path *path = (head)->paths[1 + __builtin_ctz(nvl_left)]; path;          \
		     path = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */

extern const struct nvl_nvme_transport nvl_nvme_router;

static inline bool nvl_nvme_is_head(const struct nvl_nvme_ctrlr *ctrlr)
{
	return ctrlr->transport == &nvl_nvme_router;
}

static inline struct nvl_nvme_head *nvl_nvme_head_of(const struct nvl_nvme_ctrlr *ctrlr)
{
	return nvl_container_of(ctrlr, struct nvl_nvme_head, base);
}

/* The path's own entry for a namespace of the head, or NULL. */
static inline struct nvl_nvme_ns *nvl_nvme_ns_on(const struct nvl_nvme_path *path,
						 const struct nvl_nvme_ns *ns)
{
	return nvl_load(path->ns[ns - path->head->base.id.ns]);
}

/* path_choice.c. Any thread may call these. */

/* Whether the path could carry out a command for the head's namespace now. */
bool nvl_nvme_path_reaches(const struct nvl_nvme_path *path, const struct nvl_nvme_ns *ns);
/* Chooses a path for a command on the head's queue with this index, or returns NULL. `turn` counts that
 * queue's commands. */
struct nvl_nvme_path *nvl_nvme_choose_path(struct nvl_nvme_head *head, struct nvl_nvme_ns *ns,
					   unsigned queue_index, unsigned turn);

/* router.c. These run on the thread of a queue of the head. */

/* Whether the queue has given the path a command that has not ended. `ns` is the path's own entry, or NULL
 * for any. */
bool nvl_nvme_routes_over(struct nvl_nvme_queue *queue, const struct nvl_nvme_path *path,
			  const struct nvl_nvme_ns *ns);
/* Fails the commands of a path that has been closed, and forgets its number. */
void nvl_nvme_forget_path(struct nvl_nvme_queue *queue, const struct nvl_nvme_path *path);

/* head.c. */

/* Returns a queue of `path` on the same reactor as `near`, or NULL. */
struct nvl_nvme_queue *nvl_nvme_queue_beside(const struct nvl_nvme_ctrlr *path,
					     const struct nvl_nvme_queue *near);
/* The work of the head's monitor. Returns the time at which it must be called again. */
uint64_t nvl_nvme_examine_head(struct nvl_nvme_ctrlr *ctrlr);
/* A head has no admin queue, so this passes its queries to a path, and takes the logs of one. Returns the
 * time at which it must be called again. */
uint64_t nvl_nvme_relay_health(struct nvl_nvme_ctrlr *ctrlr);
/* For a path whose controller has failed a Flush that did not come from the head. */
void nvl_nvme_pass_loss_on(struct nvl_nvme_ctrlr *path, const struct nvl_nvme_ns *own);

/* ana.c. The caller holds the lock of the path's monitor. */
void nvl_nvme_read_ana(struct nvl_nvme_ctrlr *path);

/* reconnect.c. */

/* For how long I/O waits for a remote controller that is away. */
uint64_t nvl_nvme_outage_patience(const struct nvl_nvme_opts *opts);
/* Notes until when the target may carry out commands of the connections that have just been closed. */
void nvl_nvme_set_fence(struct nvl_nvme_ctrlr *ctrlr);
/* A path that is away keeps no I/O, since the head may have another. */
void nvl_nvme_return_io(struct nvl_nvme_ctrlr *path);
