/* Disks that join and leave an open mirror.
 *
 * A member that comes after its mirror has opened gets an object of its own, which waits, with the cause,
 * until the disk has joined, and is then freed. */
#include "config/arrays.h"

#include "bdev/blank.h"
#include "config/examine.h"
#include "config/retry.h"
#include "config/stores.h"
#include "util/log.h"
#include "util/text.h"

struct joining_params {
	char disk[NVL_BDEV_NAME_SIZE];
	bool is_refused; /* for a cause that does not pass */
};

/* What a disk that has not been a member may hold. */
enum tolerance {
	ONLY_ZEROS,   /* no call has named it, and its name may have come to lead to somebody else's disk */
	NO_SIGNATURE, /* the admin has added it */
	ANYTHING,     /* by force */
};

struct admission {
	struct nvl_record_folders folders;
	struct nvl_target_array *array;
	struct nvl_bdev *disk;
	unsigned slot; /* for a disk that has not had one */
	enum tolerance tolerance;
};

static struct nvl_raid_member_info member_of(const struct nvl_bdev *mirror, unsigned slot)
{
	struct nvl_raid_member_info member;

	nvl_raid_get_member(mirror, slot, &member);
	return member;
}

/* The slot that remembers a disk of this UUID. */
static unsigned old_slot_of(const struct admission *admission, const struct nvl_raid_label *label)
{
	for (unsigned slot = 0; slot < label->slot_count; slot++) {
		struct nvl_raid_member_info member = member_of(admission->array->bdev, slot);

		if (member.state != NVL_RAID_EMPTY && nvl_uuid_equal(&member.uuid, &admission->disk->uuid))
			return slot;
	}
	return NVL_RAID_ANY_SLOT;
}

/* Whether the disk holds this mirror's data, however old. */
static bool was_member(const struct admission *admission, const struct nvl_raid_label *own, bool *is_forked)
{
	struct nvl_member_note note;
	struct nvl_raid_label label;
	struct nvl_error ignored;

	if (own->has_superblock) {
		int rc = nvl_raid_probe(admission->disk, NVL_EXAMINE_TIMEOUT, &label, &ignored);

		/* The engine must learn it if another machine has taken the disk over. */
		return rc ? rc == -EREMOTE : nvl_uuid_equal(&label.uuid, &own->uuid);
	}
	if (nvl_disk_forgets(admission->disk))
		return old_slot_of(admission, own) != NVL_RAID_ANY_SLOT;
	if (!nvl_member_note_read(&admission->folders, admission->disk, &note) ||
	    !nvl_uuid_equal(&note.array, &own->uuid))
		return false;
	*is_forked = note.is_forked || !nvl_uuid_equal(&note.side.name, &admission->array->side_id.name);
	return !*is_forked;
}

/* A mirror of RAM disks has no side file. The note of a disk that joins it leads nowhere, so that the next
 * start asks the admin, and does not take the disk for a blank one. */
static int write_note(const struct admission *admission, const struct nvl_raid_label *own, unsigned slot,
		      struct nvl_error *err)
{
	struct nvl_member_note note = { admission->array->side_id, own->uuid, slot, own->has_superblock };
	int rc = nvl_member_note_write(&admission->folders, admission->disk, &note, err);

	return own->has_superblock ? 0 : rc;
}

static int check_stranger(const struct admission *admission, struct nvl_error *err)
{
	struct nvl_bdev *disk = admission->disk;
	bool is_blank = true;
	int rc = admission->tolerance == ANYTHING
			 ? 0
			 : nvl_array_check_disk_blank(&admission->folders, disk, err);

	if (!rc && admission->tolerance == ONLY_ZEROS && !nvl_disk_forgets(disk))
		rc = nvl_bdev_seems_blank(disk, NVL_EXAMINE_TIMEOUT, &is_blank, err);
	if (rc || is_blank)
		return rc;
	return nvl_fail(
		err, EEXIST,
		"bdev '%s' is not blank; nothing was written, and bdev_raid_add_base_bdev overwrites it",
		disk->opts.name);
}

/* The engine knows a member by its UUID, which another file under the same name may have too. The note comes
 * before the first write, since a disk that is half rebuilt no longer looks blank. */
static int admit_stranger(const struct admission *admission, const struct nvl_raid_label *own,
			  struct nvl_error *err)
{
	struct nvl_bdev *mirror = admission->array->bdev;
	unsigned old_slot = old_slot_of(admission, own);
	struct nvl_member_note before;
	bool had_note = nvl_member_note_read(&admission->folders, admission->disk, &before);
	int rc = check_stranger(admission, err);

	if (!rc && old_slot != NVL_RAID_ANY_SLOT)
		rc = nvl_raid_remove(mirror, old_slot, NVL_RAID_FORGOTTEN, err);
	if (rc)
		return rc;
	rc = write_note(admission, own, admission->slot, err)
		     ?: nvl_raid_add(mirror, admission->disk, admission->slot, NVL_RAID_OVERWRITE, err);
	if (rc && had_note) /* its own array may still need it */
		nvl_member_note_write(&admission->folders, admission->disk, &before, NULL);
	else if (rc)
		nvl_member_note_remove(&admission->folders, admission->disk);
	return rc;
}

struct former_slot {
	struct nvl_bdev *mirror;
	unsigned slot;
};

static bool was_given(uint64_t offset, const void *arg)
{
	const struct former_slot *former = arg;

	return nvl_raid_has_given(former->mirror, former->slot, offset);
}

/* Without a superblock, a member that has been erased is still known as that member. So is a new device in
 * the place of one that has no identifier. Such a disk is blank, although it was given data. */
static int check_erased(const struct admission *admission, const struct nvl_raid_label *own, bool *is_erased,
			struct nvl_error *err)
{
	struct former_slot former = { admission->array->bdev, old_slot_of(admission, own) };
	bool is_blank = false, should_be_blank = true;

	if (own->has_superblock || former.slot == NVL_RAID_ANY_SLOT || nvl_disk_forgets(admission->disk))
		return 0;

	int rc = nvl_bdev_seems_blank(admission->disk, NVL_EXAMINE_TIMEOUT, &is_blank, err);

	for (unsigned slot = 0; is_blank && slot < own->slot_count; slot++) {
		struct nvl_raid_member_info member = member_of(former.mirror, slot);

		if (member.state != NVL_RAID_CURRENT)
			continue;
		rc = nvl_bdev_seems_blank_where(member.disk, was_given, &former, NVL_EXAMINE_TIMEOUT,
						&should_be_blank, err);
		if (!rc)
			break;
	}
	*is_erased = !rc && !should_be_blank;
	if (*is_erased)
		nvl_warn("bdev '%s' has been erased, so array '%s' rebuilds all of it",
			 admission->disk->opts.name, own->name);
	return rc;
}

static int admit_former_member(const struct admission *admission, const struct nvl_raid_label *own,
			       struct nvl_error *err)
{
	bool overwrites = admission->tolerance == ANYTHING;
	int rc = overwrites ? 0 : check_erased(admission, own, &overwrites, err);

	if (rc == -EREMOTE) /* the engine must learn it if another machine has taken the disk over */
		rc = 0;
	return rc
		       ?: nvl_raid_add(admission->array->bdev, admission->disk, admission->slot,
				       overwrites ? NVL_RAID_OVERWRITE : NVL_RAID_NEW, err);
}

static int admit(const struct admission *admission, struct nvl_error *err)
{
	struct nvl_bdev *mirror = admission->array->bdev, *disk = admission->disk;
	struct nvl_raid_info info;
	bool is_forked = false;
	int rc;

	nvl_raid_get_info(mirror, &info);
	if (was_member(admission, &info.label, &is_forked))
		rc = admit_former_member(admission, &info.label, err);
	else if (is_forked && admission->tolerance != ANYTHING)
		rc = nvl_fail(err, EUCLEAN,
			      "bdev '%s' was written separately from the array; bdev_raid_add_base_bdev "
			      "--force overwrites it",
			      disk->opts.name);
	else
		rc = admit_stranger(admission, &info.label, err);
	if (!rc && write_note(admission, &info.label, nvl_raid_slot_of(mirror, disk), err))
		nvl_warn("%s", err->message);
	return rc;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as disks are stacked */
static bool is_built_on(const struct nvl_object *object, const struct nvl_object *array, unsigned depth)
{
	for (const struct nvl_link *link = object && depth ? object->links : NULL; link; link = link->next)
		if (link->to->object == array || is_built_on(link->to->object, array, depth - 1))
			return true;
	return false;
}

/* Afterwards the disk's name is in the slot that the engine has chosen. */
static int join(struct nvl_change *change, struct nvl_object *array, struct nvl_object *disk, unsigned slot,
		enum tolerance tolerance)
{
	struct nvl_array_params *params = array->params;
	struct admission admission = {
		.array = array->live, .disk = nvl_disk_bdev(disk), .slot = slot, .tolerance = tolerance
	};

	if (is_built_on(disk, array, 2 * NVL_BDEV_HEIGHT_MAX))
		return nvl_refuse(change, "base_bdev", EINVAL, "bdev '%s' is built on the array itself",
				  disk->name->text);
	nvl_check_height(change, "base_bdev", disk);
	if (change->rc)
		return change->rc;
	nvl_config_record_folders(array->config, &admission.folders);
	nvl_disk_hold(disk, true);
	nvl_array_run(change, array, admit(&admission, &change->next));
	nvl_disk_hold(disk, false);
	if (change->rc)
		return change->rc;

	unsigned taken = nvl_raid_slot_of(admission.array->bdev, admission.disk);

	NVL_TEXT_COPY(params->members[slot], disk->name->text);
	if (taken != NVL_RAID_ANY_SLOT)
		nvl_array_swap_slots(params, slot, taken);
	if (!nvl_disk_forgets(admission.disk)) {
		nvl_store(admission.array->bdev->is_volatile, false);
		params->was_assembled = true;
	}
	nvl_array_note_members(array);
	return 0;
}

static struct nvl_id key_of(const void *params)
{
	return nvl_id_of(NVL_MEMBER, "%s", ((const struct joining_params *)params)->disk);
}

static void needs(struct nvl_change *change, struct nvl_object *object)
{
	nvl_link(change, object, NVL_PART_OF, "base_bdev", nvl_id_of(NVL_DISK, "%s", object->name->text));
}

static int try_joining(struct nvl_change *change, struct nvl_object *object)
{
	struct joining_params *params = object->params;
	struct nvl_object *disk = nvl_object_needed(object, NVL_DISK),
			  *array = nvl_array_of_member(disk->name);
	struct nvl_bdev *bdev = nvl_disk_bdev(disk), *mirror = array ? nvl_disk_bdev(array) : NULL;
	const struct nvl_error *last = object->error;

	if (!bdev || !mirror || array->state != NVL_OBJECT_LIVE ||
	    nvl_raid_slot_of(mirror, bdev) != NVL_RAID_ANY_SLOT)
		return NVL_NOTHING_FOUND;
	if (last &&
	    (params->is_refused || array->is_busy || (nvl_bdev_in_flight(bdev) && last->code == ETIMEDOUT)))
		return nvl_fail(change->err, last->code, "%s", last->message);
	if (array->is_busy)
		return nvl_fail(change->err, EBUSY, "array '%s' is busy", array->name->text);

	int rc = join(change, array, disk, nvl_array_slot_named(array->params, params->disk), ONLY_ZEROS);

	params->is_refused = rc == -EEXIST || rc == -EUCLEAN || rc == -ENOTSUP || rc == -EINVAL;
	if (rc)
		nvl_error_prefix(change->err, "it cannot join array '%s': ", array->name->text);
	return rc ?: NVL_NOTHING_FOUND;
}

static const struct nvl_kind joining_kind = {
	.family = NVL_MEMBER,
	.size = sizeof(struct joining_params),
	.may_wait = true,
	.is_found = true,
	.key = key_of,
	.needs = needs,
	.create = try_joining,
	.remove = nvl_found_object_leave,
};

void nvl_array_gather(struct nvl_object *array)
{
	const struct nvl_array_params *params = array->params;
	const struct nvl_bdev *mirror = nvl_disk_bdev(array);

	for (unsigned slot = 0; mirror && slot < params->count; slot++) {
		const struct nvl_object *disk = nvl_array_member(array, slot);
		struct joining_params joining = { 0 };

		NVL_TEXT_COPY(joining.disk, params->members[slot]);

		struct nvl_id id = key_of(&joining);

		if (!disk || nvl_raid_slot_of(mirror, nvl_disk_bdev(disk)) != NVL_RAID_ANY_SLOT ||
		    nvl_config_find(array->config, &id))
			continue;

		struct nvl_object *object =
			nvl_found_object_list(array->config, &joining_kind, &joining, NULL);

		if (object)
			nvl_retry_soon(object);
	}
}

void nvl_array_offer_member(struct nvl_object *disk)
{
	struct nvl_object *array = nvl_array_of_member(disk->name);

	if (array && array->state == NVL_OBJECT_LIVE)
		nvl_array_gather(array);
}

void nvl_member_stop_joining(struct nvl_config *config, const char *disk_name)
{
	struct nvl_id id = nvl_id_of(NVL_MEMBER, "%s", disk_name);
	struct nvl_object *object = nvl_config_find(config, &id);

	if (object && !object->is_busy)
		nvl_object_free(object);
}

/* Returns NVL_RAID_ANY_SLOT unless the array is open and has the disk. */
static unsigned attached_slot(const struct nvl_object *array, const struct nvl_object *disk)
{
	const struct nvl_bdev *bdev = disk ? nvl_disk_bdev(disk) : NULL, *open = nvl_disk_bdev(array);

	return bdev && open ? nvl_raid_slot_of(open, bdev) : NVL_RAID_ANY_SLOT;
}

int nvl_array_check_can_spare(struct nvl_change *change, const struct nvl_link *link)
{
	const struct nvl_object *array = link->from;
	unsigned slot = attached_slot(array, link->to->object);
	struct nvl_raid_info info;

	if (array->is_busy)
		return nvl_refuse_busy(change, array);
	if (slot == NVL_RAID_ANY_SLOT)
		return 0;
	nvl_raid_get_info(nvl_disk_bdev(array), &info);
	if (info.label.level == NVL_RAID1 &&
	    (info.current > 1 || member_of(nvl_disk_bdev(array), slot).state != NVL_RAID_CURRENT))
		return 0;
	return nvl_refuse(
		change, NULL, EBUSY,
		"bdev '%s' is used by %s, which has no other copy of its data; delete that array first",
		link->to->text, array->name->text);
}

bool nvl_array_outlasts_plan(const struct nvl_object *array)
{
	const struct nvl_array_params *params = array->params;
	const struct nvl_bdev *mirror = nvl_array_is_mirror(params) ? nvl_disk_bdev(array) : NULL;

	for (unsigned slot = 0; mirror && slot < params->count; slot++) {
		const struct nvl_object *disk = nvl_array_member(array, slot);

		if (disk && disk->fate == NVL_UNCHANGED && member_of(mirror, slot).state == NVL_RAID_CURRENT)
			return true;
	}
	return false;
}

int nvl_array_release(struct nvl_object *array, const struct nvl_object *disk, struct nvl_error *err)
{
	unsigned slot = attached_slot(array, disk);

	if (slot == NVL_RAID_ANY_SLOT)
		return 0;
	if (array->is_busy)
		return nvl_fail(err, ETIMEDOUT, "array '%s' is busy", array->name->text);

	struct nvl_bdev *mirror = nvl_disk_bdev(array);
	int rc = nvl_unlocked(array->config->target, nvl_raid_remove(mirror, slot, NVL_RAID_LOST, err));

	if (attached_slot(array, disk) == NVL_RAID_ANY_SLOT)
		return 0;
	nvl_array_gather(array); /* another disk of the same controller may have been released in vain */
	return rc == -ETIMEDOUT ? rc : -EBUSY;
}

void nvl_array_let_go(const struct nvl_array_params *params, struct nvl_object *disk)
{
	struct nvl_target *target = disk->config->target;
	struct nvl_record_folders folders;
	struct nvl_member_note note;
	struct nvl_bdev *bdev = nvl_disk_bdev(disk);

	nvl_config_record_folders(disk->config, &folders);
	if (nvl_unlocked(target, nvl_member_note_read(&folders, bdev, &note)) &&
	    nvl_uuid_equal(&note.array, &params->disk.uuid)) {
		note.is_released = true;
		nvl_unlocked(target, nvl_member_note_write(&folders, bdev, &note, NULL));
	}
	nvl_unlocked(target, (nvl_takeover_forget(&folders, bdev), 0));
	if (params->disk.was_exported && !params->superblock)
		nvl_disk_note_exported(disk);
}

/* It does not yield. The bitmap keeps what the disk misses, until another takes the slot. */
static int retire(struct nvl_object *array, const struct nvl_array_params *params, unsigned slot,
		  struct nvl_error *err)
{
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", params->members[slot]);
	struct nvl_object *disk = nvl_config_find(array->config, &id);
	struct nvl_bdev *mirror = nvl_disk_bdev(array);
	struct nvl_target *target = array->config->target;

	if (mirror && member_of(mirror, slot).state != NVL_RAID_EMPTY) {
		int rc = nvl_unlocked(target, nvl_raid_remove(mirror, slot, NVL_RAID_RETIRED, err));

		if (rc && member_of(mirror, slot).disk)
			return rc;
	}
	nvl_member_stop_joining(array->config, id.text);
	if (disk && nvl_disk_bdev(disk))
		nvl_array_let_go(params, disk);
	return 0;
}

/* The new members join in the background, by the rules for those that come late. */
int nvl_array_update_members(struct nvl_object *array, const struct nvl_object *old, struct nvl_error *err)
{
	const struct nvl_array_params *params = array->params, *before = old->params;
	int rc = 0;

	for (unsigned slot = 0; !rc && slot < before->count; slot++) {
		const char *name = nvl_array_member_name(before, slot);

		/* A volume's alias gives way to its UUID, and that is no other disk. */
		if (name && nvl_array_slot_named(params, name) == NVL_RAID_ANY_SLOT &&
		    (nvl_array_member(old, slot) || !*params->members[slot]))
			rc = retire(array, before, slot, err);
	}
	nvl_target_keep_control(array->config->target, true); /* so that a worker makes the attempts */
	nvl_array_gather(rc ? old->name->object : array);
	nvl_target_keep_control(array->config->target, false);
	return rc;
}

static struct nvl_object *get_idle_array(struct nvl_change *change, const char *name, const char *param)
{
	struct nvl_object *array = nvl_array_get(change, name, param);

	if (!array || !array->is_busy)
		return array;
	nvl_refuse_busy(change, array);
	return NULL;
}

/* An empty slot is best, then one whose disk is missing, and then one whose disk is of no use. */
static unsigned choose_slot(const struct nvl_object *array)
{
	const struct nvl_array_params *params = array->params;
	const struct nvl_bdev *open = nvl_disk_bdev(array);
	unsigned best = NVL_RAID_ANY_SLOT, best_rank = 0;

	for (unsigned slot = 0; slot < params->count; slot++) {
		enum nvl_raid_member_state state = open ? member_of(open, slot).state : NVL_RAID_CURRENT;
		bool is_missing = array->config->target && !nvl_array_member(array, slot);
		unsigned rank = !*params->members[slot] ? 3 : is_missing ? 2 : state < NVL_RAID_REBUILDING;

		if (rank > best_rank) {
			best = slot;
			best_rank = rank;
		}
	}
	return best;
}

static int refuse_full(struct nvl_change *change, const struct nvl_object *array)
{
	struct nvl_raid_info info = { 0 };

	if (nvl_disk_bdev(array))
		nvl_raid_get_info(nvl_disk_bdev(array), &info);
	if (info.process == NVL_RAID_REBUILD)
		return nvl_refuse(change, "raid_bdev", EPERM,
				  "array '%s' has no empty slot, and is rebuilding a member",
				  array->name->text);
	return nvl_refuse(change, "raid_bdev", EINVAL,
			  "array '%s' has no empty slot; bdev_raid_remove_base_bdev makes one",
			  array->name->text);
}

/* An array that waits only learns the name. */
static int name_member(struct nvl_change *change, struct nvl_object *array, unsigned slot, const char *name)
{
	struct nvl_array_params *params = array->params;
	char before[NVL_BDEV_NAME_SIZE];

	NVL_TEXT_COPY(before, params->members[slot]);
	NVL_TEXT_COPY(params->members[slot], name);
	nvl_object_link(change, array);
	if (nvl_object_check(change, array))
		NVL_TEXT_COPY(params->members[slot], before);
	nvl_array_note_members(array);
	if (!change->rc && array->state == NVL_OBJECT_WAITING) {
		nvl_retry_soon(array);
		nvl_retry_ready(change->config);
	}
	return change->rc;
}

static struct nvl_object *get_new_member(struct nvl_change *change, const struct nvl_id *id, bool is_named)
{
	struct nvl_object *disk = is_named ? nvl_config_get(change, id, "base_bdev")
					   : nvl_disk_get_free(change, id->text, "base_bdev", NVL_OWNS);

	if (disk && disk->is_busy)
		nvl_refuse_busy(change, disk);
	else if (disk && !nvl_disk_bdev(disk))
		nvl_refuse(change, "base_bdev", ENODEV, "No such device: bdev '%s' is not open", id->text);
	return change->rc ? NULL : disk;
}

int nvl_array_add_member(struct nvl_change *change, const char *name, const char *disk_name, bool force)
{
	struct nvl_object *array = get_idle_array(change, name, "raid_bdev");
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", disk_name);

	if (!array)
		return change->rc;
	nvl_disk_settle_name(change, id.text, NVL_BDEV_NAME_SIZE);

	struct nvl_array_params *params = array->params;
	unsigned own_slot = nvl_array_slot_named(params, id.text);
	unsigned slot = own_slot != NVL_RAID_ANY_SLOT ? own_slot : choose_slot(array);
	const struct nvl_bdev *open = nvl_disk_bdev(array);

	if (slot == NVL_RAID_ANY_SLOT || (open && !nvl_array_is_mirror(params)))
		return refuse_full(change, array);
	if (!open)
		return name_member(change, array, slot, id.text);

	struct nvl_object *disk = get_new_member(change, &id, slot == own_slot);

	if (!disk)
		return change->rc;
	if (member_of(open, slot).state >= NVL_RAID_REBUILDING)
		return nvl_refuse(change, "base_bdev", EEXIST, "bdev '%s' is a member of array '%s' already",
				  id.text, name);
	if (slot != own_slot && nvl_array_member(array, slot) &&
	    nvl_blame(change, NULL, retire(array, params, slot, &change->next)))
		return change->rc;
	if (!join(change, array, disk, slot, force ? ANYTHING : NO_SIGNATURE))
		nvl_member_stop_joining(change->config, id.text);
	nvl_array_gather(array); /* after a failure, the disk that has made way comes back */
	nvl_retry_ready(change->config);
	return change->rc;
}

int nvl_array_remove_member(struct nvl_change *change, const char *disk_name)
{
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", disk_name);

	nvl_disk_settle_name(change, id.text, NVL_BDEV_NAME_SIZE);

	const struct nvl_name *name = nvl_config_find_name(change->config, &id);
	struct nvl_object *array = name ? nvl_array_of_member(name) : NULL;

	if (!array || !nvl_object_is_wanted(array))
		return nvl_refuse(change, "name", ENODEV, "No such device: no array has a member '%s'",
				  id.text);
	nvl_list_for_each(link, &name->links, struct nvl_link, in_name)
		if (link->from == array && nvl_array_check_can_spare(change, link))
			return change->rc;

	struct nvl_array_params *params = array->params;
	unsigned slot = nvl_array_slot_named(params, id.text);

	if (change->config->target && nvl_blame(change, NULL, retire(array, params, slot, &change->next)))
		return change->rc;
	*params->members[slot] = '\0';
	nvl_array_note_members(array);
	if (array->state == NVL_OBJECT_WAITING) {
		nvl_retry_soon(array);
		nvl_retry_ready(change->config);
	}
	return 0;
}
