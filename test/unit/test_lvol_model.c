/* Random changes and writes, compared with plain copies of the volumes. Power cuts and concurrent I/O are the
 * simulator's. */
#include "lvol_rig.h"

#include <stdio.h>

#define VOLUMES 10U
#define BYTES_MAX ((uint64_t)2560 * KIB)
#define BLOCKS_MAX (BYTES_MAX / RIG_BLOCK)
#define STEPS 450U

/* Each block holds one byte, repeated. */
static struct model {
	char name[8];
	bool exists;
	uint8_t blocks[BLOCKS_MAX];
} models[VOLUMES];

static struct nvl_lvol *volume_of(const struct model *model)
{
	return nvl_lvs_find(lvs, model->name);
}

static uint64_t blocks_of(const struct model *model)
{
	return lvol_info(model->name).size / RIG_BLOCK;
}

/* With `learns`, the model takes over whatever the volume holds. */
static void compare(struct model *model, uint64_t first, uint64_t count, bool learns)
{
	static uint8_t data[BYTES_MAX];
	struct nvl_bdev_io io = {
		.op = NVL_BDEV_READ, .offset = first * RIG_BLOCK, .len = count * RIG_BLOCK, .data = data
	};
	unsigned wrong = 0;

	REQUIRE(!lvol_io(model->name, io));
	for (uint64_t i = 0; i < count; i++) {
		const uint8_t *block = data + i * RIG_BLOCK;

		if (learns)
			model->blocks[first + i] = block[0];
		wrong += block[0] != model->blocks[first + i] || block[0] == 0xee ||
			 block[RIG_BLOCK - 1] != block[0];
	}
	CHECK(!wrong);
}

/* Each volume is listed once as a clone of its parent. */
static void check_clones(void)
{
	struct nvl_lvol_info info;
	int balance = 0;

	for (struct nvl_lvol *volume = NULL; (volume = nvl_lvs_next_volume(lvs, volume));) {
		nvl_lvol_get_info(volume, &info);
		balance += info.parent != NULL;
		for (struct nvl_lvol *clone = NULL; (clone = nvl_lvol_next_clone(volume, clone)); balance--) {
			nvl_lvol_get_info(clone, &info);
			CHECK(info.parent == volume);
		}
	}
	CHECK(!balance);
}

static void compare_all(bool learns)
{
	check_clones();
	for (unsigned i = 0; i < VOLUMES; i++) {
		REQUIRE(models[i].exists == (volume_of(&models[i]) != NULL));
		if (models[i].exists)
			compare(&models[i], 0, blocks_of(&models[i]), learns);
	}
}

static uint64_t random_size(void)
{
	uint32_t cluster = lvs_info().cluster_size, most = BYTES_MAX / cluster;

	return (uint64_t)(random_below(2) ? most : 1 + random_below(most)) * cluster;
}

static void write_somewhere(struct model *model)
{
	uint32_t size = (uint32_t)blocks_of(model), per_cluster = lvs_info().cluster_size / RIG_BLOCK;
	/* Most writes go to the two ends, so that layers overlap. */
	uint32_t near = random_below(NVL_MIN(size, 4 * per_cluster));
	uint32_t first = random_below(2) ? near : size - 1 - near, kind = random_below(8);
	uint32_t count = 1 + random_below(NVL_MIN(size - first, kind < 3 ? 3 * per_cluster : 24));
	struct nvl_bdev_io io = { .op = kind ? NVL_BDEV_ZERO : NVL_BDEV_UNMAP,
				  .flags = (uint8_t)random_below(4),
				  .offset = (uint64_t)first * RIG_BLOCK,
				  .len = (uint64_t)count * RIG_BLOCK };
	uint8_t byte = kind < 2 ? 0 : (uint8_t)(1 + random_below(200));
	uint16_t status = byte ? lvol_fill(model->name, io.offset, io.len, byte) : lvol_io(model->name, io);

	CHECK(!status || status == (NVL_SC_CAPACITY_EXCEEDED | NVL_SC_DNR));
	if (!status && kind)
		memset(model->blocks + first, byte, count);
	compare(model, first, count, status || !kind);
}

static void make(struct model *model, const struct model *source)
{
	int rc;

	memset(model->blocks, 0, sizeof(model->blocks));
	if (!source->exists || !random_below(8)) {
		rc = !lvol_create(model->name, random_size(), random_below(5));
	} else {
		rc = lvol_info(source->name).is_read_only
			     ? nvl_lvol_clone(volume_of(source), model->name, NULL, NULL)
			     : lvol_snapshot(source->name, model->name);
		CHECK(!rc);
		memcpy(model->blocks, source->blocks, sizeof(model->blocks));
	}
	model->exists = !rc;
}

static void change(struct model *model, struct model *other)
{
	struct nvl_lvol *volume = volume_of(model), *second = volume_of(other);
	uint64_t size = random_size();
	int rc = 0;

	switch (random_below(10)) {
	case 0:
		rc = nvl_lvol_resize(volume, size, NULL);
		if (!rc)
			memset(model->blocks + size / RIG_BLOCK, 0, BLOCKS_MAX - size / RIG_BLOCK);
		break;
	case 1:
		rc = second ? nvl_lvol_revert(volume, second, NULL) : -EINVAL;
		if (!rc)
			memcpy(model->blocks, other->blocks, sizeof(model->blocks));
		break;
	case 2:
		rc = nvl_lvol_inflate(volume, NULL);
		break;
	case 3:
	case 4:
		rc = nvl_lvol_decouple(volume, NULL);
		break;
	case 5:
		rc = second ? nvl_lvol_set_parent(volume, second, NULL) : -EINVAL;
		compare_all(!rc);
		break;
	default:
		CHECK(!lvol_delete(model->name));
		model->exists = false;
	}
	CHECK(!rc || rc == -EINVAL || rc == -ENOSPC || rc == -EPERM || rc == -EEXIST);
	compare_all(false);
}

static void restart(void)
{
	REQUIRE(!nvl_lvs_settle(lvs, LVOL_PATIENCE, NULL));

	uint64_t free_clusters = lvs_info().free_clusters;

	lvs_kill();
	REQUIRE(!lvs_open(NULL));
	CHECK(lvs_info().free_clusters >= free_clusters);
	compare_all(false);
}

static void take_steps(void)
{
	for (unsigned i = 0; i < VOLUMES; i++) {
		models[i].exists = false;
		snprintf(models[i].name, sizeof(models[i].name), "v%u", i);
	}
	for (unsigned step = 0; lvs && step < STEPS && !CU_get_number_of_failures(); step++) {
		struct model *model = &models[random_below(VOLUMES)], *other = &models[random_below(VOLUMES)];

		if (!model->exists)
			make(model, other);
		else if (!random_below(5))
			change(model, other);
		else if (!lvol_info(model->name).is_read_only)
			write_somewhere(model);
		if (!random_below(60))
			restart();
	}
	REQUIRE(lvs);
	for (unsigned i = 0; i < VOLUMES; i++)
		CHECK(!models[i].exists || !lvol_delete(models[i].name));
	CHECK(!nvl_lvs_settle(lvs, LVOL_PATIENCE, NULL));
	CHECK(lvs_info().free_clusters == lvs_info().total_clusters);
}

TEST(volumes_with_several_leaves_match_their_copies)
{
	lvol_rig_run(8 * KIB, take_steps);
}

TEST(volumes_with_odd_clusters_match_their_copies)
{
	lvol_rig_run(20 * KIB, take_steps);
}

TEST(volumes_in_a_store_that_fills_up_match_their_copies)
{
	lvol_rig_run(320 * KIB, take_steps);
}
