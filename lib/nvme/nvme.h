/* The host driver: a controller, its namespaces and its polled I/O queues.
 *
 * Calls on a controller block. A queue belongs to one thread, and its calls never block. */
#pragma once

#include "nvme/options.h"
#include "spec/fabrics.h"
#include "spec/identify.h"
#include "util/error.h"
#include "util/list.h"
#include "util/uuid.h"

#include <pthread.h>

#define NVL_NVME_MAX_NAMESPACES 1024U
#define NVL_NVME_MAX_QUEUES 1024U

struct nvl_nvme_ns {
	uint32_t nsid;
	uint8_t block_shift;
	bool read_only, unmapped_reads_zero;
	bool gone; /* a remote controller has lost it, or has other data under its ID. Its I/O fails. */
	uint32_t physical_block_size;
	uint32_t boundary; /* blocks that a command had better not cross, or 0 */
	uint64_t blocks;
	struct nvl_uuid uuid; /* the drive's own identifier, or null */
	void *user;
	unsigned losses_reported; /* of the controller's cache_losses */
};

/* A read, write, flush, write zeroes or deallocation of any size. The queue splits it as the drive needs. */
struct nvl_nvme_io {
	struct nvl_list link;
	struct nvl_nvme_ns *ns;
	void (*done)(struct nvl_nvme_io *io);
	uint64_t lba, blocks; /* what is still to be issued */
	uint8_t *data;	      /* from nvl_dma_alloc, aligned to 4 bytes */
	uint8_t opcode;
	uint16_t control; /* NVL_RW_FUA, NVL_RW_DEALLOCATE */
	uint16_t status, commands;
};

/* One command that the drive has. */
struct nvl_nvme_slot {
	struct nvl_nvme_io *io;
	void *data;
	uint32_t len;
	uint16_t retries, next_free;
	bool timed_out;
	uint64_t issued_at; /* or when it last timed out */
	struct nvl_sqe sqe;
};

/* While a controller is being reset, I/O waits. Once it has failed, so does all I/O, until it is reopened. */
enum nvl_nvme_state { NVL_NVME_ENABLED, NVL_NVME_RESETTING, NVL_NVME_FAILED };

struct nvl_nvme_queue {
	struct nvl_nvme_ctrlr *ctrlr;
	const struct nvl_nvme_transport *transport;
	uint16_t qid, entries, outstanding, first_free;
	enum nvl_nvme_state state;
	uint64_t next_check; /* for commands that take long */
	struct nvl_nvme_slot *slots;
	struct nvl_dsm_range *ranges; /* one for each slot */
	struct nvl_list waiting;
	struct nvl_reactor *reactor; /* its user sets this before the monitor starts */
};

/* What Identify told at the start. The monitor keeps a remote controller's namespaces current; an entry with
 * no ID is free. */
struct nvl_nvme_identity {
	char serial[21], model[41], firmware[9];
	uint16_t vendor, cntlid, oncs, max_commands;
	bool has_cache;
	uint32_t max_transfer, max_zeroes; /* bytes in one command */
	uint32_t max_unmap_blocks;
	unsigned ns_count;
	struct nvl_nvme_ns ns[NVL_NVME_MAX_NAMESPACES];
};

typedef void nvl_nvme_queue_fn(struct nvl_nvme_queue *queue, uint64_t now, void *arg);

/* What the monitor asks of the controller's user. */
struct nvl_nvme_user {
	/* Runs `fn` for every I/O queue on that queue's own thread, which must then ring and poll it. Waits
	 * for all. */
	void (*visit)(struct nvl_nvme_user *user, nvl_nvme_queue_fn *fn, void *arg);
	/* Optional. It may free entries of namespaces that are gone. If it returns false it is called again
	 * soon. */
	bool (*namespaces_changed)(struct nvl_nvme_user *user);
};

/* The thread that looks after a controller. It sleeps unless something is wrong or a Keep Alive is due. */
struct nvl_nvme_monitor {
	pthread_t thread;
	pthread_mutex_t lock; /* held while the registers or the admin queue are in use */
	int wake_fd;
	bool stopping;
	struct nvl_nvme_user *user; /* while it runs */
};

/* The monitor's notes on a remote controller. */
struct nvl_nvme_link {
	const char *error;     /* why the connections are no good; any thread may set it */
	uint32_t capsule_data; /* bytes that an I/O command may carry */
	bool takes_offsets;    /* its SGLs can point into a capsule, which only RDMA has to ask */
	bool event_arrived, namespaces_changed, failing_fast;
	uint64_t next_keep_alive, next_event, lost_at, next_attempt;
	uint64_t attempt_ends; /* while the monitor tries to reconnect, else 0 */
};

struct nvl_nvme_ctrlr {
	const struct nvl_nvme_transport *transport;
	struct nvl_nvme_opts opts;
	char address[320];	   /* for messages */
	char subnqn[NVL_NQN_SIZE]; /* of a remote one */
	bool is_open;
	int node;
	uint64_t cap;
	uint32_t version;
	uint8_t *zeroes; /* for a drive without Write Zeroes */

	struct nvl_nvme_queue *admin;
	uint8_t *admin_data;
	uint16_t admin_cid;

	struct nvl_nvme_monitor monitor;
	struct nvl_nvme_link link;
	enum nvl_nvme_state state; /* any thread may read it and the counts */
	uint64_t resets, aborts;
	unsigned cache_losses; /* times that the drive went away with no shutdown, perhaps with writes in its
				  cache */

	unsigned queue_count;
	struct nvl_nvme_queue *queues[NVL_NVME_MAX_QUEUES];
	struct nvl_nvme_identity id;
};

/* Opens the drive at a PCI address and gives it up to `queues` I/O queues, each on its entry of `nodes`. */
int nvl_nvme_attach_pcie(const char *address, const struct nvl_nvme_opts *opts, unsigned queues,
			 const int *nodes, struct nvl_nvme_ctrlr **out, struct nvl_error *err);

/* Between these two, timeouts, a fatal status and removal are dealt with. The queues may be used only between
 * them. */
int nvl_nvme_start_monitor(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_user *user, struct nvl_error *err);
void nvl_nvme_stop_monitor(struct nvl_nvme_ctrlr *ctrlr);

/* Resets a controller and issues its commands again. One that has failed is opened again, at `address`; it
 * must be the same drive, or the result is -ESTALE. After any failure a drive has failed; a remote
 * controller, which keeps its own address, goes on trying if it was. */
int nvl_nvme_reset(struct nvl_nvme_ctrlr *ctrlr, const char *address, struct nvl_error *err);

/* Copies Identify data of NVL_IDENTIFY_SIZE bytes. */
int nvl_nvme_read_identify(struct nvl_nvme_ctrlr *ctrlr, enum nvl_cns cns, uint32_t nsid, void *data,
			   struct nvl_error *err);

/* Shuts the drive down in order. No queue may be in use. */
void nvl_nvme_detach(struct nvl_nvme_ctrlr *ctrlr);

/* The drive sees commands only after nvl_nvme_ring. `done` may be called before this returns. */
void nvl_nvme_submit(struct nvl_nvme_queue *queue, struct nvl_nvme_io *io, uint64_t now);
void nvl_nvme_ring(struct nvl_nvme_queue *queue);

/* Returns how many commands completed. It may issue more, so ring after it. */
unsigned nvl_nvme_poll(struct nvl_nvme_queue *queue, uint64_t now);
