/* The table itself: names, objects, and the links between them. */
#include "config/controllers.h"

#include "config/record.h"
#include "config/retry.h"
#include "config/state_file.h"
#include "util/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct nvl_id nvl_id_of(enum nvl_family family, const char *format, ...)
{
	struct nvl_id id;
	va_list args;

	id.family = family;
	va_start(args, format);
	vsnprintf(id.text, sizeof(id.text), format, args);
	va_end(args);
	return id;
}

struct nvl_id nvl_id_of_name(const struct nvl_name *name)
{
	return nvl_id_of(name->family, "%s", name->text);
}

bool nvl_id_parent(const struct nvl_id *id, struct nvl_id *parent)
{
	const struct nvl_family_row *family = &nvl_families[id->family];
	size_t len = 0;

	for (unsigned part = 0; part < family->parent_parts; part++) {
		len += part && id->text[len];
		len += strcspn(id->text + len, "\t");
	}
	*parent = nvl_id_of(family->parent, "%.*s", (int)len, id->text);
	return family->parent_parts;
}

const char *nvl_id_show(const char *id_text, char text[NVL_ID_SIZE])
{
	nvl_text_copy(text, NVL_ID_SIZE, id_text);
	for (char *tab = strchr(text, '\t'); tab; tab = strchr(tab, '\t'))
		*tab = ' ';
	return text;
}

static uint32_t hash_of(const struct nvl_id *id)
{
	return nvl_text_hash(id->text) + id->family;
}

struct nvl_name *nvl_config_find_name(const struct nvl_config *config, const struct nvl_id *id)
{
	uint32_t hash = hash_of(id);

	nvl_index_for_each(name, &config->names, hash, struct nvl_name, by_id)
		if (name->family == id->family && !strcmp(name->text, id->text))
			return name;
	return NULL;
}

struct nvl_object *nvl_config_find(const struct nvl_config *config, const struct nvl_id *id)
{
	const struct nvl_name *name = nvl_config_find_name(config, id);

	return name ? name->object : NULL;
}

/* Finds or creates the entry for an ID, and takes a reference to it. */
static struct nvl_name *hold_name(struct nvl_config *config, const struct nvl_id *id)
{
	struct nvl_name *name = nvl_config_find_name(config, id);
	size_t size = strlen(id->text) + 1;

	if (!name) {
		name = calloc(1, sizeof(*name) + size);
		if (!name)
			return NULL;
		name->family = id->family;
		memcpy(name->text, id->text, size);
		nvl_list_init(&name->links);
		nvl_index_add(&config->names, &name->by_id, hash_of(id));
	}
	name->references++;
	return name;
}

static void drop_name(struct nvl_config *config, struct nvl_name *name)
{
	if (--name->references)
		return;
	nvl_index_remove(&config->names, &name->by_id);
	free(name);
}

void nvl_config_excuse(struct nvl_config *config, const struct nvl_id *id)
{
	struct nvl_name *name = nvl_config_find_name(config, id);

	if (name && nvl_list_linked(&name->in_excused))
		return;
	name = hold_name(config, id);
	if (name)
		nvl_list_append(&config->excused, &name->in_excused);
}

struct nvl_object *nvl_object_new(struct nvl_config *config, const struct nvl_kind *kind, const void *params)
{
	struct nvl_id id = kind->key(params);
	struct nvl_object *object = malloc(sizeof(*object) + kind->size);
	struct nvl_name *name = object ? hold_name(config, &id) : NULL;

	if (!name) {
		free(object);
		return NULL;
	}
	*object = (struct nvl_object){ .config = config,
				       .kind = kind,
				       .name = name,
				       .params = memcpy(object + 1, params, kind->size),
				       .serial = ++config->last_serial,
				       .due_at = UINT64_MAX };
	return object;
}

void nvl_object_bind(struct nvl_object *object)
{
	struct nvl_config *config = object->config;
	struct nvl_object *old = object->name->object;

	object->replaces = NULL;
	if (old == object)
		return;
	object->name->object = object;
	nvl_list_append(old ? &old->in_family : &config->objects[object->kind->family], &object->in_family);
	if (!old) {
		config->counts[object->kind->family]++;
		return;
	}
	object->serial = old->serial;
	object->record = old->record;
	old->record = NULL;
	nvl_object_free(old);
}

bool nvl_object_add_link(struct nvl_object *object, enum nvl_role role, const char *param,
			 const struct nvl_id *id)
{
	struct nvl_link *link = malloc(sizeof(*link)), **end = &object->links;
	struct nvl_name *name = link ? hold_name(object->config, id) : NULL;

	if (!name) {
		free(link);
		return false;
	}
	*link = (struct nvl_link){ .from = object, .to = name, .role = role, .param = param };
	nvl_list_append(&name->links, &link->in_name);
	name->link_counts[object->kind->family]++;
	while (*end)
		end = &(*end)->next;
	*end = link;
	return true;
}

/* A found object that is not present, such as the disk of a controller that waits, stays in the table only
 * while something links to it. So it is freed with the last link, unless it has a live thing, as a volume
 * without its external parent does. */
/* NOLINTNEXTLINE(misc-no-recursion): from a user to a found object, and to its parent */
void nvl_links_free(struct nvl_link *links)
{
	for (struct nvl_link *link = links, *next; link; link = next) {
		struct nvl_name *name = link->to;
		struct nvl_object *needed = name->object;

		next = link->next;
		nvl_list_remove(&link->in_name);
		name->link_counts[link->from->kind->family]--;
		if (needed && needed->kind->is_found && !needed->is_present && !needed->is_busy &&
		    !needed->live && nvl_list_empty(&name->links))
			nvl_object_free(needed);
		drop_name(link->from->config, name);
		free(link);
	}
}

/* NOLINTNEXTLINE(misc-no-recursion) */
void nvl_object_free(struct nvl_object *object)
{
	struct nvl_config *config = object->config;

	nvl_record_drop(object);
	if (object->name->object == object) {
		if (object->kind->forget)
			object->kind->forget(object);
		object->name->object = NULL;
		config->counts[object->kind->family]--;
	}
	nvl_list_remove(&object->in_family);
	nvl_list_remove(&object->in_pending);
	nvl_list_remove(&object->in_queue);
	nvl_links_free(object->links);
	drop_name(config, object->name);
	free(object->error);
	nvl_wipe(object->params, object->kind->size); /* a Ceph key can be among them */
	free(object);
}

struct nvl_object *nvl_object_needed(const struct nvl_object *object, enum nvl_family family)
{
	for (const struct nvl_link *link = object->links; link; link = link->next)
		if (link->to->family == family)
			return link->to->object;
	return NULL;
}

const struct nvl_link *nvl_object_unmet_need(const struct nvl_object *object)
{
	for (const struct nvl_link *link = object->links; link; link = link->next) {
		const struct nvl_object *needed = link->to->object;

		if (nvl_link_is_need(link) &&
		    (!needed || !needed->is_present || needed->state == NVL_OBJECT_DRAINING))
			return link;
	}
	return NULL;
}

/* Of two objects that exclude each other and both wait, the older one may be made. */
bool nvl_link_is_rival(const struct nvl_link *link, const struct nvl_object *object)
{
	const struct nvl_object *other = link->from;

	return other != object && other != object->replaces &&
	       (other->state != NVL_OBJECT_WAITING || other->serial < object->serial);
}

struct nvl_object *nvl_object_rival(const struct nvl_object *object, const struct nvl_id *id)
{
	struct nvl_name *name = nvl_config_find_name(object->config, id);

	if (name)
		nvl_list_for_each(link, &name->links, struct nvl_link, in_name)
			if (nvl_link_is_rival(link, object))
				return link->from;
	return NULL;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as objects are stacked */
static void visit_after_needs(struct nvl_object *object, void (*visit)(struct nvl_object *, void *),
			      void *arg)
{
	if (!object || object->walk == object->config->last_walk)
		return;
	object->walk = object->config->last_walk;
	for (const struct nvl_link *link = object->links; link; link = link->next)
		visit_after_needs(link->to->object, visit, arg);
	visit(object, arg);
}

void nvl_config_walk(struct nvl_config *config, void (*visit)(struct nvl_object *object, void *arg),
		     void *arg)
{
	config->last_walk++;
	for (enum nvl_family family = 0; family < NVL_FAMILIES; family++)
		nvl_list_for_each(object, &config->objects[family], struct nvl_object, in_family)
			visit_after_needs(object, visit, arg);
}

static struct nvl_config *new_table(struct nvl_target *target, const struct nvl_config *base)
{
	struct nvl_config *config = calloc(1, sizeof(*config));

	if (!config)
		return NULL;
	config->target = target;
	config->base = base;
	config->settings = target ? &target->settings : &config->draft_settings;
	if (base)
		config->draft_settings = *base->settings;
	else
		nvl_settings_init(&config->draft_settings);
	for (enum nvl_family family = 0; family < NVL_FAMILIES; family++)
		nvl_list_init(&config->objects[family]);
	nvl_list_init(&config->pending);
	nvl_list_init(&config->excused);
	nvl_list_init(&config->spared);
	if (!nvl_retries_init(config) || !nvl_subsystems_add_discovery(config)) {
		nvl_config_free(config);
		return NULL;
	}
	if (target)
		nvl_disks_watch(config);
	return config;
}

struct nvl_config *nvl_config_new(struct nvl_target *target)
{
	return new_table(target, NULL);
}

struct nvl_config *nvl_config_new_draft(const struct nvl_config *base)
{
	return new_table(NULL, base);
}

static void free_objects(struct nvl_config *config)
{
	for (enum nvl_family family = NVL_FAMILIES; family--;)
		nvl_list_drain(object, &config->objects[family], struct nvl_object, in_family)
			nvl_object_free(object);
	nvl_list_drain(name, &config->excused, struct nvl_name, in_excused)
		drop_name(config, name);
	for (unsigned i = 0; i < NVL_DRAINED_REMEMBERED; i++)
		free(config->drained[i]);
}

void nvl_config_free(struct nvl_config *config)
{
	if (!config)
		return;
	nvl_retries_stop(config);
	nvl_discoveries_stop(config);
	if (config->target && config->target->config) { /* its drives and Ceph disks outlive the table */
		nvl_target_begin(config->target);
		config->target->config = NULL;
		config->target->watcher = NULL;
		nvl_record_close(config);
		nvl_target_end(config->target);
	}
	free_objects(config);
	free(config->retries);
	free(config);
}
