#include "host.h"

#include "api/api.h"
#include "interrupt.h"
#include "plan.h"
#include "util/text.h"

#include <sys/resource.h>

static struct {
	pthread_mutex_t lock;
	struct nvl_target *target;
	bool tried;
	struct nvl_error failure; /* why there is no target, once `tried` */
	char config_path[PATH_MAX];
	unsigned users;
} host = { .lock = PTHREAD_MUTEX_INITIALIZER };

/* Not through fio's log, which --output mixes into the results. */
static void print_log_line(NVL_UNUSED void *context, enum nvl_log_level level, const char *line)
{
	fprintf(stderr, ENGINE_NAME ": %s: %s\n", nvl_log_level_name(level), line);
}

/* Each job has a connection to each of its controllers. */
static void allow_many_connections(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

static int start_env(const struct engine_options *options, struct nvl_error *err)
{
	/* Its notice would name a flag of the daemon. */
	nvl_log_set_level(NVL_LOG_WARNING);

	int rc = nvl_env_init(&(struct nvl_env_opts){ .mem_size_mib = options->mem_mib }, err);

	nvl_log_set_level(NVL_LOG_NOTICE);
	if (!rc && options->mem_mib && !nvl_env_has_hugepages())
		nvl_notice("spdk_mem has no effect without hugepages: memory grows as needed");
	return rc;
}

/* An io_uring of the uring sockets serves only the thread that made it. */
static int load_with_posix_sockets(struct nvl_target *target, struct nvl_error *err)
{
	struct nvl_sock_config *sockets = &target->settings.sockets;

	sockets->default_kind = NVL_SOCK_POSIX;

	int rc = nvl_target_load_config(target, host.config_path, false, err);

	if (sockets->default_kind != NVL_SOCK_POSIX)
		nvl_notice("sock_set_default_impl has no effect: the engine uses posix sockets");
	nvl_sock_config_fall_back(sockets);
	return rc;
}

static int configure(struct nvl_target *target, const char *rpc_socket, struct nvl_error *err)
{
	target->controller_env.is_used_on = plan_uses_controller;
	/* A store on a remote namespace is somebody else's, and looking for one would add to the job's reads.
	 */
	target->settings.auto_examine = false;
	target->rpc = nvl_rpc_create(target);
	if (!target->rpc)
		return nvl_fail_no_memory(err);

	int rc = rpc_socket ? nvl_rpc_listen(target->rpc, rpc_socket, NULL, err) : 0;

	if (!rc)
		rc = load_with_posix_sockets(target, err);
	if (!rc)
		rc = nvl_target_start(target, err);
	if (!rc && rpc_socket)
		rc = nvl_target_serve_rpc(target, err);
	return rc;
}

/* I/O that an interrupted job has left behind keeps its disk, and so the target, from being freed. Returns
 * whether there is any; the controllers without it are then shut down here. */
static bool stop_around_busy_disks(struct nvl_target *target)
{
	bool any_busy = false;

	nvl_target_begin(target);
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link) {
		struct nvl_bdev_user *user = nvl_bdev_first_user(bdev);

		if (nvl_bdev_in_flight(bdev)) {
			any_busy = true;
		} else if (user && user->type == NVL_USER_JOB) {
			nvl_bdev_detach(user);
			free(user);
		}
	}
	if (any_busy)
		nvl_list_for_each(controller, &target->controllers, struct nvl_controller, link)
			nvl_target_detach_controller(target, controller, NULL);
	nvl_target_end(target);
	return any_busy;
}

static int stop(struct nvl_error *err)
{
	struct nvl_target *target = host.target;

	if (!target || host.users)
		return 0;
	host.target = NULL;
	nvl_error_set(&host.failure, ECANCELED, "the bdevs are closed, since fio is ending");
	nvl_store(target->stopping, true);
	nvl_rpc_destroy(target->rpc);
	return stop_around_busy_disks(target) ? 0 : nvl_target_free(target, err);
}

/* For a run in which no job came to be the last. */
static void stop_at_exit(void)
{
	struct nvl_error err;

	if (pthread_mutex_trylock(&host.lock))
		return;
	if (stop(&err))
		nvl_log(NVL_LOG_ERROR, "%s", err.message);
	pthread_mutex_unlock(&host.lock);
}

static int start(struct nvl_error *err)
{
	const struct engine_options *options;
	struct nvl_target *target;
	struct nvl_cores cores;
	int rc = plan_make(&cores, &options, err);

	if (rc)
		return rc;
	NVL_TEXT_COPY(host.config_path, options_config_path(options));
	allow_many_connections();
	interrupt_watch();
	rc = start_env(options, err);
	if (!rc)
		rc = nvl_target_new(&cores, &target, err);
	if (rc)
		return rc;
	target->settings.nvme_opts.serves_no_hosts = true;
	rc = configure(target, options->rpc_socket, err);
	if (!rc && atexit(stop_at_exit))
		rc = nvl_fail_no_memory(err);
	if (rc)
		nvl_target_destroy(target, NULL);
	else
		host.target = target;
	return rc;
}

static int open_locked(const struct engine_options *options, struct nvl_target **target,
		       struct nvl_error *err)
{
	const char *path = options_config_path(options);

	if (!host.tried)
		nvl_log_set_handler(print_log_line, NULL);
	options_apply(options);
	if (!host.tried)
		start(&host.failure);
	host.tried = true;
	*target = host.target;
	if (!host.target)
		return nvl_fail(err, host.failure.code, "%s", host.failure.message);
	if (path && strcmp(path, host.config_path) != 0)
		return nvl_fail(err, EINVAL, "all jobs share one configuration: '%s' is in use, not '%s'",
				host.config_path, path);
	return 0;
}

int host_open(const struct thread_data *td, struct nvl_target **target, struct nvl_error *err)
{
	pthread_mutex_lock(&host.lock);

	int rc = open_locked(td->eo, target, err);

	host.users += !rc;
	pthread_mutex_unlock(&host.lock);
	return rc;
}

void host_close(void)
{
	pthread_mutex_lock(&host.lock);
	host.users--;
	pthread_mutex_unlock(&host.lock);
}

int host_end_job(const struct thread_data *td, struct nvl_error *err)
{
	pthread_mutex_lock(&host.lock);

	int rc = plan_end_job(td) ? stop(err) : 0;

	pthread_mutex_unlock(&host.lock);
	return rc;
}
