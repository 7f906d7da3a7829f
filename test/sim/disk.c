#include "disk.h"

#include "random.h"
#include "trace.h"

#define SLOW_MAX (60 * MSEC)

struct device {
	struct nvl_bdev base;
	struct sim_device sim;
	unsigned volume;
};

struct sim_disk sim_disks[SIM_VOLUMES];

static struct device *device_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct device, base);
}

static unsigned volume_of(const struct sim_device *device)
{
	return nvl_container_of(device, struct device, sim)->volume;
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

static void take_effect(struct sim_device *device, struct nvl_bdev_io *io)
{
	struct sim_disk *disk = &sim_disks[volume_of(device)];
	uint32_t size = io->channel->bdev->block_size;
	struct sim_extent extent = { volume_of(device), size, (uint32_t)(io->offset / size),
				     (uint32_t)(io->len / size) };

	io->status = sim_one_in(disk->failure_odds) ? nvl_bdev_status_of_errno(io->op, EIO) : NVL_SC_SUCCESS;
	sim_note(io->status ? SIM_DISK_FAILS : SIM_DISK_IO, extent.volume,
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

static uint64_t draw_delay(const struct sim_device *device)
{
	const struct sim_disk *disk = &sim_disks[volume_of(device)];

	if (!sim_one_in(disk->slow_odds))
		return sim_between(1, disk->latency);
	sim_note(SIM_DISK_SLOW, volume_of(device), 0);
	return sim_skewed(SLOW_MAX / MSEC) * MSEC;
}

static void submit(struct nvl_bdev_io *io)
{
	struct device *device = device_of(io->channel->bdev);

	sim_device_check_request(io, SIM_BLOCKS);
	sim_yield();
	sim_device_submit(&device->sim, io, sim_disks[device->volume].stuck_until);
}

static int open_device(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	static const struct sim_device_kind kind = { take_effect, draw_delay };
	struct device *device = device_of(bdev);

	device->volume = (unsigned)bdev->opts.numa_id;
	bdev->has_cache = sim_disks[device->volume].has_cache;
	bdev->alignment = sim_disks[device->volume].alignment;
	bdev->unmapped_reads_zero = true;
	sim_device_start(&device->sim, &kind, sim_disks[device->volume].completion);
	return 0;
}

static int close_device(struct nvl_bdev *bdev)
{
	sim_require(!nvl_bdev_in_flight(bdev), "a disk is closed with I/O in flight");
	sim_actor_stop(&device_of(bdev)->sim.actor);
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
	.channel_size = sizeof(struct sim_channel),
	.open = open_device,
	.open_channel = sim_device_open_channel,
	.close = close_device,
	.rescan = rescan,
	.submit = submit,
};

void sim_disk_check_durable(const struct sim_floors *floors, struct sim_extent extent, const char *place)
{
	for (uint32_t lba = extent.lba; lba < extent.lba + extent.count; lba++)
		sim_model_check(floors, extent.volume, lba, sim_disks[extent.volume].durable[lba], place);
}
