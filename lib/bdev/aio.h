/* A Linux AIO context whose completions are read without a system call. */
#pragma once

#include "util/base.h"

#include <libaio.h>

struct nvl_aio {
	io_context_t context;
	unsigned depth; /* 0 without a context; any thread may read it */
};

/* Takes a smaller depth if fs.aio-max-nr has too little left. Returns 0 or a negative errno value. These two
 * block. */
int nvl_aio_open(struct nvl_aio *aio, unsigned depth);
void nvl_aio_close(struct nvl_aio *aio);

/* Returns the number of completions. Only one thread may call it. */
unsigned nvl_aio_reap(struct nvl_aio *aio, struct io_event *events, unsigned room);
