/* How members leave and join. All of this runs on the home. */
#include "raid/mirror.h"

#include "util/log.h"

static const char *disk_name(const struct rd_mirror *mirror, unsigned slot)
{
	return mirror->disks[slot]->opts.name;
}

void nvl_rd_unsettle(struct rd_mirror *mirror)
{
	mirror->is_settled = false;
	mirror->drops++;
	mirror->epoch++;
	mirror->commit.needs_header = true;
	nvl_rd_publish_view(mirror);
	nvl_rd_kick(mirror);
}

static void change_state(struct rd_mirror *mirror, unsigned slot, enum nvl_raid_member_state state,
			 enum rd_slot_state stored)
{
	mirror->members[slot].state = state;
	mirror->array.header.slots[slot].state = (uint8_t)stored;
	mirror->commit.needs_header = true;
	mirror->epoch++;
	nvl_rd_publish_view(mirror);
	nvl_rd_kick(mirror);
}

/* A member that keeps failing soon after it has joined is left out for longer each time. */
static void drop_one(struct rd_mirror *mirror, unsigned slot, const char *reason)
{
	struct rd_member *member = &mirror->members[slot];
	uint64_t now = mirror->home->now, longest = 8 * mirror->timeout;
	bool is_flapping = member->patience && now - member->joined_at < longest;

	nvl_warn_limited("raid bdev '%s' goes on without its member '%s': %s", rd_name(mirror),
			 disk_name(mirror, slot), reason);
	member->reason = reason;
	member->failures++;
	member->failed_at = now;
	member->patience = is_flapping ? NVL_MIN(2 * member->patience, longest) : mirror->timeout / 8;
	member->retry_at = now + member->patience;
	member->visit = mirror->visits_wanted = mirror->visits_begun + 1;
	mirror->current &= (uint8_t)~rd_bit(slot);
	mirror->writable &= (uint8_t)~rd_bit(slot);
	mirror->commit.members &= ~rd_bit(slot);
	nvl_rd_unsettle(mirror);
	change_state(mirror, slot, NVL_RAID_FAILED, RD_STALE);
}

void nvl_rd_drop(struct rd_mirror *mirror, unsigned members, const char *reason)
{
	if (!(mirror->current & ~members))
		members &= ~(unsigned)mirror->current;
	rd_for_each_slot(slot, members & mirror->writable) drop_one(mirror, slot, reason);
}

/* The member gets writes from now on. Any write that it has missed is in a region whose bit is set. */
void nvl_rd_join(struct rd_mirror *mirror, unsigned slot)
{
	struct rd_member *member = &mirror->members[slot];
	uint64_t rebuilt = mirror->array.header.slots[slot].rebuilt;

	member->lacking_count = 0;
	for (uint32_t region = 0; region < mirror->region_count; region++) {
		bool lacks = region >= rebuilt || nvl_rd_bit_is_set(mirror->bitmap, region);

		mirror->lacking[region] &= (uint8_t)~rd_bit(slot);
		mirror->lacking[region] |= (uint8_t)(lacks << slot);
		member->lacking_count += lacks;
	}
	nvl_log_limited(
		NVL_LOG_NOTICE, "raid bdev '%s' rebuilds its member '%s', which lacks %u of %u regions",
		rd_name(mirror), disk_name(mirror, slot), member->lacking_count, mirror->region_count);
	member->reason = NULL;
	member->joined_at = mirror->home->now;
	mirror->writable |= (uint8_t)rd_bit(slot);
	mirror->sync.resume_at = 0;
	if (mirror->data_offset)
		nvl_rd_note_changed(mirror, 0, rd_sector_count(mirror->region_count));
	change_state(mirror, slot, NVL_RAID_REBUILDING, RD_REBUILDING);
}

void nvl_rd_promote(struct rd_mirror *mirror, unsigned slot)
{
	nvl_log_limited(NVL_LOG_NOTICE, "raid bdev '%s': its member '%s' is current", rd_name(mirror),
			disk_name(mirror, slot));
	mirror->array.header.slots[slot].rebuilt = RD_COMPLETE;
	mirror->current |= (uint8_t)rd_bit(slot);
	change_state(mirror, slot, NVL_RAID_CURRENT, RD_CURRENT);
}

/* Writes that were not flushed are all in dirty regions. */
static void distrust_dirty_regions(struct rd_mirror *mirror)
{
	for (uint32_t region = 0; mirror->writable & (mirror->writable - 1) && region < mirror->region_count;
	     region++)
		if (nvl_load(mirror->regions[region]) & RD_DIRTY)
			nvl_rd_mark_unsynced(mirror, region);
}

static void take_losses(struct rd_mirror *mirror)
{
	unsigned losers = rd_clear_bits(mirror->suspects, RD_ALL_MEMBERS << 8) >> 8;

	nvl_rd_drop(mirror, losers, "it has lost writes");
	if (losers & mirror->current) {
		distrust_dirty_regions(mirror);
		nvl_store(mirror->has_untold_loss, true);
		nvl_bdev_report_lost_writes(&mirror->array.base);
	}

	/* A member stays a suspect if it has lost writes again meanwhile. */
	uint16_t suspects = nvl_load(mirror->suspects);

	while (!rd_swap_if(mirror->suspects, suspects, (uint16_t)(suspects >> 8 | (suspects & 0xff00))))
		continue;
}

static void take_supersession(struct rd_mirror *mirror)
{
	if (!nvl_load(mirror->is_superseded) || mirror->array.header.flags & RD_SUPERSEDED)
		return;
	nvl_log(NVL_LOG_ERROR, "raid bdev '%s' stops: another machine has taken it over", rd_name(mirror));
	mirror->array.header.flags |= RD_SUPERSEDED;
	mirror->commit.needs_header = true;
}

void nvl_rd_take_events(struct rd_mirror *mirror)
{
	unsigned gone = 0, unavailable = 0;

	take_supersession(mirror);
	if (nvl_load(mirror->suspects))
		take_losses(mirror);
	if (nvl_load(mirror->may_differ) && rd_take(mirror->may_differ))
		distrust_dirty_regions(mirror);
	if (nvl_load(mirror->late))
		nvl_rd_drop(mirror, rd_take(mirror->late), "it does not answer");
	rd_for_each_slot(slot, mirror->writable)
	{
		gone |= (unsigned)nvl_load(mirror->disks[slot]->is_gone) << slot;
		unavailable |= (unsigned)nvl_load(mirror->disks[slot]->is_unavailable) << slot;
	}
	/* While no member is in reach, all stay current, so that the first one to return can serve. */
	if (mirror->current & ~(unavailable | gone))
		nvl_rd_drop(mirror, gone, "it has gone");
	nvl_rd_publish_view(mirror);
}

/* A visit goes to each reactor in turn, and frees the ops there that wait for a dropped member. */
static void visit(struct nvl_msg *msg)
{
	struct rd_mirror *mirror = nvl_container_of(msg, struct rd_mirror, visit);
	const struct nvl_reactors *reactors = mirror->array.base.reactors;

	if (mirror->visited == reactors->count) {
		mirror->visits_ended++;
		nvl_rd_kick(mirror);
		nvl_store(mirror->is_visiting, false);
		return;
	}
	nvl_rd_abandon_legs(rd_channel_of(mirror, reactors->at[mirror->visited++]));
	nvl_post(mirror->visited < reactors->count ? reactors->at[mirror->visited] : mirror->home, msg,
		 visit);
}

void nvl_rd_run_visits(struct rd_mirror *mirror)
{
	if (mirror->is_visiting || mirror->visits_begun >= mirror->visits_wanted)
		return;
	nvl_store(mirror->is_visiting, true);
	mirror->visits_begun++;
	mirror->visited = 0;
	nvl_post(mirror->array.base.reactors->at[0], &mirror->visit, visit);
}
