/* The order of writes: range locks, barriers and slow writes, across reactors, at almost no cost while there
 * is none of them.
 *
 * Each reactor lists its own running writes, without a lock or an atomic operation. A range lock makes later
 * writes to its bytes wait. So does a write that has become slow; see slow_writes.c. A barrier visits the
 * reactors by message, and waits on each for the writes that had begun when it arrived.
 *
 * A table sees only the writes that are announced to it with nvl_range_begin_write. `bdev->ranges` is the
 * table for the users of a disk. A disk that orders its own work, such as a mirror, creates a second one: the
 * I/O that a user submits while it holds a lock must not wait for that same lock. */
#pragma once

#include "reactor/reactor.h"
#include "util/intervals.h"

/* No disk reaches this offset. A user may lock the bytes from here on to serialise work of its own. */
#define NVL_RANGE_DISK_END (UINT64_C(1) << 63)

/* How often a reactor that has writes running looks for slow ones. */
#define NVL_RANGE_REVIEW_PERIOD (40 * MSEC)

struct nvl_bdev;

/* Who has sent a write, and between which times it has reached this machine. */
struct nvl_write_origin {
	const void *writer; /* only compared; not NULL */
	uint64_t earliest, latest;
};

/* A table remembers its newest write, and the newest from any other writer. */
#define NVL_LAST_WRITES 2U

struct nvl_last_write {
	const void *writer;
	uint64_t arrived_at; /* 0 if there has been none */
};

struct nvl_barrier {
	union {
		struct nvl_msg msg;		  /* while it travels */
		struct nvl_barrier *next_waiting; /* while it waits for a range */
	};
	struct nvl_range_shard *origin, *at;
	uint64_t start, end;
	uint64_t last_write; /* the number of the newest write that it waits for, on the shard `at` */
	bool ignores_locks;
	void (*done)(struct nvl_barrier *barrier);
};

/* A running write, or a lock. It belongs to the reactor that began it. A zeroed one is not active. */
struct nvl_range {
	struct nvl_list link;
	/* NULL, unless the write leaves out some of the bytes from `start` to `end`. It then tells whether
	 * the write changes any of the given ones. Any reactor calls it, under the order's mutex. */
	bool (*touches)(const struct nvl_range *range, uint64_t start, uint64_t end);
	struct nvl_range_shard *shard;
	uint64_t start, end;	      /* in bytes */
	uint64_t number;	      /* among the writes of its shard */
	struct nvl_barrier *barriers; /* that wait for it */
	bool holds_back;	      /* later writes to its bytes: it is a lock or a slow write */
	bool is_lock;
	struct nvl_range_order *watched_in; /* see nvl_range_watch */
	void (*next)(struct nvl_range *range);

	/* These are under the order's mutex. */
	bool is_granted, is_overtaken;
	const void *writer; /* while it is watched */
	struct nvl_interval interval;
	struct nvl_list waiters, waiter_link; /* a lock that waits is a waiter of one older range */

	union {
		struct nvl_msg grant;
		struct nvl_barrier drain;
	};
};

/* One reactor's part of a table. */
struct nvl_range_shard {
	/* Only that reactor touches these. */
	struct nvl_list writes; /* all ranges that began here, oldest first, with or without a lock */
	uint64_t writes_begun;
	uint64_t lease_start, lease_length; /* a write that arrives in that time needs no mutex */
	const void *lease_writer;	    /* if it comes from this writer; NULL for any */
	struct nvl_range_order *order;
	struct nvl_reactor *reactor;
	struct nvl_range_table *table;
	struct nvl_timer review;
	uint64_t reviewed_at, begun_at_review;
	uint64_t settled; /* every running write up to this number holds back later ones */

	/* These are under the order's mutex. */
	uint64_t unsettled_since;   /* no other write of the shard began earlier; 0 if it can have none */
	struct nvl_range catch_all; /* holds back all writes while the reactor is late for its review */
} NVL_OWN_LINE;

/* What the tables of all disks that have the same blocks share. Most disks have one to themselves. */
struct nvl_range_order {
	unsigned entry_count; /* in `holders`, or watched; a write reads it without the mutex */
	uint64_t review_period;

	pthread_mutex_t mutex NVL_OWN_LINE;
	struct nvl_intervals holders, watched;
	uint64_t last_rank;
	struct nvl_last_write last_writes[NVL_LAST_WRITES];
	struct nvl_list tables;
	unsigned references; /* tables and watched ranges */
};

struct nvl_range_table {
	struct nvl_bdev *bdev;
	struct nvl_range_order *order;
	struct nvl_list link;
	struct nvl_list shared_link; /* if other disks may join its order */
	struct nvl_range_shard shards[];
};

/* Returns NULL without memory. Each lock and barrier counts as an I/O in flight on `bdev`, so the disk is not
 * removed under it. A plain write has to keep the disk busy with its own I/O. */
struct nvl_range_table *nvl_range_table_create(struct nvl_bdev *bdev);

/* For the table of a `shared` disk that has just been opened. Its locks and slow writes then also hold on the
 * other disks that have the same identity. Its barriers do not. */
void nvl_range_table_share(struct nvl_range_table *table);

/* Takes NULL too. If the table has been used, call nvl_range_settle on every reactor first. */
void nvl_range_table_free(struct nvl_range_table *table);

/* For a write that cannot begin yet, because its data is still to come. It holds back nothing, but it will be
 * refused if another writer begins a write to these bytes first. Any reactor may end the watch, also after
 * the table has been freed. Beginning the write ends it too. */
void nvl_range_watch(struct nvl_range_table *table, struct nvl_range *range, uint64_t start, uint64_t len,
		     const void *writer);
void nvl_range_unwatch(struct nvl_range *range);

/* With these two, a disk's next table refuses the same late writes as its last one. Any thread may call them.
 */
void nvl_range_get_last_writes(struct nvl_range_table *table, struct nvl_last_write writes[NVL_LAST_WRITES]);
void nvl_range_add_last_writes(struct nvl_range_table *table,
			       const struct nvl_last_write writes[NVL_LAST_WRITES]);

/* From now on, every write that runs on `owner` counts as slow. Call it on any reactor. */
void nvl_range_settle(struct nvl_range_table *table, const struct nvl_reactor *owner,
		      const struct nvl_reactor *caller);

/* The rest runs on `reactor`, or on the range's own reactor, and so do the callbacks. */

/* Calls `next`, perhaps before it returns, once no older lock and no slow write overlaps. From this call
 * until nvl_range_end, new writes and locks that overlap wait. Other writes that are already running go on;
 * see nvl_range_drain. `origin` may be NULL; it and the result are as for nvl_range_begin_write. */
bool nvl_range_lock(struct nvl_range_table *table, const struct nvl_reactor *reactor, struct nvl_range *range,
		    uint64_t start, uint64_t len, const struct nvl_write_origin *origin,
		    void (*next)(struct nvl_range *range));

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
bool nvl_range_begin_with_mutex(struct nvl_range_shard *shard, struct nvl_range *range,
				const struct nvl_write_origin *origin, void (*next)(struct nvl_range *range));
void nvl_range_release(struct nvl_range *range);
void nvl_barriers_pass(struct nvl_range *range);

static inline void nvl_range_enlist(struct nvl_range_shard *shard, struct nvl_range *range)
{
	nvl_assert_on_reactor(shard->reactor);
	nvl_assert(!nvl_list_linked(&range->link));
	range->shard = shard;
	range->number = ++shard->writes_begun;
	nvl_list_append(&shard->writes, &range->link);
}

/* Announces a write that may start at once. Returns false if only nvl_range_begin_write can tell. */
static inline bool nvl_range_try_write(struct nvl_range_table *table, const struct nvl_reactor *reactor,
				       struct nvl_range *range, uint64_t start, uint64_t len,
				       const struct nvl_write_origin *origin)
{
	struct nvl_range_shard *shard = &table->shards[reactor->index];

	range->start = start;
	range->end = start + len;
	if (unlikely(origin->earliest - shard->lease_start >= shard->lease_length))
		return false;
	if (unlikely(shard->lease_writer != origin->writer) && shard->lease_writer)
		return false;
	if (unlikely(nvl_load(shard->order->entry_count)))
		return false;
	nvl_range_enlist(shard, range);
	return true;
}

/* Announces a write, and calls `next` when it may start. That is at once, unless it overlaps a lock or a slow
 * write: it then becomes a lock itself, and so keeps its place in the order.
 *
 * Returns false, with the range not active, if the write comes so late that it could undo a newer one. */
static inline bool nvl_range_begin_write(struct nvl_range_table *table, const struct nvl_reactor *reactor,
					 struct nvl_range *range, uint64_t start, uint64_t len,
					 const struct nvl_write_origin *origin,
					 void (*next)(struct nvl_range *range))
{
	bool has_begun = nvl_range_try_write(table, reactor, range, start, len, origin);

	if (!has_begun)
		return nvl_range_begin_with_mutex(&table->shards[reactor->index], range, origin, next);
	next(range);
	return true;
}

static inline bool nvl_range_is_active(const struct nvl_range *range)
{
	return nvl_list_linked(&range->link);
}

/* Ends a write, or releases a lock. */
static inline void nvl_range_end(struct nvl_range *range)
{
	nvl_assert_on_reactor(range->shard->reactor);
	nvl_assert(nvl_range_is_active(range));
	if (unlikely(range->barriers))
		nvl_barriers_pass(range);
	nvl_list_remove(&range->link);
	if (unlikely(range->holds_back))
		nvl_range_release(range);
}
