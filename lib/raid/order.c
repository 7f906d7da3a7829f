/* Locks on pieces. Members may carry out the I/O that they have in any order, so two writes that overlap must
 * not be under way together.
 *
 * bdev/range_lock.h does not do here: it lets plain writes pass each other, and its locks share one mutex. */
#include "raid/mirror.h"

static struct rd_bucket *enter(struct rd_mirror *mirror, uint32_t region)
{
	struct rd_bucket *bucket = &mirror->buckets[region % RD_BUCKETS];

	if (mirror->needs_locks)
		pthread_mutex_lock(&bucket->mutex);
	return bucket;
}

static void leave(const struct rd_mirror *mirror, struct rd_bucket *bucket)
{
	if (mirror->needs_locks)
		pthread_mutex_unlock(&bucket->mutex);
}

/* A piece waits for the newest older one that it overlaps. Returns false if there is none. */
static bool park(const struct rd_bucket *bucket, struct rd_request *request)
{
	const struct nvl_interval *own = &request->interval;
	struct nvl_interval *older = nvl_intervals_find(&bucket->pieces, own->start, own->end, own->rank);

	if (older)
		nvl_list_append(&nvl_container_of(older, struct rd_request, interval)->waiters,
				&request->link);
	return older;
}

void nvl_rd_lock(struct rd_request *request, void (*next)(struct rd_request *request))
{
	struct rd_mirror *mirror = request->op.channel->mirror;

	request->next = next;
	request->interval.start = request->offset;
	request->interval.end = request->offset + request->len;
	nvl_list_init(&request->waiters);

	struct rd_bucket *bucket = enter(mirror, request->region);

	request->interval.rank = ++bucket->last_rank;

	bool must_wait = unlikely(bucket->pieces.root) && park(bucket, request);

	nvl_intervals_add(&bucket->pieces, &request->interval);
	leave(mirror, bucket);
	if (likely(!must_wait))
		next(request);
}

static void deliver_grant(struct nvl_msg *msg)
{
	struct rd_request *request = nvl_container_of(msg, struct rd_request, msg);

	if (request->io || !request->op.channel->mirror->is_stopped)
		request->next(request);
}

void nvl_rd_unlock(struct rd_request *request)
{
	struct rd_mirror *mirror = request->op.channel->mirror;
	struct rd_bucket *bucket = enter(mirror, request->region);

	nvl_intervals_remove(&bucket->pieces, &request->interval);
	nvl_list_drain(waiter, &request->waiters, struct rd_request, link)
		if (!park(bucket, waiter))
			nvl_post(waiter->op.channel->base.reactor, &waiter->msg, deliver_grant);
	leave(mirror, bucket);
}

/* A write that takes its lock after this finds the mark, and removes it. */
bool nvl_rd_mark_if_idle(struct rd_mirror *mirror, uint32_t region)
{
	uint64_t start = region * mirror->region_size;
	struct rd_bucket *bucket = enter(mirror, region);
	uint8_t expected = RD_DIRTY;
	bool is_marked =
		!nvl_intervals_find(&bucket->pieces, start, start + mirror->region_size, UINT64_MAX) &&
		rd_swap_if(mirror->regions[region], expected, RD_DIRTY | RD_CANDIDATE);

	leave(mirror, bucket);
	return is_marked;
}
