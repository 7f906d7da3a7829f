#include "rbd/cluster.h"

#include "keys/key.h"
#include "rbd/timed_call.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* These replace Ceph's defaults. The admin's own settings still take precedence. */
static const char *const defaults[][2] = {
	/* Connecting fails after this many seconds, so its thread ends soon after NVL_RBD_PATIENCE. */
	{ "client_mount_timeout", "10" },
	/* The submitter may block, so librbd need not pass each I/O to another thread first. */
	{ "rbd_non_blocking_aio", "false" },
};

/* Every thread that uses Ceph has a reference to a cluster, so none is left once this is 0. */
static unsigned live_clusters;

struct nvl_rbd_cluster *nvl_rbd_cluster_new(const char *name, const struct nvl_rbd_access *access)
{
	struct nvl_rbd_cluster *cluster = calloc(1, sizeof(*cluster));

	if (!cluster)
		return NULL;
	NVL_TEXT_COPY(cluster->opts.name, name);
	cluster->opts.access = *access;
	cluster->references = 1;
	pthread_mutex_init(&cluster->lock, NULL);
	nvl_atomic_add(live_clusters, 1);
	return cluster;
}

/* Returns the number of references that are left. */
static unsigned put_reference(unsigned *references)
{
	nvl_assert(nvl_load(*references) > 0);
	return __atomic_sub_fetch(references, 1, __ATOMIC_ACQ_REL);
}

/* Gives up a reference without blocking. Returns false, and keeps the reference, if it is the last one. */
static bool put_unless_last(struct nvl_rbd_cluster *cluster)
{
	unsigned count = nvl_load(cluster->references);
	bool is_put = false;

	nvl_assert(count > 0);
	while (count > 1 && !is_put)
		is_put = __atomic_compare_exchange_n(&cluster->references, &count, count - 1, false,
						     __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
	return is_put;
}

void nvl_rbd_connection_put(struct nvl_rbd_connection *connection)
{
	if (!connection)
		return;

	unsigned left = put_reference(&connection->references);

	if (left)
		return;
	if (connection->rados)
		nvl_ceph.rados_shutdown(connection->rados);
	free(connection);
}

void nvl_rbd_cluster_put(struct nvl_rbd_cluster *cluster)
{
	unsigned left = put_reference(&cluster->references);

	if (left)
		return;
	nvl_rbd_connection_put(cluster->connection);
	nvl_wipe(cluster->opts.access.secret, sizeof(cluster->opts.access.secret));
	pthread_mutex_destroy(&cluster->lock);
	free(cluster);
	put_reference(&live_clusters);
}

static int read_files(rados_t rados, const struct nvl_rbd_access *given, struct nvl_error *err)
{
	const char *file = *given->config_file ? given->config_file : NULL;

	if (file && access(file, R_OK))
		return nvl_fail(err, errno, "cannot read config_file '%s': %m", file);
	if (*given->key_file && access(given->key_file, R_OK))
		return nvl_fail(err, errno, "cannot read key_file '%s': %m", given->key_file);

	/* Until Ceph's client has read some file, it neither applies its log settings nor expands $name in
	 * paths. So it is given an empty file if it is to read none. */
	int rc = nvl_ceph.rados_conf_read_file(rados, given->reads_no_file ? "/dev/null" : file);

	if (rc == -ENOENT && !file) /* Ceph's usual configuration file is optional. */
		return 0;
	if (rc)
		return nvl_fail(err, EBADMSG, "Ceph cannot read %s; 'ceph-conf -L -c FILE' shows the mistake",
				file ?: "its configuration file");
	return 0;
}

/* An option that the files leave unchanged gets its value from `defaults`. */
static int read_files_over_defaults(rados_t rados, const struct nvl_rbd_access *access, struct nvl_error *err)
{
	char before[NVL_COUNT(defaults)][32] = { 0 }, after[32] = "";

	for (size_t i = 0; i < NVL_COUNT(defaults); i++)
		nvl_ceph.rados_conf_get(rados, defaults[i][0], before[i], sizeof(before[i]));

	int rc = read_files(rados, access, err);

	for (size_t i = 0; i < NVL_COUNT(defaults); i++) {
		int get_rc = nvl_ceph.rados_conf_get(rados, defaults[i][0], after, sizeof(after));

		if (!get_rc && !strcmp(before[i], after))
			nvl_ceph.rados_conf_set(rados, defaults[i][0], defaults[i][1]);
	}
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
		if (rc == -ENOENT)
			return nvl_fail(err, EINVAL, "Ceph has no option '%s'", name);
		if (rc)
			return nvl_fail(
				err, EINVAL,
				"Ceph's option '%1$s' cannot have that value; see 'ceph config help %1$s'",
				name);
	}
	if (*access->key_file)
		nvl_ceph.rados_conf_set(rados, "keyring", access->key_file);
	if (*access->secret)
		nvl_ceph.rados_conf_set(rados, "key", access->secret);
	/* The forced values override the file and the monitors' database, which serve other clients too. */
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

static bool option_is_empty(rados_t rados, const char *name)
{
	char value[2] = "";
	int rc = nvl_ceph.rados_conf_get(rados, name, value, sizeof(value));

	return !rc && !*value; /* A longer value does not fit, and gives an error. */
}

/* Ceph refuses a client that has no key with the same error as a client that has a wrong key. */
static bool has_key(rados_t rados)
{
	char keyrings[4096], *rest = keyrings;

	if (!option_is_empty(rados, "key") || !option_is_empty(rados, "keyfile"))
		return true;

	int rc = nvl_ceph.rados_conf_get(rados, "keyring", keyrings, sizeof(keyrings));

	if (rc) /* The list is too long to check. */
		return true;
	while (rest) {
		const char *path = strsep(&rest, ",; \t");

		if (!access(path, R_OK))
			return true;
	}
	return false;
}

static int explain_refusal(const struct nvl_rbd_cluster *cluster, rados_t rados, int error,
			   struct nvl_error *err)
{
	const char *user = nvl_rbd_user_of(cluster);
	bool is_refused = error == EACCES || error == EPERM;

	if (error == ETIMEDOUT)
		return nvl_rbd_fail_unreachable(err);
	if (is_refused && has_key(rados))
		return nvl_fail(err, EACCES,
				"Ceph refuses the key of client.%1$s; compare it with 'ceph auth get "
				"client.%1$s', and check user_id",
				user);
	if (option_is_empty(rados, "mon_host"))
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

static int make_connection(struct nvl_rbd_cluster *cluster, struct nvl_error *err)
{
	struct nvl_rbd_connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return nvl_fail_no_memory(err);
	connection->references = 1;

	int rc = nvl_ceph.rados_create(&connection->rados, nvl_rbd_user_of(cluster));

	if (rc)
		rc = nvl_fail(err, -rc, "cannot start Ceph's client: %m");
	else
		rc = configure(connection->rados, &cluster->opts.access, err);
	if (!rc) {
		rc = nvl_ceph.rados_connect(connection->rados);
		if (rc)
			rc = explain_refusal(cluster, connection->rados, -rc, err);
	}
	if (rc)
		nvl_rbd_connection_put(connection);
	else
		nvl_store(cluster->connection, connection);
	return rc;
}

/* Threads that need a connection take the lock in turn, and a failed attempt can take 10 s. So a thread makes
 * no attempt of its own if another one began, and failed, after the time `asked_at` at which it came. */
static int ensure_connection(struct nvl_rbd_cluster *cluster, uint64_t asked_at, struct nvl_error *err)
{
	nvl_assert_locked(&cluster->lock);
	if (cluster->connection)
		return 0;
	if (!cluster->attempt.result || cluster->attempt.began_at <= asked_at) {
		cluster->attempt.began_at = nvl_clock_now();
		cluster->attempt.result = make_connection(cluster, &cluster->attempt.err);
	}
	if (cluster->attempt.result && err)
		*err = cluster->attempt.err;
	return cluster->attempt.result;
}

static int move_to_cluster_cpus(const struct nvl_rbd_cluster *cluster, struct nvl_error *err)
{
	const char *mask = cluster->opts.access.core_mask;
	cpu_set_t cpus;

	if (!*mask)
		return 0;

	int rc = nvl_cpus_parse(mask, &cpus, NULL) ?: sched_setaffinity(0, sizeof(cpus), &cpus);

	return rc ? nvl_fail(err, EINVAL, "core_mask %s has no CPU that this process may use", mask) : 0;
}

int nvl_rbd_connection_get(struct nvl_rbd_cluster *cluster, struct nvl_rbd_connection **out,
			   struct nvl_error *err)
{
	struct nvl_rbd_connection *fenced = NULL;
	uint64_t asked_at = nvl_clock_now();
	int rc = move_to_cluster_cpus(cluster, err);

	nvl_assert_may_block();
	if (rc)
		return rc;
	pthread_mutex_lock(&cluster->lock);
	if (cluster->connection && nvl_load(cluster->connection->is_fenced)) {
		fenced = cluster->connection;
		nvl_store(cluster->connection, NULL);
	}
	rc = ensure_connection(cluster, asked_at, err);
	*out = cluster->connection;
	if (*out)
		nvl_atomic_add((*out)->references, 1);
	pthread_mutex_unlock(&cluster->lock);
	nvl_rbd_connection_put(fenced);
	return rc;
}

static int connect_blocking(void *cluster, struct nvl_error *err)
{
	struct nvl_rbd_connection *connection = NULL;
	int rc = nvl_rbd_connection_get(cluster, &connection, err);

	nvl_rbd_connection_put(connection);
	return rc;
}

static void put_blocking(void *cluster)
{
	nvl_rbd_cluster_put(cluster);
}

int nvl_rbd_cluster_connect(struct nvl_rbd_cluster *cluster, struct nvl_error *err)
{
	const struct nvl_timed_call call = { .run = connect_blocking,
					     .cleanup = put_blocking,
					     .arg = cluster };
	int rc = nvl_ceph_load(err);

	if (rc)
		return rc;
	nvl_rbd_cluster_get(cluster); /* An abandoned call keeps this reference. */
	rc = nvl_timed_call_run(&call, err);
	if (rc == NVL_CALL_ABANDONED)
		return nvl_rbd_fail_unreachable(err);
	put_reference(&cluster->references);
	nvl_assert(nvl_load(cluster->references) > 0); /* The caller has one of its own. */
	return rc;
}

void nvl_rbd_cluster_close(struct nvl_rbd_cluster *cluster)
{
	bool is_put = put_unless_last(cluster);

	if (is_put)
		return;
	/* This is the last reference, so no other thread can be connecting. */
	if (!cluster->connection) {
		nvl_rbd_cluster_put(cluster);
		return;
	}

	bool is_closed = nvl_timed_cleanup(put_blocking, cluster, NVL_RBD_PATIENCE);

	if (!is_closed)
		nvl_warn("Ceph does not answer; a connection to it is being closed in the background");
}

void nvl_rbd_begin_closing(void)
{
	nvl_timed_cleanups_defer();
}

/* exit() destroys the global objects of Ceph's libraries, and a thread of Ceph's that still runs would crash
 * on them. Exit handlers run newest first, so this one ends the process before those destructors run. */
static void skip_destructors(int status, NVL_UNUSED void *arg)
{
	if (!nvl_load(live_clusters))
		return;
	fflush(NULL);
	_exit(status);
}

void nvl_rbd_finish_closing(void)
{
	unsigned unfinished = nvl_timed_cleanups_await();

	if (unfinished)
		nvl_warn("Ceph has not closed %u of its images and connections in %u s; nothing is lost",
			 unfinished, (unsigned)(NVL_RBD_PATIENCE / SEC));
	if (nvl_load(live_clusters))
		on_exit(skip_destructors, NULL);
}
