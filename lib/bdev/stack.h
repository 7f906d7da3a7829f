/* A disk on top of another: what the back ends that stack share. */
#pragma once

#include "bdev/bdev.h"

/* One I/O on its way down. */
struct nvl_stack_io {
	struct nvl_bdev_io lower;
	struct nvl_bdev_io *upper;
	struct nvl_timer timer;
	uint64_t note; /* the back end's */
	struct nvl_stack_io *next_free;
};

struct nvl_stack_channel {
	struct nvl_bdev_channel base;
	struct nvl_stack_io *free;
};

int nvl_stack_open(struct nvl_bdev *bdev, struct nvl_error *err);
void nvl_stack_close_channel(struct nvl_bdev_channel *channel);

/* NULL if there is no memory; `upper` has then been failed. `lower.done` may be changed before it is passed
 * down. */
struct nvl_stack_io *nvl_stack_begin(struct nvl_bdev_io *upper);
void nvl_stack_pass_down(struct nvl_stack_io *io);
void nvl_stack_pass_down_after(struct nvl_stack_io *io, uint64_t delay);
void nvl_stack_end(struct nvl_stack_io *io, uint16_t status);

#define NVL_STACK_UUID                                                                                       \
	NVL_BDEV_OPT(UUID, uuid, .flags = NVL_SAVE_IF_SET, .cli = "-u",                                      \
		     .help = "UUID; derived from the lower disk's if left out")
