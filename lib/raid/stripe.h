/* Where the bytes of a raid0 or a concat lie. The layout is SPDK's. Private to the stripe*.c files. */
#pragma once

#include "bdev/stack.h"
#include "raid/array.h"

/* One extent of a concat. It ends where the next begins, and the last has no end, so that it can grow. */
struct nvl_stripe_run {
	uint64_t start, offset; /* in bytes: in the array, and in its member */
	struct nvl_bdev *member;
};

struct nvl_stripe {
	struct rd_array array;
	unsigned strip_shift;
	unsigned run_count; /* 0 for a raid0 of several members; it rises under I/O */
	uint64_t data_offset;
	struct nvl_stripe_run runs[RD_EXTENTS_MAX];
};

struct nvl_stripe_channel {
	struct nvl_stack_channel stack;
	struct nvl_stripe_split *free_splits;
	struct nvl_stripe_piece *free_pieces;
};

/* Bytes that lie side by side in one member. */
struct nvl_span {
	struct nvl_bdev *member;
	uint64_t offset, len;
};

static inline struct nvl_stripe *nvl_stripe_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct nvl_stripe, array.base);
}

static inline struct nvl_span nvl_concat_locate(const struct nvl_stripe *stripe, unsigned run_count,
						uint64_t offset, uint64_t len)
{
	const struct nvl_stripe_run *run = stripe->runs, *end = run + run_count;

	for (const struct nvl_stripe_run *beyond = end; beyond - run > 1;) {
		const struct nvl_stripe_run *middle = run + (beyond - run) / 2;

		if (middle->start <= offset)
			run = middle;
		else
			beyond = middle;
	}
	return (struct nvl_span){ run->member, run->offset + offset - run->start,
				  run + 1 < end ? NVL_MIN(len, run[1].start - offset) : len };
}

/* Returns the span with which the range begins. */
static inline struct nvl_span nvl_stripe_locate(const struct nvl_stripe *stripe, uint64_t offset,
						uint64_t len)
{
	const struct nvl_bdev *bdev = &stripe->array.base;
	unsigned run_count = nvl_load(stripe->run_count);

	if (run_count)
		return nvl_concat_locate(stripe, run_count, offset, len);

	uint64_t strip_size = UINT64_C(1) << stripe->strip_shift, within = offset & (strip_size - 1);
	uint64_t strip = offset >> stripe->strip_shift, row = strip / bdev->lower_count;

	return (struct nvl_span){ nvl_bdev_lower(bdev, (unsigned)(strip % bdev->lower_count)),
				  stripe->data_offset + (row << stripe->strip_shift) + within,
				  NVL_MIN(len, strip_size - within) };
}

/* It is not if the member has shrunk. */
static inline bool nvl_span_exists(const struct nvl_span *span)
{
	return span->offset + span->len <= nvl_load(span->member->blocks) * span->member->block_size;
}

/* Carries out an I/O that concerns more than one span, or a flush. */
void nvl_stripe_split(struct nvl_bdev_io *upper);
void nvl_stripe_free_splits(struct nvl_stripe_channel *channel);
