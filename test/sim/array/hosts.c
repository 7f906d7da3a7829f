/* What hosts may see of an array: no error and no long wait while it has keepers, and no block that changes
 * without a write, not even across a crash. */
#include "array.h"

/* Two members may hang one after the other, and then the witness. */
#define IO_TIME_MAX (6 * MEMBER_TIMEOUT)

static struct reading {
	uint64_t value;
	uint32_t changed_at; /* the moment when its last write ended */
	uint16_t writes;     /* that are running */
	bool is_known;	     /* a read has found `value` since then */
	bool is_durable;     /* whatever it holds */
} readings[SIM_CONTENT_BLOCKS];

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared */
#define for_each_reading(reading)                                                                            \
	for (struct reading *reading = readings; reading < readings + SIM_CONTENT_BLOCKS; reading++)
/* NOLINTEND(bugprone-macro-parentheses) */

bool find_model_block(const struct group *group, uint32_t block, uint32_t *in_model)
{
	if (layout.kind == SIM_STRIPED_MIRRORS)
		*in_model =
			(block / layout.strip * GROUPS + group->index) * layout.strip + block % layout.strip;
	else
		*in_model = block - layout.window;
	return *in_model < SIM_CONTENT_BLOCKS;
}

bool is_being_written(const struct group *group, uint32_t block)
{
	uint32_t in_model;

	return find_model_block(group, block, &in_model) && readings[in_model].writes;
}

void touch_blocks(struct group *group, uint64_t first, uint64_t end)
{
	for (uint64_t region = first / layout.region; region * layout.region < end && region < REGIONS_MAX;
	     region++)
		group->known->is_touched[region] = true;
}

static void touch(const struct nvl_bdev_io *io)
{
	uint64_t first = io->offset / layout.block_size, end = first + io->len / layout.block_size;

	if (layout.kind == SIM_MIRROR)
		touch_blocks(&groups[0], first, end);
	for (uint64_t block = first; layout.kind == SIM_STRIPED_MIRRORS && block < end; block++) {
		uint64_t strip = block / layout.strip,
			 lower = strip / GROUPS * layout.strip + block % layout.strip;

		touch_blocks(&groups[strip % GROUPS], lower, lower + 1);
	}
}

/* An unmap may cover the window too. */
static struct sim_blocks blocks_in(const struct nvl_bdev_io *io)
{
	uint32_t first = (uint32_t)NVL_MAX(io->offset / layout.block_size, layout.window);

	return (struct sim_blocks){ first - layout.window,
				    (uint32_t)((io->offset + io->len) / layout.block_size) - first };
}

static void begin_io(const struct nvl_bdev_io *io)
{
	if (io->op == NVL_BDEV_READ || io->op == NVL_BDEV_FLUSH)
		return;

	struct sim_blocks blocks = blocks_in(io);

	touch(io);
	for (struct reading *at = readings + blocks.first; at < readings + blocks.first + blocks.count; at++)
		*at = (struct reading){ .writes = at->writes + 1 };
}

static void compare_with_last_read(const struct nvl_bdev_io *io, uint32_t begun)
{
	struct sim_blocks blocks = blocks_in(io);
	unsigned repeated = 0;

	for (uint32_t i = 0; i < blocks.count; i++) {
		struct reading *reading = &readings[blocks.first + i];
		uint64_t value;

		if (reading->writes || reading->changed_at > begun)
			continue;
		memcpy(&value, io->data + (size_t)i * layout.block_size, sizeof(value));
		sim_require(!reading->is_known || reading->value == value,
			    "block %u reads differently from one read to the next: %#" PRIx64
			    ", then %#" PRIx64,
			    blocks.first + i, reading->value, value);
		repeated += reading->is_known;
		reading->value = value;
		reading->is_known = true;
	}
	if (repeated)
		sim_note(SIM_BLOCK_READ_AGAIN, blocks.first, repeated);
}

void note_flush(uint32_t begun)
{
	for_each_reading(reading) reading->is_durable |= !reading->writes && reading->changed_at < begun;
	if (known.cache_lost_at < begun)
		known.cache_lost_at = 0;
}

static void end_io(const struct nvl_bdev_io *io, uint32_t begun)
{
	uint64_t time = sim_now - io->started_at;

	/* An unmap of the whole window takes thousands of steps. */
	sim_require(time < IO_TIME_MAX || io->len / layout.block_size > SIM_CONTENT_BLOCKS ||
			    begun < life.outage_until,
		    "a host waits %" PRIu64 " ms for a member that hangs", time / MSEC);
	if (time >= MEMBER_TIMEOUT && begun > life.outage_until)
		sim_note(SIM_IO_OUTWAITS_MEMBER, io->op, time);
	if (io->op == NVL_BDEV_READ) {
		/* Until the engine has settled which of its damaged members counts, they may take turns. */
		if (!io->status && !(life.has_lost_writes && begun < life.outage_until))
			compare_with_last_read(io, begun);
	} else if (io->op == NVL_BDEV_FLUSH) {
		if (!io->status)
			note_flush(begun);
	} else {
		struct sim_blocks blocks = blocks_in(io);
		uint32_t now = sim_moment();

		for (uint32_t i = 0; i < blocks.count; i++) {
			readings[blocks.first + i].writes--;
			readings[blocks.first + i].changed_at = now;
		}
	}
}

static void judge_error(NVL_UNUSED unsigned disk, const struct nvl_bdev_io *io, uint32_t begun)
{
	sim_note(SIM_ARRAY_IO_FAILS, io->op, io->status);
	sim_require(begun < life.outage_until,
		    "a host's I/O fails with status %#x while a current member works", io->status);
}

void forget_readings(void)
{
	memset(readings, 0, sizeof(readings));
}

void watch_hosts(void)
{
	forget_readings();
	sim_crash_keep(readings, sizeof(readings));
	sim_load = (struct sim_load){ .window = (uint64_t)layout.window * layout.block_size,
				      .unit = (uint32_t)SIM_PICK(2, 4, 8, 16),
				      .unmap_may_show_old_bytes = true,
				      .on_begin = begin_io,
				      .on_end = end_io,
				      .judge_failure = judge_error };
}

void lose_unflushed_writes(void)
{
	uint32_t now = sim_moment();

	sim_writes_lose_unflushed();
	for_each_reading(reading) if (!reading->is_durable) *reading =
		(struct reading){ .changed_at = now, .writes = reading->writes };
}

void interrupt_hosts(bool was_power_cut)
{
	sim_writes_interrupt();
	if (was_power_cut || known.cache_lost_at)
		lose_unflushed_writes();
	known.cache_lost_at = 0;
	for_each_reading(reading)
	{
		reading->writes = 0;
		reading->is_durable |= was_power_cut;
	}
}

const char *judge_survivor(uint32_t block, uint64_t value, bool after_power_cut)
{
	const struct reading *reading = &readings[block];
	bool may_lose = after_power_cut || known.cache_lost_at;
	const char *fault = sim_contents_judge(&known.contents, block, value, SIM_ONGOING, may_lose);

	if (!fault && reading->is_known && reading->value != value && (reading->is_durable || !may_lose))
		return "a block would read differently from its last read";
	return fault;
}

void read_everything(void)
{
	sim_load_run(0, NVL_BDEV_READ, (struct sim_blocks){ 0, sim_load.disks[0].blocks });
}
