/* Adding disks to an open mirror, and removing them. */
#include "raid/mirror.h"

#include "util/clock.h"

#include <stdlib.h>

struct applicant {
	struct nvl_bdev *disk;
	enum nvl_raid_admission admission;
	unsigned slot;
	struct nvl_error *err;
	int rc;

	struct rd_header *header; /* NULL if it has none */
	struct rd_slot traits;
	bool is_attached, is_taken, is_new;
	uint64_t probes;
};

/* A new disk in RAM has a new UUID, unless it was given one. */
/* NOLINTNEXTLINE(misc-no-recursion): no deeper than NVL_BDEV_HEIGHT_MAX */
static bool has_given_uuid(const struct nvl_bdev *disk)
{
	bool is_given = !nvl_uuid_is_null(&disk->opts.uuid);

	for (unsigned i = 0; nvl_bdev_has_fixed_lower(disk) && i < disk->lower_count; i++)
		is_given |= has_given_uuid(nvl_bdev_lower(disk, i));
	return is_given;
}

/* Returns the slot that the disk has had, or NVL_RAID_ANY_SLOT. */
static unsigned former_slot(const struct rd_mirror *mirror, const struct applicant *applicant)
{
	const struct rd_header *header = &mirror->array.header, *own = applicant->header;

	if (own && nvl_rd_kinship(header, own) != RD_STRANGER)
		return own->own_slot;
	for (unsigned slot = 0; (!mirror->data_offset || applicant->is_taken) && slot < header->slot_count;
	     slot++)
		if (header->slots[slot].state != RD_EMPTY &&
		    nvl_uuid_equal(&header->slots[slot].disk, &applicant->disk->uuid))
			return slot;
	return NVL_RAID_ANY_SLOT;
}

static bool is_free(const struct rd_mirror *mirror, unsigned slot, const struct nvl_bdev *disk)
{
	return slot < mirror->array.header.slot_count &&
	       (!mirror->disks[slot] || mirror->disks[slot] == disk);
}

static unsigned free_slot(const struct rd_mirror *mirror)
{
	unsigned best = NVL_RAID_ANY_SLOT;

	for (unsigned slot = 0; slot < mirror->array.header.slot_count; slot++) {
		if (mirror->members[slot].state == NVL_RAID_EMPTY)
			return slot;
		if (!mirror->disks[slot] && best == NVL_RAID_ANY_SLOT)
			best = slot;
	}
	return best;
}

static int judge_former_member(struct rd_mirror *mirror, struct applicant *applicant, unsigned slot)
{
	const struct rd_slot *stored = &mirror->array.header.slots[slot];
	const struct rd_header *own = applicant->header;
	const char *name = applicant->disk->opts.name;
	bool has_diverged =
		applicant->is_taken || (own && nvl_rd_kinship(&mirror->array.header, own) == RD_DIVERGED);

	if (applicant->admission == NVL_RAID_RETURNING && stored->flags & RD_RETIRED)
		return nvl_fail(applicant->err, ENOENT, "bdev '%s' was removed from raid bdev '%s'", name,
				rd_name(mirror));
	if (has_diverged && !(stored->flags & RD_RETIRED))
		nvl_rd_note_divergence(mirror, slot, own ? own->stamp.generation : 0);
	if (has_diverged || stored->state == RD_SEPARATE)
		return nvl_fail(
			applicant->err, EUCLEAN,
			"bdev '%s' was written separately from raid bdev '%s'; only force overwrites it",
			name, rd_name(mirror));
	applicant->slot = slot;
	applicant->is_new = !own && applicant->traits.flags & RD_VOLATILE && has_given_uuid(applicant->disk);
	return 0;
}

static int judge(struct rd_mirror *mirror, struct applicant *applicant)
{
	struct nvl_bdev *disk = applicant->disk;
	unsigned former = former_slot(mirror, applicant);
	int rc =
		nvl_rd_check_member(&mirror->array.header, disk, mirror->array.header.blocks, applicant->err);

	if (rc)
		return rc;
	if (nvl_load(mirror->is_superseded))
		return nvl_fail(applicant->err, EIO, "raid bdev '%s' has been taken over by another machine",
				rd_name(mirror));
	if (applicant->is_attached && former != applicant->slot)
		former = NVL_RAID_ANY_SLOT;
	if (is_free(mirror, former, disk) &&
	    (applicant->admission != NVL_RAID_OVERWRITE || applicant->is_taken))
		return judge_former_member(mirror, applicant, former);
	if (applicant->admission == NVL_RAID_RETURNING)
		return nvl_fail(applicant->err, ENOENT, "bdev '%s' is no member of raid bdev '%s'",
				disk->opts.name, rd_name(mirror));
	if (applicant->is_taken)
		return nvl_fail(applicant->err, EIO, "bdev '%s' has been taken over by its own machine",
				disk->opts.name);
	if (applicant->slot == NVL_RAID_ANY_SLOT)
		applicant->slot = is_free(mirror, former, disk) ? former : free_slot(mirror);
	if (!is_free(mirror, applicant->slot, disk))
		return nvl_fail(applicant->err, EXFULL,
				"raid bdev '%s' has no free slot; remove a member first", rd_name(mirror));
	applicant->is_new = true;
	return 0;
}

static void judge_at_home(struct rd_mirror *mirror, void *arg)
{
	struct applicant *applicant = arg;

	applicant->rc = judge(mirror, applicant);
	nvl_rd_run(mirror);
}

static int examine(struct rd_mirror *mirror, struct applicant *applicant)
{
	struct nvl_bdev *disk = applicant->disk;
	struct rd_header *header = malloc(sizeof(*header));
	int rc = header ? 0 : nvl_fail_no_memory(applicant->err);

	rc = rc ?: applicant->is_attached ? 0 : nvl_bdev_check_unused(disk, applicant->err);
	rc = rc ?: nvl_rd_check_idle(disk, applicant->err);
	if (!rc && mirror->data_offset)
		rc = nvl_rd_read_header(disk, mirror->array.timeout, header, &(unsigned){ 0 },
					applicant->err);
	else if (!rc)
		rc = nvl_rd_check_taken(disk, mirror->array.timeout, applicant->err);
	applicant->header = !rc && mirror->data_offset ? header : NULL;
	applicant->is_taken = rc == -EREMOTE;
	nvl_rd_note_disk(&applicant->traits, disk);
	if (!rc || rc == -EREMOTE || rc == -ENOENT || rc == -EUCLEAN || rc == -ENOTSUP) {
		nvl_rd_call(mirror, judge_at_home, applicant);
		rc = applicant->rc;
	}
	free(header);
	return rc;
}

static void probe_now(struct rd_mirror *mirror, struct applicant *applicant)
{
	struct rd_member *member = &mirror->members[applicant->slot];

	member->state = NVL_RAID_FAILED;
	member->retry_at = member->patience = 0;
	applicant->probes = member->probes;
	nvl_rd_run(mirror);
}

static void attach(struct rd_mirror *mirror, void *arg)
{
	struct applicant *applicant = arg;
	struct rd_slot *stored = &mirror->array.header.slots[applicant->slot];
	struct rd_member *member = &mirror->members[applicant->slot];

	if (applicant->is_new) {
		*stored = (struct rd_slot){ .id = applicant->traits.id, .state = RD_STALE };
		nvl_rd_unsettle(mirror);
		member->failures = 0;
		nvl_store(member->read_errors, 0);
	}
	stored->disk = applicant->traits.disk;
	stored->flags = applicant->traits.flags;
	member->reason = "it has not answered yet";
	mirror->commit.needs_header = true;
	nvl_rd_set_disk(mirror, applicant->slot, applicant->disk);
	probe_now(mirror, applicant);
}

static void await_probe(const struct rd_mirror *mirror, const struct applicant *applicant)
{
	nvl_wait_until(nvl_load(mirror->members[applicant->slot].probes) != applicant->probes,
		       mirror->array.timeout);
}

/* Afterwards `rc` is EAGAIN if the member is being probed, and 0 if the disk has to be examined. */
static void retry_attached(struct rd_mirror *mirror, void *arg)
{
	struct applicant *applicant = arg;
	struct rd_member *member = &mirror->members[applicant->slot];

	if (member->state >= NVL_RAID_REBUILDING) {
		applicant->rc =
			nvl_fail(applicant->err, EEXIST, "bdev '%s' is a member of raid bdev '%s' already",
				 applicant->disk->opts.name, rd_name(mirror));
	} else if (member->state == NVL_RAID_FAILED && applicant->admission != NVL_RAID_OVERWRITE) {
		applicant->rc = -EAGAIN;
		probe_now(mirror, applicant);
	} else if (member->state == NVL_RAID_FAILED) {
		nvl_rd_stop_probe(member);
		member->state = NVL_RAID_REFUSED;
		member->reason = "it is to be overwritten";
	}
}

static int admit(struct rd_mirror *mirror, struct applicant *applicant)
{
	struct nvl_bdev *array = &mirror->array.base, *disk = applicant->disk;
	int rc = examine(mirror, applicant);

	rc = rc ?: applicant->is_attached ? 0 : nvl_bdev_add_lower(array, disk, false, applicant->err);
	if (rc)
		return rc;
	if (applicant->is_new && mirror->data_offset)
		rc = nvl_raid_erase(disk, mirror->array.timeout, applicant->err);
	if (rc && !applicant->is_attached)
		nvl_bdev_remove_lower(array, disk);
	if (rc)
		return rc;
	if (nvl_rd_atomic_size(mirror, disk) < array->atomic_write_size) {
		nvl_store(array->atomic_write_size, nvl_rd_atomic_size(mirror, disk));
		nvl_bdev_announce(array);
	}
	applicant->traits.id = (uint32_t)nvl_rd_random();
	nvl_rd_call(mirror, attach, applicant);
	await_probe(mirror, applicant);
	/* The disk is a member now, and the mirror keeps trying to record that. */
	nvl_rd_commit(mirror, NULL);
	return 0;
}

int nvl_raid_add(struct nvl_bdev *array, struct nvl_bdev *disk, unsigned slot,
		 enum nvl_raid_admission admission, struct nvl_error *err)
{
	struct applicant applicant = { disk, admission, slot, err, nvl_rd_check_mirror(array, err) };
	struct rd_mirror *mirror = rd_mirror_of(array);
	unsigned own_slot = nvl_raid_slot_of(array, disk);

	if (!applicant.rc && own_slot != NVL_RAID_ANY_SLOT) {
		applicant.is_attached = true;
		applicant.slot = own_slot;
		nvl_rd_call(mirror, retry_attached, &applicant);
	}
	if (applicant.rc != -EAGAIN)
		return applicant.rc ?: admit(mirror, &applicant);
	await_probe(mirror, &applicant);
	return 0;
}

struct question {
	unsigned slot;
	uint64_t offset;
	bool is_given;
};

static void answer(struct rd_mirror *mirror, void *arg)
{
	struct question *question = arg;
	const struct rd_slot *stored = &mirror->array.header.slots[question->slot];
	uint64_t region = question->offset / mirror->region_size;

	question->is_given = region < NVL_MIN(stored->rebuilt, mirror->region_count) &&
			     !nvl_rd_bit_is_set(mirror->bitmap, (uint32_t)region);
}

bool nvl_raid_has_given(struct nvl_bdev *array, unsigned slot, uint64_t offset)
{
	struct question question = { slot, offset };

	nvl_rd_call(rd_mirror_of(array), answer, &question);
	return question.is_given;
}

struct leaver {
	unsigned slot;
	enum nvl_raid_removal removal;
	struct nvl_error *err;
	int rc;
	struct nvl_bdev *disk;
};

static int check_removal(const struct rd_mirror *mirror, const struct leaver *leaver)
{
	if (leaver->slot >= mirror->array.header.slot_count)
		return nvl_fail(leaver->err, EINVAL, "raid bdev '%s' has no slot %u", rd_name(mirror),
				leaver->slot);

	unsigned own = rd_bit(leaver->slot), others = mirror->current & ~own;
	unsigned unavailable = rd_view_of(mirror).unavailable;

	if (mirror->current & own && (!others || (!(others & ~unavailable) && !(own & unavailable) &&
						  leaver->removal != NVL_RAID_LOST)))
		return nvl_fail(
			leaver->err, EBUSY,
			"bdev '%s' is the last working member of raid bdev '%s' that has all its data",
			mirror->disks[leaver->slot]->opts.name, rd_name(mirror));
	return 0;
}

static void take_out(struct rd_mirror *mirror, void *arg)
{
	struct leaver *leaver = arg;

	nvl_rd_take_events(mirror);
	leaver->rc = check_removal(mirror, leaver);
	if (leaver->rc)
		return;

	struct rd_member *member = &mirror->members[leaver->slot];
	struct rd_slot *stored = &mirror->array.header.slots[leaver->slot];

	leaver->disk = mirror->disks[leaver->slot];
	uint64_t failures = member->failures;

	nvl_rd_drop(mirror, rd_bit(leaver->slot), "it is removed");
	if (leaver->removal != NVL_RAID_LOST)
		member->failures = failures;
	nvl_rd_stop_probe(member);
	if (leaver->removal == NVL_RAID_FORGOTTEN)
		*stored = (struct rd_slot){ 0 };
	else if (leaver->removal == NVL_RAID_RETIRED && stored->state != RD_EMPTY)
		stored->flags |= RD_RETIRED;
	member->state = stored->state == RD_EMPTY ? NVL_RAID_EMPTY : NVL_RAID_MISSING;
	if (leaver->removal != NVL_RAID_LOST)
		nvl_rd_unsettle(mirror);
	nvl_rd_run(mirror);
}

static void abandon_legs(struct nvl_reactor *reactor, void *mirror)
{
	nvl_rd_abandon_legs(rd_channel_of(mirror, reactor));
}

static void forget_disk(struct rd_mirror *mirror, void *leaver)
{
	nvl_rd_set_disk(mirror, ((struct leaver *)leaver)->slot, NULL);
}

int nvl_raid_remove(struct nvl_bdev *array, unsigned slot, enum nvl_raid_removal removal,
		    struct nvl_error *err)
{
	struct leaver leaver = { slot, removal, err, nvl_rd_check_mirror(array, err) };
	struct rd_mirror *mirror = rd_mirror_of(array);

	if (!leaver.rc)
		nvl_rd_call(mirror, take_out, &leaver);
	if (leaver.rc)
		return leaver.rc;
	if (leaver.disk) {
		nvl_reactors_call(array->reactors, abandon_legs, mirror);
		nvl_rd_call(mirror, forget_disk, &leaver);
		nvl_bdev_remove_lower(array, leaver.disk);
	}
	return nvl_rd_commit(mirror, err);
}
