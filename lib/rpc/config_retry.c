/* Finding every mistake of one call. Only the real method judges it: after each failure, what it blames is
 * replaced by something harmless, or what it misses is made, and it runs again. So in the end the call has
 * made what later calls expect, and they fail only for mistakes of their own. */
#include "rpc/config_file.h"

#include "util/text.h"

#include <stdio.h>
#include <strings.h>

#define SUBSYSTEMS_MAX 65536
/* More than a method has parameters. */
#define REPLACED_MAX 128U

struct trial {
	struct nvl_walk *walk;
	struct nvl_check *check;
	struct nvl_target *target;
	const struct nvl_method *method;
	const char *name;
	struct json_object *params;
	struct nvl_rpc_request request;
	struct nvl_call call;
	struct json_object *replaced; /* its keys */
	bool is_duplicate;
};

/* A parameter, which may be absent. `path` leads to it from the call's parameters. */
struct place {
	struct json_object *owner;
	const char *key, *path[NVL_PARAM_DEPTH + 1];
};

static struct place place_of(const struct trial *trial, const char *outer, const char *key)
{
	if (outer)
		return (struct place){ json_object_object_get(trial->params, outer), key, { outer, key } };
	return (struct place){ trial->params, key, { key } };
}

static const char *text_at(struct place place)
{
	struct json_object *value = place.key ? json_object_object_get(place.owner, place.key) : NULL;

	return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

static bool was_replaced(const struct trial *trial, const char *key)
{
	return json_object_object_get_ex(trial->replaced, key, NULL);
}

static bool is_method(const struct trial *trial, const char *name)
{
	return !strcmp(trial->method->name, name);
}

static int run(struct trial *trial, bool quiet)
{
	json_object_put(trial->request.result);
	trial->request = (struct nvl_rpc_request){ .method = trial->name,
						   .params = trial->params,
						   .waited = UINT64_MAX };
	trial->call = (struct nvl_call){ .rpc = trial->walk->rpc,
					 .method = trial->method,
					 .request = &trial->request,
					 .decoder.quiet = quiet };
	return nvl_call_run(&trial->call);
}

/* `remedy` takes the place of one that is meant for a running target. */
static void note(struct trial *trial, struct place place, const char *remedy)
{
	static const char prefix[] = "Invalid parameters: ";
	const char *cause = trial->request.err.message;
	struct nvl_error mistake;

	if (trial->check->overflowed)
		return;
	if (!strncmp(cause, prefix, strlen(prefix)))
		cause += strlen(prefix);

	const char *end = remedy ? strrchr(cause, ';') : NULL;

	if (!remedy && trial->request.err.code == EEXIST && !strchr(cause, ';'))
		remedy = "change or remove one of the two";
	nvl_error_set(&mistake, EINVAL, "%s: %.*s%s%s", trial->name,
		      (int)(end ? (size_t)(end - cause) : strlen(cause)), cause, remedy ? "; " : "",
		      remedy ? remedy : "");
	nvl_check_note(trial->walk->file,
		       nvl_config_offset(trial->walk, place.key ? "params" : "method", place.path),
		       mistake.message);
}

/* Calls `method` with `options` and one text. */
static bool make(const struct trial *trial, const char *method, const char *options, const char *key,
		 const char *text)
{
	struct trial maker = { .walk = trial->walk,
			       .method = nvl_method_find(method),
			       .name = method,
			       .params = json_tokener_parse(options) };

	nvl_put_text(maker.params, key, text);

	int code = run(&maker, true);

	json_object_put(maker.request.result);
	json_object_put(maker.params);
	return !code;
}

static bool make_disk(const struct trial *trial, const char *name)
{
	return make(trial, "bdev_null_create", "{\"num_blocks\": 1, \"block_size\": 512}", "name", name);
}

static void make_drive(const struct trial *trial, const char *name)
{
	char options[128];

	snprintf(options, sizeof(options),
		 "{\"trtype\": \"tcp\", \"traddr\": \"" NVL_STAND_IN "%u\", \"subnqn\": \"none\"}",
		 ++trial->check->stand_ins);
	make(trial, "bdev_nvme_attach_controller", options, "name", name);
}

static bool make_subsystem(const struct trial *trial, const char *nqn)
{
	trial->target->settings.max_subsystems++;
	if (!make(trial, "nvmf_create_subsystem", "{\"max_namespaces\": 16384, \"free_form_nqns\": true}",
		  "nqn", nqn))
		return false;
	nvl_subsystem_find(trial->target->nvmf, nqn)->opts.free_form_nqns = false;
	return true;
}

static void note_missing(struct trial *trial, struct place place, unsigned *excuses, const char *remedy)
{
	if (strstr(text_at(place), NVL_STAND_IN) && trial->check->count)
		return;
	json_object_object_add(trial->check->missed, text_at(place), NULL);
	if (*excuses)
		--*excuses;
	else if (!trial->check->skipped_section)
		note(trial, place, remedy);
}

/* The disk that the call builds on. */
static struct place lower_disk(const struct trial *trial)
{
	struct place places[] = { place_of(trial, "namespace", "bdev_name"),
				  place_of(trial, NULL, "base_bdev_name"),
				  place_of(trial, NULL, "base_name") };

	for (size_t i = 0; i < NVL_COUNT(places); i++)
		if (text_at(places[i]))
			return places[i];
	return (struct place){ 0 };
}

enum outcome { NOT_MISSING, SUPPLIED, HOPELESS };

static enum outcome supply_disk(struct trial *trial)
{
	struct place lower = lower_disk(trial), place = lower.key ? lower : place_of(trial, NULL, "name");
	const char *name = text_at(place);
	struct nvl_uuid uuid;

	if (!name || nvl_target_find_bdev(trial->target, name, NULL))
		return NOT_MISSING;
	if (nvl_rehearse_namespace(trial->target, name))
		return SUPPLIED;
	if (!nvl_uuid_parse(name, &uuid) || !nvl_rehearsal_hides_uuids(trial->target))
		note_missing(trial, place, &trial->check->nameless_disks,
			     "create it earlier in the file, or correct the name");
	return lower.key && make_disk(trial, name) ? SUPPLIED : HOPELESS;
}

static enum outcome supply(struct trial *trial)
{
	const struct nvl_error *err = &trial->request.err;
	struct place nqn = place_of(trial, NULL, "nqn"), trtype = place_of(trial, "listen_address", "trtype");

	if (text_at(trtype) && strstr(err->message, "has no transport yet")) {
		note_missing(trial, trtype, &trial->check->nameless_transports,
			     "add a call of nvmf_create_transport");
		return make(trial, "nvmf_create_transport", "{}", "trtype", text_at(trtype)) ? SUPPLIED
											     : HOPELESS;
	}
	if (err->code != ENODEV)
		return NOT_MISSING;
	if (!text_at(nqn) || nvl_subsystem_find(trial->target->nvmf, text_at(nqn)))
		return supply_disk(trial);
	note_missing(trial, nqn, &trial->check->nameless_subsystems,
		     "create it earlier in the file, or correct the nqn");
	return make_subsystem(trial, text_at(nqn)) ? SUPPLIED : HOPELESS;
}

static struct place find_key(const struct trial *trial, const char *word, size_t len)
{
	json_object_object_foreach(trial->params, key, value) {
		if (!json_object_is_type(value, json_type_object)) {
			if (strlen(key) == len && !memcmp(key, word, len))
				return place_of(trial, NULL, key);
			continue;
		}
		json_object_object_foreach(value, inner, unused) {
			(void)unused;
			if (strlen(inner) == len && !memcmp(inner, word, len))
				return place_of(trial, key, inner);
		}
	}
	return (struct place){ 0 };
}

/* An error names the parameter before any other. */
static struct place blamed_by_method(const struct trial *trial)
{
	const char *at = trial->request.err.message;

	while (*at) {
		size_t len = *at == '\'' ? 1 + strcspn(at + 1, "'") : strcspn(at, " ,;:");
		struct place place = find_key(trial, at, len);

		if (place.key)
			return place;
		at += len + !!at[len];
	}
	return trial->request.err.code == EBUSY ? lower_disk(trial) : (struct place){ 0 };
}

static void put_stand_in(struct trial *trial, struct place place)
{
	bool is_nqn = strstr(place.key, "nqn") || !strcmp(place.key, "host");
	const char *trtype = text_at(place_of(trial, NULL, "trtype"));
	unsigned number = trial->check->stand_ins++ % 4096;
	char text[64];

	if (!strcmp(place.key, "trtype"))
		NVL_TEXT_COPY(text, "none");
	else if (!strcmp(place.key, "trsvcid"))
		snprintf(text, sizeof(text), "%u", UINT16_MAX - number);
	else if (!strcmp(place.key, "traddr") && trtype && !strcasecmp(trtype, "pcie"))
		snprintf(text, sizeof(text), "%x:ff:1f.7", UINT16_MAX - number);
	else
		snprintf(text, sizeof(text), "%s" NVL_STAND_IN "%u", is_nqn ? "nqn.2000-01.invalid:" : "",
			 trial->check->stand_ins);
	nvl_put_text(place.owner, place.key, text);
}

static const struct nvl_param *param_at(const struct trial *trial, struct place place)
{
	const struct nvl_param *param = trial->method->params;

	for (const char *const *key = place.path; param; key++) {
		while (param->name && strcmp(param->name, *key) != 0)
			param++;
		if (!param->name || !key[1])
			return param->name ? param : NULL;
		param = param->members;
	}
	return NULL;
}

/* Gives the parameter the value that is least in the way of other parameters and other calls. */
static bool replace(struct trial *trial, struct place place)
{
	const struct nvl_param *param = param_at(trial, place);

	if (!param) {
		json_object_object_del(place.owner, place.key);
		return true;
	}

	const char *key = place.key = param->name;
	bool required = param->flags & NVL_REQUIRED;

	json_object_object_add(trial->replaced, key, NULL);
	if (param->type == NVL_PARAM_TEXT &&
	    (required || !strcmp(key, "trsvcid") || !strcmp(key, "name") || !strcmp(key, "subnqn")))
		put_stand_in(trial, place);
	else if (!strcmp(key, "max_namespaces") || !strcmp(key, "max_io_size") ||
		 !strcmp(key, "max_subsystems"))
		nvl_put_uint(place.owner, key, nvl_param_max(param));
	else if (param->type == NVL_PARAM_BOOL && (required || !strcmp(key, "shared")))
		nvl_put_bool(place.owner, key, true);
	else if (!required)
		json_object_object_del(place.owner, key);
	else if (param->type == NVL_PARAM_UINT)
		nvl_put_uint(place.owner, key, param->min);
	else if (param->type == NVL_PARAM_CHOICE)
		nvl_put_text(place.owner, key, param->choices[0]);
	else
		return false;
	return true;
}

static bool get_past_decoder(struct trial *trial)
{
	const struct nvl_decoder *decoder = &trial->call.decoder;
	const char *const *fault = decoder->fault;
	struct place place = fault[1] ? place_of(trial, fault[0], fault[1]) : place_of(trial, NULL, fault[0]);

	if (place.key && was_replaced(trial, place.key) && param_at(trial, place))
		return false;
	note(trial, place, NULL);
	if (!place.key)
		return false;
	if (!decoder->meant || json_object_object_get_ex(place.owner, decoder->meant, NULL))
		return replace(trial, place);
	json_object_object_add(place.owner, decoder->meant,
			       json_object_get(json_object_object_get(place.owner, place.key)));
	json_object_object_del(place.owner, place.key);
	return true;
}

/* Later calls have either the same slip, or the NQN that was meant. */
static bool keep_bad_nqn(struct trial *trial, const char *nqn)
{
	const struct nvl_config_file *file = trial->walk->file;
	char quoted[NVL_NQN_SIZE + 2];
	size_t len = (size_t)snprintf(quoted, sizeof(quoted), "\"%s\"", nqn);
	const char *first = memmem(file->text, file->len, quoted, len);

	if (!first || !strstr(first + 1, quoted))
		return false;
	nvl_put_bool(trial->params, "free_form_nqns", true);
	json_object_object_add(trial->replaced, "free_form_nqns", NULL);
	return true;
}

/* An earlier call has missed what this one makes, so a stand-in has its name. */
static bool comes_late(struct trial *trial)
{
	bool is_subsystem = is_method(trial, "nvmf_create_subsystem");
	const char *name = text_at(place_of(trial, NULL, is_subsystem ? "nqn" : "name"));

	if (trial->request.err.code != EEXIST || !name ||
	    !json_object_object_get_ex(trial->check->missed, name, NULL))
		return false;
	json_object_object_del(trial->check->missed, name);
	put_stand_in(trial, place_of(trial, NULL, is_subsystem ? "nqn" : "name"));
	return true;
}

static bool get_past_method(struct trial *trial)
{
	enum outcome outcome = supply(trial);
	int code = trial->request.err.code;

	if (outcome != NOT_MISSING)
		return outcome == SUPPLIED;
	if (comes_late(trial))
		return true;

	struct place place = blamed_by_method(trial);

	if ((place.key && was_replaced(trial, place.key) && strcmp(place.key, "max_namespaces") != 0) ||
	    (code == ENOSPC && was_replaced(trial, "nsid")))
		return false;
	note(trial, place,
	     code == EBUSY && lower_disk(trial).key ? "a bdev can have one user, so name another" : NULL);
	if (code == ENOSPC && is_method(trial, "nvmf_create_subsystem")) {
		bool raised = trial->target->settings.max_subsystems < SUBSYSTEMS_MAX;

		trial->target->settings.max_subsystems = SUBSYSTEMS_MAX;
		return raised;
	}
	if (!place.key || was_replaced(trial, place.key) || !strcmp(place.key, "trtype") ||
	    (code == EEXIST && is_method(trial, "bdev_nvme_attach_controller")))
		return false;
	if (is_method(trial, "nvmf_create_subsystem") && !strcmp(place.key, "nqn") &&
	    !was_replaced(trial, "free_form_nqns") && keep_bad_nqn(trial, text_at(place)))
		return true;
	trial->is_duplicate |= code == EEXIST && !strcmp(place.key, "name");
	return replace(trial, place);
}

/* Leaves what a faulty call should have left, as far as that can be told. */
static void settle(struct trial *trial, bool made)
{
	struct nvl_check *check = trial->check;
	const char *name = text_at(place_of(trial, NULL, "name")),
		   *nqn = text_at(place_of(trial, NULL, "nqn"));
	bool attaches = is_method(trial, "bdev_nvme_attach_controller");
	bool creates_disk =
		!strncmp(trial->method->name, "bdev_", 5) && strstr(trial->method->name, "_create");

	if (is_method(trial, "nvmf_create_transport") && !made && trial->request.err.code != EEXIST)
		check->nameless_transports++;
	if ((creates_disk || attaches) && ((was_replaced(trial, "name") && !trial->is_duplicate) ||
					   was_replaced(trial, "base_name") || (!made && !name)))
		check->nameless_disks++;
	else if (creates_disk && !made)
		make_disk(trial, name);
	else if (attaches && !made && !nvl_target_find_drive(trial->target, name, NULL))
		make_drive(trial, name);
	if (is_method(trial, "nvmf_create_subsystem") && (was_replaced(trial, "nqn") || !nqn))
		check->nameless_subsystems++;
	else if (is_method(trial, "nvmf_create_subsystem") && !made)
		make_subsystem(trial, nqn);
	else if (was_replaced(trial, "free_form_nqns") && made)
		nvl_subsystem_find(trial->target->nvmf, nqn)->opts.free_form_nqns = false;
	if (made && is_method(trial, "nvmf_subsystem_add_ns") && was_replaced(trial, "nsid"))
		nvl_target_remove_ns(trial->target, nvl_subsystem_find(trial->target->nvmf, nqn),
				     (uint32_t)json_object_get_int64(trial->request.result), NULL);
}

static void try_until_made(struct trial *trial)
{
	int code = run(trial, false);

	if (code >= 0)
		return;
	for (unsigned tries = 0; code < 0 && tries < REPLACED_MAX; code = run(trial, true)) {
		tries += trial->call.is_decoded;
		trial->check->out_of_memory |= trial->request.err.code == ENOMEM;
		if (trial->check->out_of_memory || trial->check->overflowed ||
		    !(trial->call.is_decoded ? get_past_method(trial) : get_past_decoder(trial)))
			break;
	}
	settle(trial, code >= 0);
}

/* Under a mistyped key, if need be. */
static struct json_object *member_like(struct json_object *entry, const char *wanted)
{
	if (!json_object_is_type(entry, json_type_object) || json_object_object_get_ex(entry, wanted, NULL))
		return json_object_object_get(entry, wanted);
	json_object_object_foreach(entry, key, value)
		if (nvl_edit_distance(key, wanted) <= NVL_TYPO_MAX + 1)
			return value;
	return NULL;
}

void nvl_check_call(struct nvl_walk *walk, struct json_object *entry)
{
	const char *name = json_object_get_string(member_like(entry, "method"));
	const struct nvl_method *method = name ? nvl_method_find(name) : NULL;
	struct json_object *params = member_like(entry, "params");
	struct trial trial = { .walk = walk,
			       .check = walk->file->check,
			       .target = walk->rpc->target,
			       .method = method || !name ? method : nvl_method_guess(name),
			       .params = params };

	if (!trial.method) {
		const char *disk = text_at(place_of(&trial, NULL, "name"));

		if (walk->pass == NVL_PASS_RUNTIME && disk && (!name || strstr(name, "bdev")))
			make_disk(&trial, disk);
		return;
	}
	if (nvl_config_pass_of(trial.method) != walk->pass || trial.method->flags & NVL_NOT_FROM_FILES)
		return;
	trial.name = method ? name : trial.method->name;
	trial.params = params ? json_object_get(params) : json_object_new_object();
	trial.replaced = json_object_new_object();
	if (trial.params && trial.replaced)
		try_until_made(&trial);
	else
		trial.check->out_of_memory = true;
	json_object_put(trial.request.result);
	json_object_put(trial.params);
	json_object_put(trial.replaced);
}
