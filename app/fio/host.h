/* The one target that holds the bdevs of all jobs. A thread that has borrowed a reactor must not call these.
 */
#pragma once

#include "fio_api.h"
#include "target/target.h"

/* Gives the target, which the first call starts. It stays at least until host_close. */
int host_open(const struct thread_data *td, struct nvl_target **target, struct nvl_error *err);
void host_close(void);

/* After the last job, this flushes the disks and shuts the controllers down. */
int host_end_job(const struct thread_data *td, struct nvl_error *err);
