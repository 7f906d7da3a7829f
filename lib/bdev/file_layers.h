/* Where a file or block device keeps its bytes, through every layer below it: partitions, loop devices,
 * device-mapper, md and file systems. */
#pragma once

#include "util/base.h"

#include <sys/stat.h>

#define NVL_EXTENTS_MAX 4096U
#define NVL_EXTENT_NO_END UINT64_MAX

/* A file, or with an inode of 0 a block device. */
struct nvl_layer_id {
	dev_t device;
	uint64_t inode;
};

/* How much is known about an extent. Each layer on the way down can only lessen it. */
enum nvl_extent_kind {
	NVL_EXTENT_DIRECT, /* all of it is used, through nothing but partitions and loop devices */
	NVL_EXTENT_MAPPED, /* all of it is used, through a linear target of device-mapper */
	NVL_EXTENT_WITHIN, /* some of it is used, as a file system, md or another target sees fit */
};

struct nvl_extent {
	struct nvl_layer_id layer;
	uint64_t start, end; /* in bytes */
	enum nvl_extent_kind kind;
	char *path; /* of a file, if it is known */
};

/* The first extent is the file or device itself. */
struct nvl_extents {
	struct nvl_extent *at;
	unsigned count;
	int error; /* ENOMEM, or E2BIG for more than NVL_EXTENTS_MAX */
};

struct nvl_layer_id nvl_layer_id_of(const struct statx *about);

static inline bool nvl_layer_is(struct nvl_layer_id a, struct nvl_layer_id b)
{
	return a.device == b.device && a.inode == b.inode;
}

/* Fills `extents`, which must be zeroed. It blocks. A layer that cannot be examined ends the search there. */
void nvl_extents_find(struct nvl_extents *extents, struct nvl_layer_id top, const char *path);
void nvl_extents_free(struct nvl_extents *extents);
bool nvl_extents_overlap(const struct nvl_extents *a, const struct nvl_extents *b);

/* These take a block device's directory in sysfs. Reading the backing file gives false unless it is a loop
 * device. `path` holds PATH_MAX bytes, and stays empty if the file has no name any more. */
bool nvl_layer_read_device(const char *directory, struct nvl_layer_id *id);
bool nvl_layer_read_backing(const char *directory, struct nvl_layer_id *id, char *path);

/* Gives the name under /dev, or false if this process has no such node for the device. */
bool nvl_layer_find_node(dev_t device, char *path, size_t size);
