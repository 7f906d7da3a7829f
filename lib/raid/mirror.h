/* How a mirror works.
 *
 * One reactor, the mirror's *home*, owns the membership and the metadata, and does the background work. It
 * publishes a *view* of the members, which every reactor reads without a lock. Host I/O stays on its own
 * reactor, and visits the home only to have a region's bit set or a member dropped.
 *
 * A *request* is a host's I/O, or one step of background work. It goes in *pieces* that lie within a region.
 * An *op* sends one *leg* to each of several members, and ends when all have ended. A leg that a dropped
 * member still has becomes a *ghost*: its op goes on without it, and it keeps its own buffer.
 *
 * A region is *dirty* while its bit is durable, so that writes may start. It is *unsynced* if current members
 * may differ in it, as after a crash. To *mend* a piece is to read it from all current members under a lock,
 * and to write one version to the members that lack it. A read of an unsynced region mends before it
 * completes, so it does not matter which member answers later reads. Resyncs, rebuilds, scrubs and the repair
 * of read errors are mending too.
 *
 * Sets of members are masks, with a bit for each slot. */
#pragma once

#include "raid/array.h"
#include "util/intervals.h"

#define RD_SIDE NVL_RAID_MIRRORS_MAX /* the side disk's slot, for legs */
#define RD_ALL_MEMBERS ((1U << NVL_RAID_MIRRORS_MAX) - 1)
#define RD_BUCKETS 256U
/* Waiting is counted in ticks, so that a stall of the reactor itself is not held against a member. */
#define RD_TICKS_PER_TIMEOUT 8U
#define RD_ATTEMPTS_MAX 8U
#define RD_SEPARATE_REASON "it was written separately from the other members"

#define rd_bit(slot) (1U << (slot))
#define rd_first(mask) ((unsigned)__builtin_ctz(mask))
/* NOLINTBEGIN(bugprone-macro-parentheses): `slot` is declared */
#define rd_for_each_slot(slot, mask)                                                                         \
	for (unsigned slot##_rest = (mask), slot; slot##_rest && (slot = rd_first(slot##_rest), true);       \
	     slot##_rest &= slot##_rest - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

#define rd_set_bits(place, bits) __atomic_fetch_or(&(place), (bits), __ATOMIC_ACQ_REL)
#define rd_clear_bits(place, bits) __atomic_fetch_and(&(place), (__typeof__(place))~(bits), __ATOMIC_ACQ_REL)
#define rd_take(place) __atomic_exchange_n(&(place), 0, __ATOMIC_ACQ_REL)
#define rd_swap_if(place, expected, value)                                                                   \
	__atomic_compare_exchange_n(&(place), &(expected), (value), false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)

union rd_view {
	struct {
		uint8_t current;     /* they have all the data; none once the mirror is superseded */
		uint8_t writable;    /* those, and the members that are being rebuilt */
		uint8_t unavailable; /* reads avoid them */
		bool is_settled;     /* the metadata knows of every member that has been dropped */
	};
	uint32_t word;
};

enum rd_region_state {
	RD_DIRTY = 1 << 0,
	RD_TOUCHED = 1 << 1,   /* it was written since the last sweep */
	RD_CANDIDATE = 1 << 2, /* it becomes clean after the sweep's flush, unless a write takes this back */
	RD_UNSYNCED = 1 << 3,
	RD_UNSYNCED_AGAIN = 1 << 4, /* since the resync began with it */
	RD_PENDING_EVEN = 1 << 5,   /* its bit waits for a batch with an even number */
	RD_PENDING_ODD = 1 << 6,
	RD_PENDING = RD_PENDING_EVEN | RD_PENDING_ODD,
};

struct rd_leg {
	struct nvl_bdev_io io;
	struct rd_op *op;    /* NULL for a ghost */
	struct nvl_buf *buf; /* NULL if it has no data, or uses the host's own */
	struct nvl_list link;
	unsigned slot, ticks;
	bool is_stuck_read;
};

enum rd_op_kind {
	RD_OP_ALL,   /* every member must answer, and one that falls behind is dropped */
	RD_OP_ANY,   /* a read that another member could answer instead */
	RD_OP_PROBE, /* it goes to a member that is not in use, and may take for ever */
};

struct rd_op {
	struct nvl_list link;
	struct rd_channel *channel;
	void (*done)(struct rd_op *op);
	uint16_t pending, succeeded, failed, abandoned; /* abandoned legs have also failed */
	uint16_t status;				/* of the first leg that failed by itself */
	uint8_t kind, ticks;
	uint8_t spared; /* members that have no leg, because they are as the others should become */
	struct rd_leg *legs[RD_SIDE + 1];
};

/* What a leg is to do. `data` lies in `buf`, unless that is NULL. */
struct rd_command {
	uint8_t op, flags;
	uint64_t offset, len; /* on the member */
	uint8_t *data;
	struct nvl_buf *buf;
};

enum rd_purpose { RD_FOR_HOST, RD_FOR_SYNC, RD_FOR_CHECK, RD_FOR_REPAIR };

struct rd_request {
	struct rd_op op;
	struct nvl_bdev_io *io; /* NULL for background work */
	uint64_t offset, len;	/* of the piece */
	uint64_t end;
	uint64_t mend_until;   /* a read has failed somewhere before this offset */
	uint64_t singly_until; /* pieces before this offset are single blocks */
	uint64_t sent_at;      /* of a read */
	uint32_t region;
	uint8_t purpose, attempts;
	uint8_t asked;	    /* the members that the piece was last read from */
	uint8_t good, bad;  /* those that have the piece's data, and those that must be dropped for it */
	uint16_t status;    /* of the home's answer */
	bool was_unsynced;  /* the piece that is being mended */
	uint8_t unreadable; /* the members that have failed to read it */
	struct nvl_buf *buf;
	void (*next)(struct rd_request *request);
	void (*settled)(struct rd_request *request, uint16_t status);
	struct nvl_msg msg;
	struct nvl_list link; /* while it is free, or waits for a lock or at the home */

	/* These are under the bucket's mutex. */
	struct nvl_interval interval;
	struct nvl_list waiters;

	struct nvl_buf *copies[NVL_RAID_MIRRORS_MAX]; /* what mending has read */
};

struct rd_channel {
	struct nvl_bdev_channel base;
	struct rd_mirror *mirror;
	struct nvl_list ops, ghosts, free_legs, free_requests;
	struct nvl_timer tick;
	unsigned reads;
	uint8_t stuck; /* members that have left a read of this reactor unanswered */
	uint32_t reading[NVL_RAID_MIRRORS_MAX];
	uint64_t latency[NVL_RAID_MIRRORS_MAX]; /* of reads: a moving average */
};

/* The pieces that are locked or wait, in the regions whose numbers end alike. */
struct rd_bucket {
	pthread_mutex_t mutex;
	struct nvl_intervals pieces;
	uint64_t last_rank;
} NVL_OWN_LINE;

struct rd_member {
	struct rd_mirror *mirror;
	enum nvl_raid_member_state state;
	const char *reason;
	uint64_t read_errors; /* any reactor adds to it */
	uint64_t failures;
	uint32_t lacking_count;
	uint64_t visit;		     /* after this one, no reactor sends it anything */
	uint64_t retry_at, patience; /* while it has failed */
	uint64_t joined_at, failed_at;
	uint64_t probes; /* that have ended */

	struct rd_op probe;
	unsigned probe_step; /* 0 unless it is being probed */
	struct nvl_buf *copies[2];
};

/* Writing the metadata goes in rounds: the changed part of the bitmap, and then the header if it has changed.
 * A batch of requests is answered after a round that leaves the view settled. */
struct rd_commit {
	struct rd_op op;
	struct nvl_list waiting, batch;
	uint64_t batches_begun, batches_ended; /* any thread may read the second, and `status` */
	uint16_t status;		       /* of the last batch */
	bool is_wanted, is_running, needs_header;
	uint32_t first_changed, end_changed; /* sectors of the bitmap */
	uint64_t retry_at;
	bool is_side_behind;
	uint8_t older_copies[RD_SIDE + 1]; /* which copy of its header each disk gets first */

	/* These describe the running round. */
	unsigned step, members, current, repeats;
	bool has_header, has_side;
	uint32_t first_sector, end_sector;
	uint64_t drops;
	struct rd_header header;
};

/* A sweep flushes the members, and then records what that has made durable. */
struct rd_sweep {
	struct rd_op op;
	enum { RD_SWEEP_IDLE, RD_SWEEP_MARKING, RD_SWEEP_FLUSHING, RD_SWEEP_CLEARING } phase;
	bool is_wanted, must_flush;
	bool has_failed; /* the last flush; any thread may read it */
	uint32_t region, candidates;
	uint64_t epoch, due_at;
	uint64_t rebuilt[NVL_RAID_MIRRORS_MAX]; /* how far each member had come when the flush began */
};

struct rd_sync {
	struct rd_request request;
	bool is_running;
	bool has_skipped; /* a region in this pass */
	uint32_t region;
	uint64_t done_in_region, epoch;
	uint64_t window, rate; /* any thread may set them */
	uint64_t rate_in_use, resume_at;
	uint64_t scrubbed;
	unsigned scrub_source;
	struct nvl_raid_scrub_report scrub;
};

struct rd_mirror {
	struct rd_array array;

	/* I/O reads these, and they rarely change. */
	union rd_view view NVL_OWN_LINE;
	/* The low byte has the members that have lost writes. The high one has those of them that the home
	 * has not begun to deal with. */
	uint16_t suspects;
	uint8_t in_ram; /* members that cannot hang, and so may be given the host's own buffer */
	bool needs_locks;
	bool is_superseded, has_untold_loss; /* any reactor sets or takes these */
	uint32_t unsynced_count;
	uint32_t piece_max;
	uint64_t region_size, data_offset, timeout;
	uint8_t *regions;		     /* bits of rd_region_state */
	struct nvl_bdev *disks[RD_SIDE + 1]; /* only valid for the writable members of the view */
	struct nvl_reactor *home;

	/* Any thread tells the home of events through these. */
	bool is_kicked NVL_OWN_LINE;
	bool takes_events, may_differ;
	bool may_be_taken; /* a flush would tell, also while hosts only read the local member */
	uint8_t late, returned;
	uint64_t unreadable_blocks;
	struct nvl_msg kick;

	/* The rest is the home's. */
	uint8_t current NVL_OWN_LINE;
	uint8_t writable;
	bool is_settled, has_written, needs_confirmation;
	bool is_paused;			       /* it is closing as far as its disks can tell, but may go on */
	bool is_closing, is_quiet, is_stopped; /* any thread may read the second */
	bool is_started, is_visiting;
	bool is_growing; /* the header has a size that the bdev has not got yet */
	uint8_t told_availability, told_warning;
	uint64_t epoch; /* rises when the members or the size change */
	uint64_t drops, visits_begun, visits_ended, visits_wanted;
	unsigned visited;
	struct nvl_msg visit;
	struct nvl_timer timer;
	uint64_t sweep_period, bitmap_writes, synced_bytes;
	uint32_t region_count, dirty_count;
	uint8_t *bitmap;  /* as it is stored, without the checksums */
	uint8_t *lacking; /* for each region, the members that must still be given it */
	struct rd_member members[NVL_RAID_MIRRORS_MAX];
	struct rd_commit commit;
	struct rd_sweep sweep;
	struct rd_sync sync;

	/* These are under the array's `info_lock`. */
	struct nvl_raid_info info;
	struct nvl_raid_member_info member_info[NVL_RAID_MIRRORS_MAX];

	struct rd_bucket buckets[RD_BUCKETS];
};

static inline struct rd_mirror *rd_mirror_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct rd_mirror, array.base);
}

static inline struct rd_channel *rd_channel_of(const struct rd_mirror *mirror,
					       const struct nvl_reactor *reactor)
{
	return nvl_container_of(mirror->array.base.channel[reactor->index], struct rd_channel, base);
}

static inline union rd_view rd_view_of(const struct rd_mirror *mirror)
{
	return (union rd_view){ .word = nvl_load(mirror->view.word) };
}

/* The members whose data may be believed. If all have lost writes, one has to do. The home publishes its
 * verdict before it clears a suspicion, so the view is read second. */
static inline unsigned rd_readable(const struct rd_mirror *mirror)
{
	unsigned suspects = nvl_load(mirror->suspects), current = rd_view_of(mirror).current;

	return likely(current & ~suspects) ? current & ~suspects : (unsigned)nvl_lowest_bit(current);
}

static inline bool rd_is_unsynced(const struct rd_mirror *mirror, uint32_t region)
{
	return nvl_load(mirror->regions[region]) & RD_UNSYNCED;
}

static inline const char *rd_name(const struct rd_mirror *mirror)
{
	return mirror->array.base.opts.name;
}

static inline unsigned rd_rebuilding(const struct rd_mirror *mirror)
{
	return mirror->writable & ~(unsigned)mirror->current;
}

/* Whether the stored header is the one in memory. */
static inline bool rd_is_recorded(const struct rd_commit *commit)
{
	return !commit->needs_header && !(commit->is_running && commit->has_header);
}

static inline void rd_put(const struct rd_channel *channel, struct nvl_buf **buf)
{
	if (*buf)
		nvl_buf_put(&channel->base.reactor->pool, *buf);
	*buf = NULL;
}

/* legs.c. An op is begun, is given its legs, and is launched, all in one turn. `done` may then come at once.
 */
void nvl_rd_op_begin(struct rd_op *op, struct rd_channel *channel, enum rd_op_kind kind,
		     void (*done)(struct rd_op *op));
void nvl_rd_op_send(struct rd_op *op, unsigned slot, const struct rd_command *command);
void nvl_rd_op_fail(struct rd_op *op, unsigned slot, uint16_t status);
void nvl_rd_op_launch(struct rd_op *op);
/* Makes ghosts of the op's legs. `done` never comes. */
void nvl_rd_op_discard(struct rd_op *op);
/* Makes ghosts of the legs that members have which are no longer writable. */
void nvl_rd_abandon_legs(struct rd_channel *channel);
void nvl_rd_open_channel(struct nvl_bdev_channel *base);
void nvl_rd_close_channel(struct rd_channel *channel);

/* order.c. Pieces that overlap get their locks in the order in which they asked. */
void nvl_rd_lock(struct rd_request *request, void (*next)(struct rd_request *request));
void nvl_rd_unlock(struct rd_request *request);
/* Makes a dirty region a candidate, unless a piece in it is locked. Returns whether it has. */
bool nvl_rd_mark_if_idle(struct rd_mirror *mirror, uint32_t region);

/* requests.c */
void nvl_rd_submit(struct nvl_bdev_io *io);
/* Goes on with the next piece, or ends the request. The lock must have been released. */
void nvl_rd_end_piece(struct rd_request *request, uint16_t status);
void nvl_rd_start_piece(struct rd_request *request);
/* Cuts the next piece to its region, and to `len_max`. */
void nvl_rd_cut_piece(struct rd_request *request, uint64_t len_max);
/* Has `bad` dropped, and calls `settled` once no member outside `good` can be taken for current. Its status
 * is RD_NOBODY_HAS_IT if no member in `good` is current. */
void nvl_rd_settle(struct rd_request *request, void (*settled)(struct rd_request *request, uint16_t status));
#define RD_NOBODY_HAS_IT UINT16_MAX

/* reads.c */
void nvl_rd_read_piece(struct rd_request *request);
const uint8_t *nvl_rd_lend(struct nvl_bdev *bdev, uint64_t offset, uint32_t len, struct nvl_region **region);

/* mend.c. `unreadable` are members that have just failed to read the piece. */
void nvl_rd_mend_piece(struct rd_request *request, unsigned unreadable);

/* bitmap.c. The first two are for a reactor that has a piece of the region locked. */
bool nvl_rd_touch(struct rd_mirror *mirror, uint32_t region);
void nvl_rd_mark_unsynced(struct rd_mirror *mirror, uint32_t region);
bool nvl_rd_bit_is_set(const uint8_t *bitmap, uint32_t region);
void nvl_rd_change_bit(struct rd_mirror *mirror, uint32_t region, bool is_set);
void nvl_rd_note_changed(struct rd_mirror *mirror, uint32_t first_sector, uint32_t end_sector);
/* The bit must be durable before I/O can reach the region. */
void nvl_rd_make_dirty(struct rd_mirror *mirror, uint32_t region, bool is_unsynced);

static inline uint32_t rd_sector_count(uint32_t regions)
{
	return (regions + RD_SECTOR_REGIONS - 1) / RD_SECTOR_REGIONS;
}

/* home.c. Any thread may kick. */
void nvl_rd_kick(struct rd_mirror *mirror);
void nvl_rd_run(struct rd_mirror *mirror);
/* Returns true if `time` has come. Otherwise it has the home run again then. */
bool nvl_rd_is_due(struct rd_mirror *mirror, uint64_t time);
void nvl_rd_publish_view(struct rd_mirror *mirror);
void nvl_rd_follow_lower(struct nvl_bdev *bdev, struct nvl_bdev *lower, enum nvl_bdev_event event);

/* status.c */
void nvl_rd_publish_status(struct rd_mirror *mirror);

/* The rest runs on the home, apart from nvl_rd_ask_home. */

/* members.c. Dropping leaves the current members alone if no other would remain. */
void nvl_rd_drop(struct rd_mirror *mirror, unsigned members, const char *reason);
/* For giving up on a member, or on what it has missed. Until the header says so, no write completes and no
 * bit is cleared. */
void nvl_rd_unsettle(struct rd_mirror *mirror);
void nvl_rd_join(struct rd_mirror *mirror, unsigned slot);
void nvl_rd_promote(struct rd_mirror *mirror, unsigned slot);
void nvl_rd_take_events(struct rd_mirror *mirror);
void nvl_rd_run_visits(struct rd_mirror *mirror);

/* probes.c */
void nvl_rd_run_probes(struct rd_mirror *mirror);
void nvl_rd_stop_probe(struct rd_member *member);
/* Takes note of a member that has been written separately. */
void nvl_rd_note_divergence(struct rd_mirror *mirror, unsigned slot, uint64_t generation);

/* commit.c. The home sets the bits of the request's regions, and drops `bad` if a member in `good` is
 * current. `next` comes on the request's own reactor, with `status` 0 once all that is durable. */
void nvl_rd_ask_home(struct rd_request *request, void (*next)(struct rd_request *request));
/* Returns the number of the batch that will hold all changes so far. */
uint64_t nvl_rd_want_batch(struct rd_mirror *mirror);
void nvl_rd_run_commit(struct rd_mirror *mirror);
void nvl_rd_end_round(struct rd_mirror *mirror, uint16_t status);
/* rounds.c */
void nvl_rd_begin_round(struct rd_mirror *mirror);

/* sweep.c and sync.c */
void nvl_rd_run_sweep(struct rd_mirror *mirror);
void nvl_rd_run_sync(struct rd_mirror *mirror);
void nvl_rd_end_sync_step(struct rd_mirror *mirror, uint16_t status);

/* mirror.c */
void nvl_rd_set_disk(struct rd_mirror *mirror, unsigned slot, struct nvl_bdev *disk);
/* The largest write through the mirror that this member never tears. */
uint32_t nvl_rd_atomic_size(const struct rd_mirror *mirror, const struct nvl_bdev *disk);

/* control.c. These block. */
int nvl_rd_check_mirror(const struct nvl_bdev *array, struct nvl_error *err);
void nvl_rd_call(struct rd_mirror *mirror, void (*fn)(struct rd_mirror *mirror, void *arg), void *arg);
/* Makes all changes so far durable. */
int nvl_rd_commit(struct rd_mirror *mirror, struct nvl_error *err);

/* How long a call waits for the home. It may have to give up on a member, and then on the witness. */
static inline uint64_t rd_patience(const struct rd_mirror *mirror)
{
	return 3 * mirror->array.timeout;
}
