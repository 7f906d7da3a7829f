/* DH-HMAC-CHAP on one queue pair. */
#pragma once

#include "auth/dhchap.h"
#include "nvmf/qpair.h"

#define NVL_AUTH_THREADS 2U
/* The limit on the steps of one peer address that wait for a worker. A queue pair has at most one. */
#define NVL_AUTH_PENDING_MAX 512U
/* The timeout of each step of a reauthentication, if the controller has no Keep Alive Timeout. */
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

/* What the RPCs report. It changes only under the nvmf lock. */
struct nvl_auth_progress {
	uint8_t state, hash, group;
};

struct nvl_auth {
	struct nvl_auth_progress progress;
	uint32_t kato;		    /* from Connect; it takes effect when the first authentication succeeds */
	struct nvl_conn_entry turn; /* while its step waits for a worker; under the nvmf lock */

	/* A queue that is in use may authenticate again. If the host stops halfway, `step_timer` restores the
	 * state in `before`. */
	struct nvl_qpair *qp;
	struct nvl_auth_progress before;
	struct nvl_timer step_timer;
	struct nvl_countdown countdown;
	bool has_timed_out;

	/* The Authentication Receive that a worker is computing, or NULL. While it is set, the worker owns
	 * the fields below. */
	struct nvl_req *working;
	struct nvl_list job;
	nvl_dhchap_step *step;
	const char *failure;
	struct nvl_dhchap exchange;
};

/* The nvmf lock must be held. */
bool nvl_auth_is_required(struct nvl_subsystem *subsystem, const char *hostnqn);

void nvl_auth_free(struct nvl_auth *auth);
/* For a queue pair that closes. A step that still waits for a worker ends without being computed. */
void nvl_auth_abandon(struct nvl_qpair *qp);
/* For an upgrade. The request of a step that still waits for a worker is withdrawn. */
void nvl_auth_withdraw(struct nvl_qpair *qp);
/* Gives the host the whole time for the next step of a reauthentication. */
void nvl_auth_start_timer(struct nvl_qpair *qp);
void nvl_auth_compute(struct nvl_list *job);

uint16_t nvl_check_auth(struct nvl_req *req);
void nvl_run_auth_send(struct nvl_req *req);
void nvl_run_auth_receive(struct nvl_req *req);

/* Defined in connect.c. Finishes the Connect of a queue pair that has now authenticated. Returns NULL, or the
 * reason for a refusal. */
const char *nvl_qpair_admit(struct nvl_qpair *qp);
