/* What nvlane-check finds on an array's disks, and whether a start from that would keep the promises. */
#include "array.h"

static struct view view;
static struct check_bitmap bitmap;

static int read_media(void *context, uint64_t offset, void *to, size_t len)
{
	sim_media_read(context, offset, to, len);
	return 0;
}

static struct check_disk disk_at(unsigned place)
{
	const struct sim_media *media = view.media[place];

	return (struct check_disk){ (uint64_t)media->blocks * media->block_size, read_media, (void *)media };
}

/* Returns a bit for each disk that has one. */
static unsigned load_headers(const struct group *group, const char *when)
{
	const struct check_array *offered[MEMBERS + 1];
	unsigned count = 0, loaded = 0;

	for_each_disk(place) {
		struct check_disk disk = disk_at(place);
		struct check_result result;

		if (place == SIDE ? layout.has_superblock && !layout.is_mirrored : !layout.has_superblock)
			continue;
		if (!check_array_load(&view.headers[place], &disk, &result)) {
			sim_require(place != SIDE && group->known->members[place].may_be_stranger,
				    "%s, disk %u has no whole header: %s", when, group->disks[place].number,
				    result.finding);
			continue;
		}
		loaded |= 1U << place;
		if (place == SIDE || view.present >> place & 1)
			offered[count++] = &view.headers[place];
	}
	view.newest = count ? check_array_newest(offered, count) : NULL;
	return loaded;
}

static enum check_standing standing_of(const struct group *group, unsigned slot, bool has_header)
{
	const uint8_t uuid[CHECK_UUID_SIZE] = { 0xd1, (uint8_t)group->disks[slot].number,
						view.media[slot]->serial };

	if (layout.has_superblock)
		return has_header ? check_array_standing(view.newest, &view.headers[slot]) : CHECK_REPLACED;
	return memcmp(view.newest->slots[slot].uuid, uuid, sizeof(uuid)) != 0
		       ? CHECK_REPLACED
		       : view.newest->slots[slot].state;
}

static void sort_members(const struct group *group, unsigned loaded)
{
	for_each_slot(slot)
	{
		uint8_t recorded = view.newest->slots[slot].state;
		bool is_present = view.present >> slot & 1;

		view.standing[slot] = standing_of(group, slot, loaded >> slot & 1);
		if (is_present && view.standing[slot] == CHECK_CURRENT)
			view.current |= 1U << slot;
		if (is_present && view.standing[slot] == recorded)
			continue;
		view.missing_current |= (unsigned)(recorded == CHECK_CURRENT) << slot;
		view.missing_rebuilding |= (unsigned)(recorded == CHECK_REBUILDING) << slot;
	}
}

static void load_bitmap(const char *when)
{
	check_bitmap_clear(&bitmap, view.newest);
	for_each_disk(place) {
		struct check_disk disk = disk_at(place);
		struct check_result result;

		if (layout.has_superblock ? view.current >> place & 1 : place == SIDE)
			sim_require(check_bitmap_add(&bitmap, view.newest, &disk, &result), "%s, %s", when,
				    result.finding);
	}
	view.has_torn_bitmap = bitmap.unsound_sectors;
	for (uint64_t region = 0; region < check_array_regions(view.newest); region++)
		view.dirty_regions += check_bitmap_has(&bitmap, region);
}

static void judge_current_member(const struct group *group, unsigned slot, bool after_power_cut,
				 const char *when)
{
	for (uint32_t block = layout.window, in_model; block < view.newest->size; block++) {
		if (!find_model_block(group, block, &in_model))
			continue;

		const char *fault = judge_survivor(
			in_model, view.media[slot]->cached[layout.data_offset + block], after_power_cut);

		sim_require(!fault, "%s, disk %u is recorded as current, but at its block %u: %s", when,
			    group->disks[slot].number, block, fault);
	}
}

/* Nothing would ever copy a difference that the bitmap does not know. */
static void compare_with_current(const struct group *group, unsigned slot, const char *when)
{
	const struct sim_media *source = view.media[nvl_log2(view.current)], *other = view.media[slot];
	uint64_t given = NVL_MIN(view.newest->slots[slot].given, REGIONS_MAX);
	uint64_t end = NVL_MIN(view.newest->size, given * layout.region);

	for (uint32_t block = 0; source != other && block < end; block++)
		sim_require(source->cached[layout.data_offset + block] ==
					    other->cached[layout.data_offset + block] ||
				    check_bitmap_has(&bitmap, block / layout.region),
			    "%s, disk %u differs in block %u, whose region is recorded as clean", when,
			    group->disks[slot].number, block);
}

static void judge_mirror(const struct group *group, bool after_power_cut, const char *when)
{
	load_bitmap(when);
	for_each_slot(slot)
	{
		enum check_standing standing = view.standing[slot];

		sim_require(!(view.present >> slot & 1) ||
				    (standing != CHECK_SEPARATE && standing != CHECK_RESTORED),
			    "%s, disk %u looks as if it had been written separately, or restored", when,
			    group->disks[slot].number);
		if (view.current >> slot & 1)
			judge_current_member(group, slot, after_power_cut, when);
		if (standing >= CHECK_CURRENT && standing <= CHECK_REBUILDING)
			compare_with_current(group, slot, when);
	}
}

static void judge_stripe(bool after_power_cut, const char *when)
{
	for (uint32_t block = 0; block < view.newest->size; block++) {
		struct check_array_place place = check_array_find(view.newest, block);
		const char *fault =
			judge_survivor(block, view.media[place.slot]->cached[place.block], after_power_cut);

		sim_require(!fault, "%s, where the format puts block %u, %s", when, block, fault);
	}
}

static void look(const struct group *group, unsigned present, bool after_power_cut, const char *when)
{
	unsigned all = (1U << layout.members) - 1;

	view.present = present & all;
	view.current = view.missing_current = view.missing_rebuilding = view.dirty_regions = 0;
	view.has_torn_bitmap = false;

	unsigned loaded = load_headers(group, when);

	if (view.newest)
		sort_members(group, loaded);
	sim_require(view.present != all || (view.current && !view.missing_current),
		    "%s, all disks are there, but not those that are recorded as current", when);
	/* Without a witness, nothing starts while a current member is missing. */
	if (!view.newest || !view.current ||
	    (view.missing_current && !(layout.has_side && layout.is_mirrored)))
		return;
	sim_require(view.newest->size >= group->known->blocks, "%s, the array has lost its growth", when);
	if (layout.is_mirrored)
		judge_mirror(group, after_power_cut, when);
	else
		judge_stripe(after_power_cut, when);
}

const struct view *view_disks(const struct group *group, unsigned present, const char *when)
{
	for_each_disk(place)
		view.media[place] = &group->disks[place].media;
	look(group, present, false, when);
	return &view;
}

void view_after_crash(const struct group *group, bool cuts_power)
{
	static struct sim_media images[MEMBERS + 1];
	bool has_all =
		!layout.is_mirrored || !layout.has_side || group->known->witness_may_lag || sim_one_in(2);
	unsigned present = has_all ? ALL_MEMBERS : (unsigned)sim_between(1, ALL_MEMBERS);

	sim_note(cuts_power ? SIM_TRIAL_POWER_CUT : SIM_TRIAL_KILL, group->index, present);
	for_each_disk(place) {
		sim_volatile_crash_image(&group->disks[place], cuts_power, &images[place]);
		view.media[place] = &images[place];
	}
	look(group, present, cuts_power, cuts_power ? "after a power cut" : "after a kill");
}
