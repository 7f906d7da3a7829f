/* What an upgrade carries of the daemon beyond its configuration. */
#include "rpc/upgrade.h"

#include "config/state_file.h"
#include "nvme/handover.h"
#include "rpc/config_file.h"

#include <stdlib.h>

static void save_log(const struct nvl_rpc *rpc, struct nvl_writer *writer)
{
	nvl_save_text(writer, "level_in_effect", nvl_log_level_name(nvl_log_get_level()));
	nvl_save_text(writer, "level", nvl_log_level_name(rpc->levels[0]));
	nvl_save_text(writer, "print_level", nvl_log_level_name(rpc->levels[1]));
	nvl_save_list(writer, "log_flags");
	for (unsigned flag = 0; nvl_log_flag_names[flag]; flag++)
		if (nvl_log_flag_is_set(flag))
			nvl_save_text(writer, NULL, nvl_log_flag_names[flag]);
	nvl_save_end(writer);
}

static enum nvl_log_level read_level(struct nvl_reader saved, const char *name)
{
	const char *text = nvl_saved_text(saved, name, SIZE_MAX);

	for (unsigned level = 0; nvl_log_level_names[level]; level++)
		if (!strcmp(text, nvl_log_level_names[level]))
			return level;
	return NVL_LOG_NOTICE;
}

static void restore_log(struct nvl_rpc *rpc, struct nvl_reader saved)
{
	nvl_log_set_level(read_level(saved, "level_in_effect"));
	rpc->levels[0] = read_level(saved, "level");
	rpc->levels[1] = read_level(saved, "print_level");
	nvl_log_set_flag("all", false, NULL);
	nvl_for_each_saved(flag, saved, "log_flags")
		nvl_log_set_flag(nvl_saved_text(flag, NULL, SIZE_MAX), true, NULL);
}

static void save_uploads(const struct nvl_rpc *rpc, struct nvl_writer *writer)
{
	nvl_save_uint(writer, "last_upload", rpc->last_upload);
	nvl_save_list(writer, "uploads");
	for (const struct nvl_upload *upload = rpc->uploads; upload < rpc->uploads + NVL_UPLOADS_MAX;
	     upload++) {
		if (!upload->id)
			continue;
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "id", upload->id);
		nvl_save_bytes(writer, "text", upload->text, upload->len);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

/* Returns a copy of a file's bytes with a NUL after them, or NULL without memory. */
static char *copy_text(struct nvl_reader saved, size_t *len)
{
	const void *bytes = nvl_saved_bytes(saved, "text", (size_t)NVL_CONFIG_FILE_MAX, len);
	char *text = calloc(1, *len + 1);

	return text ? memcpy(text, bytes, *len) : NULL;
}

static void restore_uploads(struct nvl_rpc *rpc, struct nvl_reader saved)
{
	struct nvl_upload *upload = rpc->uploads;

	rpc->last_upload = (uint32_t)nvl_saved_uint(saved, "last_upload", UINT32_MAX);
	nvl_for_each_saved(item, saved, "uploads") {
		size_t len;
		char *text = upload < rpc->uploads + NVL_UPLOADS_MAX ? copy_text(item, &len) : NULL;

		if (text)
			*upload++ = (struct nvl_upload){ (uint32_t)nvl_saved_uint(item, "id", UINT32_MAX),
							 text, len, len + 1 };
	}
}

static void save_times(const struct nvl_reactors *reactors, struct nvl_writer *writer)
{
	nvl_save_list(writer, "reactors");
	for (unsigned i = 0; i < reactors->count; i++) {
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "core", reactors->at[i]->core.id);
		nvl_save_uint(writer, "started_at", reactors->at[i]->started_at);
		nvl_save_uint(writer, "busy_time", nvl_load(reactors->at[i]->busy_time));
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

static void restore_times(struct nvl_reactor *reactor, void *saved)
{
	nvl_for_each_saved(item, *(const struct nvl_reader *)saved, "reactors") {
		uint64_t started_at = nvl_saved_uint(item, "started_at", UINT64_MAX);
		uint64_t busy_time = nvl_saved_uint(item, "busy_time", UINT64_MAX);

		if (nvl_saved_uint(item, "core", UINT32_MAX) != reactor->core.id ||
		    started_at > reactor->started_at || busy_time > reactor->started_at - started_at)
			continue;
		reactor->started_at = started_at;
		nvl_count(reactor->busy_time, busy_time);
	}
}

void nvl_session_save(const struct nvl_rpc *rpc, struct nvl_writer *writer)
{
	save_log(rpc, writer);
	save_uploads(rpc, writer);
	save_times(&rpc->target->reactors, writer);
	nvl_nvme_save_default_host(writer);
	nvl_save_bool(writer, "had_state_file", rpc->has_restored);
	if (!rpc->file)
		return;
	nvl_save_object(writer, "config_file");
	nvl_save_text(writer, "path", rpc->file->path);
	nvl_save_bytes(writer, "text", rpc->file->text, rpc->file->len);
	nvl_save_bool(writer, "ignore_errors", rpc->file->ignore_errors);
	nvl_save_end(writer);
}

/* The file of -c is there only until framework_start_init. Its start-up calls have been made. */
int nvl_session_restore(struct nvl_rpc *rpc, struct nvl_reader saved, struct nvl_error *err)
{
	struct nvl_reader file = nvl_saved(saved, "config_file");
	size_t len;

	restore_log(rpc, saved);
	restore_uploads(rpc, saved);
	nvl_reactors_call(&rpc->target->reactors, restore_times, &saved);
	nvl_nvme_restore_default_host(saved);
	rpc->has_restored = nvl_saved_bool(saved, "had_state_file");
	if (!file.member)
		return 0;

	char *text = copy_text(file, &len);

	rpc->file = nvl_config_file_new(nvl_saved_text(file, "path", PATH_MAX), text, len);
	if (!rpc->file)
		return nvl_fail_no_memory(err);
	rpc->file->ignore_errors = nvl_saved_bool(file, "ignore_errors");
	return nvl_config_file_parse(rpc->file, err);
}
