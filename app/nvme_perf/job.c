#include "job.h"

#include "env/memory.h"
#include "stamp.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>
#include <sys/eventfd.h>

/* So that a disk that fails everything at once does not take the whole core. */
#define PAUSE_WHEN_PARKED (1 * MSEC)

struct job_io {
	struct job *job;
	uint64_t slot;
	uint64_t started_at; /* 0 unless it is in flight */
	struct nvl_bdev_io io;
	struct nvl_list link;
} NVL_OWN_LINE;

static void park(struct job *job, struct job_io *io)
{
	nvl_list_append(&job->parked, &io->link);
	if (!nvl_timer_armed(&job->unpark))
		nvl_after(job->plan.reactor, &job->unpark, PAUSE_WHEN_PARKED);
}

static void end_measurement(struct job *job, uint64_t now)
{
	job->measure_until = NVL_MIN(job->measure_until, now);
}

static void retire(struct job *job, uint64_t now)
{
	if (--job->active)
		return;
	end_measurement(job, now);
	if (job->bulk_writer)
		end_measurement(job->bulk_writer, now);
	if (job->writer && !job->reading_back && !job->cancelled) {
		job->reading_back = true;
		for (; job->active < job->plan.depth; job->active++)
			park(job, &job->ios[job->active]);
		return;
	}
	nvl_store(job->done, true);
	eventfd_write(job->plan.wake_fd, 1);
}

static uint64_t choose_slot(struct job *job)
{
	if (job->plan.random)
		return job->zipf.count ? zipf_draw(&job->zipf, &job->dice)
				       : dice_below(&job->dice, job->plan.slots);
	if (job->next_slot == job->plan.slots)
		job->next_slot = 0;
	return job->next_slot++;
}

/* False if there is nothing more to do. */
static bool choose(struct job *job, struct job_io *io, uint64_t now)
{
	if (unlikely(job->reading_back)) {
		io->io.op = NVL_BDEV_READ;
		return !job->cancelled && ledger_begin_read_back(&job->ledger, &io->slot);
	}
	if (unlikely(now >= job->measure_until || !job->ios_left || job->cancelled))
		return false;

	bool reads = dice_below(&job->dice, 100) < job->plan.read_percent;

	job->ios_left--;
	io->slot = choose_slot(job);
	if (unlikely(job->writer)) {
		reads = reads && ledger_begin_read(&job->ledger, &io->slot, &job->dice);
		if (!reads)
			ledger_begin_write(&job->ledger, &io->slot);
	}
	io->io.op = reads ? NVL_BDEV_READ : NVL_BDEV_WRITE;
	return true;
}

static struct stamp stamp_of(const struct job *job, const struct job_io *io)
{
	return (struct stamp){ io->io.offset, job->writer,
			       job->writer ? job->ledger.entries[io->slot].version : 0 };
}

/* `now` comes from the clock, never from the turn's start, and is from before the submission. */
static void issue(struct job *job, struct job_io *io, uint64_t now)
{
	if (unlikely(!choose(job, io, now))) {
		retire(job, now);
		return;
	}
	io->io.offset = job->plan.start + io->slot * job->plan.io_size;
	io->started_at = now;
	if (unlikely(job->plan.verify)) {
		if (io->io.op == NVL_BDEV_WRITE)
			stamp_write(io->io.data, io->io.len, stamp_of(job, io));
		else
			stamp_erase(io->io.data, io->io.len);
		io->started_at = nvl_clock_now();
	}
	job->submitting = true;
	nvl_bdev_submit(job->channel, &io->io);
	job->submitting = false;
}

static void issue_parked(struct nvl_timer *timer)
{
	struct job *job = nvl_container_of(timer, struct job, unpark);
	struct nvl_list due;

	nvl_list_take_all(&due, &job->parked);
	nvl_list_drain(io, &due, struct job_io, link)
		issue(job, io, nvl_clock_now());
}

static NVL_COLD void note_error(struct job *job, const char *message)
{
	uint64_t nth = job->plan.options->log_every_nth_error;

	if (nth ? job->errors % nth == 0 : !job->errors)
		nvl_log_limited(NVL_LOG_ERROR, "%s: %s", job->plan.disk->name, message);
	job->errors++;
	if (nth)
		return;
	job_cancel(job);
	nvl_store(job->failed, true);
	eventfd_write(job->plan.wake_fd, 1);
}

static NVL_COLD void note_failure(struct job *job, const struct nvl_bdev_io *io)
{
	struct nvl_error err;

	nvl_error_set(&err, EIO, "a %s at byte %" PRIu64 " failed with status %#x",
		      io->op == NVL_BDEV_READ ? "read" : "write", io->offset, io->status & NVL_SC_MASK);
	note_error(job, err.message);
}

static __attribute__((noinline)) void verify(struct job *job, const struct job_io *io)
{
	struct nvl_error err;

	if (io->io.op == NVL_BDEV_WRITE) {
		ledger_end_write(&job->ledger, io->slot, !io->io.status);
		return;
	}
	if (job->writer)
		ledger_end_read(&job->ledger, io->slot);
	if (io->io.status)
		return;
	if (stamp_check(io->io.data, io->io.len, stamp_of(job, io), &err)) {
		job->mismatches++;
		note_error(job, err.message);
	} else {
		job->verified++;
	}
}

static void measure(struct job *job, const struct job_io *io, uint64_t now)
{
	struct measurement *measurement = &job->measured[io->io.op];

	if (unlikely(now < job->measure_from || job->reading_back))
		return;
	histogram_add(&measurement->latency, now - io->started_at);
	measurement->ios += now < job->measure_until;
}

static void complete(struct nvl_bdev_io *bdev_io)
{
	struct job_io *io = nvl_container_of(bdev_io, struct job_io, io);
	struct job *job = io->job;
	uint64_t now = nvl_clock_now();

	if (unlikely(job->closed))
		return;
	if (likely(!bdev_io->status)) {
		disk_count_io(job->plan.disk, bdev_io, &job->traffic);
		measure(job, io, now);
	} else {
		note_failure(job, bdev_io);
	}
	io->started_at = 0;
	nvl_count(job->completions, 1);
	if (unlikely(job->plan.verify))
		verify(job, io);
	/* From inside a submission, the next one would recurse. */
	if (unlikely(job->submitting || bdev_io->status))
		park(job, io);
	else
		issue(job, io, now);
}

/* A nap would count as latency: a local drive cannot wake a reactor, and RDMA only by an interrupt. */
static enum nvl_progress keep_awake(struct nvl_poller *poller)
{
	return nvl_container_of(poller, struct job, keep_awake)->active ? NVL_WORKED : NVL_IDLE;
}

void job_start(struct job *job)
{
	const struct options *options = job->plan.options;
	uint64_t now = nvl_clock_now();

	job->measure_from = now + (uint64_t)(options->warm_up_seconds * (double)SEC);
	job->measure_until = job->measure_from + (uint64_t)(options->seconds * (double)SEC);
	job->active = (unsigned)job->plan.depth;
	if (!is_tcp(job->plan.disk->id))
		nvl_poller_start(job->plan.reactor, &job->keep_awake);
	for (unsigned i = 0; i < job->plan.depth; i++)
		issue(job, &job->ios[i], now);
}

void job_cancel(struct job *job)
{
	job->cancelled = true;
	end_measurement(job, nvl_clock_now());
}

void job_close(struct job *job)
{
	job_cancel(job);
	job->closed = true;
	nvl_timer_cancel(&job->plan.reactor->timers, &job->unpark);
	nvl_list_remove(&job->keep_awake.link);

	uint64_t now = nvl_clock_now();

	for (const struct job_io *io = job->ios; io < job->ios + job->plan.depth; io++) {
		if (io->started_at) {
			job->unfinished++;
			measure(job, io, now); /* it has taken at least this long */
		}
	}
}

static uint64_t buffer_stride(const struct job_plan *plan)
{
	return NVL_ROUND_UP(plan->io_size, plan->options->buffer_alignment);
}

uint64_t job_memory_size(const struct job_plan *plan)
{
	return plan->depth * buffer_stride(plan) + plan->options->buffer_alignment;
}

/* Random bytes, so that nothing below can compress them. */
static void prepare_ios(struct job *job)
{
	uint64_t alignment = job->plan.options->buffer_alignment;
	uint8_t *data = job->memory + (-(uintptr_t)job->memory & (alignment - 1));

	for (size_t word = 0; word < job->memory_size / sizeof(uint64_t); word++)
		((uint64_t *)job->memory)[word] = dice_roll(&job->dice);
	for (unsigned i = 0; i < job->plan.depth; i++, data += buffer_stride(&job->plan))
		job->ios[i] =
			(struct job_io){ .job = job,
					 .io = { .len = job->plan.io_size, .data = data, .done = complete } };
}

int job_create(const struct job_plan *plan, struct job **out, struct nvl_error *err)
{
	struct job *job = nvl_alloc_lines(sizeof(*job));
	struct nvl_uuid seed;

	if (!job)
		return nvl_fail_no_memory(err);
	nvl_uuid_random(&seed);
	memcpy(&job->dice, &seed, sizeof(job->dice));
	job->plan = *plan;
	job->channel = plan->disk->bdev->channel[plan->reactor->index];
	job->ios_left = plan->io_limit;
	job->unpark.fire = issue_parked;
	job->keep_awake.poll = keep_awake;
	nvl_list_init(&job->parked);
	if (plan->random && plan->options->zipf_theta > 0)
		zipf_init(&job->zipf, plan->slots, plan->options->zipf_theta);
	if (plan->verify && plan->read_percent < 100)
		job->writer = dice_roll(&job->dice) | 1;
	job->ios = nvl_alloc_lines(plan->depth * sizeof(job->ios[0]));
	job->memory_size = job_memory_size(plan);
	job->memory = nvl_dma_alloc(job->memory_size, plan->reactor->node);
	if (!job->ios || !job->memory || (job->writer && !ledger_init(&job->ledger, (uint32_t)plan->slots))) {
		job_destroy(job);
		return nvl_fail(err, ENOMEM, "out of memory for %" PRIu64 " buffers of %" PRIu64 " bytes",
				plan->depth, plan->io_size);
	}
	prepare_ios(job);
	*out = job;
	return 0;
}

void job_destroy(struct job *job)
{
	ledger_destroy(&job->ledger);
	nvl_dma_free(job->memory, job->memory_size);
	free(job->ios);
	free(job);
}
