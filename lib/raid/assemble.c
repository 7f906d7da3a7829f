/* Deciding which disks an array starts with, and whether it may. docs/raid-format.md gives the rules. */
#include "raid/assembly.h"

#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>

/* The disks, as one header sees them. */
struct assembly {
	struct rd_plan plan;
	const struct rd_survey *survey;
	const struct nvl_raid_opts *opts;
	const struct rd_finding *members[NVL_RAID_MEMBERS_MAX]; /* by slot */
	const struct rd_finding *diverged, *taken;
	struct nvl_error unfit; /* why a member that is there cannot be used */
};

static bool is_same_stamp(const struct rd_header *a, const struct rd_header *b)
{
	return a && !memcmp(&a->stamp, &b->stamp, sizeof(a->stamp));
}

/* Returns false if the disk is not the slot's member. */
static bool judge_by_uuid(struct assembly *assembly, const struct rd_finding *finding, struct rd_slot *slot)
{
	if (slot->flags & RD_VOLATILE && !assembly->opts->ram_has_survived) {
		*slot = (struct rd_slot){ .id = slot->id, .state = RD_STALE, .flags = slot->flags };
		return finding->is_usable && nvl_rd_is_volatile(finding->disk);
	}
	return finding->is_usable && slot->state != RD_EMPTY &&
	       nvl_uuid_equal(&slot->disk, &finding->disk->uuid);
}

static bool judge_by_header(struct assembly *assembly, const struct rd_finding *finding, struct rd_slot *slot)
{
	const struct rd_header *header = &assembly->plan.header;
	enum rd_kinship kinship = nvl_rd_kinship(header, finding->header);

	if (kinship == RD_STRANGER || header->level != NVL_RAID1 || slot->state == RD_SEPARATE)
		return kinship != RD_STRANGER;
	if (kinship == RD_DIVERGED) {
		slot->state = RD_SEPARATE;
		if (!(slot->flags & RD_RETIRED))
			assembly->diverged = finding;
	} else if (kinship == RD_OLD_COPY) {
		slot->state = RD_STALE;
		slot->rebuilt = 0;
	}
	return true;
}

static void place(struct assembly *assembly, const struct rd_finding *finding, unsigned position)
{
	struct rd_header *header = &assembly->plan.header;
	unsigned index = finding->header ? finding->header->own_slot : position;

	for (unsigned i = 0; finding->is_taken && i < header->slot_count; i++)
		if (nvl_uuid_equal(&header->slots[i].disk, &finding->disk->uuid) &&
		    header->slots[i].state != RD_SEPARATE && !(header->slots[i].flags & RD_RETIRED))
			assembly->taken = finding;
	if (index >= header->slot_count || (assembly->opts->has_superblock && !finding->header))
		return;
	/* Of two disks that claim one slot, one is a copy. The one that is further on counts. */
	for (unsigned i = 0; finding->header && i < assembly->survey->count; i++) {
		const struct rd_header *other = assembly->survey->disks[i].header;

		if (other && other->own_slot == index && nvl_rd_kinship(header, other) != RD_STRANGER &&
		    other->stamp.generation > finding->header->stamp.generation)
			return;
	}

	struct rd_slot *slot = &header->slots[index];

	if (assembly->members[index] || !(finding->header ? judge_by_header(assembly, finding, slot)
							  : judge_by_uuid(assembly, finding, slot)))
		return;
	if (slot->flags & RD_RETIRED && finding->disk != assembly->opts->winner)
		return;
	if (!nvl_rd_check_member(header, finding->disk, nvl_rd_slot_blocks(header, index), &assembly->unfit))
		assembly->members[index] = finding;
}

static void place_all(struct assembly *assembly, const struct rd_header *header)
{
	assembly->plan.header = *header;
	assembly->diverged = assembly->taken = NULL;
	memset((void *)assembly->members, 0, sizeof(assembly->members));
	for (unsigned i = 0; i < assembly->survey->count; i++)
		place(assembly, &assembly->survey->disks[i], i);
}

/* Returns the first slot in this state that has a disk, or that has none. Returns `slot_count` if there is no
 * such slot. */
static unsigned find_slot(const struct assembly *assembly, enum rd_slot_state state, bool is_present,
			  uint8_t flags)
{
	const struct rd_header *header = &assembly->plan.header;
	unsigned slot = 0;

	while (slot < header->slot_count &&
	       (header->slots[slot].state != state || (assembly->members[slot] != NULL) != is_present ||
		(header->slots[slot].flags & flags) != flags))
		slot++;
	return slot;
}

static bool has_slot(const struct assembly *assembly, enum rd_slot_state state, bool is_present,
		     uint8_t flags)
{
	return find_slot(assembly, state, is_present, flags) < assembly->plan.header.slot_count;
}

static bool has_lost_all_with_ram(const struct assembly *assembly)
{
	const struct rd_header *header = assembly->survey->newest;
	bool any = false, all = true;

	if (assembly->opts->has_superblock || assembly->opts->ram_has_survived)
		return false;
	for (unsigned slot = 0; slot < header->slot_count; slot++) {
		any |= header->slots[slot].flags & RD_VOLATILE;
		all &= header->slots[slot].flags & RD_VOLATILE || header->slots[slot].state == RD_EMPTY;
	}
	return header->level == NVL_RAID1 ? all : any;
}

static int wait_for(const struct assembly *assembly, int code, unsigned slot, const char *why,
		    struct nvl_error *err)
{
	const char *detail =
		*assembly->unfit.message ? assembly->unfit.message : assembly->survey->reason.message;

	return nvl_fail(err, code, "raid bdev '%s' waits for its member in slot %u%s%s%s",
			assembly->opts->name, slot, why, *detail ? "; " : "", detail);
}

static bool is_at_remote_member(const struct assembly *assembly)
{
	const struct rd_header *header = &assembly->plan.header;

	for (unsigned slot = 0; slot < header->slot_count; slot++)
		if (assembly->members[slot] && header->slots[slot].flags & RD_REMOTE &&
		    !nvl_bdev_is_remote(assembly->members[slot]->disk))
			return true;
	return false;
}

/* Returns the slot of a missing member that may have become current without the others hearing of it. */
static unsigned find_promotable(const struct assembly *assembly)
{
	const struct rd_header *header = &assembly->plan.header;
	unsigned slot = 0;

	while (slot < header->slot_count && (header->slots[slot].state != RD_REBUILDING ||
					     assembly->members[slot] || !header->slots[slot].held.generation))
		slot++;
	return slot;
}

static int check_missing(const struct assembly *assembly, struct nvl_error *err)
{
	unsigned count = assembly->plan.header.slot_count,
		 missing = find_slot(assembly, RD_CURRENT, false, 0);
	unsigned remote = find_slot(assembly, RD_CURRENT, false, RD_REMOTE);
	unsigned maybe_newer = missing < count ? missing : find_promotable(assembly);

	if (!has_slot(assembly, RD_CURRENT, true, 0) && missing == count)
		return nvl_fail(err, ENODEV,
				"raid bdev '%s' has only stale members left; force starts it with their data",
				assembly->opts->name);
	if (!has_slot(assembly, RD_CURRENT, true, 0))
		return wait_for(assembly, ENODEV, missing,
				", because any others are stale; force starts it with their older data", err);
	if (remote < count)
		return wait_for(
			assembly, ENODEV, remote,
			", which is remote, because that machine may have taken over; force starts it", err);
	if (missing < count && is_at_remote_member(assembly))
		return wait_for(assembly, ENODEV, missing,
				", because another machine may still serve the array; force starts it", err);
	if (maybe_newer < count && !is_same_stamp(assembly->survey->side.header, assembly->survey->newest))
		return wait_for(assembly, ENODEV, maybe_newer,
				", because nothing here shows that the others are not stale; force starts it",
				err);
	if (missing < count && !assembly->opts->may_degrade)
		return wait_for(assembly, EAGAIN, missing, ", and will start degraded without it", err);
	return 0;
}

static int refuse_diverged(const struct assembly *assembly, struct nvl_error *err)
{
	return nvl_fail(
		err, EUCLEAN,
		"raid bdev '%s': bdev '%s' was written separately from the other members, so each may have "
		"data that the other lacks; force the array with the member whose data is to count",
		assembly->opts->name, assembly->diverged->disk->opts.name);
}

static int refuse_superseded(const struct nvl_raid_opts *opts, struct nvl_error *err)
{
	return nvl_fail(
		err, ENODEV,
		"raid bdev '%s' has been taken over by another machine, so the data here is stale; force "
		"starts it all the same",
		opts->name);
}

/* What the disk's own header says of it, or else the side disk's. NULL if it is no member. */
static const struct rd_slot *own_slot(const struct assembly *assembly, unsigned position, unsigned *index)
{
	const struct rd_finding *finding = &assembly->survey->disks[position];

	*index = finding->header ? finding->header->own_slot : position;
	if (finding->header)
		return &finding->header->slots[*index];
	return assembly->opts->has_superblock || !assembly->members[position]
		       ? NULL
		       : &assembly->plan.header.slots[position];
}

/* Returns the position of the admin's choice, or of the complete member that went on for longest. */
static unsigned choose_winner(const struct assembly *assembly)
{
	const struct rd_survey *survey = assembly->survey;
	unsigned best = survey->count, index;
	uint64_t best_rank = 0;

	for (unsigned i = 0; i < survey->count; i++) {
		const struct rd_finding *finding = &survey->disks[i];
		const struct rd_slot *slot = own_slot(assembly, i, &index);
		uint64_t rank = 1 + (finding->header ? finding->header->stamp.generation : 0);

		if (!slot || slot->rebuilt != RD_COMPLETE)
			continue;
		if (assembly->opts->winner ? finding->disk == assembly->opts->winner : rank > best_rank) {
			best = i;
			best_rank = rank;
		}
	}
	return best;
}

/* Makes the winner's history the array's. The members that were current instead may have data that it lacks.
 * With a superblock their stamps show that when they return. */
static int rebase(struct assembly *assembly, unsigned position, struct nvl_error *err)
{
	const struct rd_finding *winner = &assembly->survey->disks[position];
	struct rd_header *header = &assembly->plan.header;
	unsigned index = winner->header ? winner->header->own_slot : position;

	if (winner->header)
		place_all(assembly, winner->header);
	if (assembly->members[index] != winner)
		return nvl_fail(err, ENODEV, "bdev '%s' cannot serve raid bdev '%s'; %s",
				winner->disk->opts.name, assembly->opts->name, assembly->unfit.message);

	enum rd_slot_state was = header->slots[index].state;

	for (unsigned i = 0; was != RD_CURRENT && i < header->slot_count; i++) {
		struct rd_slot *slot = &header->slots[i];

		if (i != index && slot->state == RD_CURRENT)
			slot->state = RD_SEPARATE;
		else if (i != index && slot->state != RD_SEPARATE && (was == RD_SEPARATE || winner->header))
			slot->rebuilt = 0;
	}
	nvl_warn("raid bdev '%s' is forced to take the data of bdev '%s'%s", assembly->opts->name,
		 winner->disk->opts.name,
		 was == RD_REBUILDING ? ", which was catching up, and so mixes older and newer data" : "");
	header->slots[index].state = RD_CURRENT;
	header->slots[index].rebuilt = RD_COMPLETE;
	return 0;
}

static int force(struct assembly *assembly, struct nvl_error *err)
{
	const struct nvl_raid_opts *opts = assembly->opts;
	struct rd_header *header = &assembly->plan.header;
	bool is_settled = false, was_taken = assembly->taken || header->flags & RD_SUPERSEDED;
	unsigned winner = choose_winner(assembly);

	if (assembly->diverged && !opts->winner)
		return refuse_diverged(assembly, err);
	for (unsigned slot = 0; slot < header->slot_count; slot++)
		is_settled |= assembly->members[slot] && header->slots[slot].state == RD_CURRENT &&
			      (!opts->winner || assembly->members[slot]->disk == opts->winner);
	if (!is_settled && winner == assembly->survey->count)
		return nvl_fail(err, ENODEV, "raid bdev '%s' cannot be forced: %s", opts->name,
				opts->winner ? "that disk is no member, or has never had all its data"
					     : "no member that is there has ever had all its data");

	int rc = is_settled ? 0 : rebase(assembly, winner, err);

	for (unsigned slot = 0; was_taken && slot < header->slot_count; slot++)
		if (header->slots[slot].flags & RD_REMOTE && !assembly->members[slot])
			header->slots[slot].state = RD_SEPARATE;
	header->flags = (header->flags & RD_HAS_SUPERBLOCK) | RD_WAS_FORCED;
	header->stamp.generation = assembly->survey->newest->stamp.generation;
	return rc;
}

/* Turns the verdict into the header with which the mirror starts. */
static void finish_mirror(struct assembly *assembly)
{
	const struct rd_survey *survey = assembly->survey;
	struct rd_plan *plan = &assembly->plan;
	struct rd_header *header = &plan->header;

	for (unsigned i = 0; i < header->slot_count && !plan->is_taken; i++) {
		struct rd_slot *slot = &header->slots[i];

		if (slot->state == RD_REBUILDING || (slot->state == RD_CURRENT && !assembly->members[i]))
			slot->state = RD_STALE;
		if (assembly->members[i])
			nvl_rd_note_disk(slot, assembly->members[i]->disk);
	}
	plan->needs_header = memcmp(header, survey->newest, rd_header_length(header)) != 0 ||
			     (survey->side.disk && !is_same_stamp(survey->side.header, header));
	plan->older_copies[NVL_RAID_MIRRORS_MAX] = (uint8_t)survey->side.older_copy;
	for (unsigned i = 0; i < header->slot_count; i++) {
		const struct rd_finding *member = assembly->members[i];

		if (!member || !member->header || header->slots[i].state == RD_SEPARATE)
			continue;
		plan->needs_header |= !is_same_stamp(member->header, header);
		plan->older_copies[i] = (uint8_t)member->older_copy;
		header->slots[i].held = member->header->stamp;
	}
}

static int judge_mirror(struct assembly *assembly, struct nvl_error *err)
{
	struct rd_plan *plan = &assembly->plan;

	if (assembly->opts->force)
		return force(assembly, err);
	if (assembly->diverged)
		return refuse_diverged(assembly, err);
	if (plan->header.flags & RD_SUPERSEDED)
		return refuse_superseded(assembly->opts, err);
	plan->is_taken = assembly->taken;
	return plan->is_taken ? 0 : check_missing(assembly, err);
}

static int judge(struct assembly *assembly, struct nvl_error *err)
{
	struct rd_plan *plan = &assembly->plan;

	if (has_lost_all_with_ram(assembly))
		return nvl_fail(err, ENOENT, "the data of raid bdev '%s' was in RAM", assembly->opts->name);
	place_all(assembly, assembly->survey->newest);

	bool is_mirror = plan->header.level == NVL_RAID1;
	unsigned missing = find_slot(assembly, RD_CURRENT, false, 0);
	int rc = is_mirror ? judge_mirror(assembly, err) : 0;

	if (!is_mirror && missing < plan->header.slot_count)
		rc = wait_for(assembly, ENODEV, missing, "", err);
	if (rc)
		return rc;
	memset(plan->header.name, 0, sizeof(plan->header.name));
	NVL_TEXT_COPY(plan->header.name, assembly->opts->name);
	if (is_mirror)
		finish_mirror(assembly);
	for (unsigned slot = 0; slot < plan->header.slot_count; slot++)
		plan->disks[slot] = assembly->members[slot] ? assembly->members[slot]->disk : NULL;
	for (unsigned i = 0; i < assembly->survey->count; i++)
		if (assembly->survey->disks[i].disk)
			plan->reactors = assembly->survey->disks[i].disk->reactors;
	return 0;
}

/* A mirror that finds itself taken over is opened only to record that. Otherwise it could start at a time
 * when the other machine is out of reach. */
static int open_array(const struct assembly *assembly, struct nvl_bdev **out, struct nvl_error *err)
{
	struct nvl_bdev *bdev;

	if (!assembly->plan.is_taken)
		return nvl_rd_open(assembly->opts, &assembly->plan, out, err);
	if (!nvl_rd_open(assembly->opts, &assembly->plan, &bdev, NULL))
		nvl_bdev_destroy(bdev);
	return refuse_superseded(assembly->opts, err);
}

int nvl_raid_assemble(const struct nvl_raid_opts *opts, struct nvl_bdev *const *disks, unsigned count,
		      struct nvl_bdev **out, struct nvl_error *err)
{
	int rc = nvl_rd_check_opts(opts, count, err);

	if (rc)
		return rc;

	struct rd_survey *survey = calloc(1, sizeof(*survey));
	struct assembly *assembly = survey ? calloc(1, sizeof(*assembly)) : NULL;

	if (!assembly) {
		free(survey);
		return nvl_fail_no_memory(err);
	}
	survey->opts = assembly->opts = opts;
	survey->count = count;
	assembly->survey = survey;
	rc = nvl_rd_survey(survey, disks, err) ?: judge(assembly, err) ?: open_array(assembly, out, err);
	nvl_rd_free_survey(survey);
	free(assembly);
	return rc;
}
