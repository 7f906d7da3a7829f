/* Recording why a change is refused. The parameter and the missing object are fields of the change, so that
 * nobody has to parse the message. */
#include "config/change.h"

#include "config/stores.h"

#include <stdio.h>

#define MESSAGE_SIZE sizeof(((struct nvl_error *)0)->message)

int nvl_blame(struct nvl_change *change, const char *param, int rc)
{
	if (!rc)
		return 0;
	if (!change->rc) {
		change->rc = rc;
		change->param = param;
		*change->err = change->next;
	}
	if (change->report)
		change->report(change, param, change->next.message);
	return rc;
}

const char *nvl_reason_of(int errno_value)
{
	static const struct {
		int code;
		const char *reason;
	} reasons[] = {
		{ EINVAL, "invalid_parameter" }, { EEXIST, "already_exists" },
		{ ENOENT, "not_found" },	 { ENODEV, "not_found" },
		{ ENXIO, "not_found" },		 { ENOKEY, "not_found" },
		{ EADDRNOTAVAIL, "not_found" },	 { EBUSY, "in_use" },
		{ EADDRINUSE, "in_use" },	 { ENOSPC, "no_room" },
		{ ENOMEM, "no_room" },		 { ETIMEDOUT, "timed_out" },
		{ ESTALE, "replaced" },		 { ECONNREFUSED, "unreachable" },
		{ EHOSTUNREACH, "unreachable" }, { ENETUNREACH, "unreachable" },
		{ EACCES, "not_permitted" },	 { EPERM, "not_permitted" },
		{ EROFS, "not_permitted" },	 { ENOTSUP, "not_supported" },
		{ ENOLINK, "needs_object" },	 { EINPROGRESS, "in_progress" },
		{ EUCLEAN, "damaged" },
	};

	for (size_t i = 0; i < NVL_COUNT(reasons); i++)
		if (reasons[i].code == errno_value)
			return reasons[i].reason;
	return "failed";
}

const char *nvl_object_reason(const struct nvl_object *object)
{
	return object->state == NVL_OBJECT_DRAINING
		       ? "draining"
		       : nvl_reason_of(object->error ? object->error->code : ENOMEM);
}

static const char *part_of(const char *id_text, unsigned number, int *len)
{
	while (--number && strchr(id_text, '\t'))
		id_text = strchr(id_text, '\t') + 1;
	*len = (int)strcspn(id_text, "\t");
	return id_text;
}

/* Fills in one of the patterns of struct nvl_family_row. `user` is an ID too, and {u} stands for its first
 * part. */
static const char *expand(char to[MESSAGE_SIZE], const char *pattern, const char *id_text, const char *param,
			  const char *user)
{
	size_t used = 0;

	for (const char *at = pattern; *at && used < MESSAGE_SIZE; at++) {
		const char *piece = at;
		int len = 1;

		if (*at == '{') {
			const char *source = at[1] == 'p' ? param : at[1] == 'u' ? user : id_text;

			piece = part_of(source ?: "name", source == id_text ? (unsigned)(at[1] - '0') : 1,
					&len);
			at += 2;
		}
		used += (size_t)snprintf(to + used, MESSAGE_SIZE - used, "%.*s", len, piece);
	}
	return to;
}

/* A check reports each missing object only once. It does not report an object that an earlier, unreadable
 * call may have been meant to make. */
static bool is_excused(struct nvl_change *change, const struct nvl_id *id)
{
	struct nvl_config *config = change->config;
	const struct nvl_name *name = nvl_config_find_name(config, id);

	if (name && nvl_list_linked(&name->in_excused))
		return true;
	if (!change->report)
		return false;
	nvl_config_excuse(config, id);
	if (!config->excuses[id->family])
		return config->excuses_all;
	config->excuses[id->family]--;
	return true;
}

static void name_missing(struct nvl_change *change, const struct nvl_id *id, const char *reason)
{
	if (change->rc)
		return;
	change->missing = *id;
	change->reason = reason;
}

int nvl_refuse_missing(struct nvl_change *change, const struct nvl_id *id, const char *param)
{
	const struct nvl_family_row *family = &nvl_families[id->family];
	const char *remedy = change->report && family->file_remedy ? family->file_remedy : family->remedy;
	char text[MESSAGE_SIZE];

	if (is_excused(change, id))
		return 0;
	name_missing(change, id, nvl_reason_of(ENOENT));
	return nvl_refuse(change, param, family->missing_code, "%s%s%s",
			  expand(text, family->missing, id->text, param, NULL), remedy ? "; " : "",
			  remedy ?: "");
}

int nvl_refuse_unmet(struct nvl_change *change, const struct nvl_link *link)
{
	const struct nvl_object *needed = link->to->object;
	struct nvl_id id = nvl_id_of_name(link->to);
	const struct nvl_family_row *family = &nvl_families[id.family];
	char text[MESSAGE_SIZE];

	if (!needed || needed->state != NVL_OBJECT_WAITING || !needed->error)
		return nvl_refuse_missing(change, &id, link->param);
	name_missing(change, &id, nvl_reason_of(ENOENT));
	return nvl_refuse(change, link->param, family->missing_code, "%s; it is waiting: %s",
			  expand(text, family->missing, id.text, link->param, NULL), needed->error->message);
}

int nvl_refuse_duplicate(struct nvl_change *change, const struct nvl_object *old)
{
	const struct nvl_family_row *family = &nvl_families[old->kind->family];
	const char *remedy = change->report			? "; change or remove one of the two"
			     : old->state == NVL_OBJECT_WAITING ? "; it is waiting, so remove it first"
								: "";
	char text[MESSAGE_SIZE];

	if (old->state != NVL_OBJECT_DRAINING)
		return nvl_refuse(change, family->key_param, EEXIST, "%s%s",
				  expand(text, family->duplicate, old->name->text, NULL, NULL), remedy);
	change->reason = "draining";
	return nvl_refuse(change, family->key_param, EBUSY,
			  "%s %s is still draining: a disk has I/O of it; try again when that has ended",
			  family->name, nvl_id_show(old->name->text, (char[NVL_ID_SIZE]){ 0 }));
}

int nvl_refuse_in_use(struct nvl_change *change, const struct nvl_link *link, const char *param)
{
	const struct nvl_name *used = link->to;
	const char *user = link->from->name->text;
	char text[MESSAGE_SIZE];

	if (used->family == NVL_DISK && used->object && used->object->state == NVL_OBJECT_WAITING &&
	    link->from->kind->method)
		return nvl_refuse(change, param, EBUSY,
				  "bdev '%s' is missing, but the state file has it in use by %s %.*s; remove "
				  "that first",
				  used->text, link->from->kind->method, (int)strcspn(user, "\t"), user);

	const char *pattern =
		nvl_families[link->from->kind->family].as_user ?: nvl_families[used->family].in_use;

	return nvl_refuse(change, param, EBUSY, "%s",
			  expand(text, pattern ?: "'{1}' is used by {u}", used->text, NULL, user));
}

int nvl_refuse_full(struct nvl_change *change, const struct nvl_object *object)
{
	const struct nvl_family_row *family = &nvl_families[object->kind->family];
	char text[MESSAGE_SIZE], max[16];

	snprintf(max, sizeof(max), "%u", family->max);
	return nvl_refuse(change, NULL, ENOSPC, "%s",
			  expand(text, family->full, object->name->text, NULL, max));
}

int nvl_refuse_busy(struct nvl_change *change, const struct nvl_object *object)
{
	char name[NVL_ID_SIZE];

	if (!change->rc) {
		change->is_blocked = true;
		change->reason = nvl_reason_of(EINPROGRESS);
	}
	if (object->kind->family == NVL_STORE) {
		nvl_store_ask_for_turn(object);
		return nvl_refuse(change, NULL, EBUSY,
				  "the store on bdev '%s' is busy with another call; repeat this one",
				  object->name->text);
	}
	return nvl_refuse(change, NULL, EBUSY, "%s '%s' is being opened or closed; repeat this call",
			  nvl_families[object->kind->family].name, nvl_id_show(object->name->text, name));
}
