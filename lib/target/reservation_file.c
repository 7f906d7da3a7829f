/* A namespace's ptpl_file, or the file beside the state file that stands in for one. It has SPDK's format, so
 * that either target can read what the other wrote. */
#include "target/target.h"

#include "jsonrpc/build.h"
#include "jsonrpc/text.h"
#include "target/handover.h"
#include "util/file.h"
#include "util/text.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILE_MAX (1 * MIB)
/* Files of version 1 have no "version" key, since SPDK would refuse a file with that key. */
#define VERSION 1

struct reservation_file {
	struct nvl_reservation_store base;
	struct nvl_uuid disk;
	int lock_fd; /* a default file needs none, since the state file's lock covers it */
	bool has_directory;
	char path[];
};

#define SIBLING_SIZE (PATH_MAX + 8)

static const char *sibling(const char *path, const char *suffix, char to[SIBLING_SIZE])
{
	snprintf(to, SIBLING_SIZE, "%s.%s", path, suffix);
	return to;
}

static struct json_object *encode(const struct reservation_file *file, const struct nvl_reservation *state)
{
	struct json_object *root = json_object_new_object();
	const struct nvl_registrant *holder = NULL;
	unsigned count = state->persists ? state->count : 0;

	for (unsigned i = count; i--;)
		if (nvl_reservation_is_held_by(state, &state->registrants[i].host))
			holder = &state->registrants[i];
	nvl_put_bool(root, "ptpl", state->persists);
	nvl_put_uint(root, "rtype", holder ? state->type : NVL_UNRESERVED);
	nvl_put_uint(root, "crkey", holder ? holder->key : 0);
	nvl_put_uuid(root, "bdev_uuid", &file->disk);
	if (holder)
		nvl_put_uuid(root, "holder_uuid", &holder->host);

	struct json_object *rows = nvl_put_array(root, "registrants");

	for (unsigned i = 0; i < count; i++) {
		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_uint(row, "rkey", state->registrants[i].key);
		nvl_put_uuid(row, "host_uuid", &state->registrants[i].host);
	}
	return root;
}

/* The directory of the default files is made when a host first needs it. */
static int make_directory(struct reservation_file *file, struct nvl_error *err)
{
	char copy[PATH_MAX];

	NVL_TEXT_COPY(copy, file->path);

	const char *directory = dirname(copy);

	if (mkdir(directory, 0700) && errno != EEXIST)
		return nvl_fail(err, errno, "cannot create %s: %m", directory);
	file->has_directory = nvl_file_sync_directory(directory);
	return file->has_directory ? 0 : nvl_fail(err, errno, "cannot sync the parent of %s: %m", directory);
}

static int save(struct nvl_reservation_store *store, const struct nvl_reservation *state,
		struct nvl_error *err)
{
	struct reservation_file *file = nvl_container_of(store, struct reservation_file, base);
	int rc = store->is_default && !file->has_directory ? make_directory(file, err) : 0;

	if (rc)
		return rc;

	struct json_object *root = encode(file, state);
	const char *text = root ? nvl_json_text(root) : NULL;
	char draft_path[SIBLING_SIZE];

	unlink(sibling(file->path, "new", draft_path));

	int fd = open(draft_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (!text) {
		rc = nvl_fail_no_memory(err);
	} else if (fd < 0 || !nvl_file_replace(file->path, draft_path, fd, text)) {
		rc = nvl_fail(err, errno, "cannot write the ptpl_file %s: %m", file->path);
		unlink(draft_path);
	}
	if (fd >= 0)
		close(fd);
	json_object_put(root);
	return rc;
}

static bool get_uuid(struct json_object *object, const char *key, struct nvl_uuid *uuid)
{
	struct json_object *value = json_object_object_get(object, key);

	return json_object_is_type(value, json_type_string) &&
	       nvl_uuid_parse(json_object_get_string(value), uuid);
}

static bool is_unsigned(struct json_object *value)
{
	return json_object_is_type(value, json_type_int) && json_object_get_int64(value) >= 0;
}

/* Returns what is wrong, or NULL. */
static const char *decode(struct json_object *root, struct nvl_reservation *state, struct nvl_uuid *disk)
{
	struct json_object *rows = json_object_object_get(root, "registrants"),
			   *type = json_object_object_get(root, "rtype"),
			   *persists = json_object_object_get(root, "ptpl");

	if (!get_uuid(root, "bdev_uuid", disk) || !json_object_is_type(rows, json_type_array) ||
	    !json_object_is_type(persists, json_type_boolean) || !is_unsigned(type))
		return "it needs ptpl, rtype, bdev_uuid and registrants";
	if (json_object_get_int64(type) > NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS)
		return "its rtype is unknown";
	if (json_object_array_length(rows) > NVL_REGISTRANTS_MAX)
		return "it has too many registrants";
	for (; state->count < json_object_array_length(rows); state->count++) {
		struct json_object *row = json_object_array_get_idx(rows, state->count),
				   *key = json_object_object_get(row, "rkey");
		struct nvl_registrant *registrant = &state->registrants[state->count];

		registrant->key = json_object_get_uint64(key);
		if (!is_unsigned(key) || !registrant->key || !get_uuid(row, "host_uuid", &registrant->host) ||
		    nvl_uuid_is_null(&registrant->host) || nvl_reservation_find(state, &registrant->host))
			return "each registrant needs an rkey, and a host_uuid of its own";
	}
	state->persists = json_object_get_boolean(persists);
	state->type = (uint8_t)json_object_get_int64(type);
	if (state->type >= NVL_WRITE_EXCLUSIVE_ALL_REGISTRANTS)
		return state->count ? NULL : "it has a reservation and no registrant";
	if (state->type &&
	    (!get_uuid(root, "holder_uuid", &state->holder) || !nvl_reservation_find(state, &state->holder)))
		return "its holder_uuid is not that of a registrant";
	return NULL;
}

static int parse(struct reservation_file *file, const char *text, size_t len, struct nvl_reservation *state,
		 struct nvl_error *err)
{
	char uuid[NVL_UUID_TEXT_SIZE];
	struct nvl_error syntax;
	struct nvl_uuid disk;
	size_t fault_at;
	struct json_object *root = nvl_json_parse(text, len, &fault_at, &syntax);
	bool is_newer = json_object_get_int64(json_object_object_get(root, "version")) > VERSION;
	const char *fault = fault_at != NVL_JSON_NOWHERE ? syntax.message : decode(root, state, &disk);

	json_object_put(root);
	if (is_newer)
		return nvl_fail(err, ENOTSUP, "the ptpl_file %s is from a newer nvlane", file->path);
	if (fault)
		return nvl_fail(err, EBADMSG,
				"the ptpl_file %s is damaged: %s; restore it, or move it away to start with "
				"no reservation",
				file->path, fault);
	if (state->persists && !file->base.is_default && !nvl_uuid_equal(&disk, &file->disk))
		return nvl_fail(
			err, EBADMSG,
			"the ptpl_file %s is that of the disk with UUID %s; give each namespace its own, or "
			"move it away to start with no reservation",
			file->path, nvl_uuid_format(&disk, uuid));
	return 0;
}

/* Sets `*loaded` only if there is a state that persists. SPDK leaves an empty file when persistence is
 * switched off. */
static int load(struct reservation_file *file, struct nvl_reservation **loaded, struct nvl_error *err)
{
	struct nvl_reservation *state = calloc(1, sizeof(*state));
	char *text = NULL;
	size_t len = 0;
	int rc = state ? nvl_file_read_all(file->path, FILE_MAX, &text, &len, err) : nvl_fail_no_memory(err);

	if (!rc && len)
		rc = parse(file, text, len, state, err);
	free(text);
	if (!rc && state->persists)
		*loaded = state;
	else
		free(state);
	return rc == -ENOENT ? 0 : rc;
}

static void close_file(struct nvl_reservation_store *store)
{
	struct reservation_file *file = nvl_container_of(store, struct reservation_file, base);
	char lock_path[SIBLING_SIZE];

	if (!store->is_default) {
		nvl_workers_stop(&store->workers);
		nvl_lock_file_drop(sibling(file->path, "lock", lock_path), file->lock_fd);
	}
	free(store->loaded);
	free(file);
}

static struct reservation_file *new_file(const char *path, const struct nvl_uuid *disk)
{
	size_t size = strlen(path) + 1;
	struct reservation_file *file = calloc(1, sizeof(*file) + size);

	if (!file)
		return NULL;
	memcpy(file->path, path, size);
	file->disk = *disk;
	file->base.save = save;
	file->base.close = close_file;
	return file;
}

static int finish_opening(struct reservation_file *file, struct nvl_reservation_store **out,
			  struct nvl_error *err)
{
	int rc = load(file, &file->base.loaded, err);

	if (rc)
		close_file(&file->base);
	else
		*out = &file->base;
	return rc;
}

int nvl_reservation_file_open(const char *path, const struct nvl_uuid *disk,
			      struct nvl_reservation_store **out, struct nvl_error *err)
{
	char real_path[PATH_MAX], lock_path[SIBLING_SIZE];
	/* A link is followed, so that it survives the renaming. */
	struct reservation_file *file = new_file(realpath(path, real_path) ?: path, disk);

	if (!file)
		return nvl_fail_no_memory(err);
	file->lock_fd = nvl_lock_file_take(sibling(file->path, "lock", lock_path), err);

	int rc = NVL_MIN(file->lock_fd, 0);

	if (rc) {
		free(file);
		return rc == -EWOULDBLOCK
			       ? nvl_fail(err, EBUSY,
					  "the ptpl_file %s is in use; give each namespace its own", path)
			       : rc;
	}
	nvl_workers_init(&file->base.workers, "nvl-ptpl", 1, nvl_reservation_save_job);
	return finish_opening(file, out, err);
}

int nvl_reservation_file_open_default(const char *path, const struct nvl_uuid *disk,
				      struct nvl_reservation_store **out, struct nvl_error *err)
{
	struct reservation_file *file = new_file(path, disk);

	if (!file)
		return nvl_fail_no_memory(err);
	file->base.is_default = true;
	return finish_opening(file, out, err);
}

/* The next program takes the lock anew, for which it may have to create its file. */
static int check_reopens(struct reservation_file *file, struct nvl_error *err)
{
	struct nvl_reservation *state = NULL;
	char lock_path[SIBLING_SIZE];

	if (!file->base.is_default && access(sibling(file->path, "lock", lock_path), W_OK) &&
	    (errno != ENOENT || access(dirname(lock_path), W_OK)))
		return nvl_fail(err, errno, "the ptpl_file %s could not be locked again: %m", file->path);

	int rc = load(file, &state, err);

	free(state);
	return rc;
}

static int check_subsystem(struct nvl_subsystem *subsystem, struct nvl_error *err)
{
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++) {
		const struct nvl_ns *ns = nvl_ns_find(subsystem, nsid);
		int rc = ns && ns->store
				 ? check_reopens(nvl_container_of(ns->store, struct reservation_file, base),
						 err)
				 : 0;

		if (rc)
			return rc;
	}
	return 0;
}

int nvl_target_check_reservation_files(struct nvl_target *target, struct nvl_error *err)
{
	int rc = 0;

	nvl_list_for_each(subsystem, &target->nvmf->subsystems, struct nvl_subsystem, link)
		if (!rc && !subsystem->is_discovery)
			rc = nvl_unlocked(target, check_subsystem(subsystem, err));
	return rc;
}

int nvl_reservation_file_remove(const char *path, struct nvl_error *err)
{
	char draft_path[SIBLING_SIZE];

	if (unlink(path))
		return errno == ENOENT
			       ? 0
			       : nvl_fail(err, errno, "cannot remove the reservations in %s: %m", path);
	unlink(sibling(path, "new", draft_path));
	return nvl_file_sync_directory(path)
		       ? 0
		       : nvl_fail(err, errno, "cannot sync the removal of %s: %m", path);
}
