/* A running job. Its thread has borrowed a reactor and takes that reactor's turns, so its I/O meets no lock
 * and no other thread. */
#pragma once

#include "fio_api.h"
#include "reactor/reactor.h"

/* These two set and clear td->io_ops_data. */
int job_begin(struct thread_data *td, struct nvl_reactor *reactor, struct nvl_error *err);
void job_end(struct thread_data *td);

/* fio's calls. */
int job_alloc_buffers(struct thread_data *td, size_t size);
void job_free_buffers(struct thread_data *td);
enum fio_q_status job_queue(struct thread_data *td, struct io_u *unit);
int job_commit(struct thread_data *td);
int job_get_events(struct thread_data *td, unsigned least, unsigned most, const struct timespec *timeout);
struct io_u *job_event(struct thread_data *td, int index);
