/* Sends an admin's command. The caller holds the monitor's lock only for each poll, so a command that takes
 * minutes delays neither Keep Alive nor the recovery of I/O. */
#include "nvme/raw.h"

#include "env/memory.h"
#include "nvme/availability.h"
#include "nvme/events.h"
#include "reactor/pool.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

#define USUAL_TIMEOUT (60 * SEC)
#define FORMAT_TIMEOUT (600 * SEC)
/* A longer gap between two polls is a stall of our own, or a wait for the monitor's lock. */
#define GAP_COUNTED (100 * MSEC)

/* ctrlr->raw points to its first member. All of it is under the monitor's lock, but for what the I/O queue
 * sets before `is_over`. */
struct job {
	struct nvl_nvme_raw_io command;
	bool is_io;
	bool is_over;	   /* neither the controller nor a queue has it any more */
	bool is_abandoned; /* its sender has left */
	size_t buffer_size;
	uint64_t resets; /* the controller's, when it was sent */
};

struct wait {
	struct nvl_nvme_ctrlr *ctrlr;
	struct nvl_nvme_raw *raw;
	struct job *job;
	uint64_t polled_at, time_left;
	int rc;
	struct nvl_error *err;
};

static struct job *job_of(const struct nvl_nvme_ctrlr *ctrlr)
{
	return ctrlr->raw ? nvl_container_of(ctrlr->raw, struct job, command) : NULL;
}

void nvl_nvme_free_raw(struct nvl_nvme_ctrlr *ctrlr)
{
	struct job *job = job_of(ctrlr);

	if (job)
		nvl_dma_free(job->command.io.data, job->buffer_size);
	free(job);
	ctrlr->raw = NULL;
}

void nvl_nvme_take_raw_answer(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_cqe *cqe)
{
	struct job *job = job_of(ctrlr);

	if (!job || job->is_io || job->is_over)
		return;
	job->command.cqe = *cqe;
	job->command.is_answered = job->is_over = true;
}

static void io_done(struct nvl_nvme_io *io)
{
	nvl_store(nvl_container_of(io, struct job, command.io)->is_over, true);
}

static void submit_on_first_queue(struct nvl_nvme_queue *queue, uint64_t now, void *io)
{
	if (queue == queue->ctrlr->queues[0])
		nvl_nvme_submit(queue, io, now);
}

/* Takes back an I/O that still waits for its turn. */
static void withdraw(struct nvl_nvme_queue *queue, NVL_UNUSED uint64_t now, void *arg)
{
	struct nvl_nvme_io *io = arg;

	if (queue != queue->ctrlr->queues[0] || !nvl_list_linked(&io->link))
		return;
	nvl_list_remove(&io->link);
	io_done(io);
}

static struct job *new_job(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_raw *raw)
{
	size_t size =
		nvl_buf_size_for(NVL_MAX(raw->len, 1)); /* freed DMA memory is reused only for its own size */
	struct job *job = malloc(sizeof(*job));
	uint8_t *buffer = job ? nvl_dma_alloc(size, ctrlr->node) : NULL;

	if (!buffer) {
		free(job);
		return NULL;
	}
	memset(buffer, 0, size);
	if (raw->len)
		memcpy(buffer, raw->data, raw->len);
	/* Over PCIe the command, and not `len`, says how much the drive transfers. So it always gets a page,
	 * which is enough for any feature's data. */
	*job = (struct job){ .command = { .io = { .done = io_done,
						  .data = buffer,
						  .opcode = NVL_NVME_RAW,
						  .is_own = true },
					  .sqe = raw->sqe,
					  .len = ctrlr->transport->is_fabric
							 ? raw->len
							 : NVL_MAX(raw->len, NVL_NVME_PAGE) },
			     .is_io = raw->is_io,
			     .buffer_size = size,
			     .resets = ctrlr->resets };
	job->command.sqe.flags = 0;
	job->command.sqe.mptr = job->command.sqe.prp[0] = job->command.sqe.prp[1] = 0;
	return job;
}

static int send_job(struct wait *wait)
{
	struct nvl_nvme_ctrlr *ctrlr = wait->ctrlr;
	struct nvl_nvme_ns *ns = NULL;
	int rc = nvl_nvme_check_raw(ctrlr, wait->raw, &ns, wait->err);

	if (rc)
		return rc;
	wait->job = new_job(ctrlr, wait->raw);
	if (!wait->job)
		return nvl_fail_no_memory(wait->err);

	struct nvl_nvme_raw_io *command = &wait->job->command;

	ctrlr->raw = command;
	if (wait->raw->is_io) {
		command->io.ns = ns;
		nvl_nvme_visit(ctrlr, submit_on_first_queue, &command->io);
		return 0;
	}
	command->sqe.cid = NVL_NVME_RAW_CID;
	ctrlr->transport->submit(ctrlr->admin, &command->sqe, command->io.data, command->len);
	ctrlr->transport->ring(ctrlr->admin);
	return 0;
}

static void take_answer(struct wait *wait)
{
	const struct nvl_nvme_raw_io *command = &wait->job->command;
	struct nvl_nvme_raw *raw = wait->raw;

	raw->cqe = command->cqe;
	if (raw->len && (raw->sqe.opcode & NVL_OPC_DIRECTION) != NVL_OPC_TO_CTRLR)
		memcpy(raw->data, command->io.data, raw->len);
	/* A controller may report lost writes only once, and the hosts must hear of them. */
	if (raw->is_io && raw->sqe.opcode == NVL_OPC_FLUSH && nvl_nvme_raw_status(raw) == NVL_SC_WRITE_FAULT)
		nvl_nvme_bar(command->io.ns, NVL_NVME_FLUSH_FAILED);
}

static void reset(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_error err;

	if (ctrlr->transport->is_fabric)
		nvl_nvme_reset_remote(ctrlr, &err);
	else
		nvl_nvme_reset_pcie(ctrlr, ctrlr->address, &err);
}

/* Only a reset takes a command and its buffer back from a controller. */
static int end_unanswered(struct wait *wait, bool was_interrupted)
{
	struct nvl_nvme_ctrlr *ctrlr = wait->ctrlr;
	struct job *job = wait->job;

	if (job->is_io)
		nvl_nvme_visit(ctrlr, withdraw, &job->command.io);
	if (!was_interrupted && !nvl_load(job->is_over)) {
		nvl_warn("%s %s has not answered the raw opcode %#x; resetting it", NVL_NVME_TITLE(ctrlr),
			 job->command.sqe.opcode);
		reset(ctrlr);
	}
	if (!job->is_io)
		job->is_over = true;
	return nvl_fail(wait->err, was_interrupted ? ECONNRESET : ETIMEDOUT,
			"%s %s %s opcode %#x; the command may or may not have taken effect, and is not "
			"sent again",
			NVL_NVME_TITLE(ctrlr),
			was_interrupted ? "was reset or lost before it answered" : "took too long to answer",
			job->command.sqe.opcode);
}

/* Returns whether the wait is over. */
static bool follow_job(struct wait *wait)
{
	struct nvl_nvme_ctrlr *ctrlr = wait->ctrlr;
	struct job *job = wait->job;
	bool was_reset = ctrlr->state != NVL_NVME_ENABLED || ctrlr->resets != job->resets;

	if (!was_reset && !job->is_io)
		nvl_nvme_poll_admin(ctrlr);

	bool is_over = nvl_load(job->is_over);

	if (is_over && job->command.is_answered)
		take_answer(wait);
	else if (is_over || was_reset || !wait->time_left)
		wait->rc = end_unanswered(wait, is_over || was_reset);
	else
		return false;
	/* The queue of a remote controller that is away keeps its commands until it is thawed or failed. */
	if (nvl_load(job->is_over))
		nvl_nvme_free_raw(ctrlr);
	else
		job->is_abandoned = true;
	return true;
}

/* Returns whether the wait is over. */
static bool try_to_send(struct wait *wait)
{
	struct nvl_nvme_ctrlr *ctrlr = wait->ctrlr;
	const struct job *other = job_of(ctrlr);

	if (other && other->is_abandoned && nvl_load(other->is_over))
		nvl_nvme_free_raw(ctrlr);
	if (ctrlr->state != NVL_NVME_ENABLED)
		wait->rc = nvl_fail(wait->err, ENOTCONN, "%s %s is away", NVL_NVME_TITLE(ctrlr));
	else if (!ctrlr->raw)
		wait->rc = send_job(wait);
	else if (!wait->time_left)
		wait->rc = nvl_fail(wait->err, EBUSY, "%s %s is busy with another raw command",
				    NVL_NVME_TITLE(ctrlr));
	return wait->rc;
}

static bool poll_once(struct wait *wait)
{
	struct nvl_nvme_ctrlr *ctrlr = wait->ctrlr;
	uint64_t now = nvl_clock_now();

	wait->time_left -= NVL_MIN(wait->time_left, NVL_MIN(now - wait->polled_at, GAP_COUNTED));
	wait->polled_at = now;
	pthread_mutex_lock(&ctrlr->monitor.lock);

	bool is_over = wait->job ? follow_job(wait) : try_to_send(wait);

	if (is_over) /* there may have been a reset */
		nvl_nvme_wake_monitor(ctrlr);
	pthread_mutex_unlock(&ctrlr->monitor.lock);
	return is_over;
}

int nvl_nvme_send_raw(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_raw *raw, struct nvl_error *err)
{
	bool is_slow = !raw->is_io &&
		       (raw->sqe.opcode == NVL_OPC_FORMAT || raw->sqe.opcode == NVL_OPC_NS_MANAGEMENT);
	struct wait wait = { .ctrlr = ctrlr,
			     .raw = raw,
			     .polled_at = nvl_clock_now(),
			     .time_left = raw->timeout ?: (is_slow ? FORMAT_TIMEOUT : USUAL_TIMEOUT),
			     .err = err };

	nvl_assert_may_block();
	nvl_wait_until(poll_once(&wait), NVL_NVME_NEVER / 2);
	return wait.rc;
}

/* A controller that is away is identified when it is back. */
void nvl_nvme_rescan(struct nvl_nvme_ctrlr *ctrlr)
{
	pthread_mutex_lock(&ctrlr->monitor.lock);
	if (ctrlr->state == NVL_NVME_ENABLED) {
		int rc = nvl_nvme_check_identity(ctrlr, NULL);

		if (rc)
			reset(ctrlr);
		else
			nvl_nvme_resume(ctrlr);
	}
	pthread_mutex_unlock(&ctrlr->monitor.lock);
	nvl_nvme_wake_monitor(ctrlr);
}
