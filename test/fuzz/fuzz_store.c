/* A volume store's metadata. The engine and nvlane-check must agree on it, and the engine must be able to
 * work on whatever both accept. */
#include "fuzz.h"

#include "../../app/check/store.h"
#include "bdev/blocking.h"
#include "lvol/lvol.h"
#include "store_image.h"

/* Of each volume, this much is compared. */
#define COMPARED_PAGES 24
#define COMPARED_VOLUMES 6
#define CELL sizeof(struct store_cell)

struct view {
	struct check_result result;
	struct check_store store;
	uint64_t first_words[COMPARED_VOLUMES][COMPARED_PAGES];
};

static bool may_write;

static void submit(struct nvl_bdev_io *io)
{
	REQUIRE(io->offset <= STORE_DISK_SIZE && io->len <= STORE_DISK_SIZE - io->offset,
		"the engine goes beyond the disk's end");
	if (io->op == NVL_BDEV_READ) {
		memcpy(io->data, store_disk + io->offset, io->len);
	} else {
		REQUIRE(may_write, "the engine writes to a store that is not whole");
		store_image_touch(io->offset, io->len);
		if (io->op == NVL_BDEV_WRITE)
			memcpy(store_disk + io->offset, io->data, io->len);
		else
			memset(store_disk + io->offset, 0, io->len);
	}
	nvl_bdev_complete(io, NVL_SC_SUCCESS);
}

static int open_disk(NVL_UNUSED struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

static const struct nvl_bdev_driver driver = { .name = "image",
					       .size = sizeof(struct nvl_bdev),
					       .channel_size = sizeof(struct nvl_bdev_channel),
					       .open = open_disk,
					       .submit = submit };

static int read_disk(NVL_UNUSED void *context, uint64_t offset, void *to, size_t len)
{
	REQUIRE(offset <= STORE_DISK_SIZE && len <= STORE_DISK_SIZE - offset,
		"the checker reads beyond the disk");
	memcpy(to, store_disk + offset, len);
	return 0;
}

static uint64_t compared_pages(const struct check_store *store, const struct check_layer *layer)
{
	return NVL_MIN(COMPARED_PAGES, (uint64_t)layer->size * store->super.cluster_size / STORE_PAGE);
}

static void take_view(struct view *view)
{
	static const struct check_disk disk = { STORE_DISK_SIZE, read_disk };

	memset(view->first_words, 0, sizeof(view->first_words));
	if (!check_store_load(&view->store, &disk, &view->result))
		return;
	for (uint32_t i = 0; i < NVL_MIN(view->store.volume_count, COMPARED_VOLUMES); i++) {
		for (uint64_t page = 0; page < compared_pages(&view->store, view->store.volumes[i]); page++) {
			struct check_place place =
				check_store_find(&view->store, view->store.volumes[i], page * STORE_PAGE);

			if (place.kind == CHECK_ON_DISK)
				read_disk(NULL, place.offset, &view->first_words[i][page], sizeof(uint64_t));
		}
	}
}

static void compare_data(struct nvl_lvol *volume, const uint64_t *first_words, uint64_t pages)
{
	static uint64_t data[COMPARED_PAGES][STORE_PAGE / sizeof(uint64_t)];
	struct nvl_error err;
	struct nvl_bdev *bdev;
	int rc = nvl_lvol_open_bdev(volume, &bdev, &err);

	/* No external parent is ever there. */
	if (rc == -ENODEV)
		return;
	REQUIRE(!rc && !nvl_bdev_read(bdev, 0, data, pages * STORE_PAGE, SEC, &err),
		"a volume cannot be read: %s", err.message);
	for (uint64_t page = 0; page < pages; page++)
		REQUIRE(data[page][0] == first_words[page], "page %" PRIu64 " differs from the checker's",
			page);
	nvl_bdev_destroy(bdev);
}

static void compare_volume(struct nvl_lvs *store, const struct view *view, uint32_t place)
{
	const struct check_layer *layer = view->store.volumes[place];
	const uint8_t *external;
	const struct check_layer *parent = check_store_parent(&view->store, layer, &external);
	struct nvl_lvol *volume = nvl_lvs_find(store, layer->name);
	struct nvl_lvol_info info;

	REQUIRE(volume, "the engine misses the volume of layer %u", layer->number);
	nvl_lvol_get_info(volume, &info);
	REQUIRE(!memcmp(info.uuid.bytes, layer->uuid, CHECK_UUID_SIZE) &&
			info.size == (uint64_t)layer->size * view->store.super.cluster_size &&
			info.is_read_only == !!(layer->flags & CHECK_READ_ONLY) &&
			info.is_snapshot == !!(layer->flags & CHECK_SNAPSHOT),
		"the two describe layer %u differently", layer->number);
	REQUIRE(info.parent == (parent ? nvl_lvs_find(store, parent->name) : NULL) &&
			nvl_uuid_is_null(&info.external) == !external,
		"the two give layer %u different parents", layer->number);
	if (place < COMPARED_VOLUMES && layer->size)
		compare_data(volume, view->first_words[place], compared_pages(&view->store, layer));
}

/* The checker must find the same data after the engine has tidied the store and written a checkpoint. */
static void compare_afterwards(const struct view *before)
{
	struct view after;

	take_view(&after);
	REQUIRE(after.result.verdict == CHECK_WHOLE, "the engine has damaged the store: %s",
		after.result.finding);
	REQUIRE(after.store.volume_count == before->store.volume_count,
		"the engine has lost or made a volume");
	for (uint32_t i = 0; i < NVL_MIN(after.store.volume_count, COMPARED_VOLUMES); i++)
		for (uint32_t k = 0; k < NVL_MIN(after.store.volume_count, COMPARED_VOLUMES); k++)
			REQUIRE(strcmp(after.store.volumes[i]->name, before->store.volumes[k]->name) != 0 ||
					!memcmp(after.first_words[i], before->first_words[k],
						sizeof(after.first_words[i])),
				"the engine has changed the data of layer %u",
				before->store.volumes[k]->number);
	check_store_free(&after.store);
}

static void work_on(struct nvl_lvs *store, const struct view *view)
{
	struct nvl_lvs_info info;
	struct nvl_error err;

	nvl_lvs_get_info(store, &info);
	REQUIRE(info.volumes == view->store.volume_count && !strcmp(info.name, view->store.name) &&
			info.total_clusters == view->store.super.cluster_count,
		"the two describe the store differently");
	for (uint32_t i = 0; i < view->store.volume_count; i++)
		compare_volume(store, view, i);
	/* These may fail: a store can be read-only, or have a state that its areas are too small for. */
	nvl_lvs_rename(store, "renamed", &err);
	nvl_lvs_settle(store, SEC, &err);
	REQUIRE(nvl_lvs_close(store, &err) != -EBUSY, "the store does not close: %s", err.message);
	compare_afterwards(view);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const int results[] = {
		[CHECK_DAMAGED] = -EUCLEAN, [CHECK_ABSENT] = -ENOENT, [CHECK_TOO_NEW] = -ENOTSUP
	};
	static const struct nvl_bdev_opts opts = { .name = "image",
						   .num_blocks = STORE_DISK_SIZE / 512,
						   .block_size = 512 };
	struct nvl_target *target = machine_boot(0);
	struct nvl_error err = { 0 };
	struct nvl_bdev *disk;
	struct nvl_lvs *store;
	struct view view;

	store_image_build((const struct store_cell *)data, size / CELL);
	take_view(&view);
	may_write = view.result.verdict == CHECK_WHOLE;
	REQUIRE(!nvl_bdev_create(&driver, &opts, NULL, &target->reactors, &disk, &err), "%s", err.message);

	int rc = nvl_lvs_open(disk, NULL, &store, &err);

	REQUIRE(rc == results[view.result.verdict], "the engine says '%s', and the checker '%s'",
		rc ? err.message : "whole", may_write ? "whole" : view.result.finding);
	if (!rc)
		work_on(store, &view);
	check_store_free(&view.store);
	machine_settle();
	nvl_bdev_destroy(disk);
	machine_halt();
	return 0;
}

/* Keeps the cells in step, which libFuzzer's own insertions would not. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
	size_t count = size / CELL;

	if (!count)
		return LLVMFuzzerMutate(data, size, room);

	uint8_t *cell = data + pick(&seed, count) * CELL, *end = data + count * CELL;
	size_t choice = pick(&seed, 8);

	if (choice == 0) {
		memmove(cell, cell + CELL, (size_t)(end - cell) - CELL);
		return (count - 1) * CELL;
	}
	if (choice <= 2 && (count + 1) * CELL <= room) {
		memmove(cell + CELL, cell, (size_t)(end - cell));
		memmove(cell, data + pick(&seed, ++count) * CELL, CELL);
	}

	size_t field = pick(&seed, CELL);

	if (choice == 3)
		LLVMFuzzerMutate(cell, CELL, CELL);
	else
		cell[field] =
			(uint8_t)(choice == 4 ? 255 - pick(&seed, 16) : pick(&seed, choice == 5 ? 40 : 6));
	return count * CELL;
}
