#include "util/index.h"

#include <stdlib.h>

#define ITEMS_PER_CHAIN 2U
#define GROWTH 4U

static struct nvl_index_link **head_of(struct nvl_index *index, uint32_t hash)
{
	return index->chains ? &index->chains[hash & index->mask] : &index->only_chain;
}

struct nvl_index_link *nvl_index_chain(const struct nvl_index *index, uint32_t hash)
{
	return index->chains ? index->chains[hash & index->mask] : index->only_chain;
}

static void append(struct nvl_index *index, struct nvl_index_link *link)
{
	struct nvl_index_link **end = head_of(index, link->hash);

	while (*end)
		end = &(*end)->next;
	link->next = NULL;
	*end = link;
}

static void grow(struct nvl_index *index)
{
	uint32_t size = (index->mask + 1) * GROWTH;
	struct nvl_index larger = { .chains = calloc(size, sizeof(struct nvl_index_link *)),
				    .mask = size - 1,
				    .count = index->count };

	if (!larger.chains)
		return;
	for (uint32_t chain = 0; chain <= index->mask; chain++) {
		for (struct nvl_index_link *link = nvl_index_chain(index, chain), *next; link; link = next) {
			next = link->next;
			append(&larger, link);
		}
	}
	free(index->chains);
	*index = larger;
}

void nvl_index_add(struct nvl_index *index, struct nvl_index_link *link, uint32_t hash)
{
	if (index->count >= (index->mask + 1) * ITEMS_PER_CHAIN)
		grow(index);
	link->hash = hash;
	append(index, link);
	index->count++;
}

void nvl_index_remove(struct nvl_index *index, struct nvl_index_link *link)
{
	struct nvl_index_link **at = head_of(index, link->hash);

	while (*at != link)
		at = &(*at)->next;
	*at = link->next;
	if (--index->count)
		return;
	free(index->chains);
	*index = (struct nvl_index){ 0 };
}
