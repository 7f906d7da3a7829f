/* The saved form of objects: calls for save_config, and records for the state file. */
#pragma once

#include "config/object.h"

/* Adds a call to an array, and returns the object for its parameters. */
struct json_object *nvl_put_call(struct json_object *calls, const char *method);

/* The calls that would make one section of the configuration again, with those of the objects that wait.
 * Returns NULL for an unknown section. A `name` of NULL stands for all sections. */
struct json_object *nvl_config_section(struct nvl_config *config, const char *name);
struct json_object *nvl_config_section_names(void);

/* Makes room in the state file before a change, and makes the changes durable afterwards. Both do nothing
 * without a state file, and while it is paused. */
int nvl_record_prepare(struct nvl_config *config, struct nvl_error *err);
int nvl_record_save(struct nvl_config *config, struct nvl_error *err);
const char *nvl_record_path(const struct nvl_config *config);

/* Returns the text of a state file with all that the table has, whether or not the target keeps one. The
 * caller frees it. NULL without memory. */
char *nvl_record_all(struct nvl_config *config);
/* After an upgrade, returns whether the state file can stay as the previous program has left it. Syncing a
 * new one would hold up hosts whose disks are on the same device. */
bool nvl_record_adopt(struct nvl_config *config);

/* The rest is private to lib/config. */
void nvl_record_store(struct nvl_object *object);
void nvl_record_drop(struct nvl_object *object);
/* For changes that no call waits for. A failure is logged, and the next change saves them. */
void nvl_record_save_quietly(struct nvl_config *config);
void nvl_record_close(struct nvl_config *config);

void nvl_params_save(const struct nvl_kind *kind, const void *params, struct json_object *calls);
bool nvl_params_are_same(const struct nvl_kind *kind, const void *params, const void *others);
/* Whether the two differ only in what the kind's `update` can change. */
bool nvl_params_can_update(const struct nvl_kind *kind, const void *params, const void *others);
/* The names of the parameters that differ, separated by commas. */
void nvl_params_list_changes(const struct nvl_kind *kind, const void *params, const void *others, char *text,
			     size_t size);
