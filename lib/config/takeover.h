/* Taking a mirror's member away from the machine that has been writing to it. */
#pragma once

#include "config/change.h"

/* Frees a disk that is exported, once the writes to it have ended. Its namespace stays, with the same
 * identifiers, but on a null disk that fails all I/O with NVL_BDEV_TAKEN. Without that, the other machine
 * could not tell the takeover from an outage, and would go on with its own member. It needs a target. */
int nvl_disk_take_over(struct nvl_change *change, const char *name);

/* For a namespace that is about to be made. It fails if that would undo a takeover. */
int nvl_namespace_check_takeover(const struct nvl_object *namespace, struct nvl_error *err);
