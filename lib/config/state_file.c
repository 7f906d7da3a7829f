#include "config/state_file.h"

#include "jsonrpc/server.h"
#include "pdu/digest.h"
#include "util/file.h"
#include "util/log.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT "nvlane state"
#define VERSION 2
/* The first line always has the same length. It lies within the first sector, which a disk writes whole or
 * not at all. */
#define FIRST_LINE                                                                                           \
	"{\"format\": \"" FORMAT "\", \"version\": 2, \"crc32c\": \"%08x\", \"length\": %8zu, \"calls\": ["
#define FIRST_LINE_SIZE 128
#define ENDING "\n]}\n"
#define REMEDY "; it is left as it is: restore it, or move it away to start afresh"
/* Rewriting once a quarter of the entries are stale costs each change the same at any size. */
#define STALE_ONE_IN 4

static size_t write_first_line(char line[FIRST_LINE_SIZE], uint32_t checksum, size_t length)
{
	return (size_t)snprintf(line, FIRST_LINE_SIZE, FIRST_LINE, checksum, length);
}

bool nvl_state_text_trim(const char *path, char *text, size_t *len)
{
	char line[FIRST_LINE_SIZE];
	size_t start = write_first_line(line, 0, 0), length_at = (size_t)(strrchr(line, ',') - line) - 8;

	if (*len < start)
		return false;

	size_t length = strtoul(text + length_at, NULL, 10);

	if (length < start || length > *len - strlen(ENDING))
		return false;
	write_first_line(line, nvl_digest(text + start, length - start), length);
	if (memcmp(text, line, start) != 0)
		return false;
	if (strcmp(text + length, ENDING) != 0)
		nvl_warn("%s: what follows byte %zu was never committed, and is ignored; after editing the "
			 "file, "
			 "remove \"crc32c\"",
			 path, length);
	*len = (size_t)(stpcpy(text + length, ENDING) - text);
	return true;
}

/* In version 1 the checksum covers everything after the first line. */
static bool has_checksum_of_version_1(const char *stored, const char *text, size_t len)
{
	const char *rest = strchr(text, '\n');
	char computed[16];

	if (!rest)
		return false;
	snprintf(computed, sizeof(computed), "%08x", nvl_digest(rest + 1, len - (size_t)(rest + 1 - text)));
	return !strcmp(stored, computed);
}

int nvl_state_text_check(struct json_object *root, const char *text, size_t len, bool is_verified,
			 struct nvl_error *err)
{
	const char *format = json_object_get_string(json_object_object_get(root, "format"));
	const char *stored = json_object_get_string(json_object_object_get(root, "crc32c"));
	struct json_object *version = json_object_object_get(root, "version");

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
	if (stored && json_object_get_int64(version) == 1)
		is_verified = has_checksum_of_version_1(stored, text, len);
	if (stored && !is_verified)
		return nvl_fail(
			err, EINVAL,
			"it is damaged: its checksum is wrong (after editing it, remove \"crc32c\")" REMEDY);
	if (!json_object_is_type(json_object_object_get(root, "calls"), json_type_array))
		return nvl_fail(err, EINVAL, "it is damaged: it has no array \"calls\"" REMEDY);
	return 0;
}

void nvl_state_text_explain_damage(struct nvl_error *err)
{
	struct nvl_error cause = *err;

	nvl_error_set(err, EINVAL, "it is damaged: %.700s" REMEDY, cause.message);
}

static void name_siblings(struct nvl_state_file *file)
{
	snprintf(file->lock_path, sizeof(file->lock_path), "%s.lock", file->path);
	snprintf(file->draft_path, sizeof(file->draft_path), "%s.new", file->path);
}

static int take_lock(struct nvl_state_file *file, const char *path, struct nvl_error *err)
{
	/* Links are resolved, so that two names for one file share a lock, and so that renaming the new file
	 * does not replace the link. */
	if (!*path || (!realpath(path, file->path) && !NVL_TEXT_COPY(file->path, path)))
		return nvl_fail(err, EINVAL, "--state-file '%s' is empty or too long", path);
	if (readlink(file->path, &(char){ 0 }, 1) > 0)
		return nvl_fail(err, ENOENT,
				"--state-file '%s' is a link that leads nowhere; restore the file, or name "
				"it directly to start afresh",
				path);
	name_siblings(file);
	file->lock_fd = nvl_lock_file_take(file->lock_path, err);
	if (file->lock_fd == -EWOULDBLOCK)
		return nvl_fail(err, EBUSY,
				"the state file %s is in use by another daemon; give each its own", path);
	return NVL_MIN(file->lock_fd, 0);
}

int nvl_state_file_open(const char *path, struct nvl_state_file **out, struct nvl_error *err)
{
	struct nvl_state_file *file = calloc(1, sizeof(*file));
	int rc = file ? take_lock(file, path, err) : nvl_fail_no_memory(err);

	if (rc) {
		free(file);
		return rc;
	}
	file->fd = -1;
	file->is_paused = true;
	*out = file;
	return 0;
}

void nvl_state_file_save(const struct nvl_state_file *file, struct nvl_writer *writer)
{
	nvl_save_text(writer, "path", file->path);
	nvl_save_fd(writer, "lock", file->lock_fd);
	nvl_save_bool(writer, "is_current", !file->is_paused && !nvl_state_file_has_changes(file));
	nvl_save_uint(writer, "stale_entries", file->stale);
}

int nvl_state_file_inherit(struct nvl_reader saved, const char *state, struct nvl_state_file **out,
			   struct nvl_error *err)
{
	struct nvl_state_file *file = calloc(1, sizeof(*file));

	if (!file)
		return nvl_fail_no_memory(err);
	NVL_TEXT_COPY(file->path, nvl_saved_text(saved, "path", sizeof(file->path)));
	file->lock_fd = *file->path ? nvl_saved_fd(saved, "lock") : -1;
	if (file->lock_fd < 0) {
		free(file);
		return nvl_fail(err, EBADMSG, "the handover record lacks the state file's lock");
	}
	name_siblings(file);
	file->inherited = nvl_saved_bool(saved, "is_current") ? strdup(state) : NULL;
	file->inherited_stale = nvl_saved_uint(saved, "stale_entries", UINT32_MAX);
	file->fd = -1;
	file->is_paused = true;
	*out = file;
	return 0;
}

static void clear_text(struct nvl_state_text *text)
{
	if (text->stream)
		fclose(text->stream);
	free(text->bytes);
	*text = (struct nvl_state_text){ 0 };
}

bool nvl_state_file_adopt(struct nvl_state_file *file, const char *state)
{
	file->is_current = state && !strcmp(state, file->inherited);
	free(file->inherited);
	file->inherited = NULL;
	if (file->is_current) {
		clear_text(&file->changes);
		file->stale = file->inherited_stale;
	}
	return file->is_current;
}

static void forget_descriptor(struct nvl_state_file *file)
{
	file->is_current = false;
	if (file->fd >= 0)
		close(file->fd);
	file->fd = -1;
}

void nvl_state_file_close(struct nvl_state_file *file)
{
	forget_descriptor(file);
	clear_text(&file->changes);
	nvl_lock_file_drop(file->lock_path, file->lock_fd);
	free(file->inherited);
	free(file);
}

void nvl_state_text_add(struct nvl_state_text *text, const char *entry)
{
	if (!text->stream)
		text->stream = open_memstream(&text->bytes, &text->len);
	text->count++;
	if (!entry || !text->stream || fprintf(text->stream, ",\n%s", entry) < 0 || fflush(text->stream))
		text->is_incomplete = true;
}

char *nvl_state_text_finish(struct nvl_state_text *text)
{
	char *whole = NULL;

	if (text->is_incomplete ||
	    asprintf(&whole, "{\"format\": \"" FORMAT "\", \"version\": %d, \"calls\": [%s" ENDING, VERSION,
		     text->len ? text->bytes + 1 : "") < 0)
		whole = NULL;
	clear_text(text);
	return whole;
}

void nvl_state_file_add(struct nvl_state_file *file, const char *entry, unsigned stale)
{
	nvl_state_text_add(&file->changes, entry);
	file->stale += stale;
}

bool nvl_state_file_has_changes(const struct nvl_state_file *file)
{
	return file->changes.count || (file->fd < 0 && !file->is_current);
}

bool nvl_state_file_should_shrink(const struct nvl_state_file *file)
{
	return file->stale * STALE_ONE_IN > file->entries + file->changes.count;
}

/* Somebody may have removed or replaced the file, and appending to the old one would then save nothing. */
bool nvl_state_file_can_append(struct nvl_state_file *file)
{
	struct stat held, named;
	bool is_in_place = file->fd >= 0 && !fstat(file->fd, &held) && !stat(file->path, &named) &&
			   held.st_ino == named.st_ino && held.st_dev == named.st_dev &&
			   (size_t)held.st_size == file->length + strlen(ENDING);

	if (!is_in_place)
		forget_descriptor(file);
	return is_in_place && !file->changes.is_incomplete &&
	       file->length + file->changes.len + strlen(ENDING) <= (size_t)NVL_CONFIG_FILE_MAX;
}

/* Reserves enough disk space for the largest request, and for a record of the removal of every object. */
int nvl_state_file_reserve(struct nvl_state_file *file, struct nvl_error *err)
{
	size_t needed = 2 * file->length + NVL_RPC_REQUEST_MAX, wanted = needed + needed / 4;
	struct rlimit limit;

	if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < needed)
		return nvl_fail(err, EFBIG, "cannot write the state file %s: %m", file->path);
	if (file->reserved >= needed)
		return 0;
	if (fallocate(file->fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)wanted) && errno != EOPNOTSUPP)
		return nvl_fail(err, errno, "cannot write the state file %s: %m", file->path);
	file->reserved = wanted;
	return 0;
}

static bool write_at(int fd, const char *bytes, size_t len, size_t offset)
{
	errno = ENOSPC; /* a short write sets none */
	return pwrite(fd, bytes, len, (off_t)offset) == (ssize_t)len;
}

int nvl_state_file_append(struct nvl_state_file *file, struct nvl_error *err)
{
	bool is_first = !file->entries; /* so that no comma comes before it */
	const char *bytes = file->changes.bytes + is_first;
	size_t len = file->changes.len - is_first, length = file->length + len;
	uint32_t checksum = nvl_digest_continue(file->checksum, bytes, len);
	char line[FIRST_LINE_SIZE];
	size_t line_len = write_first_line(line, checksum, length);
	bool are_durable = write_at(file->fd, bytes, len, file->length) &&
			   write_at(file->fd, ENDING, strlen(ENDING), length) && !fdatasync(file->fd);

	if (!are_durable || !write_at(file->fd, line, line_len, 0) || fdatasync(file->fd)) {
		int rc = nvl_fail(err, errno, "cannot write the state file %s: %m", file->path);

		forget_descriptor(file);
		return rc;
	}
	file->length = length;
	file->checksum = checksum;
	file->entries += file->changes.count;
	clear_text(&file->changes);
	return 0;
}

static int replace(struct nvl_state_file *file, const char *whole, struct nvl_error *err)
{
	unlink(file->draft_path);

	int fd = open(file->draft_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (fd >= 0 && nvl_file_replace(file->path, file->draft_path, fd, whole)) {
		forget_descriptor(file);
		file->fd = fd;
		return 0;
	}

	int rc = nvl_fail(err, errno, "cannot write the state file, through %s: %m", file->draft_path);

	unlink(file->draft_path);
	if (fd >= 0)
		close(fd);
	return rc;
}

int nvl_state_file_rewrite(struct nvl_state_file *file, struct nvl_state_text *text, struct nvl_error *err)
{
	const char *body = text->len ? text->bytes + 1 : "";
	char line[FIRST_LINE_SIZE], *whole = NULL;
	size_t body_len = strlen(body), length = write_first_line(line, 0, 0) + body_len;
	uint32_t checksum = nvl_digest(body, body_len);
	int rc;

	write_first_line(line, checksum, length);
	if (length + strlen(ENDING) > (size_t)NVL_CONFIG_FILE_MAX)
		rc = nvl_fail(err, EFBIG, "cannot write the state file %s: %m", file->path);
	else if (text->is_incomplete || asprintf(&whole, "%s%s" ENDING, line, body) < 0)
		rc = nvl_fail_no_memory(err);
	else
		rc = replace(file, whole, err);
	if (!rc) {
		file->length = length;
		file->checksum = checksum;
		file->entries = text->count;
		file->stale = file->reserved = 0;
		clear_text(&file->changes);
	}
	free(whole);
	clear_text(text);
	return rc;
}
