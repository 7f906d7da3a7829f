/* Checking a file: it is loaded into a rehearsal, and its mistakes are collected. */
#include "rpc/config_file.h"

#include "jsonrpc/text.h"
#include "rpc/state_file.h"
#include "util/file.h"
#include "util/text.h"

#include <stdlib.h>

#define MISTAKES_MAX 1000U
/* Each takes another pass over the text. */
#define SYNTAX_MISTAKES_MAX 100U

struct nvl_mistake {
	unsigned line, number;
	struct nvl_error what;
};

void nvl_check_note(const struct nvl_config_file *file, size_t at, const char *mistake)
{
	struct nvl_check *check = file->check;

	if (strstr(mistake, NVL_STAND_IN) && check->count)
		return;
	if (check->count == MISTAKES_MAX) {
		check->overflowed = true;
		return;
	}

	struct nvl_mistake *new = &check->mistakes[check->count];

	new->line = nvl_json_line_of(file->text, at);
	new->number = check->count++;
	nvl_error_set(&new->what, EINVAL, "%.400s:%u: %s", file->path, new->line, mistake);
}

static int compare_places(const void *left, const void *right)
{
	const struct nvl_mistake *a = left, *b = right;

	return a->line == b->line ? (int)a->number - (int)b->number : (int)a->line - (int)b->line;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the parser allows */
static void drop_duplicates(struct json_object *value)
{
	for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_object_array_length(value);
	     i++)
		drop_duplicates(json_object_array_get_idx(value, i));
	if (!json_object_is_type(value, json_type_object))
		return;
	json_object_object_foreach(value, key, member) {
		if (strstr(key, NVL_STAND_IN) == key)
			json_object_object_del(value, key);
		else
			drop_duplicates(member);
	}
}

/* False if there is a mistake that nothing can be read beyond. */
static bool parse(struct nvl_config_file *file)
{
	for (unsigned mended = 0;; mended++) {
		struct nvl_error fault;
		size_t at;

		file->root = nvl_json_parse(file->text, file->len, &at, &fault);
		if (mended)
			drop_duplicates(file->root);
		if (at == NVL_JSON_NOWHERE)
			return true;
		nvl_check_note(file, at, fault.message);
		if (mended == SYNTAX_MISTAKES_MAX ||
		    !nvl_json_mend(&file->text, &file->len, at, &fault, NVL_STAND_IN))
			return file->root;
		json_object_put(file->root);
	}
}

static bool check_state_header(struct nvl_config_file *file)
{
	struct nvl_error fault;

	if (file->check->count) /* the text is no longer what was summed */
		json_object_object_del(file->root, "crc32c");
	if (!nvl_state_file_check(file->root, file->text, file->len, &fault))
		return true;
	nvl_check_note(file, 0, fault.message);
	return fault.code != ENOTSUP &&
	       json_object_is_type(json_object_object_get(file->root, "calls"), json_type_array);
}

static int rehearse(struct nvl_rpc *rpc, const char *path, struct nvl_error *err)
{
	struct nvl_config_file *file = rpc->file;
	int rc = nvl_file_read_all(path, NVL_CONFIG_FILE_MAX, &file->text, &file->len, err);

	if (rc || !parse(file))
		return rc;
	file->is_state =
		!json_object_object_get(file->root, "subsystems") &&
		(json_object_object_get(file->root, "format") || json_object_object_get(file->root, "calls"));
	if (file->is_state && !check_state_header(file))
		return 0;
	if (nvl_config_walk(rpc, NVL_PASS_SHAPE, err))
		return 0;
	nvl_config_walk(rpc, NVL_PASS_STARTUP, err);
	return nvl_rpc_start_target(rpc, err);
}

static int conclude(struct nvl_check *check, const char *path, void (*report)(void *, const char *),
		    void *context, struct nvl_error *err)
{
	qsort(check->mistakes, check->count, sizeof(*check->mistakes), compare_places);
	for (unsigned i = 0; report && i < check->count; i++)
		report(context, check->mistakes[i].what.message);
	if (check->out_of_memory)
		return nvl_fail_no_memory(err);
	if (!check->count)
		return 0;
	return nvl_fail(err, EINVAL, "%s has %s%u mistake%s", path, check->overflowed ? "more than " : "",
			check->count, check->count > 1 ? "s" : "");
}

int nvl_rpc_check_file(const char *path, void (*report)(void *, const char *), void *context,
		       struct nvl_error *err)
{
	struct nvl_check check = { .mistakes = calloc(MISTAKES_MAX, sizeof(*check.mistakes)),
				   .missed = json_object_new_object() };
	struct nvl_target *target = nvl_target_new_rehearsal();
	struct nvl_rpc *rpc = target ? nvl_rpc_create(target) : NULL;
	int rc;

	if (rpc)
		rpc->file = calloc(1, sizeof(*rpc->file));
	if (rpc && rpc->file && check.mistakes && check.missed) {
		target->rpc = rpc;
		NVL_TEXT_COPY(rpc->file->path, path);
		rpc->file->check = &check;
		nvl_target_begin(target);
		rc = rehearse(rpc, path, err);
		nvl_target_end(target);
	} else {
		rc = nvl_fail_no_memory(err);
	}
	if (rpc)
		nvl_rpc_destroy(rpc);
	if (target)
		nvl_target_free(target, NULL);
	if (!rc)
		rc = conclude(&check, path, report, context, err);
	json_object_put(check.missed);
	free(check.mistakes);
	return rc;
}
