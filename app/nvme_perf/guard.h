/* Keeps a write workload off disks that are in use. */
#pragma once

#include "disks.h"

/* Fails unless every disk could be read, and shows no partition table, file system or the like. */
int guard_disks(struct disks *disks, struct nvl_error *err);
