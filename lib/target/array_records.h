/* What this machine remembers of its arrays, apart from the state file. It is a stored format; see
 * docs/raid.md.
 *
 * An array's side file holds the engine's metadata. Each member has a small note, named after the member's
 * identity, that leads to the side file. So arrays of one name do not collide, and a disk that has taken a
 * member's place is not mistaken for it. All these functions block. */
#pragma once

#include "bdev/bdev.h"

#define NVL_RECORD_PATH_SIZE (PATH_MAX + 128)
/* The slot of a disk that lies below a member, and shows the same bytes at its start. */
#define NVL_SLOT_BELOW 255U

/* New records go to the first folder. The second, if any, is for arrays from before the state file. */
struct nvl_record_folders {
	char at[2][PATH_MAX + 16];
	unsigned count;
};

struct nvl_side_id {
	struct nvl_uuid name;
	unsigned folder;
};

struct nvl_member_note {
	struct nvl_side_id side; /* its name is null if the note is damaged */
	struct nvl_uuid array;
	unsigned slot;
	bool has_superblock;
	bool is_released; /* a call has deleted the array, or taken the disk out of it */
	bool is_forked;	  /* it may have been written to outside the array */
};

/* `state_file` may be NULL. This one does not block. */
void nvl_record_folders_init(struct nvl_record_folders *folders, const char *state_file);

/* Whether a restart loses what was written to the disk. This one does not block. */
bool nvl_disk_forgets(const struct nvl_bdev *disk);

/* Returns false if the disk has none, or only one of an array whose creation was cut short. */
bool nvl_member_note_read(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			  struct nvl_member_note *note);
/* These two also cover the disks below the member. A disk that forgets gets no note. */
int nvl_member_note_write(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			  const struct nvl_member_note *note, struct nvl_error *err);
void nvl_member_note_remove(const struct nvl_record_folders *folders, const struct nvl_bdev *disk);
/* Marks every note that a write to this disk, outside an array, makes untrue. */
void nvl_member_note_fork(const struct nvl_record_folders *folders, const struct nvl_bdev *disk);

/* A disk that has been taken over must not be exported again by an old configuration file. The check fails
 * with EBUSY between the first two calls. */
int nvl_takeover_record(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
			struct nvl_error *err);
void nvl_takeover_forget(const struct nvl_record_folders *folders, const struct nvl_bdev *disk);
int nvl_takeover_check(const struct nvl_record_folders *folders, const struct nvl_bdev *disk,
		       struct nvl_error *err);

const char *nvl_side_path(const struct nvl_record_folders *folders, const struct nvl_side_id *id,
			  char path[NVL_RECORD_PATH_SIZE]);
/* Sets `id->folder` to the one that has the file, if any does. */
void nvl_side_locate(const struct nvl_record_folders *folders, struct nvl_side_id *id);
/* The disk is locked against other daemons (EBUSY). ENOENT if the file is missing, EUCLEAN if it is short. */
int nvl_side_open(const struct nvl_record_folders *folders, const struct nvl_side_id *id,
		  struct nvl_reactors *reactors, struct nvl_bdev **out, struct nvl_error *err);
/* Makes and opens an empty one. It and the notes that lead to it count only after nvl_side_commit. */
int nvl_side_create(const struct nvl_record_folders *folders, struct nvl_side_id *id,
		    struct nvl_reactors *reactors, struct nvl_bdev **out, struct nvl_error *err);
int nvl_side_commit(const struct nvl_record_folders *folders, const struct nvl_side_id *id,
		    struct nvl_error *err);
/* `side` may be NULL. One that hangs stays open, since its I/O points into it. */
void nvl_side_close(struct nvl_bdev *side);
void nvl_side_remove(const struct nvl_record_folders *folders, const struct nvl_side_id *id);
