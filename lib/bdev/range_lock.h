/* Range locks and write barriers, across reactors, at almost no cost while none is in use.
 *
 * Each reactor lists its own running writes, without a lock or an atomic operation. A range lock makes later
 * writes to its bytes wait. A barrier visits the reactors by message, and waits on each for the writes that
 * had begun when it arrived.
 *
 * A table sees only the writes that are announced to it with nvl_range_begin_write. `bdev->ranges` is the
 * table for the users of a disk. A disk that orders its own work, such as a mirror, creates a second one: the
 * I/O that a user submits while it holds a lock must not wait for that same lock. */
#pragma once

#include "reactor/reactor.h"

/* No disk reaches this offset. A user may lock the bytes from here on to serialise work of its own. */
#define NVL_RANGE_DISK_END (UINT64_C(1) << 63)

struct nvl_bdev;

/* One reactor's part of a table. Only that reactor touches the lists. */
struct nvl_range_shard {
	struct nvl_list writes;	  /* all ranges that began here, oldest first, with or without a lock */
	struct nvl_list barriers; /* that wait for some of those */
	uint64_t writes_begun;
	struct nvl_task resume_barriers;
	struct nvl_reactor *reactor;
	struct nvl_range_table *table;
} NVL_OWN_LINE;

struct nvl_range_table {
	unsigned lock_count; /* a write reads it without the mutex */
	struct nvl_bdev *bdev;
	pthread_mutex_t mutex;
	struct nvl_list locks; /* granted and waiting ones, oldest first */
	struct nvl_range_shard shards[];
};

struct nvl_barrier {
	union {
		struct nvl_msg msg;   /* while it travels */
		struct nvl_list link; /* while it waits */
	};
	struct nvl_range_shard *origin, *at;
	uint64_t start, end;
	uint64_t
		last_write; /* the number of the newest write that it waits for, on the shard that it is at */
	bool ignores_locks;
	void (*done)(struct nvl_barrier *barrier);
};

/* A running write, or a lock. It belongs to the reactor that began it. A zeroed one is not active. */
struct nvl_range {
	struct nvl_list link;
	struct nvl_range_shard *shard;
	uint64_t start, end; /* in bytes */
	uint64_t number;     /* among the writes of its shard */
	bool is_lock;
	bool is_granted; /* under the table's mutex */
	struct nvl_list lock_link;
	void (*next)(struct nvl_range *range);
	union {
		struct nvl_msg grant;
		struct nvl_barrier drain;
	};
};

/* Returns NULL without memory. Release it with free(). Each lock and barrier counts as an I/O in flight on
 * `bdev`, so the disk is not removed under it. A plain write has to keep the disk busy with its own I/O. */
struct nvl_range_table *nvl_range_table_create(struct nvl_bdev *bdev);

/* The rest runs on `reactor`, or on the range's own reactor, and so do the callbacks. */

/* Calls `next`, perhaps before it returns, once no older lock overlaps. From this call until nvl_range_end,
 * new writes and locks that overlap wait. Writes that are already running go on; see nvl_range_drain. */
void nvl_range_lock(struct nvl_range_table *table, const struct nvl_reactor *reactor, struct nvl_range *range,
		    uint64_t start, uint64_t len, void (*next)(struct nvl_range *range));

/* For a granted lock. Calls `next` once no other write to its bytes is running on any reactor. */
void nvl_range_drain(struct nvl_range *range, void (*next)(struct nvl_range *range));

/* Returns true if the range was still waiting for a lock. Its `next` then never comes, and the caller must
 * call nvl_range_end. */
bool nvl_range_cancel(struct nvl_range *range);

/* Calls `done` once every write and lock that overlaps these bytes, and that began before this call, has
 * ended. Later writes are not held up. Each reactor has then also been between two turns, so whatever was
 * published before the call is seen by all writes that still run. With a `len` of 0 it waits only for that.
 */
void nvl_barrier_start(struct nvl_range_table *table, const struct nvl_reactor *reactor,
		       struct nvl_barrier *barrier, uint64_t start, uint64_t len,
		       void (*done)(struct nvl_barrier *barrier));

/* These are only for the inline functions below. */
void nvl_range_begin_among_locks(struct nvl_range_table *table, const struct nvl_reactor *reactor,
				 struct nvl_range *range, uint64_t start, uint64_t len,
				 void (*next)(struct nvl_range *range));
void nvl_range_unlock(struct nvl_range *range);

static inline void nvl_range_enlist(struct nvl_range_shard *shard, struct nvl_range *range, uint64_t start,
				    uint64_t len)
{
	nvl_assert_on_reactor(shard->reactor);
	nvl_assert(!nvl_list_linked(&range->link));
	range->shard = shard;
	range->start = start;
	range->end = start + len;
	range->number = ++shard->writes_begun;
	nvl_list_append(&shard->writes, &range->link);
}

/* Announces a write, and calls `next` when it may start. That is at once, unless it overlaps a lock: the
 * write then becomes a lock itself, and so keeps its place in the order. */
static inline void nvl_range_begin_write(struct nvl_range_table *table, const struct nvl_reactor *reactor,
					 struct nvl_range *range, uint64_t start, uint64_t len,
					 void (*next)(struct nvl_range *range))
{
	if (unlikely(nvl_load(table->lock_count))) {
		nvl_range_begin_among_locks(table, reactor, range, start, len, next);
		return;
	}
	nvl_range_enlist(&table->shards[reactor->index], range, start, len);
	next(range);
}

static inline bool nvl_range_is_active(const struct nvl_range *range)
{
	return nvl_list_linked(&range->link);
}

/* Ends a write, or releases a lock. */
static inline void nvl_range_end(struct nvl_range *range)
{
	struct nvl_range_shard *shard = range->shard;

	nvl_assert_on_reactor(shard->reactor);
	nvl_assert(nvl_range_is_active(range));
	nvl_list_remove(&range->link);
	if (unlikely(!nvl_list_empty(&shard->barriers)))
		nvl_defer(shard->reactor, &shard->resume_barriers);
	if (unlikely(range->is_lock))
		nvl_range_unlock(range);
}
