/* Hosts without a transport. They submit I/O straight to disks, on any reactor, and check it against
 * contents.h.
 */
#pragma once

#include "bdev/bdev.h"
#include "contents.h"

#define SIM_LOADED_MAX 8

struct sim_loaded {
	struct nvl_bdev *bdev; /* NULL if it gets no I/O */
	struct sim_contents *contents;
	struct sim_contents *snapshot; /* NULL, or one that is being taken, and so may get its writes too */
	uint32_t blocks;
	bool is_paused, only_reads;
};

struct sim_load {
	struct sim_loaded disks[SIM_LOADED_MAX];
	uint64_t window;    /* the byte of each disk at which the model's block 0 lies */
	uint32_t unit;	    /* in blocks; many I/Os cover whole ones */
	unsigned favourite; /* gets half of the I/O */
	unsigned credit;    /* how many more I/Os may start */
	bool unmap_may_show_old_bytes;
	/* Optional. They see each I/O before it is submitted, and once it has been judged. */
	void (*on_begin)(const struct nvl_bdev_io *io);
	void (*on_end)(const struct nvl_bdev_io *io, uint32_t begun);
	/* Ends the run unless there was a cause. */
	void (*judge_failure)(unsigned disk, const struct nvl_bdev_io *io, uint32_t begun);
};
extern struct sim_load sim_load;

/* `latency` is about how long an I/O takes. */
void sim_load_start(struct nvl_reactors *reactors, uint64_t latency);
void sim_load_stop(void);
void sim_load_grant(unsigned credit);

/* These block. The first pauses one disk; the second takes all credit away. Both wait for the running I/O. */
void sim_load_pause(unsigned disk);
void sim_load_drain(void);

/* Runs one I/O on a disk, also a paused one, and returns its status. */
uint16_t sim_load_run(unsigned disk, enum nvl_bdev_op op, struct sim_blocks blocks);

bool sim_load_owns_buffer(const uint8_t *data);

/* For a buffer of the load: whether the I/O that had it at that moment is still running. */
bool sim_load_still_lends(const uint8_t *data, uint32_t moment);
