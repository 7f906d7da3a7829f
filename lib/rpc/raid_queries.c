/* Showing arrays. The results have SPDK's members, and ours after them. */
#include "rpc/raid_methods.h"

enum category { ALL, ONLINE, CONFIGURING, OFFLINE };
static const char *const categories[] = { "all", "online", "configuring", "offline", NULL };

struct query_args {
	uint32_t category;
};

static enum category category_of(const struct nvl_object *array)
{
	const struct nvl_bdev *bdev = nvl_disk_bdev(array);

	if (array->state == NVL_OBJECT_WAITING)
		return CONFIGURING;
	return array->state == NVL_OBJECT_LIVE && bdev && !nvl_load(bdev->is_gone) ? ONLINE : OFFLINE;
}

static void put_name(struct json_object *row, const char *key, const char *name)
{
	if (name)
		nvl_put_text(row, key, name);
	else
		nvl_put(row, key, NULL);
}

/* Returns whether the member is at work, or in an array that waits, whether it is there. */
static bool put_member(struct json_object *row, const struct nvl_object *array, unsigned slot)
{
	const struct nvl_array_params *params = array->params;
	const struct nvl_bdev *open = nvl_disk_bdev(array);
	const struct nvl_object *disk = nvl_array_member(array, slot);
	struct nvl_id id = nvl_id_of(NVL_MEMBER, "%s", params->members[slot]);
	const struct nvl_object *joining = nvl_config_find(array->config, &id);
	struct nvl_raid_member_info member = { .state = NVL_RAID_MISSING };

	if (open)
		nvl_raid_get_member(open, slot, &member);
	else if (disk)
		member.uuid = nvl_disk_bdev(disk)->uuid;
	if (!member.disk && open && joining && joining->error && joining->error->code != EINPROGRESS) {
		member.state = NVL_RAID_REFUSED;
		member.reason = joining->error->message;
	} else if (!member.disk) {
		member.state = *params->members[slot] ? NVL_RAID_MISSING : NVL_RAID_EMPTY;
	}

	bool is_configured = open ? member.state >= NVL_RAID_REBUILDING : disk != NULL;
	uint32_t block_size = open ? open->block_size : 1;

	put_name(row, "name", member.disk ? member.disk->opts.name : nvl_array_member_name(params, slot));
	nvl_put_uuid(row, "uuid", member.state == NVL_RAID_EMPTY ? &(struct nvl_uuid){ 0 } : &member.uuid);
	nvl_put_bool(row, "is_configured", is_configured);
	nvl_put_uint(row, "data_offset", member.data_offset / block_size);
	nvl_put_uint(row, "data_size", member.data_size / block_size);
	nvl_put_text(row, "state", !open && disk ? "present" : nvl_raid_member_state_names[member.state]);
	if (member.reason)
		nvl_put_text(row, "message", member.reason);
	if (open && nvl_array_is_mirror(params)) {
		nvl_put_uint(row, "read_errors", member.read_errors);
		nvl_put_uint(row, "failures", member.failures);
	}
	return is_configured;
}

static void put_process(struct json_object *process, const struct nvl_bdev *bdev,
			const struct nvl_raid_info *info)
{
	struct nvl_raid_member_info target = { 0 };

	if (info->process == NVL_RAID_REBUILD && info->target < info->label.slot_count)
		nvl_raid_get_member(bdev, info->target, &target);
	nvl_put_text(process, "type", nvl_raid_process_names[info->process]);
	put_name(process, "target", target.disk ? target.disk->opts.name : NULL);

	struct json_object *progress = nvl_put_object(process, "progress");
	uint64_t done = info->process_done / bdev->block_size, total = info->process_size / bdev->block_size;

	nvl_put_uint(progress, "blocks", done);
	nvl_put_uint(progress, "percent", total ? 100 * done / total : 0);
	nvl_put_uint(progress, "total_blocks", total);
}

static void put_scrub(struct json_object *scrub, const struct nvl_bdev *bdev,
		      const struct nvl_raid_scrub_report *report)
{
	nvl_put_text(scrub, "state",
		     report->is_running	   ? "running"
		     : report->is_complete ? "complete"
					   : "stopped");
	nvl_put_bool(scrub, "repair", report->kind == NVL_RAID_SCRUB_REPAIR);
	nvl_put_uint(scrub, "differing_blocks", report->differing_blocks);
	nvl_put_uint(scrub, "repaired_blocks", report->repaired_blocks);
	if (report->differing_blocks)
		nvl_put_uint(scrub, "first_differing_block", report->first_difference / bdev->block_size);
}

static void put_engine_state(struct json_object *row, const struct nvl_object *array,
			     const struct nvl_bdev *bdev, const struct nvl_raid_info *info)
{
	const struct nvl_target_array *live = array->live;
	struct nvl_record_folders folders;
	char path[NVL_RECORD_PATH_SIZE];

	nvl_put_bool(row, "degraded", info->is_degraded);
	nvl_config_record_folders(array->config, &folders);
	if (live->side)
		nvl_put_text(row, "side_file", nvl_side_path(&folders, &live->side_id, path));
	if (info->is_superseded || info->is_failing)
		nvl_put_text(row, "message",
			     info->is_superseded ? "another machine has taken it over"
						 : "its metadata cannot be written");
	if (info->label.level != NVL_RAID1)
		return;
	nvl_put_uint(row, "num_base_bdevs_current", info->current);
	nvl_put_uint(row, "region_size", info->region_size);
	nvl_put_uint(row, "dirty_regions", info->dirty_regions);
	nvl_put_uint(row, "unsynced_regions", info->unsynced_regions);
	nvl_put_uint(row, "synced_bytes", info->synced_bytes);
	nvl_put_uint(row, "unreadable_blocks", info->unreadable_blocks);
	if (info->scrub.kind != NVL_RAID_SCRUB_STOP)
		put_scrub(nvl_put_object(row, "scrub"), bdev, &info->scrub);
}

static void put_array(struct json_object *row, const struct nvl_object *array)
{
	const struct nvl_array_params *params = array->params;
	const struct nvl_bdev *bdev = nvl_disk_bdev(array);
	struct json_object *members = json_object_new_array();
	struct nvl_raid_info info = { 0 };
	unsigned configured = 0;

	if (bdev)
		nvl_raid_get_info(bdev, &info);
	for (unsigned slot = 0; slot < params->count; slot++)
		configured += put_member(nvl_put_object(members, NULL), array, slot);
	nvl_put_uuid(row, "uuid", &params->disk.uuid);
	nvl_put_uint(row, "strip_size_kb", params->strip_size_kb);
	nvl_put_text(row, "state", categories[category_of(array)]);
	nvl_put_text(row, "raid_level", nvl_level_names[params->raid_level]);
	nvl_put_bool(row, "superblock", params->superblock);
	nvl_put_uint(row, "num_base_bdevs", params->count);
	nvl_put_uint(row, "num_base_bdevs_discovered", configured);
	nvl_put_uint(row, "num_base_bdevs_operational", bdev ? configured : params->count);
	if (bdev && info.process != NVL_RAID_IDLE)
		put_process(nvl_put_object(row, "process"), bdev, &info);
	nvl_put(row, "base_bdevs_list", members);
	if (bdev) {
		put_engine_state(row, array, bdev, &info);
	} else if (array->error) {
		nvl_put_text(row, "reason", nvl_object_reason(array));
		nvl_put_text(row, "message", array->error->message);
	}
}

void nvl_put_array_details(struct json_object *details, const struct nvl_config *config,
			   const struct nvl_bdev *bdev)
{
	struct nvl_id id = nvl_disk_key(&bdev->opts);
	const struct nvl_object *array = nvl_config_find(config, &id);

	if (array && array->kind == &nvl_array_kind)
		put_array(nvl_put_object(details, "raid"), array);
}

static int get_arrays(struct nvl_call *call, const void *args)
{
	enum category category = ((const struct query_args *)args)->category;
	struct json_object *rows = nvl_call_result(call, json_object_new_array());

	nvl_list_for_each(disk, &call->rpc->config->objects[NVL_DISK], struct nvl_object, in_family) {
		if (disk->kind != &nvl_array_kind || disk->state == NVL_OBJECT_NEW ||
		    (category != ALL && category != category_of(disk)))
			continue;

		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_text(row, "name", disk->name->text);
		put_array(row, disk);
	}
	return 0;
}

const struct nvl_method nvl_raid_queries[] = {
	{ "bdev_raid_get_bdevs", "get_raid_bdevs", "List the arrays, with their members and their progress",
	  NVL_QUERY,
	  NVL_ARGS(struct query_args, NVL_PARAM(CHOICE, struct query_args, category, .choices = categories,
						.help = "Only the arrays in this state")),
	  .positional = "category?", .run = get_arrays },
	NVL_METHODS_END,
};
