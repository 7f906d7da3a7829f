/* The blocking calls on an open mirror, apart from those that change its members. */
#include "raid/mirror.h"

#include "util/clock.h"

struct call {
	struct rd_mirror *mirror;
	void (*fn)(struct rd_mirror *mirror, void *arg);
	void *arg;
};

static void call_if_home(struct nvl_reactor *reactor, void *arg)
{
	const struct call *call = arg;

	if (reactor == call->mirror->home)
		call->fn(call->mirror, call->arg);
}

void nvl_rd_call(struct rd_mirror *mirror, void (*fn)(struct rd_mirror *mirror, void *arg), void *arg)
{
	nvl_reactors_call(mirror->array.base.reactors, call_if_home, &(struct call){ mirror, fn, arg });
}

static void want_batch(struct rd_mirror *mirror, void *batch)
{
	*(uint64_t *)batch = nvl_rd_want_batch(mirror);
	nvl_rd_run(mirror);
}

int nvl_rd_commit(struct rd_mirror *mirror, struct nvl_error *err)
{
	uint64_t batch;

	nvl_rd_call(mirror, want_batch, &batch);
	if (!nvl_wait_until(nvl_load(mirror->commit.batches_ended) >= batch, rd_patience(mirror)))
		return nvl_fail(err, ETIMEDOUT, "the disks of raid bdev '%s' do not answer", rd_name(mirror));

	uint16_t status = nvl_load(mirror->commit.status);

	if (status)
		return nvl_fail(err, EIO, "raid bdev '%s': writing its metadata failed with status %#x",
				rd_name(mirror), status & NVL_SC_MASK);
	return 0;
}

int nvl_rd_check_mirror(const struct nvl_bdev *array, struct nvl_error *err)
{
	if (array->driver != &nvl_mirror_driver)
		return nvl_fail(err, EINVAL, "raid bdev '%s' is no raid1, and has no redundancy",
				array->opts.name);
	return 0;
}

/* The bits of the new regions become durable with the new size, or before it. */
static void begin_growth(struct rd_mirror *mirror, NVL_UNUSED void *arg)
{
	struct rd_header *header = &mirror->array.header;
	struct nvl_bdev *disks[NVL_RAID_MIRRORS_MAX] = { NULL };
	uint64_t old_blocks = mirror->array.base.blocks;

	for (unsigned slot = 0; slot < header->slot_count; slot++)
		if (mirror->members[slot].state != NVL_RAID_REFUSED)
			disks[slot] = mirror->disks[slot];
	nvl_rd_use_room(header, disks);
	mirror->is_growing = header->blocks > old_blocks;
	if (!mirror->is_growing)
		return;
	mirror->region_count = rd_region_count(header);
	for (uint32_t region = (uint32_t)(old_blocks / header->region_blocks); region < mirror->region_count;
	     region++)
		nvl_rd_change_bit(mirror, region, true);
	mirror->commit.needs_header = true;
	mirror->epoch++;
}

static void end_growth(struct rd_mirror *mirror, void *blocks)
{
	const struct rd_header *header = &mirror->array.header;
	uint32_t region = (uint32_t)(mirror->array.base.blocks / header->region_blocks);

	for (; mirror->is_growing && region < mirror->region_count; region++)
		nvl_rd_make_dirty(mirror, region, true);
	mirror->epoch += mirror->is_growing;
	mirror->is_growing = false;
	*(uint64_t *)blocks = header->blocks;
	nvl_rd_run(mirror);
}

int nvl_rd_grow_mirror(struct rd_array *array, struct nvl_error *err)
{
	struct rd_mirror *mirror = rd_mirror_of(&array->base);
	uint64_t blocks;

	nvl_rd_call(mirror, begin_growth, NULL);

	int rc = nvl_rd_commit(mirror, err);

	if (rc)
		return rc;
	nvl_rd_call(mirror, end_growth, &blocks);
	nvl_bdev_resize(&array->base, blocks);
	return 0;
}

struct scrub_order {
	enum nvl_raid_scrub kind;
	unsigned source;
	struct nvl_error *err;
	int rc;
	bool has_step_left;
};

static int check_scrub(const struct rd_mirror *mirror, unsigned source, struct nvl_error *err)
{
	const struct rd_sync *sync = &mirror->sync;
	const char *name = rd_name(mirror);

	if (sync->scrub.is_running)
		return nvl_fail(err, EBUSY, "raid bdev '%s' is being scrubbed already", name);
	if (sync->is_running || rd_rebuilding(mirror) || nvl_load(mirror->unsynced_count))
		return nvl_fail(err, EBUSY, "raid bdev '%s' is being %s; scrub it afterwards", name,
				rd_rebuilding(mirror) ? "rebuilt" : "resynchronised");
	if (__builtin_popcount(rd_view_of(mirror).current) < 2)
		return nvl_fail(err, ENODEV, "raid bdev '%s' has no two current members to compare", name);
	if (source != NVL_RAID_ANY_SLOT &&
	    (source >= NVL_RAID_MIRRORS_MAX || !(mirror->current & rd_bit(source))))
		return nvl_fail(err, EINVAL, "raid bdev '%s' has no current member in slot %u", name, source);
	return 0;
}

static void order_scrub(struct rd_mirror *mirror, void *arg)
{
	struct scrub_order *order = arg;
	struct rd_sync *sync = &mirror->sync;

	if (order->kind == NVL_RAID_SCRUB_STOP) {
		order->has_step_left = sync->is_running && sync->request.purpose != RD_FOR_SYNC;
		sync->scrub.is_running = false;
	} else if (!(order->rc = check_scrub(mirror, order->source, order->err))) {
		sync->scrub = (struct nvl_raid_scrub_report){ .kind = order->kind, .is_running = true };
		sync->scrub_source = order->source;
		sync->scrubbed = 0;
	}
	nvl_rd_run(mirror);
}

int nvl_raid_scrub(struct nvl_bdev *array, enum nvl_raid_scrub kind, unsigned source, struct nvl_error *err)
{
	struct scrub_order order = { kind, source, err, nvl_rd_check_mirror(array, err) };
	struct rd_mirror *mirror = rd_mirror_of(array);

	if (!order.rc)
		nvl_rd_call(mirror, order_scrub, &order);
	if (order.has_step_left)
		nvl_wait_until(!nvl_load(mirror->sync.is_running), mirror->array.timeout);
	return order.rc;
}

void nvl_raid_set_pace(struct nvl_bdev *array, uint64_t window, uint64_t rate)
{
	struct rd_mirror *mirror = rd_mirror_of(array);

	if (array->driver != &nvl_mirror_driver)
		return;
	nvl_store(mirror->sync.window, NVL_MIN(window ?: NVL_RAID_WINDOW_DEFAULT, NVL_BUF_MAX));
	nvl_store(mirror->sync.rate, rate);
	nvl_rd_kick(mirror);
}

int nvl_raid_supersede(struct nvl_bdev *array, struct nvl_error *err)
{
	int rc = nvl_rd_check_mirror(array, err);

	if (rc)
		return rc;
	nvl_store(rd_mirror_of(array)->is_superseded, true);
	return nvl_rd_commit(rd_mirror_of(array), err);
}
