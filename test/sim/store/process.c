/* One life of the process: its reactors, its disks and their trouble, and the store that it has open. */
#include "store.h"

#include "util/clock.h"

#define ATTEMPTS_MAX 5

struct process process;

static void note_lost_cache(NVL_UNUSED struct sim_volatile_disk *disk)
{
	process.has_lost_cache = true;
	sim_writes_lose_unflushed();
}

void start_process(void)
{
	process = (struct process){ .names = process.names };
	sim_start_reactors(&process.reactors);
	base_disk.on_step = watch_step;
	base_disk.on_cache_lost = note_lost_cache;
	sim_volatile_open(&base_disk, &process.reactors);
	sim_volatile_open(&external_disk, &process.reactors);
	sim_load_start(&process.reactors, base_disk.latency);
}

void stop_process(void)
{
	sim_load_stop();
	sim_volatile_close(&external_disk);
	sim_volatile_close(&base_disk);
	sim_stop_reactors(&process.reactors);
}

static void exhaust_heap(void)
{
	process.has_lacked_heap = true;
	sim_memory.heap_failure_odds = (unsigned)SIM_PICK(2, 6, 20);
}

void cause_trouble(void)
{
	process.troubled_until = SIM_ONGOING;
	if (sim_one_in(8))
		exhaust_heap();
	else if (sim_one_in(10))
		sim_memory.failure_odds = 2;
	else if (sim_one_in(8))
		sim_volatile_disturb(&external_disk, STORE_TIMEOUT / 10);
	else
		sim_volatile_disturb(&base_disk, 3 * STORE_TIMEOUT);
}

static void heal(void)
{
	sim_memory.failure_odds = sim_memory.heap_failure_odds = 0;
	sim_volatile_heal(&base_disk);
	sim_volatile_heal(&external_disk);
}

/* A change that succeeds proves that the store works again, and that one which failed will not be found. */
void end_trouble(void)
{
	struct nvl_error err;
	char name[sizeof(model.now.name)];

	heal();
	if (!model.is_changing)
		model.next = model.now;
	model.is_changing = true;
	process.activity = SIM_CRASH_IN_HEALING;
	new_name(name);
	/* What the disk has already failed, or still holds, can spoil the first attempts. */
	for (unsigned attempt = 1; nvl_lvs_rename(process.store, name, &err); attempt++) {
		if (attempt == ATTEMPTS_MAX && process.has_lacked_heap)
			longjmp(process.gives_up, 1);
		sim_require(attempt < ATTEMPTS_MAX, "the disk works again, but the store does not: %s",
			    err.message);
		nvl_clock_sleep(STORE_TIMEOUT);
	}
	memcpy(model.now.name, name, sizeof(name));
	model.is_changing = false;
	for (unsigned slot = 0; slot < VOLUMES; slot++)
		sim_load.disks[slot].snapshot = NULL;
	if (is_troubled())
		process.troubled_until = sim_moment();
}

/* For when no store is open. */
static void end_trouble_of_disk(void)
{
	heal();
	sim_require(nvl_wait_until(!nvl_bdev_in_flight(base_disk.bdev), 60 * SEC),
		    "the disk never gets idle");
	process.troubled_until = sim_moment();
}

struct nvl_lvs_opts store_opts(void)
{
	return (struct nvl_lvs_opts){ .cluster_size = shape.cluster_size,
				      .page_size = shape.page_size,
				      .timeout = STORE_TIMEOUT,
				      .journal_max = shape.journal_max };
}

void settle_store(void)
{
	must(nvl_lvs_settle(process.store, 60 * SEC, &err));
}

void expose_volumes(void)
{
	for (unsigned slot = 0; slot < VOLUMES; slot++) {
		struct volume *volume = &model.now.volumes[slot];
		struct handle *handle = &process.handles[slot];

		if (!volume->exists)
			continue;
		handle->volume = nvl_lvs_find(process.store, volume->name);
		sim_require(handle->volume, "the engine does not find volume %s", volume->name);
		if (!handle->bdev)
			with_enough_heap(must(nvl_lvol_open_bdev(handle->volume, &handle->bdev, &err)));
		if (handle->bdev->blocks != size_of(volume->clusters) / shape.block_size)
			nvl_bdev_resize(handle->bdev, size_of(volume->clusters) / shape.block_size);
		handle->thick_since =
			volume->is_thin ? SIM_ONGOING : NVL_MIN(handle->thick_since, sim_moment());
		handle->is_shrinking = handle->is_turning_read_only = false;
		sim_load.disks[slot] = (struct sim_loaded){ .bdev = handle->bdev,
							    .contents = &model.contents[volume->contents],
							    .blocks = blocks_of(volume),
							    .only_reads = volume->is_read_only };
	}
}

void hide_volume(unsigned slot)
{
	struct handle *handle = &process.handles[slot];

	if (!handle->bdev)
		return;
	sim_load_pause(slot);
	sim_load.disks[slot].bdev = NULL;
	nvl_reactors_sync(&process.reactors);
	sim_require(!nvl_bdev_in_flight(handle->bdev), "a volume counts I/O that no host has");
	sim_require(!nvl_bdev_destroy(handle->bdev) || process.troubled_until, "closing a volume fails");
	handle->bdev = NULL;
}

static void attach_external_parent(void)
{
	struct nvl_error err;

	/* Background work may meet the missing parent meanwhile. */
	if (sim_one_in(4))
		nvl_clock_sleep(20 * base_disk.latency);

	int rc = nvl_lvs_attach_parent(process.store, external_disk.bdev, &err);

	sim_require(!rc || rc == -ENOENT, "the external parent is refused: %s", err.message);
	if (!rc)
		sim_note(SIM_PARENT_RETURNS, 0, 0);
}

void open_store(void)
{
	struct nvl_lvs_opts opts = store_opts();
	struct nvl_error err;

	begin_activity(SIM_CRASH_IN_OPEN);
	if (sim_one_in(12)) {
		process.troubled_until = SIM_ONGOING;
		if (sim_one_in(4))
			exhaust_heap();
		else
			sim_volatile_disturb(&base_disk, 3 * STORE_TIMEOUT);
	}

	int rc = nvl_lvs_open(base_disk.bdev, &opts, &process.store, &err);

	if (rc && is_troubled()) {
		sim_note(SIM_OPEN_FAILS, 0, (uint64_t)-rc);
		sim_require(rc == -EIO || rc == -ETIMEDOUT || rc == -ENOMEM || rc == -ENOENT,
			    "opening fails: %s", err.message);
		end_trouble_of_disk();
		rc = nvl_lvs_open(base_disk.bdev, &opts, &process.store, &err);
	}
	adopt_disk();
	sim_require(rc == (model.now.exists ? 0 : -ENOENT), "opening gives %d, against nvlane-check: %s", rc,
		    rc ? err.message : "");
	if (rc) {
		process.store = NULL;
		return;
	}
	if (is_troubled())
		end_trouble();
	attach_external_parent();
	expose_volumes();
	audit_catalog();
	audit_data();
}

void create_store(void)
{
	struct nvl_lvs_opts opts = store_opts();

	begin_activity(SIM_CRASH_IN_FORMAT);
	model.next = (struct catalog){ .exists = true };
	model.is_changing = model.may_be_absent = true;
	new_name(model.next.name);
	opts.name = model.next.name;
	opts.clear_method = (enum nvl_lvol_clear)sim_below(NVL_LVOL_CLEAR_AS_STORE);
	if (sim_one_in(2))
		opts.uuid.bytes[0] = 1; /* so that it may be that of the disk's last store */
	must(nvl_lvs_create(base_disk.bdev, &opts, &process.store, &err));
	model.now = model.next;
	model.is_changing = model.may_be_absent = false;
}

/* The engine could not bring its map up to date with a commit, and takes no more writes. */
void abandon_store(void)
{
	struct nvl_error err;

	sim_note(SIM_STORE_GIVES_UP, 0, 0);
	sim_load_drain();
	for (unsigned slot = 0; slot < VOLUMES; slot++)
		hide_volume(slot);
	sim_require(nvl_lvs_close(process.store, &err) != -EBUSY, "the store does not close: %s",
		    err.message);
	sim_crash(sim_one_in(2));
}

void close_store(bool destroys)
{
	if (is_troubled())
		end_trouble();
	sim_load_drain();
	for (unsigned slot = 0; slot < VOLUMES; slot++)
		hide_volume(slot);
	begin_activity(destroys ? SIM_CRASH_IN_DESTROY : SIM_CRASH_IN_CLOSE);
	if (destroys) {
		model.next = (struct catalog){ 0 };
		model.is_changing = true;
		must(nvl_lvs_destroy(process.store, &err));
		model.now = model.next;
		model.is_changing = false;
	} else {
		must(nvl_lvs_close(process.store, &err));
	}
	for (unsigned slot = 0; slot < VOLUMES; slot++)
		if (model.now.volumes[slot].exists)
			sim_contents_flushed(&model.contents[model.now.volumes[slot].contents], sim_moment());
	memset(process.handles, 0, sizeof(process.handles));
	process.store = NULL;
}
