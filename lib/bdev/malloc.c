/* A RAM disk. */
#include "bdev/bdev.h"

#include "bdev/copy.h"
#include "bdev/stripes.h"
#include "env/memory.h"

/* Zeroing goes in steps, one a turn, so that a huge discard does not stall the core. */
#define ZERO_STEP ((uint64_t)256 * KIB)

struct ram_disk {
	struct nvl_bdev base;
	struct nvl_bulk bulk;
	bool needs_locks;
	struct nvl_stripes stripes NVL_OWN_LINE;
};

struct ram_channel {
	struct nvl_bdev_channel base;
	struct nvl_list unfinished;
};

static struct ram_disk *ram_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct ram_disk, base);
}

static int ram_open(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct ram_disk *disk = ram_of(bdev);
	int rc = nvl_bdev_check_geometry(&bdev->opts, err);

	if (rc)
		return rc;
	bdev->node = bdev->opts.numa_id;
	bdev->unmapped_reads_zero = bdev->is_volatile = true;
	bdev->atomic_write_size = bdev->physical_block_size;
	disk->needs_locks = bdev->reactors->count > 1;
	rc = nvl_bulk_alloc(&disk->bulk, bdev->blocks * bdev->block_size,
			    bdev->node < 0 ? bdev->reactors->at[0]->node : bdev->node, err);
	if (rc) {
		nvl_error_prefix(err, "num_blocks %" PRIu64 ": ", bdev->blocks);
		return rc;
	}
	nvl_reactors_share_memory(bdev->reactors);
	return 0;
}

static int ram_close(struct nvl_bdev *bdev)
{
	nvl_bulk_free(&ram_of(bdev)->bulk);
	nvl_reactors_share_memory(bdev->reactors);
	return 0;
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
	if (io->op == NVL_BDEV_READ)
		memcpy(io->data, disk->bulk.memory + offset, len);
	else if (io->op == NVL_BDEV_WRITE)
		nvl_copy_past_cache(disk->bulk.memory + offset, io->data, len);
	else
		memset(disk->bulk.memory + offset, 0, len);
	if (disk->needs_locks)
		nvl_stripes_unlock(&disk->stripes, offset, len, write, &io->locks_held);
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
	nvl_list_init(&nvl_container_of(base, struct ram_channel, base)->unfinished);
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

static const uint8_t *ram_lend(struct nvl_bdev *bdev, uint64_t offset, uint32_t len)
{
	struct ram_disk *disk = ram_of(bdev);
	unsigned held = 0;

	if (!disk->needs_locks)
		return disk->bulk.memory + offset;

	bool is_locked = nvl_stripes_lock(&disk->stripes, offset, len, false, &held);

	if (is_locked)
		return disk->bulk.memory + offset;
	nvl_stripes_unlock(&disk->stripes, offset, len, false, &held);
	return NULL;
}

static void ram_take_back(struct nvl_bdev *bdev, uint64_t offset, uint32_t len)
{
	if (ram_of(bdev)->needs_locks)
		nvl_stripes_unlock(&ram_of(bdev)->stripes, offset, len, false,
				   &(unsigned){ nvl_stripes_spanned(offset, len) });
}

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
	.open = ram_open,
	.open_channel = ram_open_channel,
	.close = ram_close,
	.submit = ram_submit,
	.lend = ram_lend,
	.take_back = ram_take_back,
};
