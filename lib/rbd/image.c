#include "rbd/image.h"

#include "rbd/timed_call.h"

#include <stdlib.h>

#define NAMED "image '%s/%s'"
#define NAME_OF(spec) (spec)->pool_name, (spec)->rbd_name

void nvl_rbd_image_init(struct nvl_rbd_image *image, const struct nvl_rbd_image_spec *spec)
{
	*image = (struct nvl_rbd_image){ .spec = *spec };
	nvl_rbd_cluster_get(spec->cluster);
}

void nvl_rbd_image_close_handle(struct nvl_rbd_image *image)
{
	if (image->data_pool)
		nvl_ceph.rados_aio_flush(image->data_pool);
	if (image->handle)
		nvl_ceph.rbd_close(image->handle);
	image->handle = NULL;
}

static void disconnect(struct nvl_rbd_image *image)
{
	nvl_rbd_image_close_handle(image);
	if (image->pool)
		nvl_ceph.rados_ioctx_destroy(image->pool);
	if (image->data_pool)
		nvl_ceph.rados_ioctx_destroy(image->data_pool);
	nvl_rbd_connection_put(image->connection);
	image->pool = image->data_pool = NULL;
	image->connection = NULL;
}

void nvl_rbd_image_close(struct nvl_rbd_image *image)
{
	disconnect(image);
	nvl_rbd_cluster_put(image->spec.cluster);
}

static const char *advice_if_missing(const struct nvl_rbd_image *image)
{
	if (*image->spec.identity.image_id)
		return " any more; delete the bdev";
	if (image->pool)
		return "; 'rbd ls' lists the images of a pool";
	return ", and no such pool; 'ceph osd pool ls' lists the pools";
}

int nvl_rbd_image_fail(struct nvl_rbd_image *image, const char *verb, int rc, struct nvl_error *err)
{
	const struct nvl_rbd_image_spec *spec = &image->spec;

	if (rc == NVL_RBD_FENCED)
		nvl_store(image->connection->is_fenced, true);
	if (rc == -EPERM || rc == -EACCES)
		return nvl_fail(err, EACCES,
				"client.%s may not %s " NAMED
				"; give it the caps mon 'profile rbd' and osd 'profile rbd pool=%s'",
				nvl_rbd_user_of(spec->cluster), verb, NAME_OF(spec), spec->pool_name);
	if (rc == -ENOENT)
		return nvl_fail(err, ENOENT, "there is no " NAMED "%s", NAME_OF(spec),
				advice_if_missing(image));
	return nvl_fail(err, rc == -EINVAL ? EIO : -rc, "cannot %s " NAMED ": %s", verb, NAME_OF(spec),
			rc == NVL_RBD_FENCED ? "this client is on Ceph's blocklist" : strerrordesc_np(-rc));
}

static bool has_journal(rbd_image_t handle)
{
	uint64_t features = 0;
	int rc = nvl_ceph.rbd_get_features(handle, &features);

	return !rc && features & RBD_FEATURE_JOURNALING;
}

static int open_handle(struct nvl_rbd_image *image)
{
	const char *id = image->spec.identity.image_id, *name = *id ? id : image->spec.rbd_name;
	int rc = (*id ? nvl_ceph.rbd_open_by_id : nvl_ceph.rbd_open)(image->pool, name, &image->handle, NULL);

	/* If the image has a journal, even a read would take the lock from the writers. */
	if (!rc && image->spec.read_only && has_journal(image->handle)) {
		nvl_ceph.rbd_close(image->handle);
		rc = -EPERM;
	}
	/* A read-only handle is the last resort, because it is not notified of changes to the image. */
	image->misses_changes = rc == -EPERM && image->spec.read_only;
	if (image->misses_changes)
		rc = (*id ? nvl_ceph.rbd_open_by_id_read_only
			  : nvl_ceph.rbd_open_read_only)(image->pool, name, &image->handle, NULL);
	if (rc)
		image->handle = NULL;
	return rc;
}

static int open_and_identify(struct nvl_rbd_image *image, struct nvl_error *err)
{
	struct nvl_rbd_image_spec *spec = &image->spec;
	struct nvl_rbd_identity found = { 0 };
	bool is_known = *spec->identity.image_id;
	rados_t rados = image->connection->rados;

	nvl_ceph.rados_cluster_fsid(rados, found.fsid, sizeof(found.fsid));
	if (is_known && strcmp(found.fsid, spec->identity.fsid) != 0)
		return nvl_fail(err, ESTALE,
				NAMED " was in the Ceph cluster %s, and the monitors are now those of %s",
				NAME_OF(spec), spec->identity.fsid, found.fsid);

	int rc = is_known ? nvl_ceph.rados_ioctx_create2(rados, spec->identity.pool_id, &image->pool)
			  : nvl_ceph.rados_ioctx_create(rados, spec->pool_name, &image->pool);

	if (!rc)
		rc = open_handle(image);
	if (rc)
		return nvl_rbd_image_fail(image, "open", rc, err);
	rc = nvl_ceph.rbd_get_id(image->handle, found.image_id, sizeof(found.image_id));
	if (rc)
		return nvl_fail(err, EMEDIUMTYPE,
				NAMED " is of format 1, which has no ID for hosts to know it by; convert it "
				      "with 'rbd migration'",
				NAME_OF(spec));
	found.pool_id = nvl_ceph.rados_ioctx_get_id(image->pool);
	spec->identity = found;
	return 0;
}

/* The settings of an image and of its pool override the client's, so they could undo the forced values. */
static int check_settings(struct nvl_rbd_image *image, struct nvl_error *err)
{
	int count = 0;

	nvl_ceph.rbd_config_image_list(image->handle, NULL, &count);

	rbd_config_option_t *options = calloc((size_t)count + 1, sizeof(*options));

	if (!options)
		return nvl_fail_no_memory(err);

	int rc = nvl_ceph.rbd_config_image_list(image->handle, options, &count);

	if (rc) {
		free(options);
		return nvl_rbd_image_fail(image, "read the settings of", rc, err);
	}
	for (int i = 0; !rc && i < count; i++) {
		const struct nvl_rbd_guard *guard = nvl_rbd_find_danger(options[i].name, options[i].value);
		bool of_pool = options[i].source == RBD_CONFIG_SOURCE_POOL;

		if (guard)
			rc = nvl_fail(err, EMEDIUMTYPE,
				      NAMED " has %s set to %s, and %s; run 'rbd config %s remove %s%s%s %s'",
				      NAME_OF(&image->spec), guard->name, options[i].value, guard->danger,
				      of_pool ? "pool" : "image", image->spec.pool_name, of_pool ? "" : "/",
				      of_pool ? "" : image->spec.rbd_name, guard->name);
	}
	nvl_ceph.rbd_config_image_list_cleanup(options, count);
	free(options);
	return rc;
}

static int read_layout(struct nvl_rbd_image *image)
{
	rbd_image_t handle = image->handle;
	rbd_image_info_t info = { 0 };
	int rc = nvl_ceph.rbd_stat(handle, &info, sizeof(info));

	image->size = info.size;
	image->object_size = info.obj_size;
	if (!rc)
		rc = nvl_ceph.rbd_get_stripe_unit(handle, &image->stripe_unit);
	if (!rc)
		rc = nvl_ceph.rbd_get_stripe_count(handle, &image->stripe_count);
	if (!rc)
		rc = nvl_ceph.rbd_get_block_name_prefix(handle, image->object_prefix,
							sizeof(image->object_prefix));
	if (!rc)
		rc = nvl_ceph.rados_ioctx_create2(image->connection->rados,
						  nvl_ceph.rbd_get_data_pool_id(handle), &image->data_pool);
	return rc;
}

static int examine(struct nvl_rbd_image *image, struct nvl_error *err)
{
	int rc = nvl_ceph.rbd_get_features(image->handle, &image->features) ?: read_layout(image);

	if (rc)
		return nvl_rbd_image_fail(image, "examine", rc, err);
	if (image->features & RBD_FEATURE_DIRTY_CACHE)
		return nvl_fail(err, EMEDIUMTYPE,
				NAMED " lacks writes that another machine's persistent cache holds; run 'rbd "
				      "persistent-cache flush' there",
				NAME_OF(&image->spec));
	if (image->features & RBD_FEATURE_NON_PRIMARY && !image->spec.read_only)
		return nvl_fail(err, EROFS,
				NAMED
				" is the copy in a mirror; promote it, or create the bdev with read_only",
				NAME_OF(&image->spec));
	return check_settings(image, err);
}

static int try_to_open(struct nvl_rbd_image *image, struct nvl_error *err)
{
	nvl_assert(!image->connection && !image->handle);

	int rc = nvl_rbd_connection_get(image->spec.cluster, &image->connection, err);

	if (!rc)
		rc = open_and_identify(image, err);
	return rc ?: examine(image, err);
}

int nvl_rbd_image_open(struct nvl_rbd_image *image, struct nvl_error *err)
{
	int rc = try_to_open(image, err);

	if (rc != NVL_RBD_FENCED)
		return rc;
	/* The connection was fenced, and no other user had noticed. A new one has a new address. */
	disconnect(image);
	return try_to_open(image, err);
}

struct resize_request {
	struct nvl_rbd_image image;
	uint64_t bytes;
};

static int ignore_progress(NVL_UNUSED uint64_t done, NVL_UNUSED uint64_t total, NVL_UNUSED void *arg)
{
	return 0;
}

static int grow_blocking(void *arg, struct nvl_error *err)
{
	struct resize_request *request = arg;
	struct nvl_rbd_image *image = &request->image;
	int rc = nvl_rbd_image_open(image, err);

	if (!rc && request->bytes < image->size)
		rc = nvl_fail(err, EINVAL, "new_size would make " NAMED " smaller: it has %" PRIu64 " MiB",
			      NAME_OF(&image->spec), image->size / MIB);
	if (!rc && request->bytes > image->size) {
		rc = nvl_ceph.rbd_resize2(image->handle, request->bytes, false, ignore_progress, NULL);
		if (rc)
			rc = nvl_rbd_image_fail(image, "resize", rc, err);
	}
	disconnect(image);
	return rc;
}

static void free_request(void *arg)
{
	struct resize_request *request = arg;

	nvl_rbd_cluster_put(request->image.spec.cluster);
	free(request);
}

int nvl_rbd_image_grow(const struct nvl_rbd_image_spec *spec, uint64_t bytes, struct nvl_error *err)
{
	struct resize_request *request = malloc(sizeof(*request));

	if (!request)
		return nvl_fail_no_memory(err);
	nvl_rbd_image_init(&request->image, spec);
	request->bytes = bytes;

	const struct nvl_timed_call call = { .run = grow_blocking, .cleanup = free_request, .arg = request };
	int rc = nvl_timed_call_run(&call, err);

	if (rc == NVL_CALL_ABANDONED)
		return nvl_fail(err, ETIMEDOUT,
				"Ceph has not resized " NAMED
				" in %u s; see 'ceph status'. If it does later, hosts are told",
				NAME_OF(spec), (unsigned)(NVL_RBD_PATIENCE / SEC));
	free_request(request);
	return rc;
}
