/* A file's name derives from what hosts know the namespace by: its subsystem, its ID and its UUID. So the
 * reservations stay for as long as hosts take it for the same disk.
 *
 * A file goes only after the removal of its namespace has been saved. Otherwise a crash, or an apply that is
 * undone, would bring the namespace back with a fenced host free to write. */
#include "config/reservations.h"

#include "config/record.h"
#include "util/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct nvl_retired_reservations {
	struct nvl_retired_reservations *next;
	struct nvl_uuid name;
	char namespace[]; /* the text of its ID */
};

/* The text is part of the stored format, and must never change. */
static struct nvl_uuid name_of(const struct nvl_object *namespace, const struct nvl_uuid *disk)
{
	const struct nvl_namespace_params *params = namespace->params;
	const struct nvl_ns_opts *ns = &params->namespace;
	char text[NVL_UUID_TEXT_SIZE];
	struct nvl_uuid name;

	nvl_uuid_derive(&name, "nvlane reservations %s %u %s", params->nqn, ns->nsid,
			nvl_uuid_format(nvl_uuid_is_null(&ns->uuid) ? disk : &ns->uuid, text));
	return name;
}

/* The name that it had when it last had a disk. */
static struct nvl_uuid last_name_of(const struct nvl_object *namespace)
{
	return name_of(namespace, &((const struct nvl_namespace_params *)namespace->params)->seen.uuid);
}

static const char *path_of(const struct nvl_config *config, const struct nvl_uuid *name,
			   char path[NVL_RESERVATIONS_PATH_SIZE])
{
	char text[NVL_UUID_TEXT_SIZE];

	snprintf(path, NVL_RESERVATIONS_PATH_SIZE, "%s.reservations/%s.json", nvl_record_path(config),
		 nvl_uuid_format(name, text));
	return path;
}

static bool has_default_file(const struct nvl_object *namespace)
{
	return namespace->config->state &&
	       !*((const struct nvl_namespace_params *)namespace->params)->namespace.ptpl_file;
}

static bool has_had_a_disk(const struct nvl_object *namespace)
{
	return ((const struct nvl_namespace_params *)namespace->params)->seen.blocks;
}

/* Without memory the file stays, which does no harm: a new namespace would remove it. */
void nvl_reservations_retire(const struct nvl_object *namespace)
{
	if (!has_default_file(namespace) || !has_had_a_disk(namespace))
		return;

	size_t size = strlen(namespace->name->text) + 1;
	struct nvl_retired_reservations *retired = malloc(sizeof(*retired) + size);

	if (!retired)
		return;
	retired->name = last_name_of(namespace);
	memcpy(retired->namespace, namespace->name->text, size);
	retired->next = namespace->config->retired_reservations;
	namespace->config->retired_reservations = retired;
}

static bool is_retired(const struct nvl_config *config, const struct nvl_uuid *name)
{
	for (const struct nvl_retired_reservations *retired = config->retired_reservations; retired;
	     retired = retired->next)
		if (nvl_uuid_equal(&retired->name, name))
			return true;
	return false;
}

int nvl_reservations_prepare(const struct nvl_object *namespace, const struct nvl_uuid *disk,
			     char path[NVL_RESERVATIONS_PATH_SIZE], struct nvl_error *err)
{
	struct nvl_config *config = namespace->config;

	*path = '\0';
	if (!has_default_file(namespace))
		return 0;

	struct nvl_uuid name = name_of(namespace, disk), last_name = last_name_of(namespace);

	path_of(config, &name, path);
	if (has_had_a_disk(namespace) && nvl_uuid_equal(&name, &last_name))
		return 0;
	nvl_reservations_retire(namespace);
	if (nvl_unlocked(config->target, access(path, F_OK)))
		return 0;
	/* An apply that only gives the same disk another name removes the namespace, and adds it again. */
	if (config->is_applying && is_retired(config, &name))
		return 0;
	return nvl_unlocked(config->target, nvl_reservation_file_remove(path, err));
}

static bool is_in_use_again(const struct nvl_config *config, const struct nvl_retired_reservations *retired)
{
	struct nvl_id id = nvl_id_of(NVL_NAMESPACE, "%s", retired->namespace);
	const struct nvl_object *namespace = nvl_config_find(config, &id);

	if (!namespace || !has_default_file(namespace) || !has_had_a_disk(namespace))
		return false;

	const struct nvl_namespace_params *params = namespace->params;
	struct nvl_uuid name = last_name_of(namespace);

	return !params->seen.shared && nvl_uuid_equal(&name, &retired->name);
}

void nvl_reservations_sweep(struct nvl_config *config)
{
	char path[NVL_RESERVATIONS_PATH_SIZE];
	struct nvl_error err;

	for (const struct nvl_retired_reservations *retired = config->retired_reservations; retired;
	     retired = retired->next) {
		if (is_in_use_again(config, retired))
			continue;
		path_of(config, &retired->name, path);

		int rc = nvl_unlocked(config->target, nvl_reservation_file_remove(path, &err));

		if (rc)
			nvl_warn_limited("%s", err.message);
	}
	nvl_reservations_forget(config);
}

void nvl_reservations_forget(struct nvl_config *config)
{
	while (config->retired_reservations) {
		struct nvl_retired_reservations *retired = config->retired_reservations;

		config->retired_reservations = retired->next;
		free(retired);
	}
}
