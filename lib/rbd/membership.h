/* Fencing between the gateways of an image.
 *
 * A host that gives up on a gateway sends its writes to another one. The first gateway may still have those
 * writes, and could deliver them over newer data when it reaches Ceph again. To prevent that, every gateway
 * adds itself to a member list in the image's pool, and checks the other members before it begins I/O.
 *
 * A member is a suspect if it does not answer the check, or if it has orphans, which are writes whose host
 * has disconnected. The check waits for a suspect for a grace period, and then fences it by putting it on
 * Ceph's blocklist. A check that ends with no suspects gives this gateway a short lease, during which it may
 * begin I/O. An idle gateway makes no checks.
 *
 * The checks also carry the requests for the write token, which is what orders writes; see token.h. */
#pragma once

#include "rbd/image.h"
#include "rbd/token.h"
#include "reactor/workers.h"

/* A successful check covers the I/O that arrives up to this long after the start of its last round. */
#define NVL_MEMBERSHIP_LEASE (1 * SEC)
/* A member is fenced once it has been a suspect for this long. */
#define NVL_MEMBERSHIP_GRACE (3 * SEC)

struct nvl_membership {
	/* The owner sets these four before joining. The callbacks run on any thread, and must not block. */
	struct nvl_rbd_image *image;
	bool (*has_orphans)(struct nvl_membership *membership);
	void (*on_fenced)(struct nvl_membership *membership);
	/* A check that the token needed has ended, so writes that wait should be tried again. */
	void (*on_token_change)(struct nvl_membership *membership);

	char object[96], own_name[NVL_UUID_TEXT_SIZE];
	bool must_leave; /* joining has begun, so the list may have this gateway */

	/* After joining, only the checker thread uses these two. */
	uint64_t version_seen, reply_timeout;

	struct nvl_token token;
	struct nvl_workers checker;
	struct nvl_list job;

	pthread_mutex_t lock; /* guards the fields below */
	pthread_cond_t changed;
	uint64_t watch; /* only the checker changes it, so that may read it without the lock */
	bool is_queued, is_checking, watch_broke, is_leaving;
	uint64_t check_began_at, lease_end, failed_at;
	int failure;
};

/* These two block without a limit, so they belong in timed calls. Leave even if joining has failed, and only
 * when the image has no I/O left. */
int nvl_membership_join(struct nvl_membership *membership, struct nvl_error *err);
void nvl_membership_leave(struct nvl_membership *membership);

/* Starts a check in the background, unless one is running. */
void nvl_membership_start_check(struct nvl_membership *membership);

/* Returns true if the OSD has not confirmed this gateway's watch lately. Ceph's client pings the watch
 * anyway, so this sends nothing, and does not block. */
bool nvl_membership_is_silent(struct nvl_membership *membership);

/* Gives the write token to the members that wait for it, if that is due. Returns whether it was. */
bool nvl_membership_hand_over(struct nvl_membership *membership);

/* Blocks until the lease covers an I/O that arrived at the time `arrived`. Fails with NVL_RBD_FENCED if this
 * gateway is no longer a member, with ETIMEDOUT once a check has run for `timeout`, and with ECANCELED if
 * `*is_cancelled` is true. A thread that sets that flag must then call nvl_membership_wake. */
int nvl_membership_await_lease(struct nvl_membership *membership, uint64_t arrived, uint64_t timeout,
			       const bool *is_cancelled);
void nvl_membership_wake(struct nvl_membership *membership);
