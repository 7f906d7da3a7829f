#include "target/array_records.h"

#include "bdev/split.h"
#include "raid/raid.h"
#include "target/stores.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define TAKEOVER ".taken"
#define NOTE_START "nvlane member 1"
#define NOTE_SIZE 160
#define SIDE ".array"
#define UNCOMMITTED_SIDE ".array.new"
#define SIDE_BLOCK 4096U
#define CLOSE_TIMEOUT (1 * SEC)

static const char *absolute_variable(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value == '/' ? value : NULL;
}

static void name_default_folder(char *path, size_t size)
{
	const char *of_service = absolute_variable("STATE_DIRECTORY"); /* systemd may list several */
	const char *of_user = absolute_variable("XDG_STATE_HOME"), *home = absolute_variable("HOME");

	if (of_service)
		snprintf(path, size, "%.*s/arrays", (int)strcspn(of_service, ":"), of_service);
	else if (of_user)
		snprintf(path, size, "%s/nvlane/arrays", of_user);
	else if (home && geteuid())
		snprintf(path, size, "%s/.local/state/nvlane/arrays", home);
	else
		snprintf(path, size, "/var/lib/nvlane/arrays");
}

void nvl_record_folders_init(struct nvl_record_folders *folders, const char *state_file)
{
	folders->count = 0;
	if (state_file)
		snprintf(folders->at[folders->count++], sizeof(*folders->at), "%s.arrays", state_file);
	name_default_folder(folders->at[folders->count++], sizeof(*folders->at));
}

static int make_folder(const char *folder, struct nvl_error *err)
{
	char path[NVL_RECORD_PATH_SIZE];

	for (const char *end = folder; *end;) {
		end = strchrnul(end + 1, '/');
		snprintf(path, sizeof(path), "%.*s", (int)(end - folder), folder);
		if (!access(path, F_OK))
			continue;
		if ((mkdir(path, 0700) && errno != EEXIST) || !nvl_file_sync_directory(path))
			return nvl_fail(err, errno, "cannot create the folder %s: %m", path);
	}
	return 0;
}

static const char *path_of(const char *folder, const struct nvl_uuid *name, const char *suffix,
			   char path[NVL_RECORD_PATH_SIZE])
{
	char text[NVL_UUID_TEXT_SIZE];

	snprintf(path, NVL_RECORD_PATH_SIZE, "%s/%s%s", folder, nvl_uuid_format(name, text), suffix);
	return path;
}

static const struct nvl_bdev *disk_below(const struct nvl_bdev *disk)
{
	return disk->driver->passes_flags_down || disk->driver == &nvl_part_driver ? nvl_bdev_lower(disk, 0)
										   : NULL;
}

static const struct nvl_bdev *bottom_of(const struct nvl_bdev *disk)
{
	while (disk_below(disk))
		disk = disk_below(disk);
	return disk;
}

bool nvl_disk_forgets(const struct nvl_bdev *disk)
{
	disk = bottom_of(disk);
	while (disk->store)
		disk = bottom_of(disk->store->base);
	return nvl_load(disk->is_volatile) || disk->driver == &nvl_null_driver;
}

/* The disk below, if whatever starts this one starts that one too. */
static const struct nvl_bdev *disk_with_same_start(const struct nvl_bdev *disk)
{
	return disk->driver == &nvl_part_driver && nvl_part_offset_blocks(disk) ? NULL : disk_below(disk);
}

/* A UUID alone would not do: another file under the same name keeps one that the configuration gives. */
static const char *path_for(const char *folder, const struct nvl_bdev *disk, const char *suffix,
			    char path[NVL_RECORD_PATH_SIZE])
{
	char text[NVL_UUID_TEXT_SIZE];
	struct nvl_uuid name;

	nvl_uuid_derive(&name, "nvlane member %s %s", nvl_uuid_format(&disk->uuid, text),
			bottom_of(disk)->opts.identity);
	return path_of(folder, &name, suffix, path);
}

static const char *note_path(const char *folder, const struct nvl_bdev *disk, char path[NVL_RECORD_PATH_SIZE])
{
	return path_for(folder, disk, ".member", path);
}

static bool parse_note(const char *text, struct nvl_member_note *note)
{
	char side[NVL_UUID_TEXT_SIZE], array[NVL_UUID_TEXT_SIZE], slot[4], flags[4], *end;

	if (sscanf(text, NOTE_START " %36s %36s %3s %3s", side, array, slot, flags) != 4)
		return false;
	note->slot = (unsigned)strtoul(slot, &end, 10);
	note->has_superblock = strchr(flags, 's');
	note->is_released = strchr(flags, 'r');
	note->is_forked = strchr(flags, 'f');
	return !*end && note->slot <= NVL_SLOT_BELOW && nvl_uuid_parse(side, &note->side.name) &&
	       nvl_uuid_parse(array, &note->array);
}

/* Writing a note removes the one in the other folder, but a daemon without the state file knows only the last
 * folder. So of two notes, the one there is the newer. */
static bool read_own_note(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			  struct nvl_member_note *note)
{
	char path[NVL_RECORD_PATH_SIZE], text[NOTE_SIZE];

	for (unsigned i = folders->count; i--;) {
		if (access(note_path(folders->at[i], disk, path), F_OK))
			continue;
		if (!nvl_text_read_file(text, sizeof(text), "%s", path) || !parse_note(text, note))
			*note = (struct nvl_member_note){ 0 };
		note->side.folder = i;
		return access(path_of(folders->at[i], &note->side.name, UNCOMMITTED_SIDE, path), F_OK) != 0;
	}
	return false;
}

bool nvl_member_note_read(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			  struct nvl_member_note *note)
{
	struct nvl_member_note lower;

	if (nvl_disk_forgets(disk) || !read_own_note(folders, disk, note))
		return false;
	while ((disk = disk_with_same_start(disk)))
		note->is_forked |= read_own_note(folders, disk, &lower) && lower.is_forked;
	return true;
}

static int write_file(const char *path, const char *text, struct nvl_error *err)
{
	char draft[NVL_RECORD_PATH_SIZE + 8];

	snprintf(draft, sizeof(draft), "%s.new", path);

	int fd = open(draft, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	int rc = fd >= 0 && nvl_file_replace(path, draft, fd, text)
			 ? 0
			 : nvl_fail(err, errno, "cannot write %s: %m", path);

	if (fd >= 0)
		close(fd);
	return rc;
}

static void remove_file(const char *path)
{
	if (!unlink(path))
		nvl_file_sync_directory(path);
}

static int write_own_note(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			  const struct nvl_member_note *note, struct nvl_error *err)
{
	const char *folder = folders->at[note->side.folder];
	char path[NVL_RECORD_PATH_SIZE], text[NOTE_SIZE], before[NOTE_SIZE];
	char side[NVL_UUID_TEXT_SIZE], array[NVL_UUID_TEXT_SIZE];
	int len = snprintf(text, sizeof(text) - 1, NOTE_START " %s %s %u %c%c%c",
			   nvl_uuid_format(&note->side.name, side), nvl_uuid_format(&note->array, array),
			   note->slot, note->has_superblock ? 's' : '-', note->is_released ? 'r' : '-',
			   note->is_forked ? 'f' : '-');

	note_path(folder, disk, path);
	if (nvl_text_read_file(before, sizeof(before), "%s", path) && !strcmp(before, text))
		return 0;
	memcpy(text + len, "\n", 2);

	int rc = make_folder(folder, err) ?: write_file(path, text, err);

	/* A note in the other folder would lead to metadata that is out of date. */
	if (!rc && folders->count > 1)
		remove_file(note_path(folders->at[!note->side.folder], disk, path));
	return rc;
}

int nvl_member_note_write(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			  const struct nvl_member_note *note, struct nvl_error *err)
{
	struct nvl_member_note lower = *note;

	if (nvl_disk_forgets(disk))
		return 0;
	lower.slot = NVL_SLOT_BELOW;

	int rc = write_own_note(folders, disk, note, err);

	while (!rc && (disk = disk_with_same_start(disk)))
		rc = write_own_note(folders, disk, &lower, err);
	return rc;
}

void nvl_member_note_remove(const struct nvl_record_folders *folders, const struct nvl_bdev *disk)
{
	char path[NVL_RECORD_PATH_SIZE];

	for (; disk; disk = disk_with_same_start(disk))
		for (unsigned i = 0; i < folders->count; i++)
			remove_file(note_path(folders->at[i], disk, path));
}

void nvl_member_note_fork(const struct nvl_record_folders *folders, const struct nvl_bdev *disk)
{
	struct nvl_member_note note;
	struct nvl_error err;

	/* A part that starts elsewhere does not overlap a member that is the disk's first part. */
	for (bool has_same_start = true; disk; disk = disk_below(disk)) {
		bool is_touched = read_own_note(folders, disk, &note) && !note.has_superblock &&
				  (has_same_start || note.slot != NVL_SLOT_BELOW);

		note.is_forked = true;
		if (is_touched && write_own_note(folders, disk, &note, &err))
			nvl_warn("bdev '%s' is a member of an array, and is now used by itself: %s",
				 disk->opts.name, err.message);
		has_same_start &= disk_with_same_start(disk) != NULL;
	}
}

int nvl_takeover_record(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			struct nvl_error *err)
{
	char path[NVL_RECORD_PATH_SIZE];

	if (nvl_disk_forgets(disk))
		return 0;
	return make_folder(*folders->at, err)
		       ?: write_file(path_for(*folders->at, disk, TAKEOVER, path), "", err);
}

void nvl_takeover_forget(const struct nvl_record_folders *folders, const struct nvl_bdev *disk)
{
	char path[NVL_RECORD_PATH_SIZE];

	for (unsigned i = 0; i < folders->count; i++)
		remove_file(path_for(folders->at[i], disk, TAKEOVER, path));
}

int nvl_takeover_check(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
		       struct nvl_error *err)
{
	char path[NVL_RECORD_PATH_SIZE];

	for (unsigned i = 0; i < folders->count && !nvl_disk_forgets(disk); i++)
		if (!access(path_for(folders->at[i], disk, TAKEOVER, path), F_OK))
			return nvl_fail(
				err, EBUSY,
				"bdev '%s' has been taken over from another machine's mirror, which would "
				"overwrite it; to export it again, delete its array here, or remove %s",
				disk->opts.name, path);
	return 0;
}

const char *nvl_side_path(const struct nvl_record_folders *folders, const struct nvl_side_id *id,
			  char path[NVL_RECORD_PATH_SIZE])
{
	return path_of(folders->at[id->folder], &id->name, SIDE, path);
}

void nvl_side_locate(const struct nvl_record_folders *folders, struct nvl_side_id *id)
{
	char path[NVL_RECORD_PATH_SIZE];

	for (unsigned i = folders->count; i--;)
		if (!access(path_of(folders->at[i], &id->name, SIDE, path), F_OK))
			id->folder = i;
}

static int open_as_disk(const char *path, struct nvl_reactors *reactors, struct nvl_bdev **out,
			struct nvl_error *err)
{
	struct nvl_bdev_opts opts = { .block_size = SIDE_BLOCK, .name = "side file" };
	struct stat about;

	if (stat(path, &about))
		return nvl_fail(err, errno, "cannot open its side file %s: %m", path);
	if (about.st_size < (off_t)NVL_RAID_METADATA_SIZE)
		return nvl_fail(err, EUCLEAN, "its side file %s has been cut short", path);
	if (!NVL_TEXT_COPY(opts.filename, path))
		return nvl_fail(err, ENAMETOOLONG, "cannot open its side file %s: %m", path);

	int rc = nvl_bdev_create(&nvl_aio_driver, &opts, NULL, reactors, out, err);

	return rc == -EBUSY
		       ? nvl_fail(err, EBUSY, "its side file %s is in use by another array or daemon", path)
		       : rc;
}

int nvl_side_open(const struct nvl_record_folders *folders, const struct nvl_side_id *id,
		  struct nvl_reactors *reactors, struct nvl_bdev **out, struct nvl_error *err)
{
	char path[NVL_RECORD_PATH_SIZE];

	return open_as_disk(nvl_side_path(folders, id, path), reactors, out, err);
}

/* The space is allocated now, so that a full file system cannot stop the array later. */
static int make_empty_file(const char *path, struct nvl_error *err)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int error = fd < 0 ? errno : posix_fallocate(fd, 0, NVL_RAID_METADATA_SIZE);

	if (!error && fsync(fd))
		error = errno;
	if (fd >= 0)
		close(fd);
	return error ? nvl_fail(err, error, "cannot create %s: %m", path) : 0;
}

int nvl_side_create(const struct nvl_record_folders *folders, struct nvl_side_id *id,
		    struct nvl_reactors *reactors, struct nvl_bdev **out, struct nvl_error *err)
{
	char path[NVL_RECORD_PATH_SIZE];

	id->folder = 0;
	nvl_uuid_random(&id->name);
	path_of(*folders->at, &id->name, UNCOMMITTED_SIDE, path);

	int rc = make_folder(*folders->at, err) ?: make_empty_file(path, err);

	if (!rc)
		rc = open_as_disk(path, reactors, out, err);
	if (rc)
		unlink(path);
	return rc;
}

int nvl_side_commit(const struct nvl_record_folders *folders, const struct nvl_side_id *id,
		    struct nvl_error *err)
{
	char from[NVL_RECORD_PATH_SIZE], to[NVL_RECORD_PATH_SIZE];

	path_of(folders->at[id->folder], &id->name, UNCOMMITTED_SIDE, from);
	if (rename(from, nvl_side_path(folders, id, to)) || !nvl_file_sync_directory(to))
		return nvl_fail(err, errno, "cannot create %s: %m", to);
	return 0;
}

void nvl_side_close(struct nvl_bdev *side)
{
	if (side && nvl_wait_until(!nvl_bdev_in_flight(side), CLOSE_TIMEOUT))
		nvl_bdev_destroy(side);
	else if (side)
		nvl_warn("%s does not answer, and stays open", side->opts.filename);
}

void nvl_side_remove(const struct nvl_record_folders *folders, const struct nvl_side_id *id)
{
	char path[NVL_RECORD_PATH_SIZE];

	remove_file(nvl_side_path(folders, id, path));
	remove_file(path_of(folders->at[id->folder], &id->name, UNCOMMITTED_SIDE, path));
}
