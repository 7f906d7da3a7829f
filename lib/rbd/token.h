/* The write token of an image, as one member sees it. This file makes no calls to Ceph.
 *
 * Only the holder of the token has writes in Ceph. A member gets the token when every other member has
 * granted its request or has been fenced, and keeps it until another one asks. The holder grants a request
 * only once its own writes have ended. Of two members that ask at once, the one with the lower ticket goes
 * first, and answers the other when it has finished. This is Ricart and Agrawala's algorithm for mutual
 * exclusion.
 *
 * The token orders the writes that are in Ceph. An older write may also still be on its way from a host that
 * has since sent it again through another gateway. So after a handover, a write begins only once its host has
 * shown that it still uses that controller. A host that cannot be asked is instead named to the other members
 * before its first write, and they close the controllers on which it has written before.
 *
 * Times decide only who waits for how long. No time limit lets a write begin. */
#pragma once

#include "bdev/origin.h"
#include "rbd/messages.h"

#include <pthread.h>

/* Further members that ask at the same time are told to ask again. */
#define NVL_TOKEN_WAITERS_MAX 32U

/* Says where a reply goes. */
struct nvl_notification {
	uint64_t id, watch;
};

struct nvl_token {
	const char *own_name;

	pthread_mutex_t lock; /* guards the rest; no other lock is taken while it is held */
	bool is_held;
	bool is_reserved; /* for the writes that waited for it, so it is not handed over yet */
	bool is_paused;	  /* no write begins */
	unsigned writes;  /* that have begun and not ended */
	uint64_t ticket;  /* 0 unless the token is wanted */
	uint64_t highest_ticket, acquired_at, slice_end;

	bool was_granted; /* to another member, since this one last held it */
	uint64_t exclusive_since;

	unsigned waiter_count;
	struct nvl_token_waiter {
		struct nvl_rbd_request request;
		struct nvl_notification notification;
		bool is_answered; /* with NVL_REPLY_NOT_YET, so that it will ask again */
		uint64_t since;
	} waiters[NVL_TOKEN_WAITERS_MAX];

	/* The requests that were granted during the current round. The count may exceed the array. */
	unsigned grantee_count;
	char grantees[NVL_TOKEN_WAITERS_MAX][NVL_UUID_TEXT_SIZE];

	/* The hosts that cannot be asked: this member's own, and those that other members have named. For
	 * each bit of `heard`, `heard_until` is a time by which the other members' writes had ended. */
	struct nvl_host_set to_announce, announced, heard;
	uint64_t heard_until[NVL_HOST_SET_BITS];

	bool has_legacy_members, heard_legacy_member, has_split_pair;
};

void nvl_token_init(struct nvl_token *token, const char *own_name);

/* For writes. */

enum nvl_token_verdict {
	NVL_WRITE_BEGINS,      /* call nvl_token_end_write when it has ended */
	NVL_WRITE_WAITS,       /* for the token to be handed over, or for a pause to end */
	NVL_WRITE_NEEDS_ROUND, /* for the token, or to name its host */
	NVL_WRITE_NEEDS_HOST,  /* its host must answer a question */
	NVL_WRITE_IS_STALE,    /* its host cannot be asked, and has written through another gateway */
};

/* `origin` is NULL for a write that no host has sent. */
enum nvl_token_verdict nvl_token_begin_write(struct nvl_token *token, struct nvl_bdev_origin *origin);

/* Returns true if nvl_token_hand_over should now be called. */
bool nvl_token_end_write(struct nvl_token *token);

/* For snapshots. While the token is paused, it is still handed over. */
void nvl_token_pause(struct nvl_token *token, bool is_paused);
bool nvl_token_has_writes(struct nvl_token *token);

/* A split pair is a Compare and Write that is done as a read and a write, within one write's hold on the
 * token. Returns false if that would not be atomic, because a legacy member writes without the token. */
bool nvl_token_begin_split_pair(struct nvl_token *token);
void nvl_token_end_split_pair(struct nvl_token *token);

/* Ends the reservation if the token had come by the time `reviewed_at`, when the waiting writes were last
 * tried. It is kept for a while if a host has been asked since the token came; `asked_at` is 0 if none has.
 */
void nvl_token_end_reservation(struct nvl_token *token, uint64_t reviewed_at, uint64_t asked_at);

/* For the requests of other members. */

/* Returns NVL_REPLY_NONE if the reply is put off. `request` is NULL if it comes from a legacy member. */
enum nvl_rbd_reply nvl_token_hear(struct nvl_token *token, const struct nvl_rbd_request *request,
				  struct nvl_notification notification, bool has_orphans);

struct nvl_token_grants {
	unsigned count;
	struct nvl_notification at[NVL_TOKEN_WAITERS_MAX]; /* these await NVL_REPLY_YES */
};

/* Grants the requests that need wait no longer. Returns false if there are none. */
bool nvl_token_hand_over(struct nvl_token *token, struct nvl_token_grants *grants);

/* For this member's own rounds. Only one thread may run them. */

bool nvl_token_needs_round(struct nvl_token *token);
void nvl_token_begin_round(struct nvl_token *token, struct nvl_rbd_request *request);

/* The result of a round in which no member was a suspect. */
struct nvl_token_round {
	struct nvl_rbd_request request;
	struct nvl_rbd_replies replies;
	bool must_ask_again, has_legacy_members;
};
void nvl_token_end_round(struct nvl_token *token, const struct nvl_token_round *round);

/* For a member that has been off the list while its hosts stayed connected, and so may have missed the naming
 * of any host. The second says whether any host has ever been named to this member. */
void nvl_token_hear_all_hosts(struct nvl_token *token);
bool nvl_token_has_heard_hosts(struct nvl_token *token);

/* Takes the token without a round, for a member that has joined and found no other on the list. */
void nvl_token_take_alone(struct nvl_token *token);

/* Withdraws the request after a failed round, so that other members do not wait for this one. */
void nvl_token_give_up(struct nvl_token *token);
