/* Building the stacks of disks, and making them slow or failing. */
#include "config.h"

#include "bdev/faults.h"
#include "bdev/qos.h"
#include "disk.h"
#include "random.h"
#include "trace.h"

#include <stdio.h>

#define FAULT_LASTS_MAX (100 * MSEC)

static void add_layer(struct sim_volume *volume, const struct nvl_bdev_driver *driver,
		      struct nvl_bdev_opts *opts)
{
	snprintf(opts->name, sizeof(opts->name), "%s%u", driver->name, volume->index);
	if (volume->top)
		memcpy(opts->base_bdev_name, volume->top->opts.name, sizeof(opts->base_bdev_name));
	/* A UUID left to the target would be random, and would spoil the replay. */
	opts->uuid = (struct nvl_uuid){ { (uint8_t)volume->index, (uint8_t)driver->name[0] } };
	sim_must(nvl_target_create_bdev(sim_config.target, driver, opts, &volume->top, &err));
}

static void create_disks(struct sim_volume *volume)
{
	struct sim_disk *disk = &sim_disks[volume->index];
	struct nvl_bdev_opts opts = { .num_blocks = volume->blocks,
				      .block_size = volume->block_size,
				      .numa_id = (int32_t)volume->index };
	struct sim_extent all = { volume->index, volume->block_size, 0, SIM_BLOCKS };

	memset(disk->cached, 0, sizeof(disk->cached));
	memset(disk->durable, 0, sizeof(disk->durable));
	sim_model_end(sim_model_begin(all, true, 0, 0), SIM_WRITTEN);
	add_layer(volume, volume->is_ram ? &nvl_malloc_driver : &sim_disk_driver, &opts);
	if (volume->has_faults) {
		add_layer(volume, &nvl_error_driver, &opts);
		volume->faulty = volume->top;
	}
	if (volume->has_delay) {
		for (unsigned i = 0; i < NVL_LATENCIES; i++)
			opts.latency_us[i] = sim_skewed(i < NVL_P99_READ ? 2000 : 50000) - 1;
		add_layer(volume, &nvl_delay_driver, &opts);
	}
}

void sim_volume_heal(struct sim_volume *volume)
{
	sim_disks[volume->index].failure_odds = 0;
	volume->repair.due = SIM_NEVER;
	if (volume->faulty_at != SIM_ONGOING)
		return;
	sim_must(nvl_fault_inject(volume->faulty, &(struct nvl_fault){ .io_type = NVL_FAULT_CLEAR }, &err));
	volume->faulty_at = sim_moment();
}

static void repair(struct sim_actor *actor)
{
	sim_volume_heal(nvl_container_of(actor, struct sim_volume, repair));
}

void sim_volume_init(struct sim_volume *volume, unsigned index)
{
	struct sim_disk *disk = &sim_disks[index];

	sim_actor_start(&volume->repair, repair);
	volume->index = index;
	volume->subsystem = index % sim_config.subsystem_count;
	volume->block_size = (uint32_t)SIM_PICK(512, 512, 4096);
	volume->blocks = SIM_BLOCKS - 16;
	volume->is_ram = sim_one_in(3);
	volume->has_delay = sim_one_in(5);
	volume->has_faults = sim_one_in(5);
	volume->is_hideable = sim_one_in(3);
	volume->group = (unsigned)sim_below(SIM_ANA_GROUPS);
	*disk = (struct sim_disk){ .has_cache = !sim_one_in(5) };
	disk->alignment = (uint32_t)SIM_PICK(1, 4, 512);
	disk->completion = SIM_PICK(SIM_BY_MESSAGE, SIM_BY_MESSAGE, SIM_BY_POLLING, SIM_AT_ONCE);
	disk->latency = sim_skewed(1000) * USEC;
	disk->slow_odds = (unsigned)SIM_PICK(0, 10, 50);
	create_disks(volume);
}

void sim_volume_replace_disks(struct sim_volume *volume)
{
	sim_note(SIM_REPLACE_DISK, volume->index, 0);
	sim_volume_heal(volume);
	for (struct nvl_bdev *bdev; (bdev = volume->top);) {
		volume->top = bdev->lower_count ? nvl_bdev_lower(bdev, 0) : NULL;
		sim_must(nvl_target_delete_bdev(sim_config.target, bdev, &err));
	}
	volume->limited = NULL;
	create_disks(volume);
}

void sim_volume_resize(struct sim_volume *volume)
{
	uint32_t blocks = (uint32_t)sim_between(SIM_BLOCKS / 8, SIM_BLOCKS);

	if (!volume->top->driver->rescan || blocks == volume->blocks)
		return;
	sim_note(SIM_RESIZE, volume->index, blocks);
	if (volume->attached.position == SIM_ON)
		volume->announced_at = sim_moment();
	volume->resized_at = SIM_ONGOING;
	volume->blocks = sim_disks[volume->index].blocks = blocks;
	sim_must(nvl_target_rescan_bdev(sim_config.target, volume->top, &err));
	volume->resized_at = sim_moment();
}

static void inject_fault(struct sim_volume *volume)
{
	struct nvl_fault fault = { .nvme_sct = NVL_SC_TYPE_MEDIA >> 8,
				   .nvme_sc = (uint8_t)NVL_SC_WRITE_FAULT };

	fault.io_type = (uint32_t)SIM_PICK(NVL_BDEV_READ, NVL_BDEV_WRITE, NVL_BDEV_FLUSH, NVL_FAULT_ALL);
	fault.error_type =
		(uint32_t)SIM_PICK(NVL_FAULT_FAIL, NVL_FAULT_STATUS, NVL_FAULT_HOLD, NVL_FAULT_NO_MEMORY);
	fault.num = (uint32_t)sim_skewed(16);
	sim_note(SIM_FAULT_INJECTED, volume->index, fault.error_type);
	volume->repair.due = SIM_NEVER; /* or it could come before the fault is in place */
	volume->faulty_at = SIM_ONGOING;
	sim_must(nvl_fault_inject(volume->faulty, &fault, &err));
}

void sim_volume_disturb(struct sim_volume *volume)
{
	struct sim_disk *disk = &sim_disks[volume->index];
	uint64_t duration = sim_skewed(FAULT_LASTS_MAX / MSEC) * MSEC;

	if (volume->has_faults)
		inject_fault(volume);
	else if (sim_one_in(2))
		disk->failure_odds = (unsigned)sim_between(1, 5);
	else
		disk->stuck_until = NVL_MAX(disk->stuck_until, sim_now + duration);
	volume->repair.due = sim_now + duration;
}

/* Sets, changes or lifts a rate limit, on any layer of the stack. */
void sim_volume_limit(struct sim_volume *volume)
{
	uint64_t limits[NVL_QOS_LIMITS] = { 0 };

	if (!volume->limited) {
		volume->limited = volume->top;
		while (volume->limited->lower_count && sim_one_in(2))
			volume->limited = nvl_bdev_lower(volume->limited, 0);
	}
	limits[NVL_QOS_IOS] = SIM_PICK(0, 500, 2000, 10000);
	limits[sim_between(NVL_QOS_MIB, NVL_QOS_WRITE_MIB)] = SIM_PICK(0, 0, 50);
	sim_note(SIM_RATE_LIMIT, volume->index, limits[NVL_QOS_IOS]);
	sim_must(nvl_qos_set(volume->limited, limits, &err));
}

bool sim_volume_failed_since(const struct sim_volume *volume, uint32_t moment)
{
	return volume->faulty_at > moment || sim_disks[volume->index].failed_at > moment;
}

bool sim_volume_has_cache(const struct sim_volume *volume)
{
	return !volume->is_ram && sim_disks[volume->index].has_cache;
}

unsigned sim_subsystem_check_durable(unsigned subsystem, const struct sim_floors *floors, uint32_t since,
				     const char *place)
{
	unsigned checked = 0;

	for (unsigned i = 0; i < sim_config.volume_count; i++) {
		const struct sim_volume *volume = &sim_config.volumes[i];

		if (volume->subsystem == subsystem && sim_volume_has_cache(volume) &&
		    sim_stayed(&volume->attached, SIM_ON, since)) {
			sim_disk_check_durable(floors, (struct sim_extent){ i, 0, 0, SIM_BLOCKS }, place);
			checked++;
		}
	}
	return checked;
}

bool sim_subsystem_failed_since(unsigned subsystem, uint32_t moment)
{
	for (unsigned i = 0; i < sim_config.volume_count; i++)
		if (sim_config.volumes[i].subsystem == subsystem &&
		    sim_volume_failed_since(&sim_config.volumes[i], moment))
			return true;
	return false;
}
