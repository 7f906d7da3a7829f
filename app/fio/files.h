/* A job's files are bdevs. */
#pragma once

#include "fio_api.h"
#include "target/target.h"

/* Expands "*", finds and holds each file's bdev, and checks that the job suits it. It can be repeated. */
int files_bind(struct thread_data *td, struct nvl_target *target, struct nvl_error *err);

/* NULL for a file that fio has added since. */
static inline struct nvl_bdev *file_bdev(const struct fio_file *file)
{
	return file->engine_data;
}
