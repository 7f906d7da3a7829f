#include "volatile_disk.h"

#include "random.h"
#include "trace.h"

#include <stdio.h>

#define SLOW_FACTOR_MAX 40
/* What a failed read leaves in its buffer. */
#define UNREADABLE UINT64_C(0x0e100e100e100e10)

static struct sim_volatile_disk *disk_of(const struct sim_device *device)
{
	return nvl_container_of(device, struct sim_volatile_disk, device);
}

static bool changes_blocks(const struct nvl_bdev_io *io)
{
	return io->op != NVL_BDEV_READ && io->op != NVL_BDEV_FLUSH;
}

/* Each block is left out with the given odds. */
static void change_blocks(const struct sim_volatile_disk *disk, struct sim_media *media,
			  struct nvl_bdev_io *io, unsigned skip_odds)
{
	uint32_t size = media->block_size, first = (uint32_t)(io->offset / size);
	bool shows_old_bytes = io->op == NVL_BDEV_UNMAP && !disk->unmapped_reads_zero;
	uint64_t value = shows_old_bytes ? SIM_OLD_BYTES + disk->number : 0;

	for (uint32_t i = 0; i < io->len / size; i++) {
		if (sim_one_in(skip_odds))
			continue;
		if (io->op == NVL_BDEV_WRITE)
			value = sim_value_of(io->data + (size_t)i * size, size);
		sim_media_write(media, first + i, value, sim_operation_of(io)->submitted_at);
	}
}

/* As after a drive's reset, whose driver sends the commands in flight again. */
static void lose_cache(struct sim_volatile_disk *disk)
{
	sim_note(SIM_CACHE_LOST, disk->number, disk->media.unflushed_count);
	sim_media_lose_cache(&disk->media);
	nvl_list_for_each(operation, &disk->device.pending, struct sim_operation, link)
		if (changes_blocks(sim_io_of(operation)))
			operation->has_effect = false;
	if (disk->on_cache_lost)
		disk->on_cache_lost(disk);
	nvl_bdev_report_lost_writes(disk->bdev);
}

static bool has_bad_block(const struct sim_volatile_disk *disk, const struct nvl_bdev_io *io)
{
	return disk->bad_block &&
	       (uint64_t)(disk->bad_block - 1) * disk->media.block_size - io->offset < io->len;
}

static void flush(struct sim_volatile_disk *disk, struct nvl_bdev_io *io)
{
	if (disk->owes_failed_flush) {
		disk->owes_failed_flush = false;
		io->status = NVL_BDEV_WRITES_LOST;
	} else if (!io->status) {
		sim_media_persist(&disk->media, 0, sim_operation_of(io)->submitted_at);
	} else if (disk->loses_cache && disk->completion != SIM_AT_ONCE) {
		io->status = NVL_BDEV_WRITES_LOST;
		lose_cache(disk);
	}
}

static void take_effect(struct sim_device *device, struct nvl_bdev_io *io)
{
	struct sim_volatile_disk *disk = disk_of(device);
	struct sim_media *media = &disk->media;
	uint32_t size = media->block_size;
	bool fails = (disk->failing_ops >> io->op & 1 && sim_one_in(disk->failure_odds)) ||
		     (io->op == NVL_BDEV_READ && has_bad_block(disk, io));

	/* Only the disk's own actor can lose the cache and report that in one step. */
	if (disk->reboots && disk->has_cache && disk->completion != SIM_AT_ONCE) {
		disk->reboots = false;
		disk->owes_failed_flush = true;
		lose_cache(disk);
		sim_operation_of(io)->has_effect = true;
	}
	io->status = fails ? nvl_bdev_status_of_errno(io->op, EIO) : NVL_SC_SUCCESS;
	sim_note(fails ? SIM_VOLATILE_FAILS : SIM_VOLATILE_IO, disk->number * 10 + io->op,
		 io->offset << 32 | io->len);
	if (io->op == NVL_BDEV_READ) {
		for (uint64_t at = 0; at < io->len; at += size)
			sim_value_fill(fails ? UNREADABLE : media->cached[(io->offset + at) / size],
				       io->data + at, size);
	} else if (io->op == NVL_BDEV_FLUSH) {
		flush(disk, io);
	} else {
		change_blocks(disk, media, io, fails ? (unsigned)SIM_PICK(0, 1, 2) : 0);
		if (!fails && has_bad_block(disk, io))
			disk->bad_block = 0;
		if (!disk->has_cache || (io->flags & NVL_BDEV_FUA && !fails))
			sim_media_persist(media, sim_operation_of(io)->submitted_at, 0);
	}
	if (disk->on_step)
		disk->on_step(disk, io);
}

static uint64_t draw_delay(const struct sim_device *device)
{
	const struct sim_volatile_disk *disk = disk_of(device);

	return sim_between(1, disk->latency * (sim_one_in(disk->slow_odds) ? SLOW_FACTOR_MAX : 1));
}

static void end_operation(struct sim_device *device, struct nvl_bdev_io *io)
{
	if (changes_blocks(io))
		sim_media_end_write(&disk_of(device)->media, sim_operation_of(io)->submitted_at);
}

static void submit(struct nvl_bdev_io *io)
{
	struct sim_volatile_disk *disk = io->channel->bdev->context;

	if (io->op != NVL_BDEV_FLUSH) {
		sim_require(io->len, "the disk is asked for no bytes");
		sim_device_check_request(io, disk->media.blocks);
	}
	sim_yield();
	if (sim_device_submit(&disk->device, io, disk->stuck_until) && disk->on_step)
		disk->on_step(disk, io);
}

static int open_disk(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	const struct sim_volatile_disk *disk = bdev->context;

	bdev->has_cache = disk->has_cache;
	bdev->unmapped_reads_zero = disk->unmapped_reads_zero;
	bdev->lacks = disk->lacks;
	bdev->alignment = disk->alignment;
	return 0;
}

static const struct nvl_bdev_driver driver = {
	.name = "volatile",
	.size = sizeof(struct nvl_bdev),
	.channel_size = sizeof(struct sim_channel),
	.open = open_disk,
	.open_channel = sim_device_open_channel,
	.submit = submit,
};

void sim_volatile_init(struct sim_volatile_disk *disk, unsigned number, uint32_t block_size, uint32_t blocks,
		       uint64_t value)
{
	memset(disk, 0, offsetof(struct sim_volatile_disk, media.cached));
	nvl_list_init(&disk->device.pending);
	disk->number = number;
	disk->has_cache = !sim_one_in(6);
	disk->lacks = sim_one_in(2) ? 0 : (uint8_t)sim_below(2 * NVL_BDEV_LACKS_UNMAP);
	disk->unmapped_reads_zero = !(disk->lacks & NVL_BDEV_LACKS_UNMAP) && sim_one_in(2);
	disk->alignment = (uint32_t)SIM_PICK(1, 512);
	disk->completion =
		(enum sim_completion)SIM_PICK(SIM_BY_MESSAGE, SIM_BY_MESSAGE, SIM_BY_POLLING, SIM_AT_ONCE);
	disk->latency = SIM_PICK(10 * USEC, 50 * USEC, 200 * USEC);
	disk->slow_odds = (unsigned)SIM_PICK(0, 8, 40);
	disk->media.block_size = block_size;
	disk->media.garbles_from = UINT32_MAX;
	sim_media_grow(&disk->media, blocks, value);
}

void sim_volatile_open(struct sim_volatile_disk *disk, struct nvl_reactors *reactors)
{
	static const struct sim_device_kind kind = { take_effect, draw_delay, end_operation };
	struct nvl_bdev_opts opts = { .num_blocks = disk->media.blocks,
				      .block_size = disk->media.block_size,
				      .uuid.bytes = { 0xd1, (uint8_t)disk->number, disk->media.serial } };
	struct nvl_error err;

	disk->owes_failed_flush = false;
	snprintf(opts.name, sizeof(opts.name), "volatile%u", disk->number);
	sim_device_start(&disk->device, &kind, disk->completion);
	sim_require(!nvl_bdev_create(&driver, &opts, disk, reactors, &disk->bdev, &err), "%s", err.message);
}

void sim_volatile_close(struct sim_volatile_disk *disk)
{
	nvl_reactors_sync(disk->bdev->reactors);
	sim_require(!nvl_bdev_in_flight(disk->bdev), "disk %u is left with I/O in flight", disk->number);
	sim_require(!nvl_bdev_first_user(disk->bdev), "disk %u is left with a user", disk->number);
	nvl_bdev_destroy(disk->bdev);
	sim_actor_stop(&disk->device.actor);
	disk->bdev = NULL;
}

void sim_volatile_disturb(struct sim_volatile_disk *disk, uint64_t stuck_max)
{
	if (sim_one_in(8)) {
		disk->stuck_until = sim_now + sim_below(stuck_max);
		sim_note(SIM_VOLATILE_STUCK, disk->number, disk->stuck_until - sim_now);
		return;
	}
	disk->failure_odds = (unsigned)SIM_PICK(1, 2, 4, 10, 30);
	disk->failing_ops =
		(unsigned)SIM_PICK(~0U, ~0U, 1 << NVL_BDEV_READ, 1 << NVL_BDEV_WRITE, 1 << NVL_BDEV_FLUSH);
	disk->loses_cache = sim_one_in(2);
}

void sim_volatile_heal(struct sim_volatile_disk *disk)
{
	disk->failure_odds = disk->bad_block = 0;
	disk->reboots = false;
	nvl_list_for_each(operation, &disk->device.pending, struct sim_operation, link) {
		if (disk->stuck_until > sim_now && operation->due >= disk->stuck_until)
			operation->due -= disk->stuck_until - sim_now;
		sim_wake_by(&disk->device.actor, operation->due);
	}
	disk->stuck_until = 0;
}

void sim_volatile_crash_image(const struct sim_volatile_disk *disk, bool cuts_power, struct sim_media *image)
{
	sim_media_copy(image, &disk->media);
	/* The kernel or the drive may still finish what a dead process has submitted. */
	nvl_list_for_each(operation, &disk->device.pending, struct sim_operation, link)
		if (!operation->has_effect && changes_blocks(sim_io_of(operation)) && sim_one_in(2))
			change_blocks(disk, image, sim_io_of(operation), (unsigned)SIM_PICK(0, 0, 2));
	for (uint32_t i = 0; i < image->unflushed_count; i++)
		image->unflushed[i].ended_at = 0;
	if (cuts_power)
		sim_media_lose_cache(image);
	else if (!disk->has_cache)
		sim_media_persist(image, 0, SIM_ONGOING);
}
