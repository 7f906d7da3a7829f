/* An intrusive hash table that grows. A zeroed table is empty, and an empty table holds no memory.
 *
 * The table knows only hashes, so the caller compares the keys. Items with the same hash are visited in the
 * order in which they were added. */
#pragma once

#include "util/base.h"

struct nvl_index_link {
	struct nvl_index_link *next;
	uint32_t hash;
};

struct nvl_index {
	struct nvl_index_link **chains; /* NULL while `only_chain` serves */
	struct nvl_index_link *only_chain;
	uint32_t mask, count;
};

/* It cannot fail: without memory to grow, the index only gets slower. */
void nvl_index_add(struct nvl_index *index, struct nvl_index_link *link, uint32_t hash);
void nvl_index_remove(struct nvl_index *index, struct nvl_index_link *link);

struct nvl_index_link *nvl_index_chain(const struct nvl_index *index, uint32_t hash);

/* The first item from `link` on that has this hash, or NULL. */
static inline void *nvl_index_match(struct nvl_index_link *link, uint32_t hash, size_t offset)
{
	while (link && link->hash != hash)
		link = link->next;
	return link ? (char *)link - offset : NULL;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` and `item` form a declaration */
#define nvl_index_find(index, wanted, type, member)                                                          \
	((type *)nvl_index_match(nvl_index_chain((index), (wanted)), (wanted), offsetof(type, member)))

/* Visits the items with this hash. The body must not change the index. */
#define nvl_index_for_each(item, index, wanted, type, member)                                                \
	for (type *item = nvl_index_find(index, wanted, type, member); item;                                 \
	     item = nvl_index_match(item->member.next, item->member.hash, offsetof(type, member)))
/* NOLINTEND(bugprone-macro-parentheses) */
