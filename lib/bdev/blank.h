/* Telling cheaply whether a disk holds any data, also of a kind that has no signature. */
#pragma once

#include "bdev/bdev.h"

/* Reads the disk's first and last MiB and up to 104 samples between them, and of a file also the first 16 MiB
 * that are no holes. `*is_blank` is true if all that is zeros. It blocks, and `timeout` is for each read. */
int nvl_bdev_seems_blank(struct nvl_bdev *bdev, uint64_t timeout, bool *is_blank, struct nvl_error *err);

/* The same, but it disregards data at an offset for which `counts` is false. That is asked after the read. */
int nvl_bdev_seems_blank_where(struct nvl_bdev *bdev, bool (*counts)(uint64_t offset, const void *arg),
			       const void *arg, uint64_t timeout, bool *is_blank, struct nvl_error *err);
