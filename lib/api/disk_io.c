/* I/O on a program's own disks: the public face of a back end's `submit`. It translates each I/O, checks what
 * the program asks of the disk below, and brings completions back to the I/O's reactor. */
#include "api/vendor.h"

#include "util/clock.h"

#include <stdlib.h>

/* Marks a result that is an NVMe status from the disk below. */
#define FROM_BELOW 0x10000

_Static_assert(NVL_DISK_READ == (int)NVL_BDEV_READ && NVL_DISK_WRITE == (int)NVL_BDEV_WRITE &&
		       NVL_DISK_UNMAP == (int)NVL_BDEV_UNMAP && NVL_DISK_ZERO == (int)NVL_BDEV_ZERO &&
		       NVL_DISK_FLUSH == (int)NVL_BDEV_FLUSH && NVL_IO_BUFFER_SIZE_MAX == NVL_BUF_MAX,
	       "the public names stand for the private ones");

/* An I/O that the program's disk has been given. */
struct request {
	struct nvl_io shown;
	struct nvl_bdev_io *upper;
	bool completed, has_gone_below;
	int result;
	unsigned below; /* I/Os under way for it */
	struct nvl_buf *buffers[NVL_IO_BUFFERS_MAX];
	void (*next)(void *state, struct nvl_io *io);
};

/* An I/O that the disk has started on the one below. */
struct below {
	struct nvl_bdev_io lower;
	struct request *request;
	nvl_below_done *done;
	void *context;
	bool submitting;
};

struct nvl_vendor_io {
	union {
		struct request request;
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

static void give_back(struct nvl_bdev_channel *channel, void *request_or_below)
{
	struct nvl_vendor_io *io = request_or_below;

	io->next_free = *free_list(channel);
	*free_list(channel) = io;
}

static void post(struct nvl_bdev_channel *channel, void *request_or_below, void (*deliver)(struct nvl_msg *))
{
	nvl_post(channel->reactor, &((struct nvl_vendor_io *)request_or_below)->msg, deliver);
}

static unsigned *posting(struct nvl_bdev_channel *channel)
{
	return &nvl_container_of(channel, struct nvl_vendor_channel, base)->posting;
}

/* The message may complete the disk's last I/O before the posting thread has finished waking the reactor. The
 * count `posting` keeps the disk open, and so the reactor alive, until that thread is done. */
static void post_from_any_thread(struct request *request, void (*deliver)(struct nvl_msg *))
{
	struct nvl_bdev_channel *channel = request->upper->channel;
	bool is_foreign = inside != channel;

	if (is_foreign)
		__atomic_fetch_add(posting(channel), 1, __ATOMIC_RELAXED);
	post(channel, request, deliver);
	if (is_foreign)
		__atomic_fetch_sub(posting(channel), 1, __ATOMIC_RELEASE);
}

static struct nvl_vendor_io *subject_of(struct nvl_msg *msg)
{
	return nvl_container_of(msg, struct nvl_vendor_io, msg);
}

static uint16_t status_of(const struct request *request)
{
	if (request->result > FROM_BELOW && request->result <= FROM_BELOW + UINT16_MAX)
		return (uint16_t)request->result;
	if (request->result == -ENOLINK)
		return NVL_SC_PATH_ERROR;
	return nvl_bdev_status_of_errno(request->upper->op,
					request->result == INT_MIN ? EIO : abs(request->result));
}

/* The disk below may still be using the request's memory when the program completes it. */
static void end_request_if_due(struct request *request)
{
	struct nvl_bdev_io *upper = request->upper;
	struct nvl_pool *pool = &upper->channel->reactor->pool;

	if (!request->completed || request->below)
		return;

	uint16_t status = status_of(request);

	for (unsigned i = 0; i < NVL_IO_BUFFERS_MAX && request->buffers[i]; i++)
		nvl_buf_put(pool, request->buffers[i]);
	give_back(upper->channel, request);
	nvl_bdev_complete(upper, status);
}

static void deliver_completion(struct nvl_msg *msg)
{
	struct request *request = &subject_of(msg)->request;

	request->completed = true;
	end_request_if_due(request);
}

/* This always goes by message. The program may hold a lock of its own here, and completing at once could
 * bring the host's next command into its code. */
void nvl_io_complete(struct nvl_io *io, int result)
{
	struct request *request = nvl_container_of(io, struct request, shown);

	request->result = result;
	post_from_any_thread(request, deliver_completion);
}

static void deliver_continuation(struct nvl_msg *msg)
{
	struct request *request = &subject_of(msg)->request;
	const struct nvl_bdev_channel *channel = request->upper->channel;

	call_disk(channel, request->next(disk_of(channel)->info.state, &request->shown));
}

void nvl_io_continue(struct nvl_io *io, void (*next)(void *state, struct nvl_io *io))
{
	struct request *request = nvl_container_of(io, struct request, shown);

	request->next = next;
	post_from_any_thread(request, deliver_continuation);
}

/* A disk without a cache is never asked for `durable`, because each of its writes is durable already. */
uint8_t nvl_vendor_lacks(const struct nvl_vendor_disk *disk)
{
	const struct nvl_disk_info *info = &disk->info;

	return (info->can_fua && disk->base.has_cache ? 0 : NVL_BDEV_LACKS_FUA) |
	       (info->can_zero ? 0 : NVL_BDEV_LACKS_ZERO) | (info->can_unmap ? 0 : NVL_BDEV_LACKS_UNMAP);
}

static struct nvl_io translate(const struct nvl_bdev_io *upper)
{
	struct nvl_io io = { .size = sizeof(io),
			     .op = (enum nvl_disk_op)upper->op,
			     .reactor = upper->channel->reactor->index };

	if (upper->op == NVL_BDEV_FLUSH)
		return io;
	io.offset = upper->offset;
	io.len = upper->len;
	io.data = upper->op <= NVL_BDEV_WRITE ? upper->data : NULL;
	io.durable = upper->flags & NVL_BDEV_FUA;
	io.may_unmap = upper->op == NVL_BDEV_ZERO && upper->flags & NVL_BDEV_DEALLOCATE;
	return io;
}

void nvl_vendor_submit(struct nvl_bdev_io *upper)
{
	struct nvl_bdev_channel *channel = upper->channel;
	const struct nvl_vendor_disk *disk = disk_of(channel);

	if (unlikely(!nvl_vendor_is_open(disk))) {
		nvl_bdev_complete(upper, NVL_SC_PATH_ERROR);
		return;
	}
	if (upper->op != NVL_BDEV_FLUSH && !upper->len) {
		nvl_bdev_complete(upper, NVL_SC_SUCCESS);
		return;
	}

	struct nvl_vendor_io *io = take(channel);

	if (!io) {
		nvl_bdev_complete(upper, NVL_SC_INTERNAL);
		return;
	}
	io->request = (struct request){ .shown = translate(upper), .upper = upper };
	if (disk->kind->poll)
		nvl_poller_start(channel->reactor, &channel->poller);
	call_disk(channel, disk->kind->submit(disk->info.state, &io->request.shown));
}

void *nvl_io_buffer(struct nvl_io *io, size_t size)
{
	struct request *request = nvl_container_of(io, struct request, shown);

	if (inside != request->upper->channel || !size || size > NVL_BUF_MAX)
		return NULL;
	for (unsigned i = 0; i < NVL_IO_BUFFERS_MAX; i++) {
		if (request->buffers[i])
			continue;
		request->buffers[i] = nvl_buf_get(&inside->reactor->pool, size);
		return request->buffers[i] ? request->buffers[i]->data : NULL;
	}
	return NULL;
}

static bool lies_in(const void *data, uint64_t len, const void *area, uint64_t area_len)
{
	return area && len <= area_len && (uintptr_t)data - (uintptr_t)area <= area_len - len;
}

/* A program must not read into a write's data buffer. That buffer may be the zeros that an emulated Write
 * Zeroes goes on to write again. */
static bool may_use(const struct request *request, const void *data, uint64_t len, bool to_change)
{
	for (unsigned i = 0; i < NVL_IO_BUFFERS_MAX && request->buffers[i]; i++)
		if (lies_in(data, len, request->buffers[i]->data, request->buffers[i]->size))
			return true;
	return (!to_change || request->upper->op == NVL_BDEV_READ) &&
	       lies_in(data, len, request->shown.data, request->shown.len);
}

static int check_below(const struct request *request, const struct nvl_bdev *lower,
		       const struct nvl_bdev_io *io)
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
	if (io->op <= NVL_BDEV_WRITE && (!may_use(request, io->data, io->len, io->op == NVL_BDEV_READ) ||
					 (uintptr_t)io->data & (lower->alignment - 1)))
		return -EFAULT;
	return 0;
}

static void end_below(struct below *below)
{
	struct request *request = below->request;
	struct nvl_bdev_channel *channel = request->upper->channel;
	int result = below->lower.status ? FROM_BELOW | below->lower.status : 0;

	request->upper->cancel = NULL;
	if (below->done)
		call_disk(channel,
			  below->done(disk_of(channel)->info.state, &request->shown, below->context, result));
	else
		nvl_io_complete(&request->shown, result);
	give_back(channel, below);
	request->below--;
	end_request_if_due(request);
}

static void deliver_below(struct nvl_msg *msg)
{
	end_below(&subject_of(msg)->below);
}

static void lower_done(struct nvl_bdev_io *lower)
{
	struct below *below = nvl_container_of(lower, struct below, lower);

	if (below->submitting)
		post(below->request->upper->channel, below, deliver_below);
	else
		end_below(below);
}

/* A program cannot tell a cancelled I/O from a failed one, and may be halfway through an update of its own.
 * So an I/O below can be cancelled only if it is the first, and its result goes straight to the host. */
static void allow_or_bar_cancelling(struct below *below)
{
	struct request *request = below->request;
	bool passes_through = !below->done && !request->has_gone_below;

	request->has_gone_below = true;
	request->upper->cancel = NULL;
	if (passes_through && !(request->upper->flags & NVL_BDEV_MUST_RUN))
		nvl_bdev_delegate(request->upper, &below->lower);
	else
		below->lower.flags |= NVL_BDEV_MUST_RUN;
}

int nvl_io_submit_to(struct nvl_io *io, unsigned index, enum nvl_disk_op op, uint64_t offset, uint64_t len,
		     void *data, nvl_below_done *done, void *context)
{
	struct request *request = nvl_container_of(io, struct request, shown);
	struct nvl_bdev_channel *channel = request->upper->channel;
	const struct nvl_bdev *lower =
		index < channel->bdev->lower_count ? nvl_bdev_lower(channel->bdev, index) : NULL;
	struct nvl_bdev_io wanted = { .op = (uint8_t)op,
				      .done = lower_done,
				      .is_orphan = request->upper->is_orphan,
				      .origin = request->upper->origin };

	if (!lower || inside != channel)
		return lower ? -EPERM : -ENODEV;
	if (op != NVL_DISK_FLUSH) {
		wanted.offset = offset;
		wanted.len = len;
		wanted.data = data;
	}
	if (io->durable && (op == NVL_DISK_WRITE || op == NVL_DISK_ZERO))
		wanted.flags = NVL_BDEV_FUA;
	if (io->may_unmap && op == NVL_DISK_ZERO)
		wanted.flags |= NVL_BDEV_DEALLOCATE;
	if (op != NVL_DISK_READ && op < NVL_DISK_FLUSH && channel->bdev->lower[index]->user.only_reads)
		return -EROFS;

	int rc = (unsigned)op > NVL_DISK_FLUSH ? -EINVAL : check_below(request, lower, &wanted);
	struct nvl_vendor_io *own = rc ? NULL : take(channel);

	if (!own)
		return rc ? rc : -ENOMEM;
	own->below = (struct below){ wanted, request, done, context, .submitting = true };
	request->below++;
	allow_or_bar_cancelling(&own->below);
	nvl_bdev_submit(lower->channel[channel->reactor->index], &own->below.lower);
	own->below.submitting = false;
	return 0;
}

int nvl_io_submit_below(struct nvl_io *io, enum nvl_disk_op op, uint64_t offset, uint64_t len, void *data,
			nvl_below_done *done, void *context)
{
	return nvl_io_submit_to(io, 0, op, offset, len, data, done, context);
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
