/* A disk on top of another: what the back ends that stack share. */
#pragma once

#include "bdev/bdev.h"

/* One I/O on its way down. */
struct nvl_stack_io {
	struct nvl_bdev_io lower;
	struct nvl_bdev_io *upper;
	struct nvl_timer timer;
	uint64_t note; /* for the back end's own use */
	struct nvl_stack_io *next_free;
};

struct nvl_stack_channel {
	struct nvl_bdev_channel base;
	struct nvl_stack_io *free;
};

int nvl_stack_open(struct nvl_bdev *bdev, struct nvl_error *err);
void nvl_stack_close_channel(struct nvl_bdev_channel *channel);

/* Prepares a copy of `upper` for the disk below. The caller may change `lower.done` before it passes the copy
 * down. Returns NULL without memory, and has then failed `upper`.
 *
 * `upper` can be cancelled while the disk below can cancel the copy. It cannot be cancelled while the copy
 * has not been passed down, since the stacked disk then counts as a back end that has it. */
struct nvl_stack_io *nvl_stack_begin(struct nvl_bdev_io *upper);
void nvl_stack_pass_down(struct nvl_stack_io *io);
void nvl_stack_pass_down_after(struct nvl_stack_io *io, uint64_t delay);
void nvl_stack_end(struct nvl_stack_io *io, uint16_t status);

#define NVL_STACK_UUID                                                                                       \
	NVL_BDEV_OPT(UUID, uuid, .flags = NVL_SAVE_IF_SET, .cli = "-u",                                      \
		     .help = "UUID; derived from the lower disk's if left out")
