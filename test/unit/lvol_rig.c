#include "lvol_rig.h"

#include "util/clock.h"

#include <stdlib.h>

struct nvl_lvs *lvs;

static const struct nvl_lvs_opts opts = { .timeout = LVOL_PATIENCE, .journal_max = 64 * KIB };

struct run {
	uint32_t cluster_size;
	void (*test)(void);
};

struct job {
	struct nvl_bdev_io io;
	struct nvl_bdev *bdev;
	unsigned reactor;
	bool has_ended;
};

static void run_test(void *arg)
{
	const struct run *run = arg;
	struct nvl_lvs_opts wanted = opts;

	wanted.name = "store";
	wanted.cluster_size = run->cluster_size;
	wanted.clear_method = NVL_LVOL_CLEAR_UNMAP;
	REQUIRE(!nvl_lvs_create(rig.disk, &wanted, &lvs, NULL));
	run->test();
	lvs_close();
}

void lvol_rig_run(uint32_t cluster_size, void (*test)(void))
{
	REQUIRE(rig_open(true, NVL_BDEV_LACKS_ZERO));
	rig.completes_at_once = true;
	/* No volume may ever show these bytes. */
	memset(rig.bytes, 0xee, sizeof(rig.bytes));
	rig_run_blocking(run_test, &(struct run){ cluster_size, test });
	rig_close();
}

static void close_disk(const struct nvl_lvol *volume)
{
	struct nvl_lvol_info info;

	nvl_lvol_get_info(volume, &info);
	if (info.bdev)
		nvl_bdev_destroy(info.bdev);
}

void lvs_close(void)
{
	if (!lvs)
		return;
	for (struct nvl_lvol *volume = NULL; (volume = nvl_lvs_next_volume(lvs, volume));)
		close_disk(volume);
	CHECK(!nvl_lvs_close(lvs, NULL));
	lvs = NULL;
}

static void copy_disk(struct nvl_reactor *reactor, void *to)
{
	if (!reactor->index)
		memcpy(to, rig.bytes, sizeof(rig.bytes));
}

void lvs_kill(void)
{
	static uint8_t image[RIG_BYTES];

	nvl_reactors_call(&rig.reactors, copy_disk, image);
	lvs_close();
	memcpy(rig.bytes, image, sizeof(image));
}

int lvs_open(struct nvl_error *err)
{
	return nvl_lvs_open(rig.disk, &opts, &lvs, err);
}

struct nvl_lvs_info lvs_info(void)
{
	struct nvl_lvs_info info;

	nvl_lvs_get_info(lvs, &info);
	return info;
}

struct nvl_lvol_info lvol_info(const char *name)
{
	const struct nvl_lvol *volume = nvl_lvs_find(lvs, name);
	struct nvl_lvol_info info = { 0 };

	CHECK(volume != NULL);
	if (volume)
		nvl_lvol_get_info(volume, &info);
	return info;
}

struct nvl_bdev *lvol_disk(const char *name)
{
	struct nvl_lvol_info info = lvol_info(name);

	if (!info.store || (!info.bdev && nvl_lvol_open_bdev(nvl_lvs_find(lvs, name), &info.bdev, NULL)))
		return NULL;
	nvl_store(info.bdev->blocks, info.size / info.bdev->block_size);
	return info.bdev;
}

struct nvl_lvol *lvol_create(const char *name, uint64_t size, bool is_thin)
{
	struct nvl_lvol *volume = NULL;

	nvl_lvol_create(lvs, &(struct nvl_lvol_opts){ name, size, is_thin, NVL_LVOL_CLEAR_AS_STORE }, &volume,
			NULL);
	return volume;
}

int lvol_snapshot(const char *name, const char *snapshot)
{
	struct nvl_lvol *volume = nvl_lvs_find(lvs, name);

	return nvl_lvol_snapshot(&volume, &snapshot, 1, NULL, NULL);
}

int lvol_delete(const char *name)
{
	struct nvl_lvol *volume = nvl_lvs_find(lvs, name);

	close_disk(volume);
	return nvl_lvol_delete(volume, NULL);
}

static void note_end(struct nvl_bdev_io *io)
{
	nvl_store(nvl_container_of(io, struct job, io)->has_ended, true);
}

static void submit(struct nvl_reactor *reactor, void *arg)
{
	struct job *job = arg;

	if (reactor->index == job->reactor)
		nvl_bdev_submit(job->bdev->channel[reactor->index], &job->io);
}

uint16_t lvol_io(const char *name, struct nvl_bdev_io io)
{
	struct job job = { io, lvol_disk(name), random_below(RIG_REACTORS) };

	if (!job.bdev)
		return NVL_SC_INVALID_NS;
	job.io.done = note_end;
	nvl_reactors_call(&rig.reactors, submit, &job);
	if (!nvl_wait_until(nvl_load(job.has_ended), LVOL_PATIENCE))
		abort();
	nvl_reactors_sync(&rig.reactors);
	return job.io.status;
}

uint16_t lvol_fill(const char *name, uint64_t offset, uint64_t len, uint8_t byte)
{
	static uint8_t data[RIG_BYTES];

	memset(data, byte, len);
	return lvol_io(name, (struct nvl_bdev_io){
				     .op = NVL_BDEV_WRITE, .offset = offset, .len = len, .data = data });
}

bool lvol_holds(const char *name, uint64_t offset, uint64_t len, uint8_t byte)
{
	static uint8_t data[RIG_BYTES];

	memset(data, ~byte, len);
	return !lvol_io(name,
			(struct nvl_bdev_io){
				.op = NVL_BDEV_READ, .offset = offset, .len = len, .data = data }) &&
	       data[0] == byte && !memcmp(data, data + 1, len - 1);
}
