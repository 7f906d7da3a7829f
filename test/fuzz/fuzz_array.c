/* An array's headers and bitmaps. The engine and nvlane-check must agree on each disk. Whatever the engine
 * assembles from them must work, must show no stale member's data, and must assemble again. */
#include "fuzz.h"

#include "../../app/check/array.h"
#include "array_image.h"
#include "bdev/blocking.h"
#include "raid/raid.h"
#include "util/clock.h"

#define CELL sizeof(struct array_cell)
#define TIMEOUT (10 * SEC)
#define DATA_MAX (ARRAY_MEMBERS * (ARRAY_DATA_BLOCKS + 1) * 4096)

/* The first cell's `targets` are the disks that are left out, and its `place` has these. */
enum choice { MAY_DEGRADE = 1, FORCE = 2, HAS_WINNER = 4 };

static struct array_image image;
static struct nvl_bdev *disks[ARRAY_DISKS];
static struct check_array headers[ARRAY_DISKS];
static unsigned writes;
static uint32_t dirty_regions; /* in the others, a stale member's data is as good as any */

static uint64_t size_of(const struct array_disk *disk)
{
	return (uint64_t)disk->blocks * disk->block_size;
}

static void submit(struct nvl_bdev_io *io)
{
	struct array_disk *disk = io->channel->bdev->context;

	REQUIRE(io->offset <= size_of(disk) && io->len <= size_of(disk) - io->offset &&
			!(io->offset % disk->block_size) && !(io->len % disk->block_size),
		"the engine asks a disk for bytes that are not its blocks");
	writes += io->op != NVL_BDEV_READ;
	if (io->op == NVL_BDEV_READ)
		memcpy(io->data, disk->bytes + io->offset, io->len);
	else if (io->op == NVL_BDEV_WRITE)
		memcpy(disk->bytes + io->offset, io->data, io->len);
	else
		memset(disk->bytes + io->offset, 0, io->len);
	nvl_bdev_complete(io, NVL_SC_SUCCESS);
}

static int open_disk(NVL_UNUSED struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

static void create_disk(unsigned number, struct nvl_reactors *reactors)
{
	static const struct nvl_bdev_driver driver = { .name = "image",
						       .size = sizeof(struct nvl_bdev),
						       .channel_size = sizeof(struct nvl_bdev_channel),
						       .open = open_disk,
						       .submit = submit };
	struct array_disk *disk = &image.disks[number];
	struct nvl_bdev_opts opts = { .name = { (char)('a' + number) },
				      .uuid.bytes = { 0xd1, (uint8_t)number },
				      .num_blocks = disk->blocks,
				      .block_size = disk->block_size };
	struct nvl_error err;

	REQUIRE(!nvl_bdev_create(&driver, &opts, disk, reactors, &disks[number], &err), "%s", err.message);
}

static int read_disk(void *context, uint64_t offset, void *to, size_t len)
{
	const struct array_disk *disk = context;

	REQUIRE(offset <= size_of(disk) && len <= size_of(disk) - offset,
		"the checker reads beyond the disk");
	memcpy(to, disk->bytes + offset, len);
	return 0;
}

/* Returns whether the disk has a whole header. */
static bool compare_verdicts(unsigned number)
{
	static const int results[] = {
		[CHECK_DAMAGED] = -EUCLEAN, [CHECK_ABSENT] = -ENOENT, [CHECK_TOO_NEW] = -ENOTSUP
	};
	struct check_disk disk = { size_of(&image.disks[number]), read_disk, &image.disks[number] };
	const struct check_array *header = &headers[number];
	struct check_result result, listed;
	struct nvl_raid_label label;
	struct nvl_error err;
	bool is_whole = check_array_load(&headers[number], &disk, &result);
	int rc = nvl_raid_probe(disks[number], TIMEOUT, &label, &err);

	check_array_format(&disk, &(struct check_request){ 0 }, &listed);
	/* No array fits on such a disk, and the checker cannot know a disk's block size. */
	if (disk.size < MIB || (is_whole && header->block_size != image.disks[0].block_size))
		return is_whole && !rc;
	REQUIRE(rc == results[result.verdict], "the engine says '%s', and the checker '%s'",
		rc ? err.message : "whole", is_whole ? "whole" : result.finding);
	REQUIRE(rc || (!strcmp(label.name, header->name) && label.level == header->level &&
		       label.generation == header->stamp.generation &&
		       label.slot_count == header->slot_count &&
		       label.size == header->size * header->block_size),
		"the two describe disk %u differently", number);
	return is_whole;
}

static unsigned current_in(const struct check_array *newest, unsigned loaded)
{
	unsigned current = 0;

	for (unsigned number = 0; number < image.members; number++) {
		if (!image.has_superblock && number < newest->slot_count)
			current |= (unsigned)(newest->slots[number].state == CHECK_CURRENT) << number;
		else if (loaded >> number & 1)
			current |= (unsigned)(check_array_standing(newest, &headers[number]) == CHECK_CURRENT)
				   << number;
	}
	return current;
}

/* Returns a bit for each member that the checker calls current, or all if it cannot tell. */
static unsigned find_current(unsigned present)
{
	const struct check_array *whole[ARRAY_DISKS];
	unsigned count = 0, loaded = 0, current = 0;

	for (unsigned number = 0; number < ARRAY_DISKS; number++) {
		if (!compare_verdicts(number) || !(present >> number & 1) ||
		    memcmp(headers[number].uuid, (uint8_t[CHECK_UUID_SIZE]){ 0xa1 }, CHECK_UUID_SIZE) != 0)
			continue;
		/* The engine leaves out a disk whose header is not of its kind. */
		if ((headers[number].slot == CHECK_SIDE_FILE) != (number == ARRAY_SIDE) ||
		    !(headers[number].flags & CHECK_HAS_SUPERBLOCKS) == image.has_superblock)
			return UINT_MAX;
		whole[count++] = &headers[number];
		loaded |= 1U << number;
	}

	/* The input may give headers of one generation different contents, and then any of them may count. */
	for (unsigned i = 0; i < count; i++)
		if (whole[i]->stamp.generation == check_array_newest(whole, count)->stamp.generation)
			current |= current_in(whole[i], loaded);
	return current;
}

static bool is_idle(const struct nvl_bdev *array)
{
	struct nvl_raid_info info;

	nvl_raid_get_info(array, &info);
	return info.process == NVL_RAID_IDLE;
}

/* Leaves what it has written in `data`. */
static void use(struct nvl_bdev *array, unsigned current, uint8_t *data)
{
	uint64_t size = array->blocks * array->block_size;
	struct nvl_raid_info info;
	struct nvl_error err;

	nvl_raid_get_info(array, &info);
	REQUIRE(size && size <= DATA_MAX, "the array has %" PRIu64 " bytes, which its members lack", size);
	REQUIRE(!nvl_bdev_read(array, 0, data, size, TIMEOUT, &err), "it cannot be read: %s", err.message);
	for (uint64_t at = 0; at < size; at += array->block_size) {
		bool is_dirty = info.region_size && dirty_regions >> at / info.region_size & 1;

		REQUIRE(data[at] >= 1 && data[at] <= ARRAY_MEMBERS &&
				(!is_dirty || current >> (data[at] - 1) & 1),
			"byte %" PRIu64 " is %u, which no current member holds", at, data[at]);
	}
	for (uint64_t at = 0; at < size; at += array->block_size)
		data[at] = (uint8_t)(0x80 + at / array->block_size);
	REQUIRE(!nvl_bdev_write(array, 0, data, size, TIMEOUT, &err), "it cannot be written: %s",
		err.message);
	REQUIRE(nvl_wait_until(is_idle(array), TIMEOUT), "its resync never ends");
}

static void use_twice(struct nvl_bdev *array, struct nvl_raid_opts opts, unsigned current)
{
	static uint8_t written[DATA_MAX], found[DATA_MAX];
	uint64_t size = array->blocks * array->block_size;
	struct nvl_bdev *members[ARRAY_MEMBERS] = { 0 };
	struct nvl_error err;

	use(array, current, written);
	for (unsigned number = 0; number < image.members; number++) {
		unsigned slot = nvl_raid_slot_of(array, disks[number]);
		struct nvl_raid_member_info info = { 0 };

		if (slot != NVL_RAID_ANY_SLOT)
			nvl_raid_get_member(array, slot, &info);
		members[number] = info.state == NVL_RAID_CURRENT ? disks[number] : NULL;
	}
	REQUIRE(!nvl_bdev_destroy(array), "it does not close");
	opts.force = false;
	opts.winner = NULL;
	REQUIRE(!nvl_raid_assemble(&opts, members, image.members, &array, &err),
		"it does not start again: %s", err.message);
	REQUIRE(!nvl_bdev_read(array, 0, found, size, TIMEOUT, &err) && !memcmp(found, written, size),
		"it has lost what was written");
	nvl_bdev_destroy(array);
}

static void assemble(const struct array_cell *choices)
{
	unsigned present = ~(unsigned)choices->targets, current = find_current(present);
	struct nvl_raid_opts opts = { .name = "fuzzed",
				      .uuid.bytes = { 0xa1 },
				      .has_superblock = image.has_superblock,
				      .side = present >> ARRAY_SIDE & 1 ? disks[ARRAY_SIDE] : NULL,
				      .may_degrade = choices->place & MAY_DEGRADE,
				      .force = choices->place & FORCE };
	struct nvl_bdev *members[ARRAY_MEMBERS], *array;
	struct nvl_error err;

	nvl_assert(image.members);
	for (unsigned number = 0; number < image.members; number++)
		members[number] = present >> number & 1 ? disks[number] : NULL;
	if (opts.force && choices->place & HAS_WINNER)
		opts.winner = members[choices->value % image.members];
	writes = 0;
	dirty_regions = array_image_dirty_regions(&image);
	if (!nvl_raid_assemble(&opts, members, image.members, &array, &err))
		use_twice(array, opts, opts.force ? UINT_MAX : current);
	else
		REQUIRE(!writes, "the engine writes to an array that it refuses: %s", err.message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size < CELL)
		return 0;

	struct nvl_target *target = machine_boot(0);

	array_image_build(&image, (const struct array_cell *)data, size / CELL);
	for (unsigned number = 0; number < ARRAY_DISKS; number++)
		create_disk(number, &target->reactors);
	assemble((const struct array_cell *)data);
	machine_settle();
	for (unsigned number = 0; number < ARRAY_DISKS; number++) {
		REQUIRE(!nvl_bdev_first_user(disks[number]), "disk %u stays claimed", number);
		nvl_bdev_destroy(disks[number]);
	}
	machine_halt();
	return 0;
}

/* Keeps the cells in step, and favours changes that reach both copies of a header, with small values. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
	struct array_cell *cells = (struct array_cell *)data;
	size_t count = size / CELL;

	if (!count)
		return LLVMFuzzerMutate(data, size, room);

	struct array_cell *cell = &cells[pick(&seed, count)];
	size_t choice = pick(&seed, 4);

	if (choice == 0 && cell != cells) {
		*cell = cells[--count];
	} else if (choice == 1 && (count + 1) * CELL <= room) {
		cell = &cells[count++];
		cell->kind = (uint8_t)pick(&seed, pick(&seed, 2) ? 2 : 8);
		cell->targets = (uint8_t)(pick(&seed, 2) ? 0xff : pick(&seed, 16) * 0x11);
		cell->place = (uint8_t)(pick(&seed, 2) ? pick(&seed, 256) : 4 * pick(&seed, 56));
		cell->value = (uint8_t)pick(&seed, pick(&seed, 2) ? 8 : 256);
	} else {
		LLVMFuzzerMutate((uint8_t *)cell, CELL, CELL);
	}
	return count * CELL;
}
