#include "job.h"

#include "env/env.h"
#include "env/memory.h"
#include "interrupt.h"
#include "request.h"
#include "util/clock.h"
#include "util/log.h"

/* Commands wait for company until they are this fraction of the depth. More would leave the disk idle. */
#define BATCHES_PER_DEPTH 4
/* The signal may go to another thread, so a sleeper has to look. */
#define SIGNAL_CHECK_PERIOD (100 * MSEC)
#define PATIENCE_AFTER_SIGNAL (2 * SEC)
#define NEVER UINT64_MAX

/* A request is free, or on one of the three lists. */
struct job {
	struct nvl_reactor *reactor;
	struct nvl_list queued, submitted, completed;
	unsigned completed_count;
	unsigned backlog; /* completions that the last turn left, and fio has yet to take */
	unsigned unsent;  /* submitted since the last turn */
	bool abandoned;	  /* a disk still has requests and buffers, which are therefore never freed */
	unsigned depth;
	size_t buffers_size;
	struct io_u **events;
	struct request requests[];
};

static void list_as_completed(struct job *job, struct request *request)
{
	nvl_list_remove(&request->link);
	nvl_list_append(&job->completed, &request->link);
	job->completed_count++;
}

static void complete(struct nvl_bdev_io *io)
{
	struct request *request = nvl_container_of(io, struct request, io);

	if (unlikely(request->job->abandoned))
		return;
	request_finish(request);
	list_as_completed(request->job, request);
}

static enum nvl_progress take_turn(struct job *job)
{
	enum nvl_progress progress = nvl_reactor_turn(job->reactor);

	job->backlog = job->completed_count;
	job->unsent = 0;
	return progress;
}

enum fio_q_status job_queue(struct thread_data *td, struct io_u *unit)
{
	struct job *job = td->io_ops_data;
	struct request *request = &job->requests[unit->index];

	unit->error = unlikely(job->abandoned) ? ECANCELED : request_prepare(request, td, unit);
	if (unlikely(unit->error))
		return FIO_Q_COMPLETED;
	request->io.done = complete;
	nvl_list_append(&job->queued, &request->link);
	return FIO_Q_QUEUED;
}

/* Before the submission, which is the whole I/O for a disk in memory. */
static void stamp_issue_time(struct thread_data *td, struct job *job)
{
	struct timespec now;

	fio_gettime(&now, NULL);
	nvl_list_for_each(request, &job->queued, struct request, link) {
		request->unit->issue_time = now;
		io_u_queued(td, request->unit);
	}
	if (td->o.read_iolog_file)
		td->last_issue = now;
}

int job_commit(struct thread_data *td)
{
	struct job *job = td->io_ops_data;
	unsigned count = 0;

	if (nvl_list_empty(&job->queued))
		return 0;
	if (fio_fill_issue_time(td))
		stamp_issue_time(td, job);
	/* fio may have slept since the last turn, and timeouts count from here. */
	job->reactor->now = nvl_clock_now();
	nvl_list_drain(request, &job->queued, struct request, link) {
		nvl_list_append(&job->submitted, &request->link);
		nvl_bdev_submit(request->bdev->channel[job->reactor->index], &request->io);
		count++;
	}
	io_u_mark_submit(td, count);
	job->unsent += count;
	/* With a backlog fio is about to submit more, and one send can carry it all. Not so in a replay,
	 * which sleeps between commands without collecting. */
	if (!job->backlog || job->unsent * BATCHES_PER_DEPTH >= job->depth || td->o.read_iolog_file)
		take_turn(job);
	return 0;
}

static NVL_COLD void abandon(struct job *job)
{
	nvl_warn_limited("fio was interrupted, and gives up on I/O that a disk has not answered");
	job->abandoned = true;
	nvl_list_for_each(request, &job->submitted, struct request, link) {
		request->unit->error = ECANCELED;
		list_as_completed(job, request);
	}
}

static void await_completions(struct job *job, unsigned count, uint64_t timeout)
{
	enum nvl_progress progress = take_turn(job);
	uint64_t began = job->reactor->now, last_work = began, give_up_at = NEVER;

	while (job->completed_count < count && !nvl_list_empty(&job->submitted)) {
		uint64_t now = job->reactor->now;

		if (now - began >= timeout)
			return;
		if (unlikely(interrupt_has_come()))
			give_up_at = NVL_MIN(give_up_at, now + PATIENCE_AFTER_SIGNAL);
		if (now >= give_up_at)
			abandon(job);
		else if (progress == NVL_WORKED)
			last_work = now;
		else
			nvl_reactor_wait(job->reactor, progress, last_work,
					 NVL_MIN(timeout - (now - began), SIGNAL_CHECK_PERIOD));
		progress = take_turn(job);
	}
}

int job_get_events(struct thread_data *td, unsigned least, unsigned most, const struct timespec *timeout)
{
	struct job *job = td->io_ops_data;

	if (!job->backlog || job->completed_count < least)
		await_completions(job, least,
				  timeout ? (uint64_t)timeout->tv_sec * SEC + (uint64_t)timeout->tv_nsec
					  : NEVER);

	unsigned count = NVL_MIN(job->completed_count, most);

	for (unsigned i = 0; i < count; i++)
		job->events[i] = nvl_container_of(nvl_list_pop(&job->completed), struct request, link)->unit;
	job->completed_count -= count;
	job->backlog -= NVL_MIN(job->backlog, count);
	return (int)count;
}

struct io_u *job_event(struct thread_data *td, int index)
{
	struct io_u *unit = ((struct job *)td->io_ops_data)->events[index];

	/* fio 3.33 takes any sync that ends here for a success. */
	if (unlikely(unit->error) && ddir_sync(unit->ddir))
		io_u_log_error(td, unit);
	return unit;
}

int job_alloc_buffers(struct thread_data *td, size_t size)
{
	struct job *job = td->io_ops_data;

	job->buffers_size = size;
	td->orig_buffer = nvl_dma_alloc(size, nvl_env_node_of_cpu(sched_getcpu()));
	return !td->orig_buffer;
}

void job_free_buffers(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	if (!job)
		return;
	/* After an error fio may not have collected its I/O. Every job comes here before its end. */
	await_completions(job, UINT_MAX, NEVER);
	if (!job->abandoned)
		nvl_dma_free(td->orig_buffer, job->buffers_size);
}

int job_begin(struct thread_data *td, struct nvl_reactor *reactor, struct nvl_error *err)
{
	unsigned depth = td->o.iodepth;
	struct job *job = nvl_alloc_lines(sizeof(*job) + depth * sizeof(job->requests[0]));

	if (job)
		job->events = calloc(depth, sizeof(struct io_u *));
	if (!job || !job->events) {
		free(job);
		return nvl_fail_no_memory(err);
	}
	job->reactor = reactor;
	job->depth = depth;
	nvl_list_init(&job->queued);
	nvl_list_init(&job->submitted);
	nvl_list_init(&job->completed);
	for (unsigned i = 0; i < depth; i++)
		job->requests[i].job = job;
	nvl_reactor_borrow(reactor);
	td->io_ops_data = job;
	return 0;
}

void job_end(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	nvl_reactor_give_back(job->reactor);
	td->io_ops_data = NULL;
	if (job->abandoned)
		return;
	for (unsigned i = 0; i < job->depth; i++)
		request_destroy(&job->requests[i]);
	free(job->events);
	free(job);
}
