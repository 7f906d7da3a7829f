/* Work on memory that takes too long for a reactor, such as unmapping it or pinning it. */
#pragma once

#include "util/list.h"

struct nvl_workers;

struct nvl_chore {
	struct nvl_list link;
	void (*run)(struct nvl_chore *chore);
};

/* Has `workers`, which may be NULL, run the chore. Returns false if there is no thread for it. */
bool nvl_chore_submit(struct nvl_workers *workers, struct nvl_chore *chore);

/* The `run` function of such workers. */
void nvl_chore_run(struct nvl_list *link);
