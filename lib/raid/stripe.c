/* The disk of a raid0 or a concat: its geometry, and the I/O that stays within one member. */
#include "raid/stripe.h"

void nvl_stripe_follow_growth(struct rd_array *array)
{
	struct nvl_stripe *stripe = nvl_stripe_of(&array->base);
	const struct rd_header *header = &array->header;
	uint64_t start = 0, used[NVL_RAID_MEMBERS_MAX] = { 0 };

	if (header->level != NVL_RAID_CONCAT)
		return;
	for (unsigned i = 0; i < header->extent_count; i++) {
		unsigned slot = header->extents[i].slot;
		uint64_t len = (uint64_t)header->extents[i].blocks * header->block_size;

		if (i >= stripe->run_count)
			stripe->runs[i] = (struct nvl_stripe_run){ start, stripe->data_offset + used[slot],
								   nvl_bdev_lower(&array->base, slot) };
		start += len;
		used[slot] += len;
	}
	nvl_store(stripe->run_count, header->extent_count);
}

static void inherit_traits(struct nvl_stripe *stripe)
{
	struct nvl_bdev *bdev = &stripe->array.base;
	/* A range is aligned in its member as it is in the array, up to this size. */
	uint64_t aligned = nvl_lowest_bit(UINT64_C(1) << stripe->strip_shift | stripe->data_offset);

	bdev->atomic_write_size = (uint32_t)NVL_MIN(aligned, NVL_BDEV_BLOCK_MAX);
	bdev->physical_block_size = 0;
	bdev->unmapped_reads_zero = true;
	bdev->lends = false;
	bdev->node = nvl_bdev_lower(bdev, 0)->node;
	for (unsigned i = 0; i < bdev->lower_count; i++) {
		const struct nvl_bdev *member = nvl_bdev_lower(bdev, i);

		bdev->atomic_write_size = NVL_MIN(bdev->atomic_write_size, member->atomic_write_size);
		bdev->physical_block_size = NVL_MAX(bdev->physical_block_size, member->physical_block_size);
		bdev->discard_granularity = NVL_MAX(bdev->discard_granularity, member->discard_granularity);
		bdev->alignment = NVL_MAX(bdev->alignment, member->alignment);
		bdev->read_only |= member->read_only;
		bdev->has_cache |= member->has_cache;
		bdev->unmapped_reads_zero &= member->unmapped_reads_zero;
		bdev->lends |= member->driver->lend && !(member->lacks & NVL_BDEV_LACKS_LOANS);
	}
	if (bdev->physical_block_size && aligned % bdev->physical_block_size)
		bdev->physical_block_size = 0;
	if (bdev->discard_granularity && aligned % bdev->discard_granularity)
		bdev->discard_granularity = 0;
	bdev->lacks = bdev->lends ? 0 : NVL_BDEV_LACKS_LOANS;
}

static int stripe_open(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct nvl_stripe *stripe = nvl_stripe_of(bdev);
	const struct rd_header *header = &stripe->array.header;
	uint64_t strip_size = header->strip_blocks * header->block_size;

	if (!nvl_is_power_of_2(strip_size))
		return nvl_fail(err, EINVAL, "a strip of %" PRIu64 " bytes is not a power of 2", strip_size);
	for (unsigned i = 0; i < bdev->lower_count; i++) {
		const struct nvl_bdev *member = nvl_bdev_lower(bdev, i);

		if (member->block_size % member->alignment) /* a transfer may be split after any block */
			return nvl_fail(
				err, EINVAL,
				"bdev '%s' needs buffers aligned to %u bytes, which is more than a block",
				member->opts.name, member->alignment);
	}
	stripe->strip_shift = nvl_log2(strip_size);
	stripe->data_offset = header->data_offset * header->block_size;
	if (header->level == NVL_RAID0 && bdev->lower_count == 1) { /* it needs no splitting */
		stripe->runs[0] = (struct nvl_stripe_run){ 0, stripe->data_offset, nvl_bdev_lower(bdev, 0) };
		stripe->run_count = 1;
	}
	nvl_stripe_follow_growth(&stripe->array);
	inherit_traits(stripe);
	return 0;
}

static void stripe_close_channel(struct nvl_bdev_channel *channel)
{
	nvl_stack_close_channel(channel);
	nvl_stripe_free_splits(nvl_container_of(channel, struct nvl_stripe_channel, stack.base));
}

static void stripe_submit(struct nvl_bdev_io *upper)
{
	const struct nvl_bdev_channel *channel = upper->channel;
	struct nvl_span span = nvl_stripe_locate(nvl_stripe_of(channel->bdev), upper->offset, upper->len);

	if (unlikely(upper->op == NVL_BDEV_FLUSH || span.len != upper->len || !nvl_span_exists(&span))) {
		nvl_stripe_split(upper);
		return;
	}

	struct nvl_stack_io *io = nvl_stack_begin(upper);

	if (unlikely(!io))
		return;
	io->lower.offset = span.offset;
	nvl_bdev_submit(span.member->channel[channel->reactor->index], &io->lower);
}

static const uint8_t *stripe_lend(struct nvl_bdev *bdev, uint64_t offset, uint32_t len,
				  struct nvl_region **region)
{
	struct nvl_span span = nvl_stripe_locate(nvl_stripe_of(bdev), offset, len);

	if (unlikely(span.len != len || !nvl_load(span.member->lends) || !nvl_span_exists(&span)))
		return NULL;
	return span.member->driver->lend(span.member, span.offset, len, region);
}

const struct nvl_bdev_driver nvl_stripe_driver = {
	.name = "raid",
	.handover = &nvl_rd_stripe_handover,
	.product = "Raid Volume",
	.size = sizeof(struct nvl_stripe),
	.channel_size = sizeof(struct nvl_stripe_channel),
	.open = stripe_open,
	.close_channel = stripe_close_channel,
	.submit = stripe_submit,
	.lend = stripe_lend,
};
