/* I/O on a program's own disks. What a disk cannot do is made of what it can, one step after another. */
#include "api/vendor.h"

#include "util/clock.h"

#include <stdlib.h>

/* Marks a result that is an NVMe status from the disk below. */
#define FROM_BELOW 0x10000
#define ZEROS_SIZE NVL_BDEV_BLOCK_MAX

_Static_assert(NVL_DISK_READ == (int)NVL_BDEV_READ && NVL_DISK_WRITE == (int)NVL_BDEV_WRITE &&
		       NVL_DISK_UNMAP == (int)NVL_BDEV_UNMAP && NVL_DISK_ZERO == (int)NVL_BDEV_ZERO &&
		       NVL_DISK_FLUSH == (int)NVL_BDEV_FLUSH && NVL_IO_BUFFER_SIZE_MAX == NVL_BUF_MAX,
	       "the public names stand for the private ones");

/* An I/O that the disk is given. */
struct step {
	struct nvl_io shown;
	struct nvl_bdev_io *upper;
	uint64_t done_bytes; /* of `upper`, when this step has ended */
	bool needs_flush, completed;
	int result;
	unsigned below; /* I/Os under way for it */
	struct nvl_buf *zeros, *buffers[NVL_IO_BUFFERS_MAX];
	void (*next)(void *state, struct nvl_io *io);
};

/* An I/O that the disk has started on the one below. */
struct below {
	struct nvl_bdev_io lower;
	struct step *step;
	nvl_below_done *done;
	void *context;
	bool submitting;
};

struct nvl_vendor_io {
	union {
		struct step step;
		struct below below;
		struct nvl_vendor_io *next_free;
	};
	struct nvl_msg msg;
};

/* The channel for which this thread is in the program's code. */
static __thread const struct nvl_bdev_channel *inside;

#define call_disk(channel, call)                                                                             \
	do {                                                                                                 \
		const struct nvl_bdev_channel *outer = inside;                                               \
		inside = (channel);                                                                          \
		(call);                                                                                      \
		inside = outer;                                                                              \
	} while (0)

static const struct nvl_vendor_disk *disk_of(const struct nvl_bdev_channel *channel)
{
	return nvl_container_of(channel->bdev, struct nvl_vendor_disk, base);
}

static struct nvl_vendor_io **free_list(struct nvl_bdev_channel *channel)
{
	return &nvl_container_of(channel, struct nvl_vendor_channel, base)->free;
}

static struct nvl_vendor_io *take(struct nvl_bdev_channel *channel)
{
	struct nvl_vendor_io *io = *free_list(channel);

	if (!io)
		return malloc(sizeof(*io));
	*free_list(channel) = io->next_free;
	return io;
}

static void give_back(struct nvl_bdev_channel *channel, void *step_or_below)
{
	struct nvl_vendor_io *io = step_or_below;

	io->next_free = *free_list(channel);
	*free_list(channel) = io;
}

static void post(struct nvl_bdev_channel *channel, void *step_or_below, void (*deliver)(struct nvl_msg *))
{
	nvl_post(channel->reactor, &((struct nvl_vendor_io *)step_or_below)->msg, deliver);
}

static unsigned *posting(struct nvl_bdev_channel *channel)
{
	return &nvl_container_of(channel, struct nvl_vendor_channel, base)->posting;
}

/* The message may end the last I/O, and the target be destroyed, before another thread has woken the reactor.
 */
static void post_from_any_thread(struct step *step, void (*deliver)(struct nvl_msg *))
{
	struct nvl_bdev_channel *channel = step->upper->channel;
	bool is_foreign = inside != channel;

	if (is_foreign)
		__atomic_fetch_add(posting(channel), 1, __ATOMIC_RELAXED);
	post(channel, step, deliver);
	if (is_foreign)
		__atomic_fetch_sub(posting(channel), 1, __ATOMIC_RELEASE);
}

static struct nvl_vendor_io *subject_of(struct nvl_msg *msg)
{
	return nvl_container_of(msg, struct nvl_vendor_io, msg);
}

static void begin_step(struct step *step)
{
	const struct nvl_bdev_io *upper = step->upper;
	struct nvl_bdev_channel *channel = upper->channel;
	const struct nvl_vendor_disk *disk = disk_of(channel);
	struct nvl_io *io = &step->shown;

	*io = (struct nvl_io){ .size = sizeof(*io),
			       .op = NVL_DISK_FLUSH,
			       .reactor = channel->reactor->index };
	if (upper->op != NVL_BDEV_FLUSH && step->done_bytes < upper->len) {
		io->op = step->zeros ? NVL_DISK_WRITE : (enum nvl_disk_op)upper->op;
		io->offset = upper->offset + step->done_bytes;
		io->len = upper->len - step->done_bytes;
		io->durable = upper->flags & NVL_BDEV_FUA && !step->needs_flush;
		io->may_unmap = io->op == NVL_DISK_ZERO && upper->flags & NVL_BDEV_DEALLOCATE;
		io->data = upper->op <= NVL_BDEV_WRITE ? upper->data : NULL;
		if (step->zeros) {
			io->data = step->zeros->data;
			io->len = NVL_MIN(io->len, ZEROS_SIZE - ZEROS_SIZE % disk->base.block_size);
		}
		step->done_bytes += io->len;
	} else {
		step->needs_flush = false;
	}
	if (disk->kind->poll)
		nvl_poller_start(channel->reactor, &channel->poller);
	call_disk(channel, disk->kind->submit(disk->info.state, io));
}

static void deliver_next_step(struct nvl_msg *msg)
{
	begin_step(&subject_of(msg)->step);
}

static uint16_t status_of(const struct step *step)
{
	if (step->result > FROM_BELOW && step->result <= FROM_BELOW + UINT16_MAX)
		return (uint16_t)step->result;
	return nvl_bdev_status_of_errno(step->upper->op, step->result == INT_MIN ? EIO : abs(step->result));
}

/* The disk below may still be using the step's memory when the program completes it. */
static void end_step_if_due(struct step *step)
{
	struct nvl_bdev_io *upper = step->upper;
	struct nvl_pool *pool = &upper->channel->reactor->pool;

	if (!step->completed || step->below)
		return;

	uint16_t status = status_of(step);

	for (unsigned i = 0; i < NVL_IO_BUFFERS_MAX && step->buffers[i]; i++) {
		nvl_buf_put(pool, step->buffers[i]);
		step->buffers[i] = NULL;
	}
	if (!status && (step->needs_flush || (step->zeros && step->done_bytes < upper->len))) {
		step->completed = false;
		post(upper->channel, step, deliver_next_step); /* so that others get their turn */
		return;
	}
	if (step->zeros)
		nvl_buf_put(pool, step->zeros);
	give_back(upper->channel, step);
	nvl_bdev_complete(upper, status);
}

static void deliver_completion(struct nvl_msg *msg)
{
	struct step *step = &subject_of(msg)->step;

	step->completed = true;
	end_step_if_due(step);
}

/* Always by message: the host's next command must not enter the disk while it holds a lock of its own. */
void nvl_io_complete(struct nvl_io *io, int result)
{
	struct step *step = nvl_container_of(io, struct step, shown);

	step->result = result;
	post_from_any_thread(step, deliver_completion);
}

static void deliver_continuation(struct nvl_msg *msg)
{
	struct step *step = &subject_of(msg)->step;
	const struct nvl_bdev_channel *channel = step->upper->channel;

	call_disk(channel, step->next(disk_of(channel)->info.state, &step->shown));
}

void nvl_io_continue(struct nvl_io *io, void (*next)(void *state, struct nvl_io *io))
{
	struct step *step = nvl_container_of(io, struct step, shown);

	step->next = next;
	post_from_any_thread(step, deliver_continuation);
}

void nvl_vendor_submit(struct nvl_bdev_io *upper)
{
	struct nvl_bdev_channel *channel = upper->channel;
	const struct nvl_vendor_disk *disk = disk_of(channel);
	bool writes_zeros = upper->op == NVL_BDEV_ZERO && !disk->info.can_zero;

	if ((upper->op == NVL_BDEV_UNMAP && !disk->info.can_unmap) ||
	    (upper->op == NVL_BDEV_FLUSH ? !disk->base.has_cache : !upper->len)) {
		nvl_bdev_complete(upper, NVL_SC_SUCCESS);
		return;
	}

	struct nvl_vendor_io *io = take(channel);
	struct nvl_buf *zeros = io && writes_zeros ? nvl_buf_get(&channel->reactor->pool, ZEROS_SIZE) : NULL;

	if (!io || (writes_zeros && !zeros)) {
		free(io);
		nvl_bdev_complete(upper, NVL_SC_INTERNAL);
		return;
	}
	if (zeros)
		memset(zeros->data, 0, NVL_MIN(upper->len, ZEROS_SIZE));
	io->step = (struct step){ .upper = upper,
				  .zeros = zeros,
				  .needs_flush = upper->flags & NVL_BDEV_FUA && !disk->info.can_fua };
	begin_step(&io->step);
}

void *nvl_io_buffer(struct nvl_io *io, size_t size)
{
	struct step *step = nvl_container_of(io, struct step, shown);

	if (inside != step->upper->channel || !size || size > NVL_BUF_MAX)
		return NULL;
	for (unsigned i = 0; i < NVL_IO_BUFFERS_MAX; i++) {
		if (step->buffers[i])
			continue;
		step->buffers[i] = nvl_buf_get(&inside->reactor->pool, size);
		return step->buffers[i] ? step->buffers[i]->data : NULL;
	}
	return NULL;
}

static bool lies_in(const void *data, uint64_t len, const void *area, uint64_t area_len)
{
	return area && len <= area_len && (uintptr_t)data - (uintptr_t)area <= area_len - len;
}

/* Nothing is read into a write's data: it may be the zeros that later steps write too. */
static bool may_use(const struct step *step, const void *data, uint64_t len, bool to_change)
{
	for (unsigned i = 0; i < NVL_IO_BUFFERS_MAX && step->buffers[i]; i++)
		if (lies_in(data, len, step->buffers[i]->data, step->buffers[i]->size))
			return true;
	return (!to_change || step->upper->op == NVL_BDEV_READ) &&
	       lies_in(data, len, step->shown.data, step->shown.len);
}

static int check_below(const struct step *step, const struct nvl_bdev *lower, const struct nvl_bdev_io *io)
{
	uint64_t end = nvl_load(lower->blocks) * lower->block_size;

	if (io->op == NVL_BDEV_FLUSH)
		return 0;
	if (!io->len || io->len % lower->block_size || io->offset % lower->block_size)
		return -EINVAL;
	if (io->offset > end || io->len > end - io->offset)
		return -ERANGE;
	if (io->op != NVL_BDEV_READ && lower->read_only)
		return -EROFS;
	if (io->op <= NVL_BDEV_WRITE && (!may_use(step, io->data, io->len, io->op == NVL_BDEV_READ) ||
					 (uintptr_t)io->data & (lower->alignment - 1)))
		return -EFAULT;
	return 0;
}

static void end_below(struct below *below)
{
	struct step *step = below->step;
	struct nvl_bdev_channel *channel = step->upper->channel;
	int result = below->lower.status ? FROM_BELOW | below->lower.status : 0;

	if (below->done)
		call_disk(channel,
			  below->done(disk_of(channel)->info.state, &step->shown, below->context, result));
	else
		nvl_io_complete(&step->shown, result);
	give_back(channel, below);
	step->below--;
	end_step_if_due(step);
}

static void deliver_below(struct nvl_msg *msg)
{
	end_below(&subject_of(msg)->below);
}

static void lower_done(struct nvl_bdev_io *lower)
{
	struct below *below = nvl_container_of(lower, struct below, lower);

	if (below->submitting)
		post(below->step->upper->channel, below, deliver_below);
	else
		end_below(below);
}

int nvl_io_submit_below(struct nvl_io *io, enum nvl_disk_op op, uint64_t offset, uint64_t len, void *data,
			nvl_below_done *done, void *context)
{
	struct step *step = nvl_container_of(io, struct step, shown);
	struct nvl_bdev_channel *channel = step->upper->channel;
	const struct nvl_bdev *lower = channel->bdev->lower_count ? nvl_bdev_lower(channel->bdev, 0) : NULL;
	struct nvl_bdev_io wanted = { .op = (uint8_t)op,
				      .done = lower_done,
				      .is_orphan = step->upper->is_orphan };

	if (!lower || inside != channel)
		return lower ? -EPERM : -ENODEV;
	if (op != NVL_DISK_FLUSH) {
		wanted.offset = offset;
		wanted.len = len;
		wanted.data = data;
	}
	if (io->durable && lower->has_cache && (op == NVL_DISK_WRITE || op == NVL_DISK_ZERO))
		wanted.flags = NVL_BDEV_FUA;
	if (io->may_unmap && op == NVL_DISK_ZERO)
		wanted.flags |= NVL_BDEV_DEALLOCATE;

	int rc = (unsigned)op > NVL_DISK_FLUSH ? -EINVAL : check_below(step, lower, &wanted);
	struct nvl_vendor_io *own = rc ? NULL : take(channel);

	if (!own)
		return rc ? rc : -ENOMEM;
	own->below = (struct below){ wanted, step, done, context, .submitting = true };
	step->below++;
	if (op == NVL_DISK_FLUSH && !lower->has_cache)
		lower_done(&own->below.lower);
	else
		nvl_bdev_submit(lower->channel[channel->reactor->index], &own->below.lower);
	own->below.submitting = false;
	return 0;
}

static enum nvl_progress poll_disk(struct nvl_poller *poller)
{
	struct nvl_bdev_channel *channel = nvl_container_of(poller, struct nvl_bdev_channel, poller);
	const struct nvl_vendor_disk *disk = disk_of(channel);
	bool worked;

	if (!channel->in_flight)
		return NVL_IDLE;
	call_disk(channel, worked = disk->kind->poll(disk->info.state, channel->reactor->index));
	return worked ? NVL_WORKED : NVL_WAITING;
}

void nvl_vendor_open_channel(struct nvl_bdev_channel *channel)
{
	channel->poller.poll = poll_disk;
}

void nvl_vendor_close_channel(struct nvl_bdev_channel *channel)
{
	while (__atomic_load_n(posting(channel), __ATOMIC_ACQUIRE))
		nvl_clock_sleep(20 * USEC);
	while (*free_list(channel))
		free(take(channel));
}
