/* A namespace's registrants and reservation, and the rules by which commands change them. No I/O is here. */
#pragma once

#include "reactor/workers.h"
#include "spec/reservations.h"
#include "util/error.h"
#include "util/uuid.h"

#define NVL_REGISTRANTS_MAX 128U
#define NVL_PTPL_PATH_SIZE 1024
#define NVL_PTPL_THREADS 4U

struct nvl_registrant {
	struct nvl_uuid host;
	uint64_t key;
};

struct nvl_reservation {
	uint8_t type;
	bool persists;
	uint32_t generation;
	struct nvl_uuid holder; /* unless every registrant is one */
	unsigned count;
	struct nvl_registrant registrants[NVL_REGISTRANTS_MAX];

	/* The hosts of the last Preempt and Abort, whose commands from before then do not run. */
	uint64_t aborted_at;
	unsigned aborted_count;
	struct nvl_uuid aborted[NVL_REGISTRANTS_MAX];
};

/* Where a namespace's reservation outlasts a loss of power. */
struct nvl_reservation_store {
	struct nvl_reservation *loaded; /* from malloc, or NULL; the namespace takes it */
	struct nvl_workers workers;	/* that run nvl_reservation_save_job */
	/* It is beside the state file, as are any number of others, and all of those use the target's
	 * workers. */
	bool is_default;
	int (*save)(struct nvl_reservation_store *store, const struct nvl_reservation *state,
		    struct nvl_error *err);
	void (*close)(struct nvl_reservation_store *store);
};

void nvl_reservation_save_job(struct nvl_list *job);

struct nvl_reservation_change {
	const struct nvl_sqe *cmd;
	struct nvl_reservation_keys keys;
	struct nvl_uuid host;
	uint64_t now;
	/* For the other hosts: those that are still registered, and those that are no longer. */
	enum nvl_reservation_notice for_remaining, for_removed;
};

/* Carries out Register, Acquire or Release. After any status but success, `state` is of no use. */
uint16_t nvl_reservation_apply(struct nvl_reservation *state, struct nvl_reservation_change *change);

/* Whether a host may read or write. */
uint16_t nvl_reservation_check(const struct nvl_reservation *state, const struct nvl_uuid *host, bool writes,
			       uint64_t received_at);
const struct nvl_registrant *nvl_reservation_find(const struct nvl_reservation *state,
						  const struct nvl_uuid *host);
bool nvl_reservation_is_held_by(const struct nvl_reservation *state, const struct nvl_uuid *host);
