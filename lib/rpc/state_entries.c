/* The order in which a state file's entries are restored. The file is a log, so it may have several records
 * of one object, and an object may come before one that it is a part of. */
#include "rpc/config_file.h"

#include <stdlib.h>

#define STALE UINT32_MAX

/* Fills in the position of each record, or STALE if a later record replaces or removes it. A record that
 * replaces an earlier one takes over that one's position. */
static bool place_records(const struct nvl_config_file *file, uint32_t *places)
{
	struct json_object *latest = json_object_new_object(); /* the index of each object's record */
	bool has_memory = latest;

	for (const struct nvl_entry *entry = file->entries; has_memory && entry < file->entries + file->count;
	     entry++) {
		struct json_object *id = json_object_object_get(entry->json, "object"), *earlier;

		if (entry->nested != NVL_NOT_NESTED)
			continue;
		places[entry->index] = entry->index;
		if (!id)
			continue;

		const char *key = nvl_json_text(id);

		if (json_object_object_get_ex(latest, key, &earlier)) {
			places[entry->index] = places[json_object_get_int64(earlier)];
			places[json_object_get_int64(earlier)] = STALE;
		}
		if (json_object_get_boolean(json_object_object_get(entry->json, "removed"))) {
			places[entry->index] = STALE;
			json_object_object_del(latest, key);
		} else {
			has_memory = nvl_put(latest, key, json_object_new_int64(entry->index));
		}
	}
	json_object_put(latest);
	return has_memory;
}

/* A record with no method is that of a controller's disk. */
static unsigned rank_of(const struct nvl_entry *entry)
{
	if (!entry->method)
		return NVL_DISK;
	return entry->method->kind ? entry->method->kind->family : NVL_FAMILIES;
}

static int compare(const void *left, const void *right, void *arg)
{
	const struct nvl_entry *a = left, *b = right;
	const uint32_t *places = arg;

	if (rank_of(a) != rank_of(b))
		return (int)rank_of(a) - (int)rank_of(b);
	if (places[a->index] != places[b->index])
		return places[a->index] < places[b->index] ? -1 : 1;
	return (int)(a->nested + 1) - (int)(b->nested + 1); /* NVL_NOT_NESTED wraps around, and comes first */
}

bool nvl_state_entries_fold(struct nvl_config_file *file)
{
	uint32_t *places = calloc(file->count + 1, sizeof(*places));
	bool has_memory = places && place_records(file, places);
	size_t kept = 0;

	for (size_t i = 0; has_memory && i < file->count; i++)
		if (places[file->entries[i].index] != STALE)
			file->entries[kept++] = file->entries[i];
	file->count = kept;
	if (kept)
		qsort_r(file->entries, kept, sizeof(*file->entries), compare, places);
	free(places);
	return has_memory;
}
