#include "nvmf/conn_set.h"

#include "util/text.h"

#include <stdlib.h>

/* It exists while it has a connection in the set. */
struct nvl_conn_owner {
	struct nvl_conn_set *set;
	struct nvl_list link, conns; /* the oldest connection is first */
	unsigned conn_count;
	struct nvl_index_link by_name;
	char name[];
};

/* All sets share it, so that entries of different sets can be compared by age. */
static uint64_t arrivals;

void nvl_conn_set_init(struct nvl_conn_set *set)
{
	*set = (struct nvl_conn_set){ 0 };
	nvl_list_init(&set->owners);
}

static struct nvl_conn_owner *find_owner(const struct nvl_conn_set *set, const char *name)
{
	uint32_t hash = nvl_text_hash(name);

	nvl_index_for_each(owner, &set->owners_by_name, hash, struct nvl_conn_owner, by_name)
		if (!strcmp(owner->name, name))
			return owner;
	return NULL;
}

static struct nvl_conn_owner *add_owner(struct nvl_conn_set *set, const char *name)
{
	size_t size = strlen(name) + 1;
	struct nvl_conn_owner *owner = calloc(1, sizeof(*owner) + size);

	if (!owner)
		return NULL;
	owner->set = set;
	memcpy(owner->name, name, size);
	nvl_list_init(&owner->conns);
	nvl_list_append(&set->owners, &owner->link);
	nvl_index_add(&set->owners_by_name, &owner->by_name, nvl_text_hash(name));
	return owner;
}

void nvl_conn_set_add(struct nvl_conn_set *set, struct nvl_conn_entry *entry, const char *owner)
{
	nvl_assert(!entry->owner);
	entry->owner = find_owner(set, owner);
	if (!entry->owner)
		entry->owner = add_owner(set, owner);
	if (!entry->owner)
		return;
	entry->arrival = nvl_atomic_add(arrivals, 1);
	nvl_list_append(&entry->owner->conns, &entry->link);
	entry->owner->conn_count++;
	set->count++;
}

void nvl_conn_set_remove(struct nvl_conn_entry *entry)
{
	struct nvl_conn_owner *owner = entry->owner;

	if (!owner)
		return;
	entry->owner = NULL;
	nvl_list_remove(&entry->link);
	owner->set->count--;
	if (--owner->conn_count)
		return;
	nvl_list_remove(&owner->link);
	nvl_index_remove(&owner->set->owners_by_name, &owner->by_name);
	free(owner);
}

unsigned nvl_conn_set_count(const struct nvl_conn_set *set, const char *owner)
{
	const struct nvl_conn_owner *found = find_owner(set, owner);

	return found ? found->conn_count : 0;
}

struct nvl_conn_entry *nvl_conn_set_take_in_turn(struct nvl_conn_set *set)
{
	struct nvl_conn_owner *owner = nvl_list_first(&set->owners, struct nvl_conn_owner, link);

	if (!owner)
		return NULL;

	struct nvl_conn_entry *oldest = nvl_container_of(owner->conns.next, struct nvl_conn_entry, link);

	nvl_list_remove(&owner->link);
	nvl_list_append(&set->owners, &owner->link);
	nvl_conn_set_remove(oldest);
	return oldest;
}

void nvl_conn_set_choose(struct nvl_conn_set *set, const char *newcomer, unsigned spared,
			 struct nvl_conn_choice *choice)
{
	const struct nvl_conn_owner *own = find_owner(set, newcomer);

	nvl_list_for_each(owner, &set->owners, struct nvl_conn_owner, link) {
		struct nvl_conn_entry *oldest =
			nvl_container_of(owner->conns.next, struct nvl_conn_entry, link);
		unsigned count = owner->conn_count + (owner == own);

		if (count <= spared || count < choice->count)
			continue;
		if (!choice->entry || count > choice->count || oldest->arrival < choice->entry->arrival)
			*choice = (struct nvl_conn_choice){ oldest, count };
	}
}
