/* Synchronous commands: the caller polls the queue until the command completes. */
#include "nvme/transport.h"

#include "nvme/availability.h"
#include "nvme/events.h"
#include "nvme/own_stalls.h"
#include "util/clock.h"

#define ADMIN_TIMEOUT (30 * SEC)
#define ADMIN_TIMEOUT_IN_USE (10 * SEC)
#define KEEP_ALIVES_PER_TIMEOUT 3
#define INTERRUPTION_PAUSE_MIN (1 * MSEC)
#define INTERRUPTION_PAUSE_MAX (128 * MSEC)
#define INTERRUPTION_PATIENCE (10 * SEC)

static bool reap_until(struct nvl_nvme_queue *queue, uint16_t cid, struct nvl_cqe *cqe)
{
	for (unsigned left = queue->entries; left && queue->transport->reap(queue, cqe, 1); left--) {
		if (cqe->cid == cid)
			return true;
		if (!queue->qid)
			nvl_nvme_take_unawaited(queue->ctrlr, cqe);
	}
	return false;
}

void nvl_nvme_poll_admin(struct nvl_nvme_ctrlr *ctrlr)
{
	reap_until(ctrlr->admin, UINT16_MAX, &(struct nvl_cqe){ 0 });
}

static bool cannot_answer(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->transport->is_fabric)
		return nvl_load(ctrlr->link.error) || nvl_nvme_is_cancelled(ctrlr);
	return nvl_nvme_read_status(ctrlr) & NVL_CSTS_FATAL;
}

static int fail_unanswered(struct nvl_nvme_ctrlr *ctrlr, const char *what, struct nvl_error *err)
{
	if (!ctrlr->transport->is_fabric)
		return nvl_fail(err, ETIMEDOUT, "drive %s did not answer %s (controller status %#x)",
				ctrlr->address, what, nvl_nvme_read_status(ctrlr));
	nvl_nvme_report_link_error(ctrlr, "a command timed out");
	return nvl_fail(err, ENOTCONN, "%s %s did not answer %s: %s", NVL_NVME_TITLE(ctrlr), what,
			nvl_load(ctrlr->link.error));
}

/* Polls once. Returns whether the wait for the command is over. */
static bool poll_for_answer(struct nvl_nvme_queue *queue, struct nvl_nvme_command *command, bool *answered)
{
	*answered = reap_until(queue, command->sqe.cid, &command->cqe);
	if (!*answered && !queue->ctrlr->monitor.is_visiting) /* this may begin a visit */
		nvl_nvme_limit_waiting(queue->ctrlr);
	return *answered || cannot_answer(queue->ctrlr);
}

/* While the monitor waits here, it sends no Keep Alive and watches no I/O. So a remote controller that is in
 * use must answer sooner. */
static uint64_t admin_timeout(const struct nvl_nvme_ctrlr *ctrlr)
{
	bool is_in_use =
		ctrlr->transport->is_fabric && ctrlr->monitor.user && ctrlr->state == NVL_NVME_ENABLED;

	if (ctrlr->opts.timeout_admin_us)
		return ctrlr->opts.timeout_admin_us * USEC;
	return is_in_use && !ctrlr->opts.ignores_silence ? ADMIN_TIMEOUT_IN_USE : ADMIN_TIMEOUT;
}

static int execute(struct nvl_nvme_queue *queue, struct nvl_nvme_command *command, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = queue->ctrlr;
	bool answered = false;

	nvl_assert_may_block();
	if (!nvl_load(ctrlr->link.error)) {
		command->sqe.cid = ctrlr->admin_cid++ % (queue->qid ? queue->entries - 1U : NVL_NVME_RAW_CID);
		queue->transport->submit(queue, &command->sqe, command->data, command->len);
		queue->transport->ring(queue);
		ctrlr->monitor.is_executing = true;
		nvl_nvme_wait_until(ctrlr, poll_for_answer(queue, command, &answered),
				    command->timeout ? command->timeout : admin_timeout(ctrlr));
		ctrlr->monitor.is_executing = false;
	}
	if (!answered) {
		command->cqe = (struct nvl_cqe){ 0 };
		return fail_unanswered(ctrlr, command->what, err);
	}
	if (command->cqe.status >> 1)
		return nvl_fail(err, EIO, "%s %s failed %s with status %#x", NVL_NVME_TITLE(ctrlr),
				command->what, command->cqe.status >> 1 & NVL_SC_MASK);
	return 0;
}

/* The controller has not carried the command out, and asks for it later. */
static bool was_interrupted(const struct nvl_nvme_command *command)
{
	return (command->cqe.status >> 1 & (NVL_SC_MASK | NVL_SC_DNR)) == NVL_SC_INTERRUPTED;
}

void nvl_nvme_plan_keep_alive(struct nvl_nvme_ctrlr *ctrlr)
{
	uint64_t period = ctrlr->opts.keep_alive_timeout_ms * MSEC / KEEP_ALIVES_PER_TIMEOUT;

	ctrlr->link.next_keep_alive = period ? nvl_clock_now() + period : NVL_NVME_NEVER;
}

void nvl_nvme_keep_alive(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_command command = { .what = "Keep Alive",
					    .sqe.opcode = NVL_OPC_KEEP_ALIVE,
					    .timeout = ctrlr->opts.keep_alive_timeout_ms * MSEC };

	if (nvl_clock_now() < ctrlr->link.next_keep_alive)
		return;
	nvl_nvme_plan_keep_alive(ctrlr);
	ctrlr->link.unanswered_since = nvl_clock_now();

	int rc = execute(ctrlr->admin, &command, NULL);

	if (was_interrupted(&command))
		ctrlr->link.next_keep_alive =
			NVL_MIN(ctrlr->link.next_keep_alive, nvl_clock_now() + INTERRUPTION_PAUSE_MAX);
	if (rc && !was_interrupted(&command))
		nvl_nvme_report_link_error(ctrlr, "Keep Alive failed");
	else
		ctrlr->link.unanswered_since = 0;
}

/* The wait for a Keep Alive would take away the answer to another command. */
void nvl_nvme_stay_connected(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->transport->is_fabric && ctrlr->monitor.is_visiting && !ctrlr->monitor.is_executing &&
	    ctrlr->is_open && !nvl_load(ctrlr->link.error))
		nvl_nvme_keep_alive(ctrlr);
}

/* Over a slow link, setting up many namespaces or queues can take longer than the Keep Alive timeout. So a
 * Keep Alive is sent first if one is due. */
int nvl_nvme_execute(struct nvl_nvme_queue *queue, struct nvl_nvme_command *command, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = queue->ctrlr;
	uint64_t deadline = nvl_clock_now() + INTERRUPTION_PATIENCE;

	for (uint64_t pause = INTERRUPTION_PAUSE_MIN;; pause = NVL_MIN(2 * pause, INTERRUPTION_PAUSE_MAX)) {
		if (queue->transport->is_fabric)
			nvl_nvme_keep_alive(ctrlr);

		int rc = execute(queue, command, err);

		if (!was_interrupted(command) || nvl_clock_now() >= deadline ||
		    nvl_load(ctrlr->monitor.stopping))
			return rc;
		nvl_nvme_limit_waiting(ctrlr);
		nvl_clock_sleep(pause);
	}
}

int nvl_nvme_admin(struct nvl_nvme_ctrlr *ctrlr, const char *what, struct nvl_sqe sqe, uint32_t len,
		   uint32_t *result, struct nvl_error *err)
{
	struct nvl_nvme_command command = { .what = what, .sqe = sqe, .data = ctrlr->admin_data, .len = len };
	int rc = nvl_nvme_execute(ctrlr->admin, &command, err);

	if (!rc && result)
		*result = (uint32_t)command.cqe.result;
	return rc;
}

int nvl_nvme_read_log(struct nvl_nvme_ctrlr *ctrlr, enum nvl_log_page page, uint64_t offset, uint32_t len,
		      struct nvl_error *err)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_GET_LOG,
			       .nsid = page == NVL_PAGE_DISCOVERY ? 0 : NVL_NSID_ALL,
			       .log = { .lid = page, .numdl = (uint16_t)(len / 4 - 1), .lpo = offset } };

	return nvl_nvme_admin(ctrlr, "Get Log Page", sqe, len, NULL, err);
}
