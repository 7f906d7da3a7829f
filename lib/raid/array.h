/* What all levels share. Each level's bdev starts with a struct rd_array. */
#pragma once

#include "bdev/blocking.h"
#include "raid/format.h"

struct rd_array {
	struct nvl_bdev base;
	struct nvl_bdev *side; /* may be NULL */
	uint64_t timeout;      /* of blocking I/O */
	struct rd_header header;
	pthread_mutex_t info_lock; /* held by queries, and by whoever changes what they read */
};

static inline struct rd_array *rd_array_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct rd_array, base);
}

extern const struct nvl_bdev_driver nvl_mirror_driver;

/* For raid0 and concat. When its `open` runs, lower disk i is the member in slot i, `header` is filled in,
 * and the bdev has its `blocks`, `block_size`, `uuid` and `keeps_size`. `open` describes the rest. */
extern const struct nvl_bdev_driver nvl_stripe_driver;

/* Tells a stripe's I/O path that `header` has more blocks, or more or longer extents. No block has moved. It
 * runs on a thread that may block, before the bdev is resized. */
void nvl_stripe_follow_growth(struct rd_array *array);

/* What an array is opened with. */
struct rd_plan {
	struct rd_header header;
	struct nvl_bdev *disks[NVL_RAID_MEMBERS_MAX]; /* by slot */
	struct nvl_reactors *reactors;
	bool is_new;

	/* These are for mirrors. */
	bool needs_header, is_taken;
	uint8_t older_copies[NVL_RAID_MIRRORS_MAX +
			     1]; /* of the members' headers, and then the side disk's */
};

/* For blocking I/O, whose time also runs while this machine stalls. */
static inline uint64_t rd_timeout(const struct nvl_raid_opts *opts)
{
	return NVL_MAX(opts->timeout, NVL_RAID_TIMEOUT_DEFAULT);
}

/* labels.c. Reading fails as nvl_raid_probe, or with EREMOTE if the disk's own machine has taken it over. */
int nvl_rd_read_header(struct nvl_bdev *disk, uint64_t timeout, struct rd_header *header, unsigned *older,
		       struct nvl_error *err);
int nvl_rd_write_header(struct nvl_bdev *disk, uint64_t timeout, const struct rd_header *header,
			unsigned slot, struct nvl_error *err);
/* survey.c. It finds out about EREMOTE for a disk that has no header. */
int nvl_rd_check_taken(struct nvl_bdev *disk, uint64_t timeout, struct nvl_error *err);

/* open.c */
uint64_t nvl_rd_random(void);
bool nvl_rd_is_volatile(const struct nvl_bdev *disk);
/* Sets the slot's UUID and flags. */
void nvl_rd_note_disk(struct rd_slot *slot, const struct nvl_bdev *disk);
int nvl_rd_check_opts(const struct nvl_raid_opts *opts, unsigned count, struct nvl_error *err);
int nvl_rd_check_idle(const struct nvl_bdev *disk, struct nvl_error *err);
/* Whether the disk can hold so many blocks of this array's data. */
int nvl_rd_check_member(const struct rd_header *header, const struct nvl_bdev *disk, uint64_t blocks,
			struct nvl_error *err);
/* For stripes. */
int nvl_rd_write_headers(const struct rd_array *array, const struct rd_header *header, struct nvl_error *err);
int nvl_rd_open(const struct nvl_raid_opts *opts, const struct rd_plan *plan, struct nvl_bdev **out,
		struct nvl_error *err);

/* create.c. It makes the header as large as the disks allow, and never smaller. A mirror's may be NULL. */
void nvl_rd_use_room(struct rd_header *header, struct nvl_bdev *const *disks);

/* array.c. It fills in what the header knows. */
void nvl_rd_describe_slot(const struct rd_header *header, unsigned slot, struct nvl_raid_member_info *info);

/* mirror.c and control.c */
int nvl_rd_start_mirror(struct rd_array *array, const struct nvl_raid_opts *opts, const struct rd_plan *plan,
			struct nvl_error *err);
int nvl_rd_grow_mirror(struct rd_array *array, struct nvl_error *err);

/* handover.c */
extern const struct nvl_bdev_handover nvl_rd_mirror_handover, nvl_rd_stripe_handover;
