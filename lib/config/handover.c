#include "config/handover.h"

#include "config/change.h"
#include "config/retry.h"
#include "util/text.h"

/* An attempt to reach a silent machine may be under way most of the time. The exec simply ends it.
 * But a PCIe drive that is being attached may be writing to memory. */
static bool may_be_abandoned(const struct nvl_object *object)
{
	if (object->kind->family == NVL_CONTROLLER && !nvl_controller_is_remote(object->params))
		return false;
	return object->state == NVL_OBJECT_WAITING && object->kind->is_remote;
}

const struct nvl_object *nvl_config_find_unsettled(const struct nvl_config *config)
{
	for (enum nvl_family family = 0; family < NVL_FAMILIES; family++)
		nvl_list_for_each(object, &config->objects[family], struct nvl_object, in_family)
			if (object->state == NVL_OBJECT_DRAINING ||
			    (object->is_busy && !may_be_abandoned(object)))
				return object;
	return NULL;
}

/* Begins an object in a list. */
static void save_id(struct nvl_writer *writer, enum nvl_family family, const char *text)
{
	nvl_save_object(writer, NULL);
	nvl_save_text(writer, "type", nvl_families[family].name);
	nvl_save_text(writer, "name", text);
}

static bool read_id(struct nvl_reader saved, struct nvl_id *id)
{
	const char *type = nvl_saved_text(saved, "type", SIZE_MAX);

	for (enum nvl_family family = 0; family < NVL_FAMILIES; family++) {
		if (!strcmp(nvl_families[family].name, type)) {
			*id = nvl_id_of(family, "%s", nvl_saved_text(saved, "name", sizeof(id->text)));
			return true;
		}
	}
	return false;
}

/* A key's file may have changed or gone since it was read, and an upgrade must not change who is let in. */
static void save_keys(const struct nvl_config *config, struct nvl_writer *writer)
{
	nvl_save_list(writer, "keys");
	nvl_list_for_each(object, &config->objects[NVL_KEY], struct nvl_object, in_family) {
		const struct nvl_key *key = object->live;

		if (!key || key->kind == NVL_KEY_UNREAD)
			continue;
		nvl_save_object(writer, NULL);
		nvl_save_text(writer, "name", key->name);
		nvl_save_bool(writer, "is_for_tls", key->kind == NVL_KEY_TLS);
		nvl_save_uint(writer, "hash", key->secret.hash);
		nvl_save_bytes(writer, "secret", key->secret.bytes, key->secret.len);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

static void restore_key(struct nvl_config *config, struct nvl_reader saved)
{
	struct nvl_id id = nvl_id_of(NVL_KEY, "%s", nvl_saved_text(saved, "name", NVL_KEY_NAME_SIZE));
	struct nvl_object *object = nvl_config_find(config, &id);
	struct nvl_key *key = object ? object->live : NULL;
	size_t len;
	const void *secret = nvl_saved_bytes(saved, "secret", NVL_SECRET_MAX, &len);

	if (!key || (len != 32 && len != 48 && len != 64))
		return;
	key->secret =
		(struct nvl_secret){ .hash = (uint8_t)nvl_saved_uint(saved, "hash", 3), .len = (uint8_t)len };
	memcpy(key->secret.bytes, secret, len);
	key->kind = nvl_saved_bool(saved, "is_for_tls") ? NVL_KEY_TLS : NVL_KEY_DHCHAP;
	if (object->state == NVL_OBJECT_WAITING)
		nvl_object_attempt(object);
}

static void save_waiting(const struct nvl_config *config, struct nvl_writer *writer)
{
	nvl_save_list(writer, "waiting");
	nvl_list_for_each(object, &config->pending, struct nvl_object, in_pending) {
		if (!object->error)
			continue;
		save_id(writer, object->kind->family, object->name->text);
		nvl_save_uint(writer, "since", object->since);
		nvl_save_uint(writer, "errno", (uint64_t)object->error->code);
		nvl_save_text(writer, "message", object->error->message);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

/* Hosts wait for the start's first attempts. So a machine that was out of reach is only tried afterwards. */
static void restore_waiting(struct nvl_config *config, struct nvl_reader saved)
{
	struct nvl_error why = { .code = (int)nvl_saved_uint(saved, "errno", INT32_MAX) };
	struct nvl_id id;
	struct nvl_object *object = read_id(saved, &id) ? nvl_config_find(config, &id) : NULL;

	if (!object || object->state != NVL_OBJECT_WAITING)
		return;
	object->since = NVL_MIN(object->since, nvl_saved_uint(saved, "since", UINT64_MAX));
	if (!config->target->started || !object->kind->is_remote || why.code == ENOLINK)
		return;
	if (why.code == EINPROGRESS)
		why.code = EAGAIN;
	NVL_TEXT_COPY(why.message, nvl_saved_text(saved, "message", SIZE_MAX));
	nvl_object_make_wait(object, &why);
}

void nvl_config_save(const struct nvl_config *config, struct nvl_writer *writer)
{
	save_keys(config, writer);
	save_waiting(config, writer);
	nvl_save_list(writer, "drained");
	for (struct nvl_id *const *at = config->drained; at < config->drained + NVL_DRAINED_REMEMBERED;
	     at++) {
		if (*at) {
			save_id(writer, (*at)->family, (*at)->text);
			nvl_save_end(writer);
		}
	}
	nvl_save_end(writer);
	nvl_save_bytes(writer, "exported", config->exported,
		       NVL_MIN(config->exported_count, NVL_EXPORTED_REMEMBERED) * sizeof(*config->exported));
}

void nvl_config_restore(struct nvl_config *config, struct nvl_reader saved)
{
	struct nvl_id id;
	size_t len;
	const void *exported = nvl_saved_bytes(saved, "exported", SIZE_MAX, &len);

	config->exported_count = (unsigned)NVL_MIN(len / sizeof(*config->exported), NVL_EXPORTED_REMEMBERED);
	memcpy(config->exported, exported, config->exported_count * sizeof(*config->exported));
	nvl_for_each_saved(key, saved, "keys")
		restore_key(config, key);
	nvl_for_each_saved(object, saved, "waiting")
		restore_waiting(config, object);
	nvl_for_each_saved(object, saved, "drained")
		if (read_id(object, &id))
			nvl_config_remember_drained(config, &id);
}
