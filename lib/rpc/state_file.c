#include "rpc/state_file.h"

#include "jsonrpc/text.h"
#include "pdu/digest.h"
#include "rpc/rpc.h"
#include "util/file.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FORMAT "nvlane state"
#define VERSION 1
#define FIRST_LINE "{\"format\": \"" FORMAT "\", \"version\": %d, \"crc32c\": \"%08x\", \"calls\": [\n"
#define REMEDY "; it is left as it is: restore it, or move it away to start afresh"

int nvl_state_file_check(struct json_object *root, const char *text, size_t len, struct nvl_error *err)
{
	const char *format = json_object_get_string(json_object_object_get(root, "format"));
	const char *stored = json_object_get_string(json_object_object_get(root, "crc32c")),
		   *rest = strchr(text, '\n');
	struct json_object *version = json_object_object_get(root, "version");
	char computed[16] = "";

	if (!format || strcmp(format, FORMAT) != 0)
		return nvl_fail(err, EINVAL, "it is not a state file; a saved configuration goes with -c");
	if (!json_object_is_type(version, json_type_int) || json_object_get_int64(version) < 1)
		return nvl_fail(err, EINVAL,
				"it is damaged: its \"version\" is %.40s, not an integer such as %d" REMEDY,
				nvl_json_text(version), VERSION);
	if (json_object_get_int64(version) > VERSION)
		return nvl_fail(err, ENOTSUP,
				"it has format version %s, from a newer nvlane; this one reads up to %d",
				nvl_json_text(version), VERSION);
	if (rest)
		snprintf(computed, sizeof(computed), "%08x",
			 nvl_digest(rest + 1, len - (size_t)(rest + 1 - text)));
	if (stored && strcmp(stored, computed) != 0)
		return nvl_fail(
			err, EINVAL,
			"it is damaged: its checksum is wrong (after editing it, remove \"crc32c\")" REMEDY);
	if (!json_object_is_type(json_object_object_get(root, "calls"), json_type_array))
		return nvl_fail(err, EINVAL, "it is damaged: it has no array \"calls\"" REMEDY);
	return 0;
}

static int read_calls(const char *path, struct json_object **calls, struct nvl_error *err)
{
	size_t len, fault_at;
	char *text;
	int rc = nvl_file_read_all(path, NVL_CONFIG_FILE_MAX, &text, &len, err);

	if (rc) {
		free(text);
		return rc == -ENOENT ? 0 : rc;
	}

	struct json_object *root = nvl_json_parse(text, len, &fault_at, err);

	if (fault_at != NVL_JSON_NOWHERE) {
		rc = nvl_fail(err, EINVAL, "%s:%u: the state file is damaged: %s" REMEDY, path,
			      nvl_json_line_of(text, fault_at), err->message);
	} else {
		rc = nvl_state_file_check(root, text, len, err);
		if (rc)
			nvl_error_prefix(err, "%s: ", path);
		else
			*calls = json_object_get(json_object_object_get(root, "calls"));
	}
	json_object_put(root);
	free(text);
	return rc;
}

int nvl_state_file_open(struct nvl_state_file *file, const char *path, struct json_object **calls,
			struct nvl_error *err)
{
	*calls = NULL;
	*file = (struct nvl_state_file){ .draft_fd = -1 };
	/* Through a link, so that two names for one file share a lock, and the link survives the renaming. */
	if (!*path || (!realpath(path, file->path) && !NVL_TEXT_COPY(file->path, path)))
		return nvl_fail(err, EINVAL, "--state-file '%s' is empty or too long", path);
	if (readlink(file->path, &(char){ 0 }, 1) > 0)
		return nvl_fail(err, ENOENT,
				"--state-file '%s' is a link that leads nowhere; restore the file, or name "
				"it directly to start afresh",
				path);
	snprintf(file->lock_path, sizeof(file->lock_path), "%s.lock", file->path);
	snprintf(file->draft_path, sizeof(file->draft_path), "%s.new", file->path);
	file->lock_fd = nvl_lock_file_take(file->lock_path, err);
	if (file->lock_fd == -EWOULDBLOCK)
		return nvl_fail(err, EBUSY,
				"the state file %s is in use by another daemon; give each its own", path);
	if (file->lock_fd < 0)
		return file->lock_fd;

	int rc = read_calls(file->path, calls, err);

	if (rc)
		nvl_state_file_close(file);
	return rc;
}

static void drop_draft(struct nvl_state_file *file)
{
	if (file->draft_fd < 0)
		return;
	unlink(file->draft_path);
	close(file->draft_fd);
	file->draft_fd = -1;
}

void nvl_state_file_close(struct nvl_state_file *file)
{
	drop_draft(file);
	nvl_lock_file_drop(file->lock_path, file->lock_fd);
	free(file->written);
}

int nvl_state_file_prepare(struct nvl_state_file *file, struct nvl_error *err)
{
	off_t room = (off_t)(file->written ? strlen(file->written) : 0) + NVL_RPC_REQUEST_MAX;

	drop_draft(file);
	unlink(file->draft_path);
	file->draft_fd = open(file->draft_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (file->draft_fd >= 0 && (!fallocate(file->draft_fd, 0, 0, room) || errno == EOPNOTSUPP))
		return 0;

	int rc = nvl_fail(err, errno, "cannot write the state file, through %s: %m", file->draft_path);

	drop_draft(file);
	return rc;
}

/* The checksum covers everything after the first line. */
static char *render(struct json_object *calls)
{
	char *body = NULL, *text = NULL;
	size_t len, count = json_object_array_length(calls);
	FILE *stream = open_memstream(&body, &len);

	if (!stream)
		return NULL;
	for (size_t i = 0; i < count; i++)
		fprintf(stream, "%s%s\n", nvl_json_text(json_object_array_get_idx(calls, i)),
			i + 1 < count ? "," : "");
	fputs("]}\n", stream);

	bool failed = ferror(stream);

	if (fclose(stream) || failed ||
	    asprintf(&text, FIRST_LINE "%s", VERSION, nvl_digest(body, len), body) < 0)
		text = NULL;
	free(body);
	return text;
}

static int replace(struct nvl_state_file *file, const char *text, struct nvl_error *err)
{
	size_t len = strlen(text);
	int rc = file->draft_fd < 0 ? nvl_state_file_prepare(file, err) : 0;

	if (rc)
		return rc;
	errno = EFBIG;
	if (len > (size_t)NVL_CONFIG_FILE_MAX ||
	    !nvl_file_replace(file->path, file->draft_path, file->draft_fd, text))
		return nvl_fail(err, errno, "cannot write the state file %s: %m", file->path);
	return 0;
}

int nvl_state_file_write(struct nvl_state_file *file, struct json_object *calls, struct nvl_error *err)
{
	char *text = calls ? render(calls) : NULL;
	int rc = 0;

	if (!text)
		rc = nvl_fail_no_memory(err);
	else if (!file->written || strcmp(text, file->written) != 0)
		rc = replace(file, text, err);
	drop_draft(file);
	free(file->written);
	file->written = rc ? NULL : text;
	if (rc)
		free(text);
	return rc;
}
