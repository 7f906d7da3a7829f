#include "volatile_disk.h"

#include "random.h"
#include "trace.h"

#include <stdio.h>

#define SLOW_FACTOR_MAX 40

struct channel {
	struct nvl_bdev_channel base;
	struct nvl_list finished;
};

/* It lies in the scratch space of its I/O. */
struct operation {
	struct nvl_list link;
	uint64_t due;
	uint32_t submitted_at; /* a moment */
	bool has_effect;
};

static struct operation *operation_of(struct nvl_bdev_io *io)
{
	return (struct operation *)io->scratch;
}

static struct nvl_bdev_io *io_of(struct operation *operation)
{
	return nvl_container_of(operation, struct nvl_bdev_io, scratch);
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
	uint64_t value = io->op == NVL_BDEV_UNMAP && !disk->unmapped_reads_zero ? SIM_OLD_BYTES : 0;

	for (uint32_t i = 0; i < io->len / size; i++) {
		if (sim_one_in(skip_odds))
			continue;
		if (io->op == NVL_BDEV_WRITE)
			value = sim_value_of(io->data + (size_t)i * size, size);
		sim_media_write(media, first + i, value, operation_of(io)->submitted_at);
	}
}

/* As after a drive's reset, whose driver sends the commands in flight again. */
static void lose_cache(struct sim_volatile_disk *disk, struct nvl_bdev_io *flush)
{
	sim_note(SIM_CACHE_LOST, disk->number, disk->media.unflushed_count);
	sim_media_lose_cache(&disk->media);
	nvl_list_for_each(operation, &disk->pending, struct operation, link)
		if (changes_blocks(io_of(operation)))
			operation->has_effect = false;
	flush->status = NVL_BDEV_WRITES_LOST;
	if (disk->on_cache_lost)
		disk->on_cache_lost(disk);
	nvl_bdev_report_lost_writes(disk->bdev);
}

static void take_effect(struct sim_volatile_disk *disk, struct nvl_bdev_io *io)
{
	struct operation *operation = operation_of(io);
	struct sim_media *media = &disk->media;
	uint32_t size = media->block_size;
	bool fails = disk->failing_ops >> io->op & 1 && sim_one_in(disk->failure_odds);

	operation->has_effect = true;
	io->status = fails ? nvl_bdev_status_of_errno(io->op, EIO) : NVL_SC_SUCCESS;
	sim_note(fails ? SIM_VOLATILE_FAILS : SIM_VOLATILE_IO, disk->number * 10 + io->op,
		 io->offset << 32 | io->len);
	if (io->op == NVL_BDEV_READ) {
		for (uint64_t at = 0; at < io->len; at += size)
			sim_value_fill(fails ? SIM_OLD_BYTES : media->cached[(io->offset + at) / size],
				       io->data + at, size);
	} else if (io->op != NVL_BDEV_FLUSH) {
		change_blocks(disk, media, io, fails ? (unsigned)SIM_PICK(0, 1, 2) : 0);
		if (!disk->has_cache || (io->flags & NVL_BDEV_FUA && !fails))
			sim_media_persist(media, operation->submitted_at, 0);
	} else if (!fails) {
		sim_media_persist(media, 0, operation->submitted_at);
	} else if (disk->loses_cache && disk->completion != SIM_AT_ONCE) {
		lose_cache(disk, io);
	}
	if (disk->on_step)
		disk->on_step(disk, io);
}

static uint64_t draw_delay(const struct sim_volatile_disk *disk)
{
	return sim_between(1, disk->latency * (sim_one_in(disk->slow_odds) ? SLOW_FACTOR_MAX : 1));
}

static void end_operation(struct sim_volatile_disk *disk, struct nvl_bdev_io *io)
{
	if (changes_blocks(io))
		sim_media_end_write(&disk->media, operation_of(io)->submitted_at);
}

static void step(struct sim_actor *actor)
{
	struct sim_volatile_disk *disk = nvl_container_of(actor, struct sim_volatile_disk, actor);

	nvl_list_for_each(operation, &disk->pending, struct operation, link) {
		struct nvl_bdev_io *io = io_of(operation);

		if (operation->due <= sim_now && !operation->has_effect) {
			take_effect(disk, io);
			operation->due = sim_now + (sim_one_in(2) ? 0 : draw_delay(disk));
		}
		if (operation->due > sim_now) {
			sim_wake_by(actor, operation->due);
			continue;
		}
		nvl_list_remove(&operation->link);
		end_operation(disk, io);
		if (disk->completion == SIM_BY_POLLING)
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

static void submit(struct nvl_bdev_io *io)
{
	struct sim_volatile_disk *disk = io->channel->bdev->context;
	struct operation *operation = operation_of(io);
	uint32_t size = disk->media.block_size;

	sim_require(io->op == NVL_BDEV_FLUSH || (io->len && io->offset % size == 0 && io->len % size == 0 &&
						 io->offset + io->len <= (uint64_t)disk->media.blocks * size),
		    "the disk is asked for bytes that are not its blocks");
	sim_require(io->op > NVL_BDEV_WRITE || (uintptr_t)io->data % disk->alignment == 0,
		    "the disk is given a buffer that is not aligned");
	sim_yield();
	*operation = (struct operation){ .due = NVL_MAX(sim_now, disk->stuck_until),
					 .submitted_at = sim_moment() };
	if (disk->completion == SIM_AT_ONCE && operation->due == sim_now && !sim_one_in(4)) {
		take_effect(disk, io);
		end_operation(disk, io);
		nvl_bdev_complete(io, io->status);
		return;
	}
	operation->due += draw_delay(disk);
	nvl_list_append(&disk->pending, &operation->link);
	sim_wake_by(&disk->actor, operation->due);
	if (disk->completion == SIM_BY_POLLING)
		nvl_poller_start(io->channel->reactor, &io->channel->poller);
	if (disk->on_step)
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

static void open_channel(struct nvl_bdev_channel *base)
{
	nvl_list_init(&nvl_container_of(base, struct channel, base)->finished);
	base->poller.poll = reap;
}

static const struct nvl_bdev_driver driver = {
	.name = "volatile",
	.size = sizeof(struct nvl_bdev),
	.channel_size = sizeof(struct channel),
	.open = open_disk,
	.open_channel = open_channel,
	.submit = submit,
};

void sim_volatile_init(struct sim_volatile_disk *disk, unsigned number, uint32_t block_size, uint32_t blocks,
		       uint64_t value)
{
	memset(disk, 0, offsetof(struct sim_volatile_disk, media.cached));
	nvl_list_init(&disk->pending);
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
	struct nvl_bdev_opts opts = { .num_blocks = disk->media.blocks,
				      .block_size = disk->media.block_size,
				      .uuid.bytes = { 0xd1, (uint8_t)disk->number } };
	struct nvl_error err;

	snprintf(opts.name, sizeof(opts.name), "volatile%u", disk->number);
	sim_actor_start(&disk->actor, step);
	sim_require(!nvl_bdev_create(&driver, &opts, disk, reactors, &disk->bdev, &err), "%s", err.message);
}

void sim_volatile_close(struct sim_volatile_disk *disk)
{
	nvl_reactors_sync(disk->bdev->reactors);
	sim_require(!nvl_bdev_in_flight(disk->bdev), "disk %u is left with I/O in flight", disk->number);
	sim_require(!nvl_bdev_first_user(disk->bdev), "disk %u is left with a user", disk->number);
	nvl_bdev_destroy(disk->bdev);
	sim_actor_stop(&disk->actor);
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
	disk->failure_odds = 0;
	nvl_list_for_each(operation, &disk->pending, struct operation, link) {
		if (disk->stuck_until > sim_now && operation->due >= disk->stuck_until)
			operation->due -= disk->stuck_until - sim_now;
		sim_wake_by(&disk->actor, operation->due);
	}
	disk->stuck_until = 0;
}

void sim_volatile_crash_image(const struct sim_volatile_disk *disk, bool cuts_power, struct sim_media *image)
{
	sim_media_copy(image, &disk->media);
	/* The kernel or the drive may still finish what a dead process has submitted. */
	nvl_list_for_each(operation, &disk->pending, struct operation, link)
		if (!operation->has_effect && changes_blocks(io_of(operation)) && sim_one_in(2))
			change_blocks(disk, image, io_of(operation), (unsigned)SIM_PICK(0, 0, 2));
	for (uint32_t i = 0; i < image->unflushed_count; i++)
		image->unflushed[i].ended_at = 0;
	if (cuts_power)
		sim_media_lose_cache(image);
	else if (!disk->has_cache)
		sim_media_persist(image, 0, SIM_ONGOING);
}
