/* raid0 and concat, against a model that finds the place of each block by counting. */
#include "unit.h"

#include "bdev/split.h"
#include "disk_rig.h"
#include "raid/array.h"

#define MEMBERS_MAX 5U
#define SPACING (RIG_BYTES / 8) /* between the members' starts on the rig's disk */
#define BLOCKS_MAX (MEMBERS_MAX * SPACING / RIG_BLOCK)
#define TRANSFER_MAX (128 * KIB)

static struct {
	struct nvl_bdev *bdev, *members[MEMBERS_MAX];
	unsigned count;
	uint64_t used[MEMBERS_MAX];	     /* in blocks */
	uint64_t blocks, places[BLOCKS_MAX]; /* on the rig's disk */
} array;

static uint8_t data[TRANSFER_MAX];

static void add_member(uint64_t blocks)
{
	struct nvl_part_opts opts = { { .name = "member", .num_blocks = blocks, .whole = &opts },
				      array.count * SPACING / RIG_BLOCK };
	struct nvl_bdev *member = nvl_bdev_new(&nvl_part_driver, &opts.disk, &rig.reactors);

	rig.disk->takes_many_writers = true;
	CHECK(!nvl_bdev_add_lower(member, rig.disk, false, NULL) && !nvl_bdev_open(member, NULL));
	array.members[array.count++] = member;
}

static struct rd_header *header(void)
{
	return &rd_array_of(array.bdev)->header;
}

static bool has_room(unsigned member)
{
	return array.used[member] + header()->strip_blocks <= array.members[member]->blocks;
}

static void place_strip(unsigned member)
{
	for (uint64_t i = 0; i < header()->strip_blocks; i++)
		array.places[array.blocks++] = member * SPACING + array.used[member]++ * RIG_BLOCK;
}

static void append_extent(unsigned member)
{
	uint64_t before = array.blocks;

	while (has_room(member))
		place_strip(member);
	if (array.blocks > before)
		header()->extents[header()->extent_count++] =
			(struct rd_extent){ array.blocks - before, member };
}

static bool place_row(void)
{
	for (unsigned i = 0; i < array.count; i++)
		if (!has_room(i))
			return false;
	for (unsigned i = 0; i < array.count; i++)
		place_strip(i);
	return true;
}

static void take_free_space(void)
{
	for (unsigned i = 0; header()->level == NVL_RAID_CONCAT && i < array.count; i++)
		append_extent(i);
	for (bool has_more = header()->level == NVL_RAID0; has_more;)
		has_more = place_row();
	array.bdev->blocks = array.blocks;
}

static void open_array(enum nvl_raid_level level, uint64_t strip_size, uint64_t data_offset)
{
	struct nvl_bdev_opts opts = { .name = "array", .block_size = RIG_BLOCK };

	array.bdev = nvl_bdev_new(&nvl_stripe_driver, &opts, &rig.reactors);
	array.bdev->keeps_size = true;
	array.blocks = 0;
	*header() = (struct rd_header){ .level = level,
					.block_size = RIG_BLOCK,
					.data_offset = data_offset / RIG_BLOCK,
					.strip_blocks = strip_size / RIG_BLOCK };
	for (unsigned i = 0; i < array.count; i++) {
		array.used[i] = header()->data_offset;
		CHECK(!nvl_bdev_add_lower(array.bdev, array.members[i], false, NULL));
	}
	take_free_space();
	CHECK(!nvl_bdev_open(array.bdev, NULL));
}

static void close_array(void)
{
	rig_destroy(array.bdev);
	while (array.count)
		rig_destroy(array.members[--array.count]);
}

static void open_two(uint64_t strip_size)
{
	add_member(SPACING / RIG_BLOCK);
	add_member(SPACING / RIG_BLOCK);
	open_array(NVL_RAID0, strip_size, 0);
}

static void shuffle_held(void)
{
	for (unsigned i = random_below(4); i; i--)
		nvl_list_append(&rig.held, nvl_list_pop(&rig.held));
}

/* Each block of the range must reach the rig's disk once, in its place, and no other block may. */
static void check_one_io(struct nvl_bdev_io io)
{
	static int32_t block_at[RIG_BYTES / RIG_BLOCK]; /* counted from 1 within the I/O */
	uint64_t first = io.offset / RIG_BLOCK, left = io.len / RIG_BLOCK;
	unsigned before = rig.submitted;
	bool is_right = true;
	struct probe probe;

	for (uint64_t i = 0; i < left; i++)
		block_at[array.places[first + i] / RIG_BLOCK] = (int32_t)i + 1;
	rig_submit(array.bdev, &probe, io);
	while (rig_held()) {
		shuffle_held();

		struct nvl_bdev_io *piece = rig_held();

		is_right &= !probe.ends && piece->op == io.op && piece->flags == io.flags &&
			    piece->origin == io.origin && piece->is_orphan == io.is_orphan;
		for (uint64_t at = 0; at < piece->len; at += RIG_BLOCK, left--) {
			int32_t *block = &block_at[(piece->offset + at) / RIG_BLOCK];

			is_right &= *block &&
				    (!io.data || piece->data + at == data + (size_t)(*block - 1) * RIG_BLOCK);
			*block = 0;
		}
		nvl_list_remove(&piece->link);
		nvl_bdev_complete(piece, NVL_SC_SUCCESS);
	}
	CHECK(is_right && !left && probe.ends == 1 && !probe.io.status);
	CHECK(io.data || rig.submitted - before <= NVL_MAX(array.count, header()->extent_count));
}

static void check_random_io(void)
{
	static struct nvl_bdev_origin origin;
	static const bool is_orphan;
	struct nvl_bdev_io io = { .op = (uint8_t)random_below(NVL_BDEV_FLUSH),
				  .flags = random_below(2) ? NVL_BDEV_FUA : 0,
				  .origin = &origin,
				  .is_orphan = &is_orphan };
	uint64_t first = random_below((uint32_t)array.blocks), most = array.blocks - first;
	uint64_t limit = random_below(2) ? 8 : TRANSFER_MAX / RIG_BLOCK;

	if (io.op <= NVL_BDEV_WRITE) {
		io.data = data;
		most = NVL_MIN(most, limit);
	}
	io.offset = first * RIG_BLOCK;
	io.len = (random_below(4) ? 1 + random_below((uint32_t)most) : most) * RIG_BLOCK;
	check_one_io(io);
}

TEST(every_block_goes_to_its_place_also_after_growth)
{
	REQUIRE(rig_open(true, 0));
	for (unsigned round = 0; round < 60; round++) {
		uint64_t strip_size = (uint64_t)RIG_BLOCK << random_below(8);

		for (unsigned count = 1 + random_below(MEMBERS_MAX); count; count--)
			add_member(200 + random_below(800));
		open_array(round % 2 ? NVL_RAID_CONCAT : NVL_RAID0, strip_size, round % 3 ? 0 : 12 * KIB);
		for (unsigned step = 0; step < 3; step++) {
			for (unsigned i = 0; i < 30; i++)
				check_random_io();
			for (unsigned i = 0; i < array.count; i++)
				nvl_bdev_resize(array.members[i],
						array.members[i]->blocks + random_below(300));
			take_free_space();
			nvl_stripe_follow_growth(rd_array_of(array.bdev));
		}
		close_array();
	}
	rig_close();
}

TEST(nothing_is_written_beyond_a_member_that_has_shrunk)
{
	struct nvl_bdev_io write = { .op = NVL_BDEV_WRITE, .offset = 28 * KIB, .len = 4 * KIB, .data = data };
	struct probe probe;

	REQUIRE(rig_open(true, 0));
	add_member(64);
	add_member(64);
	open_array(NVL_RAID_CONCAT, 4 * KIB, 0);
	nvl_bdev_resize(array.members[0], 63);
	rig_submit(array.bdev, &probe, write);
	CHECK(probe.ends == 1 && probe.io.status == (NVL_SC_LBA_OUT_OF_RANGE | NVL_SC_DNR) && !rig_held());
	close_array();
	rig_close();
}

TEST(no_write_is_promised_to_be_atomic_across_strips)
{
	REQUIRE(rig_open(true, 0));
	rig.disk->atomic_write_size = 16 * KIB;
	for (uint64_t strip_size = 4 * KIB; strip_size <= 64 * KIB; strip_size *= 4) {
		open_two(strip_size);
		CHECK(array.bdev->atomic_write_size == NVL_MIN(strip_size, 16 * KIB));
		close_array();
	}
	rig_close();
}

TEST(a_flush_reaches_all_members_and_no_error_hides_a_loss)
{
	struct probe probe;

	REQUIRE(rig_open(true, 0));
	add_member(64);
	open_two(4 * KIB);
	rig_submit(array.bdev, &probe, (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH });
	rig_complete(NVL_SC_PATH_ERROR);
	rig_complete(NVL_BDEV_WRITES_LOST);
	CHECK(!probe.ends);
	rig_complete(NVL_SC_SUCCESS);
	CHECK(probe.ends == 1 && probe.io.status == NVL_BDEV_WRITES_LOST && rig.submitted == 3);
	close_array();
	rig_close();
}

TEST(a_long_transfer_neither_floods_the_members_nor_goes_on_after_an_error)
{
	struct nvl_bdev_io write = { .op = NVL_BDEV_WRITE, .len = sizeof(data), .data = data };
	struct probe probe;

	REQUIRE(rig_open(true, 0));
	open_two(RIG_BLOCK);
	rig_submit(array.bdev, &probe, write);
	CHECK(rig.submitted == 32);
	for (uint16_t status = NVL_SC_WRITE_FAULT; rig_held(); status = NVL_SC_SUCCESS) {
		CHECK(!probe.ends);
		rig_complete(status);
	}
	CHECK(probe.ends == 1 && probe.io.status == NVL_SC_WRITE_FAULT && rig.submitted == 32);
	rig.completes_at_once = true;
	rig_submit(array.bdev, &probe, write);
	CHECK(probe.ends == 1 && !probe.io.status && rig.submitted == 32 + sizeof(data) / RIG_BLOCK);
	close_array();
	rig_close();
}

/* A limit of one I/O a second lets the first pass, and makes the others wait. */
TEST(a_split_write_is_cancelled_whole_or_not_at_all)
{
	bool is_orphan = false;
	struct nvl_bdev_io write = {
		.op = NVL_BDEV_WRITE, .len = 8 * KIB, .data = data, .is_orphan = &is_orphan
	};
	struct probe begun, waiter, orphan;

	REQUIRE(rig_open(true, 0));
	open_two(4 * KIB);
	rig_limit(array.members[0], 1);
	rig_limit(array.members[1], 1);
	rig_submit(array.bdev, &begun, write);
	rig_submit(array.bdev, &waiter, write);
	CHECK(!nvl_bdev_cancel(&begun.io) && nvl_bdev_cancel(&waiter.io));
	CHECK(waiter.ends == 1 && waiter.io.status == NVL_BDEV_CANCELLED && rig.submitted == 2);
	rig_complete(NVL_SC_SUCCESS);
	rig_complete(NVL_SC_SUCCESS);
	CHECK(begun.ends == 1 && !begun.io.status);

	/* Now only the piece for the first member waits, or is dropped as an orphan. */
	rig_limit(array.members[1], 0);
	rig_submit(array.bdev, &begun, write);
	CHECK(!nvl_bdev_cancel(&begun.io));
	is_orphan = true;
	write.offset = 4 * KIB;
	rig_submit(array.bdev, &orphan, write);
	is_orphan = false;
	rig_limit(array.members[0], 0);
	while (rig_held())
		rig_complete(NVL_SC_SUCCESS);
	CHECK(begun.ends == 1 && !begun.io.status && orphan.ends == 1 && !orphan.io.status);
	CHECK(rig.submitted == 6);
	close_array();
	rig_close();
}

static void create_ram_members(NVL_UNUSED void *arg)
{
	struct nvl_bdev_opts opts = {
		.name = "ram", .num_blocks = 64, .block_size = RIG_BLOCK, .numa_id = -1
	};

	for (; array.count < 2; array.count++)
		CHECK(!nvl_bdev_create(&nvl_malloc_driver, &opts, NULL, &rig.reactors,
				       &array.members[array.count], NULL));
}

TEST(a_strip_of_a_ram_disk_is_lent_and_stays_unchanged_meanwhile)
{
	struct nvl_bdev_io write = { .op = NVL_BDEV_WRITE, .offset = 12 * KIB, .len = 4 * KIB, .data = data };
	struct nvl_region *region;
	struct probe probe;

	REQUIRE(rig_open(true, 0));
	rig_run_blocking(create_ram_members, NULL);
	open_array(NVL_RAID0, 4 * KIB, 0);
	REQUIRE(array.bdev->lends);
	memset(data, 7, 4 * KIB);
	rig_submit(array.bdev, &probe, write);
	CHECK(!nvl_stripe_driver.lend(array.bdev, 10 * KIB, 4 * KIB, &region));

	const uint8_t *lent = nvl_stripe_driver.lend(array.bdev, 12 * KIB, 4 * KIB, &region);

	REQUIRE(lent);
	memset(data, 8, 4 * KIB);
	rig_submit(array.bdev, &probe, write);
	rig_settle();
	CHECK(!probe.ends && lent[0] == 7);
	region->take_back(region->lender, lent, 4 * KIB);
	rig_settle();
	CHECK(probe.ends == 1 && lent[0] == 8);
	rig_limit(array.members[1], 1000);
	CHECK(!nvl_stripe_driver.lend(array.bdev, 12 * KIB, 4 * KIB, &region));
	close_array();
	rig_close();
}
