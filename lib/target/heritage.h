/* What the previous program has left of the disks, from an upgrade until they have all come back.
 *
 * Files, RAM disks and what is stacked on them are opened in the pause. The others *return* afterwards, on
 * the threads that retry what waits. Meanwhile their namespaces have stand-ins, which hold hosts' commands
 * and tell them nothing. All these functions are for the control thread, and work without a heritage too. */
#pragma once

#include "bdev/handover.h"
#include "target/target.h"

/* A disk that has not returned by then waits like any other, and hosts are told. It is short enough that no
 * held command has failed yet. */
#define NVL_RETURN_PATIENCE (15 * SEC)

/* Whether the pause still lasts, so that nothing may wait for a device. */
bool nvl_heritage_is_pausing(const struct nvl_target *target);
/* Whether a disk of this name worked before the upgrade; and that, and it has yet to return. */
bool nvl_heritage_had(const struct nvl_target *target, const char *name);
bool nvl_heritage_awaits(const struct nvl_target *target, const char *name);
bool nvl_heritage_awaits_any(const struct nvl_target *target);

/* Returns NULL unless the previous program had a disk of this name and kind, which has not returned yet. */
struct nvl_bdev_heritage *nvl_heritage_find(const struct nvl_target *target, const char *name,
					    const struct nvl_bdev_driver *driver);
/* For a disk that has just been opened. */
void nvl_heritage_restore_bdev(struct nvl_target *target, struct nvl_bdev *bdev);
/* For a caller that yields, since the heritage may end meanwhile. Release the result's `member` with free().
 * It is absent without memory. */
struct nvl_reader nvl_heritage_copy(const struct nvl_bdev_heritage *heritage);

/* These give absent members for what the previous program did not have. */
struct nvl_reader nvl_heritage_controller(const struct nvl_target *target, const char *name);
struct nvl_reader nvl_heritage_path(const struct nvl_target *target, const struct nvl_controller_opts *opts);
struct nvl_reader nvl_heritage_store(const struct nvl_target *target, const char *name);
/* Whether a controller should wait for more of its earlier paths, of which only one may reach a namespace. */
bool nvl_heritage_awaits_paths(const struct nvl_target *target, struct nvl_controller *controller);
/* For a controller's disk, once those paths are there. */
void nvl_heritage_restore_preference(const struct nvl_target *target, const struct nvl_bdev *bdev);

/* Closes the previous program's drives, so that they can be attached again. Any thread may call it. */
void nvl_heritage_close_drives(void);

/* Gives up on what has not returned, and frees the heritage. It may release the target's lock. */
void nvl_heritage_end(struct nvl_target *target);
