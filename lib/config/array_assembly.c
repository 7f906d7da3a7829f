/* An array is made anew only if nothing says that it exists. Where its metadata has been lost, or contradicts
 * itself, it waits until the admin names the member that has the data. */
#include "config/array_assembly.h"

#include "bdev/blank.h"
#include "config/stores.h"
#include "util/log.h"

#define CHOOSE "; bdev_raid_assemble --force names the member whose data counts"
/* What opening returns if the disks belong to no such array. */
#define NO_SUCH_ARRAY 1

#define wait_because(assembly, ...) ((assembly)->must_wait = true, nvl_fail(__VA_ARGS__))
/* NOLINTBEGIN(bugprone-macro-parentheses): `i` is declared */
#define for_each_disk(i, assembly)                                                                           \
	for (unsigned i = 0; i < (assembly)->params->count; i++)                                             \
		if ((assembly)->disks[i])
/* NOLINTEND(bugprone-macro-parentheses) */

bool nvl_array_has_label(const struct nvl_array_params *params, const struct nvl_raid_label *label)
{
	bool is_known_by_uuid = !nvl_uuid_is_null(&params->disk.uuid);

	if (is_known_by_uuid && !nvl_uuid_equal(&params->disk.uuid, &label->uuid))
		return false;
	if (!is_known_by_uuid && params->superblock && strcmp(params->disk.name, label->name) != 0)
		return false;
	return label->level == nvl_array_level(params) && label->slot_count == params->count &&
	       label->strip_size == (uint64_t)params->strip_size_kb * KIB &&
	       label->has_superblock == params->superblock;
}

int nvl_array_check_disk_blank(const struct nvl_record_folders *folders, struct nvl_bdev *disk,
			       struct nvl_error *err)
{
	struct nvl_member_note note;
	char uuid[NVL_UUID_TEXT_SIZE];

	if (nvl_member_note_read(folders, disk, &note) && !note.has_superblock && !note.is_released &&
	    !note.is_forked)
		return nvl_fail(err, EEXIST,
				"bdev '%s' is a member of another array, which has the UUID %s and no "
				"superblock; nothing was written, and force takes the disk",
				disk->opts.name, nvl_uuid_format(&note.array, uuid));
	return nvl_disk_check_blank(disk, NULL, err);
}

/* Whether a restart loses the array's data. */
static bool is_volatile(const struct nvl_assembly *assembly)
{
	bool any = false, all = !assembly->missing;

	for_each_disk(i, assembly) {
		any |= nvl_disk_forgets(assembly->disks[i]);
		all &= nvl_disk_forgets(assembly->disks[i]);
	}
	return nvl_array_is_mirror(assembly->params) ? all : any;
}

/* Data without a signature may still be a mirror's, whose metadata is gone or is SPDK's. Then the first
 * member may be the stale one, however alike the members look. So only blank disks get its data. */
static int check_not_mirrored(struct nvl_assembly *assembly, struct nvl_bdev *const *disks,
			      struct nvl_error *err)
{
	for (unsigned i = 0; i < assembly->params->count; i++) {
		bool is_blank = true;
		int rc = !disks[i] || nvl_disk_forgets(disks[i])
				 ? 0
				 : nvl_bdev_seems_blank(disks[i], NVL_EXAMINE_TIMEOUT, &is_blank, err);

		if (rc)
			return rc;
		if (i && !is_blank)
			return nvl_fail(
				err, EEXIST,
				"bdev '%s' holds data, which may be a mirror's whose side file is lost, and "
				"nothing says which member is current; nothing was written, and force "
				"copies '%s', the first, over it",
				disks[i]->opts.name, disks[0]->opts.name);
		assembly->opts.copies_first |= !is_blank;
	}
	return 0;
}

static int check_blank(struct nvl_assembly *assembly, struct nvl_bdev *const *disks, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;

	for (unsigned i = 0; i < params->count; i++) {
		int rc = disks[i] ? nvl_array_check_disk_blank(&assembly->folders, disks[i], err) : 0;

		if (rc == -EEXIST && !params->superblock) {
			struct nvl_error cause = *err;

			nvl_error_set(err, EEXIST, "%.800s. Without a superblock, force keeps the data of %s",
				      cause.message,
				      nvl_array_is_mirror(params) ? "the first member" : "an earlier array");
		}
		if (rc)
			return rc;
	}
	return nvl_array_is_mirror(params) && !params->superblock ? check_not_mirrored(assembly, disks, err)
								  : 0;
}

static int write_note(const struct nvl_assembly *assembly, const struct nvl_bdev *disk,
		      const struct nvl_uuid *uuid, unsigned slot, struct nvl_error *err)
{
	struct nvl_member_note note = { assembly->opened.side_id, *uuid, slot, assembly->params->superblock };

	return nvl_member_note_write(&assembly->folders, disk, &note, err);
}

static int write_notes(const struct nvl_assembly *assembly, struct nvl_error *err)
{
	struct nvl_raid_info info;
	int rc = 0;

	nvl_raid_get_info(assembly->opened.bdev, &info);
	for_each_disk(i, assembly) {
		unsigned slot = nvl_raid_slot_of(assembly->opened.bdev, assembly->disks[i]);

		if (!rc && slot != NVL_RAID_ANY_SLOT)
			rc = write_note(assembly, assembly->disks[i], &info.label.uuid, slot, err);
	}
	return rc;
}

static void close_side(struct nvl_assembly *assembly)
{
	nvl_side_close(assembly->opened.side);
	assembly->opened.side = NULL;
}

/* Only a mirror without a superblock cannot do without the file. */
static int make_side(struct nvl_assembly *assembly, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;
	struct nvl_target_array *opened = &assembly->opened;

	close_side(assembly);
	opened->side_id = (struct nvl_side_id){ 0 };
	if (is_volatile(assembly) || (params->superblock && !nvl_array_is_mirror(params)))
		return 0;

	int rc =
		nvl_side_create(&assembly->folders, &opened->side_id, assembly->reactors, &opened->side, err);

	if (!rc)
		return 0;
	opened->side_id = (struct nvl_side_id){ 0 };
	if (nvl_array_is_mirror(params) && !params->superblock) {
		nvl_error_prefix(err, "a mirror without a superblock needs a side file, so give it a "
				      "superblock, or the daemon a state file or a STATE_DIRECTORY: ");
		return rc;
	}
	nvl_warn_limited("array '%s' has no side file, so a later start may need force: %s",
			 params->disk.name, err->message);
	return 0;
}

/* A mirror keeps the data of the first disk. */
static void order_disks(const struct nvl_assembly *assembly, struct nvl_bdev **disks)
{
	unsigned first = assembly->params->count;

	memcpy(disks, assembly->disks, sizeof(assembly->disks));
	for_each_disk(i, assembly)
		if (first == assembly->params->count || disks[i] == assembly->params->winner)
			first = i;
	if (!nvl_array_is_mirror(assembly->params))
		return;
	disks[0] = assembly->disks[first];
	disks[first] = assembly->disks[0];
}

static int create(struct nvl_assembly *assembly, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;
	struct nvl_target_array *opened = &assembly->opened;
	struct nvl_bdev *disks[NVL_RAID_MEMBERS_MAX];

	if (assembly->missing && !params->winner) /* that one may have the data */
		return wait_because(assembly, err, ENOLINK, "it needs bdev '%s'", assembly->missing);
	order_disks(assembly, disks);
	assembly->opts.copies_first = !params->superblock && (params->force || params->winner);

	int rc = params->force || params->winner ? 0 : check_blank(assembly, disks, err);

	rc = rc ?: make_side(assembly, err);
	if (rc)
		return rc;
	assembly->opts.side = opened->side;
	rc = nvl_raid_create(&assembly->opts, disks, params->count, &opened->bdev, err);
	if (!rc && opened->side)
		rc = write_notes(assembly, err) ?: nvl_side_commit(&assembly->folders, &opened->side_id, err);
	else if (!rc && params->superblock) /* they only keep the disks below from being examined */
		write_notes(assembly, NULL);
	else if (!rc)
		for_each_disk(i, assembly)
			nvl_member_note_remove(&assembly->folders, assembly->disks[i]);
	if (rc && opened->bdev) /* its side file stays uncommitted, so that the notes do not count */
		nvl_bdev_destroy(opened->bdev);
	else if (rc && opened->side)
		nvl_side_remove(&assembly->folders, &opened->side_id);
	return rc;
}

static int assemble(struct nvl_assembly *assembly, struct nvl_bdev *const *disks, struct nvl_error *err)
{
	struct nvl_error ignored;

	assembly->opts.side = assembly->opened.side;
	assembly->opts.winner = assembly->params->winner;
	assembly->opts.force = assembly->params->winner;

	int rc = nvl_raid_assemble(&assembly->opts, disks, assembly->params->count, &assembly->opened.bdev,
				   err);

	if (!rc)
		write_notes(assembly, &ignored);
	assembly->must_wait = true;
	return rc;
}

static bool has_member_note(const struct nvl_assembly *assembly, unsigned i)
{
	return assembly->has_note[i] && assembly->notes[i].slot != NVL_SLOT_BELOW &&
	       assembly->notes[i].has_superblock == assembly->params->superblock;
}

/* Opens the side file that `opened.side_id` names. Without `label`, the file may be empty. */
static int open_side(struct nvl_assembly *assembly, struct nvl_raid_label *label, struct nvl_error *err)
{
	struct nvl_target_array *opened = &assembly->opened;
	struct nvl_raid_label ignored;
	char path[NVL_RECORD_PATH_SIZE];

	nvl_side_locate(&assembly->folders, &opened->side_id);

	int rc = nvl_side_open(&assembly->folders, &opened->side_id, assembly->reactors, &opened->side, err);

	if (rc)
		return rc;
	rc = nvl_raid_probe(opened->side, NVL_EXAMINE_TIMEOUT, label ?: &ignored, err);
	if (rc == -ENOENT && !label)
		return 0;
	if (rc == -ENOENT || rc == -EUCLEAN)
		return nvl_fail(err, EUCLEAN, "its side file %s is damaged",
				nvl_side_path(&assembly->folders, &opened->side_id, path));
	return rc;
}

/* A witness that is missing or damaged is replaced by an empty one, which vouches for nobody. That is noted
 * at once, so that an array which must wait does not make another at each attempt. */
static int open_witness(struct nvl_assembly *assembly, struct nvl_bdev *const *disks, struct nvl_error *err)
{
	struct nvl_target_array *opened = &assembly->opened;

	opened->side_id.name = assembly->params->side;
	for_each_disk(i, assembly)
		if (disks[i] && has_member_note(assembly, i) &&
		    nvl_uuid_equal(&assembly->notes[i].array, &assembly->opts.uuid))
			opened->side_id = assembly->notes[i].side;

	int rc = nvl_uuid_is_null(&opened->side_id.name) ? -ENOENT : open_side(assembly, NULL, err);

	if (rc != -ENOENT && rc != -EUCLEAN)
		return rc;
	rc = make_side(assembly, err);
	if (rc || !opened->side)
		return rc;
	rc = nvl_side_commit(&assembly->folders, &opened->side_id, err);
	for_each_disk(i, assembly)
		if (!rc && disks[i])
			rc = write_note(assembly, disks[i], &assembly->opts.uuid, i, err);
	return rc;
}

static int open_by_superblocks(struct nvl_assembly *assembly, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;
	struct nvl_bdev *disks[NVL_RAID_MEMBERS_MAX] = { 0 };
	const struct nvl_bdev *first = NULL;
	struct nvl_raid_label label;
	int failure = 0;

	for_each_disk(i, assembly) {
		struct nvl_bdev *disk = assembly->disks[i];
		int rc = nvl_raid_probe(disk, NVL_EXAMINE_TIMEOUT, &label, failure ? NULL : err);

		failure = failure ?: rc == -ENOENT ? 0 : rc;
		if (rc == -EREMOTE) /* the engine must learn that another machine has taken it over */
			disks[i] = disk;
		if (rc || !nvl_array_has_label(params, &label))
			continue;
		if (first && !nvl_uuid_equal(&label.uuid, &assembly->opts.uuid))
			return nvl_fail(err, EEXIST,
					"bdev '%s' and bdev '%s' belong to two arrays of this name; give the "
					"uuid of the one that is meant",
					first->opts.name, disk->opts.name);
		first = first ?: disk;
		disks[i] = disk;
		assembly->opts.uuid = label.uuid;
	}
	if (!first && failure && failure != -EUCLEAN &&
	    failure != -ENOTSUP) /* not even force writes blindly */
		return failure;
	if (!first && (!params->was_assembled || is_volatile(assembly)))
		return NO_SUCH_ARRAY;
	assembly->must_wait = true;
	if (!first)
		return failure
			       ?: nvl_fail(err, ENODEV,
					   "none of the members that are there has its superblock");

	int rc = nvl_array_is_mirror(params) ? open_witness(assembly, disks, err) : 0;

	return rc ?: assemble(assembly, disks, err);
}

static bool leads_to_side(const struct nvl_assembly *assembly, unsigned i)
{
	return has_member_note(assembly, i) &&
	       nvl_uuid_equal(&assembly->notes[i].side.name, &assembly->opened.side_id.name);
}

/* Chooses the side file by the state file, or else by the members' notes. Returns false if the array is new.
 * One that has been deleted counts only if the call names no other disks. */
static bool choose_side(struct nvl_assembly *assembly, bool *is_released)
{
	const struct nvl_member_note *best = NULL;

	assembly->opened.side_id.name = assembly->params->side;
	if (assembly->params->was_assembled)
		return true;
	for_each_disk(i, assembly)
		if (has_member_note(assembly, i) && (!best || best->is_released))
			best = &assembly->notes[i];
	if (!best)
		return false;
	assembly->opened.side_id = best->side;
	*is_released = best->is_released;
	for_each_disk(i, assembly)
		if (*is_released && !nvl_disk_forgets(assembly->disks[i]) && !leads_to_side(assembly, i))
			return false;
	return true;
}

/* Puts each disk whose note proves it a member into its slot. Fails if one has a history of its own. */
static int sort_by_notes(struct nvl_assembly *assembly, struct nvl_bdev **disks, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;
	bool has_winner = false;

	for_each_disk(i, assembly) {
		const struct nvl_member_note *note = &assembly->notes[i];
		bool is_ours = leads_to_side(assembly, i);
		bool has_left =
			is_ours ? note->is_forked : has_member_note(assembly, i) && !note->is_released;

		if (has_left && nvl_array_is_mirror(params))
			return nvl_fail(
				err, EUCLEAN,
				"its members were written separately: bdev '%s' has been used %s" CHOOSE,
				assembly->disks[i]->opts.name,
				is_ours ? "outside the array" : "in another array");
		if (is_ours && note->slot < params->count && (!disks[note->slot] || !note->is_released))
			disks[note->slot] = assembly->disks[i];
		has_winner |= is_ours && assembly->disks[i] == params->winner;
	}
	for_each_disk(i, assembly)
		if (!disks[i] && nvl_disk_forgets(assembly->disks[i]))
			disks[i] = assembly->disks[i];
	return params->winner && !has_winner ? nvl_fail(err, EUCLEAN, "the chosen disk is no member") : 0;
}

/* A member that is blank beside one with data may have been erased, which the side file cannot know. So the
 * mirror starts without it, and it joins as one that comes late. Returns one that was left out, or NULL. */
static const struct nvl_bdev *leave_out_blank(const struct nvl_assembly *assembly, struct nvl_bdev **disks)
{
	const struct nvl_array_params *params = assembly->params;
	bool is_blank[NVL_RAID_MIRRORS_MAX] = { false }, has_data = false;
	const struct nvl_bdev *left_out = NULL;
	struct nvl_error ignored;

	if (!nvl_array_is_mirror(params) || assembly->opts.ram_has_survived)
		return NULL;
	for (unsigned i = 0; i < params->count; i++)
		if (disks[i] && !nvl_disk_forgets(disks[i]) &&
		    !nvl_bdev_seems_blank(disks[i], NVL_EXAMINE_TIMEOUT, &is_blank[i], &ignored))
			has_data |= !is_blank[i];
	for (unsigned i = 0; has_data && i < params->count; i++) {
		if (is_blank[i] && disks[i] != params->winner) {
			left_out = disks[i];
			disks[i] = NULL;
		}
	}
	return left_out;
}

static int assemble_by_notes(struct nvl_assembly *assembly, struct nvl_error *err)
{
	struct nvl_bdev *disks[NVL_RAID_MEMBERS_MAX] = { 0 };
	int rc = sort_by_notes(assembly, disks, err);

	if (rc)
		return rc;

	const struct nvl_bdev *left_out = leave_out_blank(assembly, disks);

	rc = assemble(assembly, disks, err);
	if (rc == -ENODEV && left_out)
		nvl_error_prefix(err, "bdev '%s' seems to have been erased, and counts as missing: ",
				 left_out->opts.name);
	return rc;
}

/* Returns EUCLEAN if only the admin can say where the data is. */
static int open_by_side_file(struct nvl_assembly *assembly, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;
	struct nvl_raid_label label;
	bool is_released = false;

	if (is_volatile(assembly) || !choose_side(assembly, &is_released))
		return NO_SUCH_ARRAY;

	int rc = open_side(assembly, &label, err);

	if (is_released && (rc == -ENOENT || rc == -EUCLEAN || rc == -EBUSY))
		return NO_SUCH_ARRAY;
	if (!rc && !params->was_assembled && !nvl_array_has_label(params, &label))
		return NO_SUCH_ARRAY;
	assembly->must_wait = true;
	if (rc == -ENOENT || rc == -EUCLEAN) {
		struct nvl_error cause = *err;

		return nvl_fail(err, EUCLEAN, "%.800s. Put the file back" CHOOSE, cause.message);
	}
	if (rc)
		return rc;
	assembly->opts.uuid = label.uuid;
	rc = assemble_by_notes(assembly, err);

	/* The side file may describe other disks, such as the files that a stripe's members are copies of. */
	bool is_of_no_use = rc == -ENOENT || (rc == -ENODEV && !nvl_array_is_mirror(params));

	return is_of_no_use && params->winner ? -EUCLEAN : rc;
}

/* Hosts know the array by its UUID, which the notes have kept. */
static int create_by_force(struct nvl_assembly *assembly, struct nvl_error *err)
{
	struct nvl_side_id old = assembly->opened.side_id;

	for_each_disk(i, assembly)
		if (nvl_uuid_is_null(&assembly->opts.uuid) && has_member_note(assembly, i))
			assembly->opts.uuid = assembly->notes[i].array;

	int rc = create(assembly, err);

	if (!rc)
		nvl_side_remove(&assembly->folders, &old);
	return rc;
}

static int open_existing(struct nvl_assembly *assembly, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;

	if (!nvl_saved_has(assembly->opts.saved, "header"))
		return params->superblock ? open_by_superblocks(assembly, err)
					  : open_by_side_file(assembly, err);
	assembly->must_wait = true;
	return nvl_raid_take_over(&assembly->opts, assembly->disks, params->count, &assembly->opened.bdev,
				  err);
}

int nvl_assembly_run(struct nvl_assembly *assembly, struct nvl_error *err)
{
	const struct nvl_array_params *params = assembly->params;

	for_each_disk(i, assembly)
		assembly->has_note[i] =
			nvl_member_note_read(&assembly->folders, assembly->disks[i], &assembly->notes[i]);

	int rc = open_existing(assembly, err);

	if (rc == NO_SUCH_ARRAY)
		rc = create(assembly, err);
	else if (rc == -EUCLEAN && params->winner && !params->superblock)
		rc = create_by_force(assembly, err);
	if (rc)
		close_side(assembly);
	else
		assembly->opened.bdev->is_volatile = is_volatile(assembly);
	return rc;
}
