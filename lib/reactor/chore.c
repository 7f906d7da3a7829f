#include "reactor/chore.h"

#include "reactor/workers.h"

bool nvl_chore_submit(struct nvl_workers *workers, struct nvl_chore *chore)
{
	return workers ? nvl_workers_submit(workers, &chore->link) : false;
}

void nvl_chore_run(struct nvl_list *link)
{
	struct nvl_chore *chore = nvl_container_of(link, struct nvl_chore, link);

	chore->run(chore);
}
