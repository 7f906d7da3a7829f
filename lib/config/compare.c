/* Comparing the parameters of two objects of one kind, by the calls that would save them. */
#include "config/record.h"

#include <stdio.h>

static struct json_object *calls_of(const struct nvl_kind *kind, const void *params)
{
	struct json_object *calls = json_object_new_array();

	nvl_params_save(kind, params, calls);
	return calls;
}

bool nvl_params_are_same(const struct nvl_kind *kind, const void *params, const void *others)
{
	if (kind->is_same)
		return kind->is_same(kind, params, others);

	struct json_object *these = calls_of(kind, params), *those = calls_of(kind, others);
	bool are_same = json_object_equal(these, those);

	json_object_put(these);
	json_object_put(those);
	return are_same;
}

/* Gives the parameters of the first call, with the members of an object beside the others. */
static struct json_object *flatten(const struct nvl_kind *kind, const void *params)
{
	struct json_object *calls = calls_of(kind, params), *flat = json_object_new_object();
	struct json_object *first = calls ? json_object_array_get_idx(calls, 0) : NULL;

	if (first) {
		json_object_object_foreach(json_object_object_get(first, "params"), key, value) {
			if (!json_object_is_type(value, json_type_object)) {
				nvl_put(flat, key, json_object_get(value));
				continue;
			}
			json_object_object_foreach(value, inner_key, inner)
				nvl_put(flat, inner_key, json_object_get(inner));
		}
	}
	json_object_put(calls);
	return flat;
}

/* The keys of the result are the parameters that differ. NULL without memory. */
static struct json_object *find_changes(const struct nvl_kind *kind, const void *params, const void *others)
{
	struct json_object *changes = flatten(kind, params), *those = flatten(kind, others);

	if (!changes || !those) {
		json_object_put(changes);
		json_object_put(those);
		return NULL;
	}
	json_object_object_foreach(those, key, value) {
		if (json_object_equal(value, json_object_object_get(changes, key)))
			json_object_object_del(changes, key);
		else
			json_object_object_add(changes, key, NULL);
	}
	json_object_put(those);
	return changes;
}

bool nvl_params_can_update(const struct nvl_kind *kind, const void *params, const void *others)
{
	if (kind->can_update)
		return kind->can_update(params, others);

	struct json_object *changes = kind->mutable ? find_changes(kind, params, others) : NULL;

	if (!changes)
		return false;
	for (const char *const *name = kind->mutable; *name; name++)
		json_object_object_del(changes, *name);

	bool can_update = !json_object_object_length(changes);

	json_object_put(changes);
	return can_update;
}

void nvl_params_list_changes(const struct nvl_kind *kind, const void *params, const void *others, char *text,
			     size_t size)
{
	struct json_object *changes = find_changes(kind, params, others);
	size_t used = 0;

	*text = '\0';
	if (!changes)
		return;
	json_object_object_foreach(changes, key, value) {
		(void)value;
		if (used < size)
			used += (size_t)snprintf(text + used, size - used, "%s%s", used ? ", " : "", key);
	}
	json_object_put(changes);
}
