/* A RAM disk. */
#include "bdev/bdev.h"

#include "bdev/handover.h"
#include "bdev/ram_pages.h"
#include "bdev/stripes.h"
#include "env/bulk.h"
#include "sock/old_sends.h"

/* Zeroing goes in steps, one a turn, so that a huge discard does not stall the core. */
#define ZERO_STEP ((uint64_t)256 * KIB)

#define MERGE_PERIOD (1 * MSEC)
/* While a host reads nothing, the same shadows stay needed. */
#define MERGE_PERIOD_WHEN_STUCK (50 * MSEC)
#define SHADOWS_PER_REVIEW 512U
#define OLD_SENDS_PERIOD (250 * MSEC)

struct ram_disk {
	struct nvl_bdev base;
	bool needs_locks;
	/* After an upgrade. The timer is on the first reactor, which also gets the inherited shadows. */
	bool has_old_sends;
	struct nvl_timer old_sends_timer;
	struct nvl_list old_shadows;
	struct nvl_ram_pages pages;
	struct nvl_stripes stripes NVL_OWN_LINE;
};

struct ram_channel {
	struct nvl_bdev_channel base;
	struct nvl_list unfinished, shadows;
};

static struct ram_disk *ram_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct ram_disk, base);
}

static void ram_take_back(void *lender, const uint8_t *bytes, uint32_t len)
{
	struct ram_disk *disk = lender;

	if (!disk->needs_locks)
		return;

	uint64_t offset = nvl_ram_pages_offset_of(&disk->pages, bytes);

	nvl_stripes_unlock(&disk->stripes, offset, len, false,
			   &(unsigned){ nvl_stripes_spanned(offset, len) });
}

static int inherit(struct ram_disk *disk, struct nvl_reader saved, struct nvl_error *err)
{
	struct nvl_bdev *bdev = &disk->base;

	nvl_list_init(&disk->old_shadows);
	nvl_saved_copy(saved, "uuid", bdev->uuid.bytes, sizeof(bdev->uuid.bytes));
	if (nvl_ram_pages_inherit_sends(&disk->pages, bdev->blocks * bdev->block_size, saved,
					&disk->old_shadows))
		return 0;
	nvl_ram_pages_destroy(&disk->pages, bdev->reactors);
	return nvl_fail_no_memory(err);
}

static int ram_open(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct ram_disk *disk = ram_of(bdev);
	const struct nvl_reader *saved = bdev->heritage ? &bdev->heritage->saved : NULL;
	int rc = nvl_bdev_check_geometry(&bdev->opts, err);

	if (rc)
		return rc;
	bdev->node = bdev->opts.numa_id;
	bdev->unmapped_reads_zero = bdev->is_volatile = true;
	bdev->atomic_write_size = bdev->physical_block_size;
	disk->needs_locks = bdev->reactors->count > 1;
	rc = nvl_ram_pages_create(&disk->pages, bdev->blocks * bdev->block_size,
				  bdev->node < 0 ? bdev->reactors->at[0]->node : bdev->node, bdev->reactors,
				  saved, err);
	if (rc) {
		nvl_error_prefix(err, "num_blocks %" PRIu64 ": ", bdev->blocks);
		return rc;
	}
	disk->pages.region->take_back = ram_take_back;
	disk->pages.region->lender = disk;
	return saved ? inherit(disk, *saved, err) : 0;
}

static void forget_old_sends(struct nvl_reactor *reactor, void *disk)
{
	if (!reactor->index)
		nvl_timer_cancel(&reactor->timers, &((struct ram_disk *)disk)->old_sends_timer);
}

static int ram_close(struct nvl_bdev *bdev)
{
	if (ram_of(bdev)->has_old_sends)
		nvl_reactors_call(bdev->reactors, forget_old_sends, ram_of(bdev));
	nvl_ram_pages_destroy(&ram_of(bdev)->pages, bdev->reactors);
	return 0;
}

static bool try_to_merge(struct ram_disk *disk, struct nvl_shadow *shadow)
{
	uint64_t offset = shadow->offset;
	unsigned held = 0;

	if (nvl_shadow_is_needed(&disk->pages, shadow))
		return false;

	bool is_locked = disk->needs_locks
				 ? nvl_stripes_lock(&disk->stripes, offset, NVL_REGION_PAGE, true, &held)
				 : true;

	if (is_locked)
		nvl_shadow_merge(&disk->pages, shadow);
	nvl_stripes_unlock(&disk->stripes, offset, NVL_REGION_PAGE, true, &held);
	return is_locked;
}

static void review_shadows(struct nvl_timer *timer)
{
	struct ram_channel *channel = nvl_container_of(timer, struct ram_channel, base.timer);
	const struct nvl_list *last = channel->shadows.prev;
	bool has_merged = false, was_last = false;

	for (unsigned n = 0; n < SHADOWS_PER_REVIEW && !was_last; n++) {
		struct nvl_list *link = nvl_list_pop(&channel->shadows);

		was_last = link == last;
		nvl_list_append(&channel->shadows, link);
		has_merged |= try_to_merge(ram_of(channel->base.bdev),
					   nvl_container_of(link, struct nvl_shadow, link));
	}
	if (nvl_list_empty(&channel->shadows))
		return;
	if (was_last)
		nvl_after(channel->base.reactor, timer, has_merged ? MERGE_PERIOD : MERGE_PERIOD_WHEN_STUCK);
	else
		nvl_after(channel->base.reactor, timer, has_merged ? MERGE_PERIOD / 10 : MERGE_PERIOD);
}

static bool transfer(struct nvl_bdev_io *io, uint64_t offset, uint64_t len)
{
	struct ram_channel *channel = nvl_container_of(io->channel, struct ram_channel, base);
	const struct nvl_list *newest = channel->shadows.prev;
	struct nvl_timer *timer = &channel->base.timer;
	bool is_done =
		nvl_ram_pages_transfer(&ram_of(io->channel->bdev)->pages, io, offset, len, &channel->shadows);

	if (unlikely(channel->shadows.prev != newest) &&
	    (!nvl_timer_armed(timer) || timer->due > channel->base.reactor->now + MERGE_PERIOD))
		nvl_after(channel->base.reactor, timer, MERGE_PERIOD);
	return is_done;
}

static enum nvl_progress step(struct nvl_bdev_io *io)
{
	struct ram_disk *disk = ram_of(io->channel->bdev);
	uint64_t offset = io->offset + io->progress, len = io->len - io->progress;
	bool write = io->op != NVL_BDEV_READ;

	if (unlikely(io->op > NVL_BDEV_WRITE))
		len = NVL_MIN(len, ZERO_STEP);
	if (disk->needs_locks) {
		bool is_locked = nvl_stripes_lock(&disk->stripes, offset, len, write, &io->locks_held);

		if (!is_locked)
			return NVL_WAITING;
	}

	bool is_done = transfer(io, offset, len);

	if (disk->needs_locks)
		nvl_stripes_unlock(&disk->stripes, offset, len, write, &io->locks_held);
	if (unlikely(!is_done))
		return NVL_WAITING;
	io->progress += len;
	return NVL_WORKED;
}

static void finish_or_queue(struct nvl_bdev_io *io)
{
	struct ram_channel *channel = nvl_container_of(io->channel, struct ram_channel, base);

	if (likely(io->progress == io->len)) {
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
		return;
	}
	nvl_list_append(&channel->unfinished, &io->link);
	nvl_poller_start(channel->base.reactor, &channel->base.poller);
}

static enum nvl_progress poll_unfinished(struct nvl_poller *poller)
{
	struct ram_channel *channel = nvl_container_of(poller, struct ram_channel, base.poller);
	enum nvl_progress most = NVL_IDLE;
	struct nvl_list due, served;

	nvl_list_take_all(&due, &channel->unfinished);
	nvl_list_init(&served);
	nvl_list_drain(io, &due, struct nvl_bdev_io, link) {
		bool zeroing = io->op > NVL_BDEV_WRITE;
		/* Only one zeroing takes a step in each turn. One that holds locks always goes on, because
		 * others may be waiting for those. */
		enum nvl_progress progress =
			zeroing && !io->locks_held && !nvl_list_empty(&served) ? NVL_WAITING : step(io);

		most = NVL_MAX(most, progress);
		if (zeroing && progress == NVL_WORKED)
			nvl_list_append(&served, &io->link);
		else
			finish_or_queue(io);
	}
	nvl_list_drain(io, &served, struct nvl_bdev_io, link)
		finish_or_queue(io);
	return most;
}

static void ram_open_channel(struct nvl_bdev_channel *base)
{
	struct ram_channel *channel = nvl_container_of(base, struct ram_channel, base);

	nvl_list_init(&channel->unfinished);
	nvl_list_init(&channel->shadows);
	base->timer.fire = review_shadows;
	base->poller.poll = poll_unfinished;
}

static void ram_submit(struct nvl_bdev_io *io)
{
	io->progress = 0;
	io->locks_held = 0;
	if (likely(io->op <= NVL_BDEV_WRITE))
		step(io);
	finish_or_queue(io);
}

static const uint8_t *ram_lend(struct nvl_bdev *bdev, uint64_t offset, uint32_t len,
			       struct nvl_region **region)
{
	struct ram_disk *disk = ram_of(bdev);
	unsigned held = 0;

	*region = disk->pages.region;
	if (!disk->needs_locks)
		return nvl_ram_pages_lend(&disk->pages, offset, len);

	bool is_locked = nvl_stripes_lock(&disk->stripes, offset, len, false, &held);
	const uint8_t *bytes = is_locked ? nvl_ram_pages_lend(&disk->pages, offset, len) : NULL;

	if (unlikely(!bytes))
		nvl_stripes_unlock(&disk->stripes, offset, len, false, &held);
	return bytes;
}

static int ram_prepare(struct nvl_bdev *bdev, struct nvl_error *err)
{
	return nvl_bulk_check_survives(nvl_ram_pages_bulk(&ram_of(bdev)->pages), err);
}

static void ram_settle(struct nvl_bdev *bdev)
{
	nvl_bulk_fault_in(nvl_ram_pages_bulk(&ram_of(bdev)->pages));
}

static void ram_save(struct nvl_bdev *bdev, struct nvl_writer *writer)
{
	nvl_ram_pages_save(&ram_of(bdev)->pages, writer);
}

static void review_old_sends(struct nvl_timer *timer)
{
	struct ram_disk *disk = nvl_container_of(timer, struct ram_disk, old_sends_timer);
	struct nvl_reactor *reactor = disk->base.channel[0]->reactor;
	bool some_remain = nvl_old_sends_remain(reactor->now);

	if (some_remain)
		nvl_after(reactor, timer, OLD_SENDS_PERIOD);
	else
		nvl_ram_pages_drop_old_holds(&disk->pages);
}

static void watch_old_sends(struct nvl_reactor *reactor, void *arg)
{
	struct ram_disk *disk = arg;
	struct ram_channel *channel = nvl_container_of(disk->base.channel[0], struct ram_channel, base);

	if (reactor->index)
		return;
	nvl_list_take_all(&channel->shadows, &disk->old_shadows);
	if (!nvl_list_empty(&channel->shadows))
		nvl_after(reactor, &channel->base.timer, MERGE_PERIOD_WHEN_STUCK);
	disk->old_sends_timer.fire = review_old_sends;
	if (nvl_ram_pages_has_old_holds(&disk->pages))
		nvl_after(reactor, &disk->old_sends_timer, OLD_SENDS_PERIOD);
}

static void ram_restore(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_reader saved)
{
	struct ram_disk *disk = ram_of(bdev);

	disk->has_old_sends = disk->pages.region->was_held;
	if (disk->has_old_sends)
		nvl_reactors_call(bdev->reactors, watch_old_sends, disk);
}

static const struct nvl_bdev_handover ram_handover = {
	.opens_at_once = true,
	.prepare = ram_prepare,
	.save = ram_save,
	.restore = ram_restore,
	.settle = ram_settle,
};

const struct nvl_param nvl_malloc_params[] = {
	NVL_BDEV_OPT(TEXT, name, .cli = "-b", .help = "Name of the new disk; MallocN if left out"),
	NVL_BDEV_GEOMETRY,
	NVL_BDEV_OPT(UUID, uuid, .flags = NVL_SAVE_IF_SET, .cli = "-u",
		     .help = "UUID; if left out, a new one at each start, since the contents are new too"),
	NVL_BDEV_OPT(INT, numa_id, .cli = "-n", .dflt = -1, .max = 63,
		     .help = "NUMA node of its memory; -1 for that of the first reactor"),
	NVL_BDEV_NO_METADATA,
	NVL_IGNORED(BOOL, "md_interleave", .cli = "-i", .help = "Concerns metadata"),
	NVL_IGNORED(UINT, "optimal_io_boundary", .cli = "-o", .help = "I/O to memory is never split"),
	NVL_PARAMS_END,
};

const struct nvl_bdev_driver nvl_malloc_driver = {
	.name = "malloc",
	.product = "Malloc disk",
	.params = nvl_malloc_params,
	.size = sizeof(struct ram_disk),
	.channel_size = sizeof(struct ram_channel),
	.handover = &ram_handover,
	.open = ram_open,
	.open_channel = ram_open_channel,
	.close = ram_close,
	.submit = ram_submit,
	.lend = ram_lend,
};
