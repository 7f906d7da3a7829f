#include "disk.h"

#include "random.h"
#include "trace.h"

#define SLOW_MAX (60 * MSEC)

struct device {
	struct nvl_bdev base;
	struct sim_actor actor;
	unsigned volume;
	struct nvl_list pending; /* of operations */
};

struct channel {
	struct nvl_bdev_channel base;
	struct nvl_list finished;
};

/* It lies in the scratch space of its I/O. */
struct operation {
	struct nvl_list link;
	uint64_t due;
	bool has_effect;
};

struct sim_disk sim_disks[SIM_VOLUMES];

static struct device *device_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct device, base);
}

static struct nvl_bdev_io *io_of(struct operation *operation)
{
	return nvl_container_of(operation, struct nvl_bdev_io, scratch);
}

static void change_blocks(struct sim_disk *disk, struct sim_extent extent, const struct nvl_bdev_io *io)
{
	uint32_t count = io->status ? (uint32_t)sim_below(extent.count + 1) : extent.count;

	for (uint32_t i = 0; i < count; i++) {
		uint32_t number =
			io->op == NVL_BDEV_WRITE ? sim_identify_block(extent, io->data, i) : SIM_ZEROS;

		sim_model_land(extent.volume, extent.lba + i, number, disk->cached[extent.lba + i]);
		disk->cached[extent.lba + i] = number;
		if (io->flags & NVL_BDEV_FUA)
			disk->durable[extent.lba + i] = number;
	}
}

static void take_effect(const struct device *device, struct nvl_bdev_io *io)
{
	struct sim_disk *disk = &sim_disks[device->volume];
	uint32_t size = device->base.block_size;
	struct sim_extent extent = { device->volume, size, (uint32_t)(io->offset / size),
				     (uint32_t)(io->len / size) };

	io->status = sim_one_in(disk->failure_odds) ? nvl_bdev_status_of_errno(io->op, EIO) : NVL_SC_SUCCESS;
	sim_note(io->status ? SIM_DISK_FAILS : SIM_DISK_IO, device->volume,
		 (uint64_t)io->op << 32 | extent.lba << 16 | extent.count);
	if (io->status)
		disk->failed_at = sim_moment();
	if (io->op == NVL_BDEV_READ) {
		for (uint32_t i = 0; !io->status && i < extent.count; i++)
			sim_fill_block(extent, io->data, i, disk->cached[extent.lba + i]);
	} else if (io->op != NVL_BDEV_FLUSH) {
		change_blocks(disk, extent, io);
	} else if (!io->status) {
		memcpy(disk->durable, disk->cached, sizeof(disk->durable));
	}
}

static uint64_t draw_delay(const struct device *device)
{
	const struct sim_disk *disk = &sim_disks[device->volume];

	if (!sim_one_in(disk->slow_odds))
		return sim_between(1, disk->latency);
	sim_note(SIM_DISK_SLOW, device->volume, 0);
	return sim_skewed(SLOW_MAX / MSEC) * MSEC;
}

static void step(struct sim_actor *actor)
{
	struct device *device = nvl_container_of(actor, struct device, actor);

	nvl_list_for_each(operation, &device->pending, struct operation, link) {
		struct nvl_bdev_io *io = io_of(operation);

		if (operation->due <= sim_now && !operation->has_effect) {
			take_effect(device, io);
			operation->has_effect = true;
			operation->due = sim_now + (sim_one_in(2) ? 0 : draw_delay(device));
		}
		if (operation->due > sim_now) {
			sim_wake_by(actor, operation->due);
			continue;
		}
		nvl_list_remove(&operation->link);
		if (sim_disks[device->volume].completion == SIM_BY_POLLING)
			nvl_list_append(&nvl_container_of(io->channel, struct channel, base)->finished,
					&operation->link);
		else
			nvl_bdev_complete_from_afar(io);
	}
}

static enum nvl_progress reap(struct nvl_poller *poller)
{
	struct channel *channel = nvl_container_of(poller, struct channel, base.poller);

	if (nvl_list_empty(&channel->finished))
		return channel->base.in_flight ? NVL_WAITING : NVL_IDLE;
	nvl_list_drain(operation, &channel->finished, struct operation, link)
		nvl_bdev_complete(io_of(operation), io_of(operation)->status);
	return NVL_WORKED;
}

static void check_request(const struct nvl_bdev *bdev, const struct nvl_bdev_io *io)
{
	sim_require(io->offset % bdev->block_size == 0 && io->len % bdev->block_size == 0 &&
			    io->offset + io->len <= (uint64_t)SIM_BLOCKS * bdev->block_size,
		    "the disk is asked for bytes that are not its blocks");
	sim_require(io->op > NVL_BDEV_WRITE || (uintptr_t)io->data % bdev->alignment == 0,
		    "the disk is given a buffer that is not aligned");
}

static void submit(struct nvl_bdev_io *io)
{
	struct device *device = device_of(io->channel->bdev);
	const struct sim_disk *disk = &sim_disks[device->volume];
	struct operation *operation = (struct operation *)io->scratch;

	check_request(&device->base, io);
	sim_yield();
	if (disk->completion == SIM_AT_ONCE && !sim_one_in(4)) {
		take_effect(device, io);
		nvl_bdev_complete(io, io->status);
		return;
	}
	*operation = (struct operation){ .due = NVL_MAX(sim_now, disk->stuck_until) };
	operation->due += draw_delay(device);
	nvl_list_append(&device->pending, &operation->link);
	sim_wake_by(&device->actor, operation->due);
	if (disk->completion == SIM_BY_POLLING)
		nvl_poller_start(io->channel->reactor, &io->channel->poller);
}

static int open_device(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	struct device *device = device_of(bdev);

	device->volume = (unsigned)bdev->opts.numa_id;
	bdev->has_cache = sim_disks[device->volume].has_cache;
	bdev->alignment = sim_disks[device->volume].alignment;
	bdev->unmapped_reads_zero = true;
	nvl_list_init(&device->pending);
	sim_actor_start(&device->actor, step);
	return 0;
}

static void open_channel(struct nvl_bdev_channel *base)
{
	nvl_list_init(&nvl_container_of(base, struct channel, base)->finished);
	base->poller.poll = reap;
}

static int close_device(struct nvl_bdev *bdev)
{
	sim_require(!nvl_bdev_in_flight(bdev), "a disk is closed with I/O in flight");
	sim_actor_stop(&device_of(bdev)->actor);
	return 0;
}

static int rescan(struct nvl_bdev *bdev, uint64_t *blocks, NVL_UNUSED struct nvl_error *err)
{
	*blocks = sim_disks[device_of(bdev)->volume].blocks;
	return 0;
}

const struct nvl_bdev_driver sim_disk_driver = {
	.name = "simulated",
	.size = sizeof(struct device),
	.channel_size = sizeof(struct channel),
	.open = open_device,
	.open_channel = open_channel,
	.close = close_device,
	.rescan = rescan,
	.submit = submit,
};

void sim_disk_check_durable(const struct sim_floors *floors, struct sim_extent extent, const char *place)
{
	for (uint32_t lba = extent.lba; lba < extent.lba + extent.count; lba++)
		sim_model_check(floors, extent.volume, lba, sim_disks[extent.volume].durable[lba], place);
}
