/* One of fio's I/O units as a bdev I/O. */
#pragma once

#include "bdev/bdev.h"
#include "fio_api.h"

struct request {
	struct nvl_bdev_io io;
	struct nvl_bdev *bdev;
	struct io_u *unit;
	struct job *job;
	struct nvl_list link;
	/* Stands in for a buffer of fio's that is not aligned as the disk asks. */
	uint8_t *aligned;
	size_t aligned_size;
};

/* Checks the unit and fills in `io`. Returns 0, or an errno value after saying why. */
int request_prepare(struct request *request, const struct thread_data *td, struct io_u *unit);

/* Hands the outcome of `io` to the unit. */
void request_finish(struct request *request);

void request_destroy(struct request *request);
