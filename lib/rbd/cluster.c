#include "rbd/cluster.h"

#include "keys/key.h"
#include "rbd/errand.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>
#include <unistd.h>

/* In place of Ceph's own. */
static const char *const defaults[][2] = {
	{ "client_mount_timeout", "3" }, /* of each of ten tries; a thread that was left behind ends then */
	{ "rbd_non_blocking_aio", "false" }, /* I/O comes from a thread that may block, so this saves a hop */
};

struct nvl_rbd_cluster *nvl_rbd_cluster_new(const char *name, const struct nvl_rbd_access *access)
{
	struct nvl_rbd_cluster *cluster = calloc(1, sizeof(*cluster));

	if (!cluster)
		return NULL;
	NVL_TEXT_COPY(cluster->opts.name, name);
	cluster->opts.access = *access;
	cluster->references = 1;
	pthread_mutex_init(&cluster->lock, NULL);
	return cluster;
}

static bool drop_last(unsigned *references)
{
	return !__atomic_sub_fetch(references, 1, __ATOMIC_ACQ_REL);
}

void nvl_rbd_connection_drop(struct nvl_rbd_connection *connection)
{
	if (!connection || !drop_last(&connection->references))
		return;
	if (connection->rados)
		nvl_ceph.rados_shutdown(connection->rados);
	free(connection);
}

void nvl_rbd_cluster_drop(struct nvl_rbd_cluster *cluster)
{
	if (!drop_last(&cluster->references))
		return;
	nvl_rbd_connection_drop(cluster->connection);
	nvl_wipe(cluster->opts.access.secret, sizeof(cluster->opts.access.secret));
	free(cluster);
}

static int read_files(rados_t rados, const struct nvl_rbd_access *given, struct nvl_error *err)
{
	const char *file = *given->config_file ? given->config_file : NULL;

	if (file && access(file, R_OK))
		return nvl_fail(err, errno, "cannot read config_file '%s': %m", file);
	if (*given->key_file && access(given->key_file, R_OK))
		return nvl_fail(err, errno, "cannot read key_file '%s': %m", given->key_file);

	/* Ceph's client applies no setting to its log, nor its own name to paths, until it has read some
	 * file. */
	int rc = nvl_ceph.rados_conf_read_file(rados, given->reads_no_file ? "/dev/null" : file);

	if (rc && (file || rc != -ENOENT))
		return nvl_fail(err, EBADMSG, "Ceph cannot read %s; 'ceph-conf -L -c FILE' shows the mistake",
				file ?: "its configuration file");
	return 0;
}

static int read_files_over_defaults(rados_t rados, const struct nvl_rbd_access *access, struct nvl_error *err)
{
	char before[NVL_COUNT(defaults)][32] = { 0 }, after[32] = "";

	for (size_t i = 0; i < NVL_COUNT(defaults); i++)
		nvl_ceph.rados_conf_get(rados, defaults[i][0], before[i], sizeof(before[i]));

	int rc = read_files(rados, access, err);

	for (size_t i = 0; i < NVL_COUNT(defaults); i++)
		if (!nvl_ceph.rados_conf_get(rados, defaults[i][0], after, sizeof(after)) &&
		    !strcmp(before[i], after))
			nvl_ceph.rados_conf_set(rados, defaults[i][0], defaults[i][1]);
	return rc;
}

static int configure(rados_t rados, const struct nvl_rbd_access *access, struct nvl_error *err)
{
	char config[sizeof(access->config)], *rest = config;
	int rc = read_files_over_defaults(rados, access, err);

	if (rc)
		return rc;
	NVL_TEXT_COPY(config, access->config);
	for (const char *name, *value; nvl_map_take(&rest, &name, &value);) {
		rc = nvl_ceph.rados_conf_set(rados, name, value);
		if (rc)
			return nvl_fail(err, EINVAL,
					rc == -ENOENT ? "Ceph has no option '%s'"
						      : "Ceph's option '%1$s' cannot have that value; see "
							"'ceph config help %1$s'",
					name);
	}
	if (*access->key_file)
		nvl_ceph.rados_conf_set(rados, "keyring", access->key_file);
	if (*access->secret)
		nvl_ceph.rados_conf_set(rados, "key", access->secret);
	/* These also go before the file and the monitors' database, which are made for other clients too. */
	for (const struct nvl_rbd_guard *guard = nvl_rbd_guards; guard->name; guard++) {
		rc = nvl_ceph.rados_conf_set(rados, guard->name, guard->value);
		if (rc && rc != -ENOENT)
			return nvl_fail(err, -rc, "cannot set Ceph's option %s to %s: %m", guard->name,
					guard->value);
	}
	return 0;
}

int nvl_rbd_fail_unreachable(struct nvl_error *err)
{
	return nvl_fail(err, ETIMEDOUT,
			"no monitor of the Ceph cluster has answered in %u s; check mon_host, the network "
			"and 'ceph status'",
			(unsigned)(NVL_RBD_PATIENCE / SEC));
}

/* Without one, the client tries to get in with none, and is refused as if it had a wrong one. */
static bool has_key(rados_t rados)
{
	char text[4096], *rest = text;

	if (nvl_ceph.rados_conf_get(rados, "key", text, 1) ||
	    nvl_ceph.rados_conf_get(rados, "keyfile", text, 1) ||
	    nvl_ceph.rados_conf_get(rados, "keyring", text, sizeof(text)))
		return true; /* it is too long, so it is set */
	for (const char *path; (path = strsep(&rest, ",; \t"));)
		if (!access(path, R_OK))
			return true;
	return false;
}

static int explain_refusal(const struct nvl_rbd_cluster *cluster, rados_t rados, int error,
			   struct nvl_error *err)
{
	const char *user = nvl_rbd_user_of(cluster);
	bool is_refused = error == EACCES || error == EPERM;
	char monitors[2] = "";

	if (error == ETIMEDOUT)
		return nvl_rbd_fail_unreachable(err);
	if (is_refused && has_key(rados))
		return nvl_fail(err, EACCES,
				"Ceph refuses the key of client.%1$s; compare it with 'ceph auth get "
				"client.%1$s', and check user_id",
				user);
	if (!nvl_ceph.rados_conf_get(rados, "mon_host", monitors, sizeof(monitors)) && !*monitors)
		return nvl_fail(
			err, EDESTADDRREQ,
			"no Ceph monitor is known; set mon_host, or name a configuration file that does");
	if (is_refused || error == ENOENT)
		return nvl_fail(err, ENOKEY,
				"there is no key for client.%s that this user can read; name its keyring "
				"with key_file, or with the option keyring",
				user);
	return nvl_fail(err, error == EINVAL ? EPROTO : error,
			"cannot connect to Ceph as client.%s: %s; check mon_host and the form of the key",
			user, strerrordesc_np(error));
}

static int connect_anew(struct nvl_rbd_cluster *cluster, struct nvl_error *err)
{
	struct nvl_rbd_connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return nvl_fail_no_memory(err);
	connection->references = 1;

	int rc = nvl_ceph.rados_create(&connection->rados, nvl_rbd_user_of(cluster));

	rc = rc ? nvl_fail(err, -rc, "cannot start Ceph's client: %m")
		: configure(connection->rados, &cluster->opts.access, err);
	if (!rc) {
		rc = nvl_ceph.rados_connect(connection->rados);
		if (rc)
			rc = explain_refusal(cluster, connection->rados, -rc, err);
	}
	if (rc)
		nvl_rbd_connection_drop(connection);
	else
		nvl_store(cluster->connection, connection);
	return rc;
}

int nvl_rbd_connection_get(struct nvl_rbd_cluster *cluster, struct nvl_rbd_connection **out,
			   struct nvl_error *err)
{
	const char *mask = cluster->opts.access.core_mask;
	struct nvl_rbd_connection *fenced = NULL;
	cpu_set_t cores;

	if (*mask && !nvl_cpus_parse(mask, &cores, NULL) && sched_setaffinity(0, sizeof(cores), &cores))
		return nvl_fail(err, EINVAL, "core_mask %s has no CPU that this process may use", mask);
	pthread_mutex_lock(&cluster->lock);
	if (cluster->connection && nvl_load(cluster->connection->is_fenced)) {
		fenced = cluster->connection;
		nvl_store(cluster->connection, NULL);
	}

	int rc = cluster->connection ? 0 : connect_anew(cluster, err);

	*out = cluster->connection;
	if (!rc)
		nvl_atomic_add(cluster->connection->references, 1);
	pthread_mutex_unlock(&cluster->lock);
	nvl_rbd_connection_drop(fenced);
	return rc;
}

static int try_connection(void *cluster, struct nvl_error *err)
{
	struct nvl_rbd_connection *connection = NULL;
	int rc = nvl_rbd_connection_get(cluster, &connection, err);

	nvl_rbd_connection_drop(connection);
	return rc;
}

static void drop(void *cluster)
{
	nvl_rbd_cluster_drop(cluster);
}

int nvl_rbd_cluster_connect(struct nvl_rbd_cluster *cluster, struct nvl_error *err)
{
	int rc = nvl_ceph_load(err);

	if (rc)
		return rc;
	rc = nvl_errand_run(&(struct nvl_errand){ .work = try_connection,
						  .tidy = drop,
						  .arg = nvl_rbd_cluster_hold(cluster) },
			    err);
	if (rc == NVL_ERRAND_LEFT)
		return nvl_rbd_fail_unreachable(err);
	drop_last(&cluster->references); /* the caller has another */
	return rc;
}

void nvl_rbd_cluster_close(struct nvl_rbd_cluster *cluster)
{
	/* With no other user, nothing else can be looking at its connection. */
	if (nvl_load(cluster->references) == 1 && !cluster->connection)
		nvl_rbd_cluster_drop(cluster);
	else if (!nvl_errand_tidy(drop, cluster, NVL_RBD_PATIENCE))
		nvl_warn("Ceph does not answer; a connection to it is being closed in the background");
}
