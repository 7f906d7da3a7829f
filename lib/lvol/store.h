/* How the engine works.
 *
 * I/O to pieces that a volume has, and every read, is one look-up in the map and an I/O to the store's disk,
 * on the reactor where it arrived (disk.c, transfer.c). Everything else travels to the store's home reactor
 * as a request (requests.c), which is split into ops, one for each cluster (ops.c, writes.c). An op writes
 * its data and queues a record. The log flushes the disk, writes the queued records as one commit, and only
 * then applies them to the map and completes the ops (log.c, checkpoint.c). So the map never shows what kill
 * -9 could undo, and the log never names data that a power cut could lose. Deleting and inflating leave work
 * to the background, which makes ops too (tidy.c).
 *
 * A blocking call holds the store (control.c): the home reactor lets the running ops end, starts no more, and
 * leaves the map to the caller. The caller has the log write its records, and applies them itself, so no
 * large change stalls a reactor.
 *
 * Each step on the home reactor only notes what has happened and kicks the store. nvl_lv_run then takes the
 * next steps in a later turn, a limited number at a time. */
#pragma once

#include "lvol/map.h"

/* The most pieces that one op writes or copies. */
#define LV_WINDOW_WORDS 16U
#define LV_WINDOW_PIECES (64 * LV_WINDOW_WORDS)
/* How often work begins again because the disk has lost its writes. */
#define LV_REPEATS_MAX 3
#define LV_LOCK_BUCKETS 256U
#define LV_LOG_BUFFER_SIZE ((size_t)256 * KIB)

/* A reactor's part of a store. It counts its I/Os in two phases; see reclaim.c. */
struct lv_channel {
	struct nvl_bdev_channel base;
	struct nvl_lvs *store;
	struct nvl_bdev_channel *disk;
	struct lv_part *free_parts;
	unsigned free_count;
	unsigned active[2], phase;
	bool ends_grace; /* when the I/Os of the other phase have ended */
};

/* A read or write of a layer that may take many I/Os. */
struct lv_transfer {
	void (*done)(struct lv_transfer *transfer);
	unsigned pending;
	uint16_t status;
	bool is_incomplete; /* a write has met pieces that the layer does not own */
};

/* Work on one index, which ends with at most one record. */
struct lv_op {
	struct nvl_lvs *store;
	/* It locks these pieces of this layer at `index`. With no layer, it locks that index in all layers.
	 */
	struct lv_layer *layer;
	uint32_t index, first_piece, end_piece;
	void (*begin)(struct lv_op *op); /* runs with the lock, and again if the disk has lost its writes */
	void (*end)(struct lv_op *op, uint16_t status);

	struct nvl_bdev_io *request; /* NULL in the background */
	uint32_t start, len;	     /* the request's bytes within the cluster */
	uint32_t cluster;	     /* that it writes to */
	bool has_allocated;	     /* so it needs a record even if its write fails */
	bool counts_as_hole;	     /* see holes_promised */
	bool is_copying;
	uint8_t repeats;
	uint16_t status;  /* a failure that is reported after the commit */
	uint64_t mishaps; /* the store's count when it began */
	uint64_t ticket;  /* of the grace period that it waits for */

	struct nvl_list link; /* on whichever list it waits */
	void (*resume)(struct lv_op *op);
	struct nvl_list lock_link, waiters;

	struct lv_copying {
		const struct lv_layer *from;
		uint32_t at, end;
		struct nvl_buf *buf;
		struct lv_transfer read;
		void (*next)(struct lv_op *op);
	} copying;
	struct nvl_bdev_io io;

	union {
		struct lv_record head;
		struct lv_layer_record layer;
		struct lv_assign_record assign;
		struct lv_drop_record drop;
		struct lv_move_record move;
		struct {
			struct lv_pieces_record pieces;
			uint64_t words[LV_WINDOW_WORDS];
		};
	} record;
};

struct lv_checkpoint {
	struct lv_super super; /* that it will publish */
	unsigned copies_left;  /* 0 unless its commits are durable, and superblocks are still to be written */
	bool is_resumed;       /* after a failure, since when the map may have changed */
	uint64_t room_needed;  /* for the commit that waits */
	uint64_t sequence;     /* of its next commit */
	size_t filled;	       /* of the log's buffer */
	struct lv_layer *layer; /* the next to describe */
	uint32_t index;
	bool has_layer_record;
};

/* The log works in cycles: a flush, a checkpoint if one is needed, and a commit if there is one. */
struct lv_log {
	struct lv_super super;
	unsigned good_copy; /* a superblock that is known to be durable */
	uint64_t end, sequence;
	bool is_closed;	  /* it was found by the loader, and is not continued */
	bool is_in_doubt; /* the disk may not say what the map does; only a checkpoint ends that */
	bool needs_seal, is_seal_due;
	uint64_t mishaps_seen;
	unsigned losses_in_a_row; /* cycles that have failed because the disk lost writes */

	struct nvl_list ops, flushes; /* for the next cycle */
	bool is_busy, carries_change, has_checkpointed;
	struct nvl_list cycle_ops, cycle_flushes;
	struct lv_records batch;
	struct lv_records *commit; /* that is being written, or NULL */
	size_t written;
	struct lv_checkpoint checkpoint;

	uint8_t *buffer; /* DMA memory */
	struct nvl_bdev_io io;
	void (*next)(struct nvl_lvs *store);
	struct nvl_timer timer;
	uint64_t progress, commits, checkpoints; /* any thread may read these, and `is_failing` */
	bool is_failing;
};

struct lv_reclaim {
	/* Grace periods are numbered. A ticket is the number of one that begins after it is taken. */
	uint64_t graces_begun, graces_ended, grace_wanted;
	struct nvl_msg visit;
	unsigned visited;

	struct lv_trash durable; /* the commits that retired it are */
	struct lv_trash batch;	 /* it is freed after the grace period `ticket` */
	uint64_t ticket;
	struct nvl_bdev_io io;
	uint32_t first_cleared, cleared_count;
	bool is_clearing;
};

enum lv_job_kind {
	LV_NO_JOB,
	LV_DISSOLVE, /* gives a hidden layer's entries to its dependants, or frees them */
	LV_ABSORB,   /* copies into a layer's entries what lies between it and `stop` */
	LV_DETACH,   /* copies into them all that lies below */
	LV_SEAL,     /* the same, in its descendants too, and makes every entry opaque */
};

struct lv_job {
	enum lv_job_kind kind;
	struct lv_layer *top, *stop;
	struct lv_layer *layer; /* `top`, or the descendant that it has reached */
	uint32_t index;
	bool is_ordered; /* by a blocking call, which waits for it */
	bool must_repeat, is_finishing, is_withdrawn, has_changed;
	uint16_t status;
};

struct lv_tidy {
	struct lv_job job;
	unsigned ops, copies;
	uint64_t round;
	bool has_scanned; /* for jobs, in this round, and found none */
	bool has_order;	  /* so no other job starts until that is withdrawn */
	struct nvl_timer timer;
	/* Any thread may read these. */
	enum lv_job_kind doing;
	uint64_t progress, steps; /* the first also moves while it only searches */
	bool order_has_ended;
	uint16_t order_status;
};

/* What passes between a blocking call and the home reactor. */
struct lv_control {
	enum lv_hold { LV_NOT_HELD, LV_HOLD_WANTED, LV_HELD } hold;
	uint64_t ticket;
	enum lv_change { LV_NO_CHANGE, LV_CHANGE_QUEUED, LV_CHANGE_ENDED } change;
	uint16_t status;
	struct lv_records records;
	struct lv_super geometry; /* to grow to, if it has more clusters than the store */
	struct lv_job order;
	bool (*is_wanted)(void *arg); /* may be NULL */
	void *wanted_arg;
};

/* The store is a disk that takes no I/O. That puts it into the graph, between its disk and its volumes. */
struct nvl_lvs {
	struct nvl_bdev bdev;
	struct nvl_bdev *base;
	struct nvl_reactor *home;
	struct nvl_uuid uuid;
	uint64_t timeout, journal_max, max_size;
	bool is_read_only;
	/* The disk may have a commit that failed, or lack one that succeeded. So no write may complete until
	 * a checkpoint has been written. Any thread may set it. */
	bool has_ghost;
	bool is_paused; /* it is held for an upgrade */
	bool is_broken; /* a commit could not be applied; nothing is written or freed any more */
	struct lv_map map;

	bool is_durable NVL_OWN_LINE; /* all that the map shows */
	/* How often the disk has lost writes; and that or failed a flush. Any thread may count. */
	uint64_t losses, mishaps;
	struct nvl_bdev_user listener;

	/* These belong to the home reactor. */
	struct nvl_msg kick NVL_OWN_LINE;
	bool is_kicked, is_stopped, has_warned;
	struct nvl_list requests; /* that wait to be admitted */
	struct nvl_list ready_ops, ops_without_space, ops_in_grace;
	struct nvl_list locks[LV_LOCK_BUCKETS];
	unsigned op_count;
	/* Holes that the log has or will have, and the map has not. */
	uint32_t holes_promised;
	uint64_t refused_writes;
	struct lv_log log;
	struct lv_reclaim reclaim;
	struct lv_tidy tidy;
	struct lv_control control;

	/* Blocking calls change these with the lock held. */
	pthread_mutex_t lock;
	struct lv_store_record described;
	struct nvl_list volumes;
	struct nvl_index by_name, by_uuid;
	struct nvl_list touched; /* the volumes that the running change may affect */
};

struct nvl_lvol {
	struct lv_layer *layer;
	bool is_gated; /* its writes go to the home reactor */

	struct nvl_lvol_info info; /* but for `allocated_clusters` */
	uint64_t serial;
	bool has_layer; /* only false while a change has not found it yet */
	unsigned copies;
	struct nvl_list link, clones, clone_link, touched_link;
	struct nvl_index_link by_name, by_uuid;
};

struct lv_disk {
	struct nvl_bdev base;
	struct nvl_lvs *store;
	struct nvl_lvol *volume;
	uint64_t losses_told; /* the home reactor's */
};

static inline struct lv_disk *nvl_lv_disk_of(const struct nvl_bdev_io *io)
{
	return nvl_container_of(io->channel->bdev, struct lv_disk, base);
}

static inline struct lv_channel *nvl_lv_channel(const struct nvl_lvs *store,
						const struct nvl_reactor *reactor)
{
	return nvl_container_of(store->bdev.channel[reactor->index], struct lv_channel, base);
}

/* Call it with the status of each write to the store's disk, on any reactor. */
static inline void nvl_lv_note_status(struct nvl_lvs *store, uint16_t status)
{
	if (unlikely(status == NVL_BDEV_WRITES_LOST)) {
		nvl_atomic_add(store->losses, 1);
		nvl_atomic_add(store->mishaps, 1);
		nvl_store(store->has_ghost, true);
	}
}

static inline void nvl_lv_submit_at_home(struct nvl_lvs *store, struct nvl_bdev_io *io)
{
	nvl_bdev_submit(nvl_lv_channel(store, store->home)->disk, io);
}

/* transfer.c, on any reactor. */

/* Carries out a volume's I/O, which is this one run on the store's disk, and completes it. */
void nvl_lv_pass_down(struct lv_channel *channel, struct nvl_bdev_io *upper, uint64_t offset);
/* Reads or writes what `wanted` describes. `transfer->done` may come before the call returns. */
void nvl_lv_transfer(struct lv_channel *channel, const struct lv_layer *layer,
		     const struct nvl_bdev_io *wanted, struct lv_transfer *transfer);
void nvl_lv_free_parts(struct nvl_bdev_channel *channel);

/* The rest run on the home reactor, unless they take an `err` or a comment says otherwise. */

/* run.c */

void nvl_lv_kick(struct nvl_lvs *store);
void nvl_lv_run(struct nvl_lvs *store);

/* requests.c */

/* On the I/O's own reactor. */
void nvl_lv_send_home(struct nvl_bdev_io *io);
void nvl_lv_admit(struct nvl_lvs *store);
/* Completes a flush, or a write with FUA, that has waited for a flush of the store's disk. */
void nvl_lv_end_flush(struct nvl_lvs *store, struct nvl_bdev_io *io, uint16_t status);
void nvl_lv_fail_requests(struct nvl_lvs *store, uint16_t status);

/* ops.c */

/* Returns NULL without memory. The caller says what it locks and sets `begin` and `end`, which frees it. */
struct lv_op *nvl_lv_op_new(struct nvl_lvs *store, uint32_t index);
void nvl_lv_op_free(struct lv_op *op);
void nvl_lv_op_start(struct lv_op *op);
/* Releases the lock, and calls `end`. */
void nvl_lv_op_finish(struct lv_op *op, uint16_t status);
/* Queues `op->record`. The log finishes the op. */
void nvl_lv_op_commit(struct lv_op *op);
/* Has `resume` called in a later turn. */
void nvl_lv_op_defer(struct lv_op *op, void (*resume)(struct lv_op *op));
/* Copies the bytes from `start` up to `end`, as the layer reads at the op's index, into `op->cluster`. Calls
 * `next`, with any failure in `op->status`. */
void nvl_lv_op_copy(struct lv_op *op, const struct lv_layer *from, uint32_t start, uint32_t end,
		    void (*next)(struct lv_op *op));
void nvl_lv_resume_ops(struct nvl_lvs *store);

/* writes.c. These are values for an op's `begin`. */

void nvl_lv_write(struct lv_op *op);
void nvl_lv_discard(struct lv_op *op);

/* log.c */

void nvl_lv_log_init(struct lv_log *log);
void nvl_lv_log_run(struct nvl_lvs *store);
/* For checkpoint.c. The first three call `next` in a later turn, or end the cycle if they fail. */
void nvl_lv_log_write(struct nvl_lvs *store, uint64_t offset, size_t len,
		      void (*next)(struct nvl_lvs *store));
void nvl_lv_log_flush(struct nvl_lvs *store, void (*next)(struct nvl_lvs *store));
void nvl_lv_log_yield(struct nvl_lvs *store, void (*next)(struct nvl_lvs *store));
void nvl_lv_log_fail(struct nvl_lvs *store, uint16_t status);
void nvl_lv_log_proceed(struct nvl_lvs *store);
/* For the thread that may change the map. Returns false if the store is now broken. */
bool nvl_lv_apply_commit(struct nvl_lvs *store, const struct lv_records *commit);
void nvl_lv_break(struct nvl_lvs *store, const char *reason);

/* checkpoint.c */

/* Ends with nvl_lv_log_proceed or nvl_lv_log_fail. */
void nvl_lv_checkpoint(struct nvl_lvs *store, uint64_t room_needed);

/* reclaim.c */

/* A grace period ends when every reactor has been between two turns, and has ended the I/Os to the store's
 * disk that it had begun before. */
uint64_t nvl_lv_take_ticket(struct nvl_lvs *store);

static inline bool nvl_lv_grace_has_ended(const struct nvl_lvs *store, uint64_t ticket)
{
	return store->reclaim.graces_ended >= ticket;
}

/* On the channel's reactor. */
void nvl_lv_grace_move_on(struct lv_channel *channel);
void nvl_lv_reclaim_run(struct nvl_lvs *store);

/* tidy.c */

void nvl_lv_tidy_run(struct nvl_lvs *store);
/* After the map has been changed by a blocking call. `order` may be of the kind LV_NO_JOB. */
void nvl_lv_tidy_restart(struct nvl_lvs *store, const struct lv_job *order);
void nvl_lv_tidy_withdraw(struct nvl_lvs *store);
/* Has the layers looked at again in a while. */
void nvl_lv_tidy_later(struct nvl_lvs *store);

/* tidy_steps.c */

enum lv_step { LV_STEP_NONE, LV_STEP_RECORD, LV_STEP_MOVE, LV_STEP_COPY };

/* Finds the job's next step at the op's index, and puts its record into the op. Adds the effort to `cost`. */
enum lv_step nvl_lv_plan_step(const struct lv_map *map, const struct lv_job *job, struct lv_op *op,
			      unsigned *cost);
void nvl_lv_take_step(struct lv_op *op, enum lv_step step);
