/* Assembling an array: survey.c reads what the disks say, and assemble.c judges it. */
#pragma once

#include "raid/array.h"

struct rd_finding {
	struct nvl_bdev *disk;
	struct rd_header *header; /* NULL if it has none of this array */
	unsigned older_copy;
	bool is_usable;
	bool is_taken; /* it is remote, and its own machine has taken it over */
};

struct rd_survey {
	const struct nvl_raid_opts *opts;
	struct nvl_uuid uuid;
	struct rd_finding side, disks[NVL_RAID_MEMBERS_MAX];
	unsigned count;
	const struct rd_header *newest;
	int failure; /* the first reason why a disk could not be read, or 0 */
	struct nvl_error reason;
};

/* Fails unless it has found a header. Free the survey in either case. */
int nvl_rd_survey(struct rd_survey *survey, struct nvl_bdev *const *disks, struct nvl_error *err);
void nvl_rd_free_survey(struct rd_survey *survey);
