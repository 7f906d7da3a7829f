/* The host driver: a controller, its namespaces and its polled I/O queues. A controller is either a local
 * PCIe drive or a remote controller.
 *
 * Functions that take a controller block. A queue belongs to one thread, and functions that take a queue
 * never block. */
#pragma once

#include "nvme/health.h"
#include "nvme/options.h"
#include "spec/fabrics.h"
#include "spec/identify.h"
#include "util/error.h"
#include "util/list.h"
#include "util/uuid.h"

#include <pthread.h>

#define NVL_NVME_MAX_NAMESPACES 1024U
#define NVL_NVME_MAX_QUEUES 1024U

/* Why a namespace's I/O does not go to the controller for now. */
enum nvl_nvme_bar {
	/* The controller cannot reach it. Its I/O fails with a path error until a probe succeeds. */
	NVL_NVME_UNREACHABLE = 1 << 0,
	/* The rest only pause its I/O. A notice has come, and the namespace has yet to be identified again.
	 */
	NVL_NVME_CHANGING = 1 << 1,
	/* The controller has been away, and its cache may have lost writes that were not flushed. */
	NVL_NVME_UNVERIFIED = 1 << 2,
	/* The controller has failed a Flush, and the namespace's watcher has yet to hear of that. */
	NVL_NVME_FLUSH_FAILED = 1 << 3,
};

/* After NVL_NVME_HEALTH, nvl_nvme_get_logs has a new SMART log. A new watcher hears of the present one. */
enum nvl_nvme_news { NVL_NVME_AVAILABLE, NVL_NVME_UNAVAILABLE, NVL_NVME_LOST_WRITES, NVL_NVME_HEALTH };

/* `notify` runs on the monitor's thread, or on one that resets the controller. It must not block for long. */
struct nvl_nvme_watcher {
	void (*notify)(struct nvl_nvme_watcher *watcher, enum nvl_nvme_news news);
};

/* What a controller's volatile write cache may hold of one namespace; see cache.h. Any thread may use it. */
struct nvl_nvme_cache {
	uint64_t flushes_begun;
	/* These three are epochs. Epoch N is the time before the Nth Flush began. */
	uint64_t written;    /* of the latest write that is not durable by itself */
	uint64_t flushed;    /* the latest one whose writes are all durable, or reported as lost */
	uint64_t unrecorded; /* of the latest write that is in no journal */
	unsigned losses, losses_reported;
};

/* The monitor's notes on one namespace. */
struct nvl_nvme_care {
	struct nvl_nvme_check *check; /* the commands of its own that it has under way, or NULL */
	uint64_t paused_at, next_check, stalled_at, probe_lba;
	unsigned stalls, doubts;
	bool wants_probe, wants_flush;
	uint8_t ana_state; /* on a path that has ANA, or else 0; any thread may read it */
	bool is_replaced; /* a drive has shown another namespace under its ID, so its data is gone for good */
	bool has_answered;		  /* a probe, while it was unreachable */
	struct nvl_nvme_watcher *watcher; /* these two are under the controller's `watch_lock` */
	bool is_announced_lost;
};

/* All zero for a namespace without protection information. */
struct nvl_nvme_protection {
	uint16_t control; /* for each read and write */
	uint8_t type;
	bool has_long_tags; /* its reference tags have 48 bits, not 32 */
};

/* Among the best paths: one of them, each in turn, or that with the fewest commands. */
enum nvl_nvme_selector { NVL_SELECT_ACTIVE, NVL_SELECT_IN_TURN, NVL_SELECT_LEAST_BUSY };

/* How a namespace chooses among several paths; see multipath.h. Any thread may use it. */
struct nvl_nvme_steering {
	uint32_t min_io; /* commands in a path's turn */
	uint8_t selector;
	uint8_t preferred, current; /* the numbers of paths, or 0 */
};

struct nvl_nvme_ns {
	uint32_t nsid;
	uint8_t block_shift;
	bool read_only, unmapped_reads_zero;
	bool has_other_hosts; /* or may have: it is remote, or the drive shares it among controllers */
	/* Set when the controller no longer has this namespace, or has a different one under its ID. Its
	 * I/O then fails. */
	bool gone;
	uint8_t bars; /* bits of nvl_nvme_bar; any thread may set them, and the monitor clears them */
	uint32_t physical_block_size, atomic_write_size, discard_granularity; /* as in a bdev */
	uint32_t boundary; /* commands are split at multiples of this many blocks; 0 for no limit */
	/* A fused Compare and Write is atomic if it crosses no multiple of this many bytes. It is 0 if the
	 * controller has no such command. The monitor may change it. */
	uint32_t pair_size;
	struct nvl_nvme_protection protection;
	uint64_t blocks;
	struct nvl_uuid uuid; /* the identifier that the controller reports, or null */
	uint64_t eui64;
	void *user;
	/* From here on the fields outlast the namespace, and go on to the next one in this entry. */
	struct nvl_nvme_cache cache;
	struct nvl_nvme_care care;
	struct nvl_nvme_steering steering;
};

/* A read, write, flush, write zeroes or deallocation of any size. The queue splits it into commands that fit
 * the controller's limits.
 *
 * NVL_OPC_COMPARE stands for a fused Compare and Write, which is neither split nor ever sent twice. After a
 * path error it may or may not have written. */
struct nvl_nvme_io {
	struct nvl_list link;
	struct nvl_nvme_ns *ns;
	void (*done)(struct nvl_nvme_io *io);
	uint64_t lba, blocks; /* what is still to be issued */
	uint8_t *data;	      /* from nvl_dma_alloc, aligned to 4 bytes */
	uint8_t opcode;
	bool is_own;	  /* the monitor has submitted it, so only NVL_NVME_CHANGING holds it back */
	uint16_t control; /* NVL_RW_FUA, NVL_RW_DEALLOCATE */
	uint16_t status, commands;
};

/* An admin's command; see raw.h. On an I/O queue, `io` has the opcode NVL_NVME_RAW and no blocks. */
#define NVL_NVME_RAW NVL_OPC_FABRICS
struct nvl_nvme_raw_io {
	struct nvl_nvme_io io;
	struct nvl_sqe sqe;
	uint32_t len;
	bool is_answered;
	struct nvl_cqe cqe;
};

/* One outstanding command. */
struct nvl_nvme_slot {
	struct nvl_nvme_io *io;
	void *data;
	uint32_t len;
	uint16_t retries, next_free;
	bool timed_out;
	bool is_logged;	 /* it has timed out, and the options ask for nothing more */
	bool was_silent; /* the default watch has found it unanswered; this lasts through its retries */
	bool is_parked;	 /* it is to be issued again once its namespace has been identified */
	bool is_raw;
	bool is_set_aside;     /* on a head: it waits for a path */
	uint8_t interruptions; /* how often it has ended with Command Interrupted, and has been parked for
				  that */
	uint64_t epoch;	       /* that a Flush ends */
	uint64_t issued_at;    /* or when it last timed out */
	struct nvl_sqe sqe;
};

/* I/O waits while the controller is being reset. Once the controller has failed, all I/O fails until it is
 * opened again. */
enum nvl_nvme_state { NVL_NVME_ENABLED, NVL_NVME_RESETTING, NVL_NVME_FAILED };
extern const char *const nvl_nvme_state_names[];

struct nvl_nvme_queue {
	struct nvl_nvme_ctrlr *ctrlr;
	const struct nvl_nvme_transport *transport;
	uint16_t qid, entries, outstanding, first_free;
	enum nvl_nvme_state state;
	bool is_path;	     /* a head gives it its I/O, and keeps the journal */
	uint64_t next_check; /* when to look for slow commands next */
	uint64_t peeked_at;  /* when it last found no unread notice; see events.h */
	struct nvl_nvme_slot *slots;
	struct nvl_dsm_range *ranges; /* one for each slot */
	struct nvl_list waiting;      /* for a slot */
	struct nvl_list paused;	      /* until their namespace's bars are lifted */
	struct nvl_nvme_journal *journal;
	/* Its oldest command, and since when that has been the oldest; see silence.c. */
	struct {
		uint64_t issued_at, since;
		uint16_t cid;
	} oldest;
	uint64_t aborted_at;	     /* when its silent commands were last aborted */
	struct nvl_reactor *reactor; /* its user sets this before the monitor starts */
};

/* The Identify data from when the controller was attached. The monitor keeps the
 * namespaces up to date. An entry of `ns` whose nsid is 0 is free. */
struct nvl_nvme_identity {
	char serial[21], model[41], firmware[9];
	uint16_t vendor, cntlid, oncs, max_commands;
	bool has_cache, has_pairs, has_extended_formats;
	bool has_extensions;		   /* those of spec/extensions.h */
	uint32_t shutdown_us;		   /* RTD3E */
	uint32_t stripe_size;		   /* in bytes, of a drive with that quirk; otherwise 0 */
	uint32_t max_transfer, max_zeroes; /* bytes in one command */
	uint32_t max_unmap_blocks;
	uint16_t awun, awupf, acwu;
	uint8_t ieee[3], lpa, elpe;
	uint32_t ctratt, pels;
	unsigned ns_count;
	struct nvl_nvme_ns ns[NVL_NVME_MAX_NAMESPACES];
};

typedef void nvl_nvme_queue_fn(struct nvl_nvme_queue *queue, uint64_t now, void *arg);

/* What the monitor asks of the controller's user. */
struct nvl_nvme_user {
	/* Runs `fn` for every I/O queue on that queue's own thread, and waits until all have finished. That
	 * thread must ring and poll the queue afterwards. Call nvl_nvme_stay_connected during the wait. */
	void (*visit)(struct nvl_nvme_user *user, nvl_nvme_queue_fn *fn, void *arg);
	/* Optional. Reports that namespaces have changed. The user may free the entries of namespaces that
	 * are gone. If it returns false, the monitor calls it again soon. */
	bool (*namespaces_changed)(struct nvl_nvme_user *user);
	/* Returns the data for the Compare of a fused pair. Queues call it, so that other I/O need not carry
	 * a second pointer. */
	const uint8_t *(*expected_data)(const struct nvl_nvme_io *io);
};

/* The thread that supervises a controller. It sleeps unless something is wrong or a Keep Alive is due. */
struct nvl_nvme_monitor {
	pthread_t thread;
	pthread_mutex_t lock; /* held while the registers or the admin queue are in use */
	int wake_fd;
	bool stopping;
	bool is_visiting, is_executing; /* it waits for the queues' threads, or for a command's answer */
	uint64_t awake_at;		/* when it last ran, or when it means to wake; see own_stalls.h */
	uint64_t stalled_for;
	struct nvl_nvme_user *user; /* NULL unless the monitor runs */
};

/* The state of the connections to a remote controller. */
struct nvl_nvme_link {
	/* Why the connections have failed, or NULL. Any thread may set it. */
	const char *error;
	uint32_t capsule_data; /* the limit on an I/O command's in-capsule data, in bytes */
	/* The controller accepts SGLs with offsets into the capsule. Only RDMA has to check this. */
	bool takes_offsets;
	/* A PCIe drive uses these three and `next_event` too. */
	bool event_arrived, namespaces_changed;
	uint8_t event_kind; /* an nvl_nvme_event_kind */
	uint64_t next_keep_alive, next_event, lost_at, next_attempt;
	uint64_t unanswered_since; /* when a Keep Alive that has had no answer was sent, or 0 */
	uint32_t number;	   /* see succession.c; 0 until the target has been told one */
	uint64_t attempt_ends;	   /* the deadline of the running attempt to reconnect, or 0 */

	/* The rest matters only once the controller is one of several paths. */
	uint64_t fence; /* until when the target may carry out commands of closed connections */
	uint64_t next_ana;
	uint32_t ana_log_size;		/* 0 without ANA */
	uint32_t granted_keep_alive_ms; /* 0 if that is unknown */
	uint16_t kas, cqt;
	bool has_siblings; /* its subsystem may have other controllers */
	bool is_surveyed;
	uint8_t *large_data; /* NULL, or for a log that does not fit into `admin_data` */
};

struct nvl_nvme_ctrlr {
	const struct nvl_nvme_transport *transport;
	struct nvl_nvme_opts opts;
	char address[320];	   /* for messages */
	char subnqn[NVL_NQN_SIZE]; /* only for a remote controller */
	bool is_open;
	int node;
	uint64_t cap;
	uint32_t version;
	unsigned quirks; /* bits of nvl_nvme_quirk */
	uint8_t *zeroes; /* data to write, for a controller without Write Zeroes */

	struct nvl_nvme_queue *admin;
	uint8_t *admin_data;
	uint16_t admin_cid;
	struct nvl_nvme_raw_io *raw; /* under way, or NULL; under the monitor's lock */

	struct nvl_nvme_monitor monitor;
	struct nvl_nvme_link link;
	struct nvl_nvme_path *path; /* NULL unless it is one of the paths of a head */
	enum nvl_nvme_state state;  /* any thread may read this and the counters below */
	uint64_t resets, aborts;
	bool wants_flush;	/* any thread may set it, to have the monitor flush every namespace */
	bool has_slow_commands; /* a queue sets it when it wakes the monitor for that reason */
	bool is_flushing;	/* because of `wants_flush` */
	bool has_final_flush;
	pthread_mutex_t watch_lock;

	/* The rest of this group is under the monitor's lock. */
	uint64_t fails_io_at;  /* during a reset: when I/O stops waiting for it */
	bool is_stopped;       /* during a reset: it can no longer carry out the outstanding commands */
	bool is_lost;	       /* it has failed, or its reset has lasted beyond `fails_io_at` */
	bool has_failed_io;    /* so the queues fail all I/O */
	bool is_released;      /* a PCIe drive, for an upgrade; only the control thread changes this */
	bool needs_reset;      /* because that upgrade has been called off */
	uint64_t paused_until; /* how long a PCIe drive that says that it has paused is left alone, or 0 */
	unsigned slow_stalls;  /* how often a flush, zeroing or deallocation has been taken for silence */
	uint64_t power_events; /* of a PCIe drive: its power cycles and unsafe shutdowns */

	unsigned queue_count;
	struct nvl_nvme_queue *queues[NVL_NVME_MAX_QUEUES];
	struct nvl_nvme_identity id;
	struct nvl_nvme_queries queries;
	struct nvl_nvme_health health;
};

static inline const char *nvl_nvme_noun(const struct nvl_nvme_ctrlr *ctrlr)
{
	return *ctrlr->subnqn ? "controller" : "drive";
}
/* The arguments for "%s %s" in a message, such as "drive 0000:01:00.0". */
#define NVL_NVME_TITLE(ctrlr) nvl_nvme_noun(ctrlr), (ctrlr)->address

/* Opens the drive at a PCI address, and creates up to `queues` I/O queues. Queue N is allocated on NUMA node
 * `nodes[N]`. */
int nvl_nvme_attach_pcie(const char *address, const struct nvl_nvme_opts *opts, unsigned queues,
			 const int *nodes, struct nvl_nvme_ctrlr **out, struct nvl_error *err);

/* The monitor handles timeouts, a fatal controller status and removal. The I/O queues may be used only while
 * it runs. */
int nvl_nvme_start_monitor(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_user *user, struct nvl_error *err);
void nvl_nvme_stop_monitor(struct nvl_nvme_ctrlr *ctrlr);
/* Sends a Keep Alive if one is due. A visit can wait for a long time, such as for a fio job that sleeps, and
 * a target would end the controller meanwhile. */
void nvl_nvme_stay_connected(struct nvl_nvme_ctrlr *ctrlr);

/* Resets a controller, and issues its outstanding commands again.
 *
 * A PCIe drive that has failed is opened again at `address`. The result is -ESTALE if a different drive is
 * there. If the reset fails, the drive is marked as failed.
 *
 * A remote controller ignores `address`. If its reset fails, the monitor keeps trying to reconnect, unless it
 * had already given up. */
int nvl_nvme_reset(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err);

/* Copies Identify data of NVL_IDENTIFY_SIZE bytes. */
int nvl_nvme_read_identify(struct nvl_nvme_ctrlr *ctrlr, enum nvl_cns cns, uint32_t nsid, void *data,
			   struct nvl_error *err);

/* Has `watcher` told of the namespace's state from now on. After a call with NULL, the old one is not in use.
 */
void nvl_nvme_watch(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, struct nvl_nvme_watcher *watcher);

/* Frees the entry of a namespace that is gone, unless the monitor still has a command for it. Call it only
 * from `namespaces_changed`. */
void nvl_nvme_forget_namespace(struct nvl_nvme_ns *ns);

/* Makes all completed writes durable, before a detach and while the monitor still runs. Fails with EIO if
 * that fails, or if no host has heard of an earlier loss. It only warns of a controller that is away. Only
 * the first call does anything. */
int nvl_nvme_flush_finally(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

/* Shuts the controller down cleanly and frees it. No queue may be in use. */
void nvl_nvme_detach(struct nvl_nvme_ctrlr *ctrlr);

/* Whether the namespace takes a fused Compare and Write. */
bool nvl_nvme_takes_pairs(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *ns);

/* The controller sees the commands only after nvl_nvme_ring. `done` may be called before this returns. */
void nvl_nvme_submit(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint64_t now);
void nvl_nvme_ring(struct nvl_nvme_queue *queue);

/* Returns how many commands completed. Polling may issue waiting commands, so call nvl_nvme_ring
 * afterwards. */
unsigned nvl_nvme_poll(struct nvl_nvme_queue *queue, uint64_t now);
