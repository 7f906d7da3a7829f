/* DH-HMAC-CHAP on one queue pair. */
#pragma once

#include "auth/dhchap.h"
#include "nvmf/qpair.h"

#define NVL_AUTH_THREADS 2U
/* Steps that wait for a thread or have one. A queue pair has at most one. */
#define NVL_AUTH_PENDING_MAX 512U
/* For each step of a later authentication, if the controller has no Keep Alive Timeout. */
#define NVL_AUTH_STEP_MSEC 120000U

/* The message that comes next. */
enum nvl_auth_state {
	NVL_AUTH_AT_NEGOTIATE,
	NVL_AUTH_AT_CHALLENGE,
	NVL_AUTH_AT_REPLY,
	NVL_AUTH_AT_SUCCESS1,
	NVL_AUTH_AT_SUCCESS2,
	NVL_AUTH_COMPLETED,
	NVL_AUTH_ERROR,
};
extern const char *const nvl_auth_state_names[];

/* For the RPCs. It changes under the nvmf lock. */
struct nvl_auth_progress {
	uint8_t state, hash, group;
};

struct nvl_auth {
	struct nvl_auth_progress progress;
	uint32_t kato;	   /* of its Connect; it counts from the first success */
	bool is_abandoned; /* its connection has ended */

	/* A queue that is being served may authenticate again. If its host stops halfway, that lapses. */
	struct nvl_qpair *qp;
	struct nvl_auth_progress before;
	struct nvl_timer step_timer;
	uint64_t step_deadline; /* 0 for never */
	bool has_timed_out;

	/* While there is this Authentication Receive, a worker has all that follows. */
	struct nvl_req *working;
	struct nvl_list job;
	nvl_dhchap_step *step;
	const char *failure;
	struct nvl_dhchap exchange;
};

/* With the nvmf lock. */
bool nvl_auth_is_required(struct nvl_subsystem *subsystem, const char *hostnqn);

void nvl_auth_free(struct nvl_auth *auth);
void nvl_auth_compute(struct nvl_list *job);

uint16_t nvl_check_auth(struct nvl_req *req);
void nvl_run_auth_send(struct nvl_req *req);
void nvl_run_auth_receive(struct nvl_req *req);

/* In connect.c: gives a queue pair that has authenticated what its Connect withheld. NULL, or why not. */
const char *nvl_qpair_admit(struct nvl_qpair *qp);
