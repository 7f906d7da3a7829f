/* Keeping a lost gateway's old writes from landing after newer ones.
 *
 * A host that gives up on a gateway sends its writes to another. The first may still have them, and deliver
 * them whenever it reaches Ceph again. So the gateways of an image sign a roll in its pool, and call that
 * roll before they begin I/O. One that does not answer, or that holds writes whose host has gone, is waited
 * for, and then put on Ceph's blocklist. An idle gateway calls no roll. */
#pragma once

#include "rbd/image.h"
#include "reactor/workers.h"

/* A roll call holds for I/O that arrives up to this long after its start. */
#define NVL_ROLL_HOLDS (1 * SEC)
/* A gateway is fenced once it has missed every call for this long. */
#define NVL_ROLL_GRACE (3 * SEC)

struct nvl_roll {
	struct nvl_rbd_image *image;
	/* These are called on other threads, and must not block. */
	bool (*has_orphans)(struct nvl_roll *roll);
	void (*struck_off)(struct nvl_roll *roll);

	char object[96], own_name[NVL_UUID_TEXT_SIZE];
	bool is_signed;
	uint64_t watch, version_seen, answer_time;

	struct nvl_workers caller;
	struct nvl_list job;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool is_queued, is_calling, watch_broke, is_leaving;
	uint64_t called_at, holds_until, failed_at;
	int failure;
};

/* These two block. Leave it after a failure to join too, and only when none of the image's I/O is left. */
int nvl_roll_join(struct nvl_roll *roll, struct nvl_error *err);
void nvl_roll_leave(struct nvl_roll *roll);

/* Starts a roll call, unless one is under way. */
void nvl_roll_call(struct nvl_roll *roll);

/* Blocks until I/O that arrived then may begin. Fails with NVL_RBD_FENCED if this gateway is off the roll,
 * and with ETIMEDOUT once a call has taken `patience`. */
int nvl_roll_await(struct nvl_roll *roll, uint64_t arrived, uint64_t patience);
