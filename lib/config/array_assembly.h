/* Finding out which array a set of disks belongs to, and opening or making it. Private to lib/config. */
#pragma once

#include "config/arrays.h"

struct nvl_assembly {
	const struct nvl_array_params *params;
	struct nvl_reactors *reactors;
	struct nvl_record_folders folders;
	struct nvl_raid_opts opts;
	struct nvl_bdev *disks[NVL_RAID_MEMBERS_MAX]; /* in the order of the names; NULL if not there */
	const char *missing;			      /* the first name that has no disk, or NULL */

	struct nvl_target_array opened;
	bool must_wait; /* the failure is not the caller's mistake */

	struct nvl_member_note notes[NVL_RAID_MEMBERS_MAX];
	bool has_note[NVL_RAID_MEMBERS_MAX];
};

/* It blocks, and touches neither the table nor the target. */
int nvl_assembly_run(struct nvl_assembly *assembly, struct nvl_error *err);
