/* One attempt to open an array, and how long it waits for its members. */
#include "config/array_assembly.h"

#include "config/retry.h"
#include "config/stores.h"
#include "target/heritage.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

/* After an upgrade a mirror waits longer for a member that it had, but still starts before its hosts are
 * told.
 */
#define RETURN_WAIT_MS ((uint32_t)(NVL_RETURN_PATIENCE / MSEC * 2 / 3))

struct roll_call {
	unsigned present;
	bool has_untried, has_empty_slot;
	bool awaits_return; /* of a member that worked before an upgrade */
};

static struct roll_call find_members(struct nvl_change *change, struct nvl_object *array,
				     struct nvl_assembly *assembly)
{
	struct nvl_array_params *params = array->params;
	struct roll_call roll = { 0 };

	for (unsigned slot = 0; slot < params->count; slot++) {
		nvl_disk_settle_name(change, params->members[slot], NVL_BDEV_NAME_SIZE);

		struct nvl_id id = nvl_id_of(NVL_DISK, "%s", params->members[slot]);
		const struct nvl_object *named = nvl_config_find(array->config, &id);
		const struct nvl_object *disk = nvl_array_member(array, slot);

		assembly->disks[slot] = disk ? nvl_disk_bdev(disk) : NULL;
		roll.present += disk != NULL;
		roll.has_untried |= named && nvl_object_is_untried(named);
		roll.has_empty_slot |= !*id.text;
		roll.awaits_return |= !disk && nvl_heritage_had(array->config->target, id.text);
		if (!disk && *id.text && !assembly->missing)
			assembly->missing = params->members[slot];
	}
	return roll;
}

/* Returns 0 if the disks are to be read now. */
static int check_attendance(struct nvl_object *array, const char *missing, const struct roll_call *roll,
			    struct nvl_error *err)
{
	struct nvl_array_params *params = array->params;
	uint32_t wait_ms = array->config->settings->arrays.member_wait_ms;
	bool may_degrade = nvl_array_is_mirror(params) && roll->present;

	if (nvl_heritage_awaits(array->config->target, params->disk.name)) {
		wait_ms = roll->awaits_return ? RETURN_WAIT_MS : 0;
		params->is_urgent = false;
	}
	params->waits_since = roll->present ? params->waits_since ?: nvl_clock_now() : 0;
	if (!roll->present && !missing)
		return nvl_fail(err, ENOLINK, "it has no members; see bdev_raid_add_base_bdev");
	if (!nvl_array_is_mirror(params) && roll->has_empty_slot)
		return nvl_fail(err, ENOLINK, "it has an empty slot; see bdev_raid_add_base_bdev");
	if (!missing ||
	    (may_degrade && (params->is_urgent || nvl_clock_now() - params->waits_since >= wait_ms * MSEC)))
		return 0;
	if (roll->has_untried && nvl_object_is_untried(array)) /* a start is no news */
		return nvl_fail(err, EINPROGRESS, "%s", array->error->message);
	if (may_degrade)
		return nvl_fail(err, ENOLINK, "it needs bdev '%s', and tries without that after %u ms",
				missing, wait_ms);
	return nvl_fail(err, ENOLINK, "it needs bdev '%s'", missing);
}

static void hold_members(const struct nvl_object *array, const struct nvl_assembly *assembly, bool holds)
{
	for (unsigned slot = 0; slot < assembly->params->count; slot++)
		if (assembly->disks[slot])
			nvl_disk_hold(nvl_array_member(array, slot), holds);
}

static void describe(struct nvl_assembly *assembly, const struct nvl_object *array)
{
	const struct nvl_array_settings *settings = &array->config->settings->arrays;
	const struct nvl_array_params *params = array->params;

	assembly->params = params;
	assembly->reactors = &array->config->target->reactors;
	nvl_config_record_folders(array->config, &assembly->folders);
	assembly->opts = (struct nvl_raid_opts){ .name = params->disk.name,
						 .uuid = params->disk.uuid,
						 .has_superblock = params->superblock,
						 .level = nvl_array_level(params),
						 .strip_size = (uint64_t)params->strip_size_kb * KIB,
						 .may_degrade = true,
						 .timeout = settings->member_timeout_ms * MSEC,
						 .window = nvl_array_window(settings),
						 .rate = nvl_array_rate(settings) };
}

static void note_opened(struct nvl_object *array)
{
	struct nvl_array_params *params = array->params;
	const struct nvl_target_array *live = array->live;
	struct nvl_raid_member_info member;

	params->disk.uuid = live->bdev->uuid;
	params->side = live->side_id.name;
	params->was_assembled = !live->bdev->is_volatile && (live->side || params->superblock);
	params->force = false;
	params->waits_since = 0;
	for (unsigned slot = 0; slot < params->count; slot++) {
		nvl_raid_get_member(live->bdev, slot, &member);
		if (member.disk)
			nvl_array_swap_slots(params, slot,
					     nvl_array_slot_named(params, member.disk->opts.name));
	}
}

static int attempt(struct nvl_change *change, struct nvl_object *array, struct nvl_assembly *assembly)
{
	struct nvl_target *target = array->config->target;
	struct roll_call roll = find_members(change, array, assembly);
	struct nvl_target_array *live = NULL;

	if (check_attendance(array, assembly->missing, &roll, change->err))
		return -ENOLINK;
	describe(assembly, array);

	const struct nvl_bdev_heritage *heritage =
		nvl_heritage_find(target, array->name->text, array->kind->data);

	if (heritage) {
		assembly->opts.saved = nvl_heritage_copy(heritage);
		assembly->opts.ram_has_survived = true;
		if (!assembly->opts.saved.member)
			return nvl_fail_no_memory(change->err);
	}
	hold_members(array, assembly, true);

	int rc = nvl_yielding(target, nvl_assembly_run(assembly, change->err));

	hold_members(array, assembly, false);
	if (rc)
		return assembly->must_wait ? -ENOLINK : rc;
	rc = nvl_target_adopt_array(target, &assembly->opened, &live, change->err);
	if (rc)
		return rc;
	array->live = live;
	note_opened(array);
	return 0;
}

/* ENOLINK makes even a new array wait, with whatever cause `err` has. */
int nvl_array_open(struct nvl_change *change, struct nvl_object *array)
{
	struct nvl_assembly *assembly = calloc(1, sizeof(*assembly));
	int rc = assembly ? attempt(change, array, assembly) : nvl_fail_no_memory(change->err);

	if (assembly)
		free((void *)assembly->opts.saved.member);
	free(assembly);
	return rc;
}
