#include "api/vendor.h"

#include "rpc/upgrade.h"

#include <stdio.h>
#include <stdlib.h>

/* The PCI policy and the choice of spare CPUs belong to the process. */
static bool target_exists;

const char *nvl_version(void)
{
	return NVL_VERSION;
}

int nvl_api_copy_opts(void *ours, size_t our_size, const void *theirs, struct nvl_error *err)
{
	if (!theirs)
		return nvl_fail(err, EINVAL, "the options are NULL");

	size_t their_size = *(const size_t *)theirs;

	if (their_size < sizeof(size_t))
		return nvl_fail(err, EINVAL, "the options' size is %zu; set it to their sizeof", their_size);
	if (their_size > our_size && !nvl_all_zero((const char *)theirs + our_size, their_size - our_size))
		return nvl_fail(err, ENOTSUP, "an option is set that nvlane " NVL_VERSION " does not have");
	memset(ours, 0, our_size);
	memcpy(ours, theirs, NVL_MIN(our_size, their_size));
	return 0;
}

/* A cpuset may have shrunk under the program that this one takes over from. That one went on, with its
 * reactors on the CPUs that were left, and so must this one. */
static int choose_cores(const struct nvl_target_opts *opts, bool takes_over, struct nvl_cores *cores,
			struct nvl_error *err)
{
	char first[16];
	const char *mask = opts->core_mask ? opts->core_mask : first;

	if (opts->core_mask && opts->core_map)
		return nvl_fail(err, EINVAL, "--cpumask '%s' and --lcores '%s' exclude each other", mask,
				opts->core_map);
	snprintf(first, sizeof(first), "[%u]", nvl_env_first_cpu());
	if (opts->core_map ? nvl_cores_from_map(opts->core_map, cores, err)
			   : nvl_cores_from_mask(mask, cores, err)) {
		nvl_error_prefix(err, opts->core_map ? "--lcores " : "-m (--cpumask) ");
		return -EINVAL;
	}

	int rc = takes_over ? 0 : nvl_env_check_cores(cores, err);

	if (rc)
		nvl_error_prefix(err, "%s '%s': ", opts->core_map ? "--lcores" : "-m (--cpumask)",
				 opts->core_map ? opts->core_map : mask);
	return rc;
}

static int start_reactors(const struct nvl_target_opts *opts, const struct nvl_upgrader *upgrader,
			  struct nvl_target **target, struct nvl_error *err)
{
	struct nvl_env_opts env = { .no_huge = opts->no_huge,
				    .no_pci = opts->no_pci,
				    .mem_size_mib = opts->mem_size_mib,
				    .huge_dir = opts->huge_dir,
				    .iova_mode = opts->iova_mode,
				    .vfio_vf_token = opts->vfio_vf_token,
				    .pci_allowed = opts->pci_allowed,
				    .pci_blocked = opts->pci_blocked,
				    .defers_dpdk = upgrader && upgrader->record,
				    .had_hugepages = upgrader && upgrader->had_hugepages };
	struct nvl_cores cores;
	int rc = choose_cores(opts, upgrader && upgrader->record, &cores, err);

	if (!rc)
		rc = nvl_env_init(&env, err);
	if (!rc)
		rc = nvl_target_new(&cores, target, err);
	if (!rc)
		nvl_notice("nvlane " NVL_VERSION " has %u reactor%s, %s hugepages", cores.count,
			   cores.count > 1 ? "s" : "", nvl_env_has_hugepages() ? "with" : "without");
	return rc;
}

static int open_services(struct nvl_target *target, const struct nvl_target_opts *opts,
			 struct nvl_upgrader *upgrader, struct nvl_error *err)
{
	int rc = 0;

	target->may_signal = opts->rpc_may_signal;
	target->rpc = nvl_rpc_create(target);
	if (!target->rpc)
		return nvl_fail_no_memory(err);
	target->rpc->upgrader = upgrader;
	if (upgrader && upgrader->record)
		return nvl_upgrader_inherit_rpc(target->rpc, opts->rpcs_allowed, err);
	if (opts->rpc_socket)
		rc = nvl_rpc_listen(target->rpc, opts->rpc_socket, opts->rpcs_allowed, err);
	if (!rc && opts->metrics)
		rc = nvl_metrics_start(target, opts->metrics, &target->metrics, err);
	return rc;
}

static int opt_in(const struct nvl_target_opts *opts, struct nvl_upgrader **upgrader, struct nvl_error *err)
{
	if (!opts->upgrade_argv)
		return 0;
	if (!*opts->upgrade_argv)
		return nvl_fail(err, EINVAL, "upgrade_argv is empty");
	return nvl_upgrader_new(&(struct nvl_process){ .argv = opts->upgrade_argv,
						       .before_exec = opts->before_exec,
						       .exec_failed = opts->exec_failed,
						       .context = opts->upgrade_context },
				upgrader, err);
}

int nvl_target_create(const struct nvl_target_opts *their_opts, struct nvl_target **out,
		      struct nvl_error *err)
{
	struct nvl_target_opts opts;
	struct nvl_upgrader *upgrader = NULL;
	struct nvl_target *target = NULL;
	struct nvl_error unread;
	int rc = nvl_api_copy_opts(&opts, sizeof(opts), their_opts, err);

	if (rc)
		return rc;
	if (__atomic_exchange_n(&target_exists, true, __ATOMIC_ACQ_REL))
		return nvl_fail(err, EBUSY, "this process has a target already; destroy that one first");
	err = err ?: &unread;
	rc = opt_in(&opts, &upgrader, err) ?: start_reactors(&opts, upgrader, &target, err);
	if (!rc)
		rc = open_services(target, &opts, upgrader, err);
	if (!rc) {
		*out = target;
		return 0;
	}
	if (upgrader && upgrader->record)
		nvl_upgrader_start_afresh(upgrader, NULL, err);
	if (!target || !target->rpc)
		nvl_upgrader_free(upgrader);
	if (target)
		nvl_target_destroy(target, NULL);
	else
		nvl_store(target_exists, false);
	return rc;
}

/* A call's arguments, on their way through nvl_api_blocking. */
struct call {
	struct nvl_target *target;
	struct nvl_error *err;
	int (*change)(const struct call *call);
	const char *path;
	bool *found;
	bool ignore_errors;
	unsigned timeout_ms;
};

static int take_over(const struct call *call)
{
	struct nvl_rpc *rpc = call->target->rpc;

	*call->found = rpc->upgrader && rpc->upgrader->record;
	return *call->found ? nvl_take_over(rpc, call->err) : 0;
}

static int run_change(void *arg)
{
	const struct call *call = arg;
	const struct nvl_upgrader *upgrader = call->target->rpc->upgrader;

	nvl_target_begin(call->target);

	int rc = upgrader && upgrader->record && call->change != take_over
			 ? nvl_fail(call->err, EPERM,
				    "an upgrade has started this program, so call nvl_target_take_over first")
			 : call->change(call);

	nvl_target_end(call->target);
	return rc;
}

/* Runs `call.change` as the control thread. */
static int change(struct nvl_target *target, struct call call, struct nvl_error *err)
{
	struct nvl_error unread;

	call.target = target;
	call.err = err ? err : &unread;
	return nvl_api_blocking(target, run_change, &call, err);
}

int nvl_upgrade_check(struct nvl_error *err)
{
	struct nvl_error unread;

	return nvl_upgrade_answer_check(err ?: &unread);
}

int nvl_target_take_over(struct nvl_target *target, bool *has_taken_over, struct nvl_error *err)
{
	if (!has_taken_over)
		return nvl_fail(err, EINVAL, "has_taken_over is NULL");
	return change(target, (struct call){ .change = take_over, .found = has_taken_over }, err);
}

static int use_state_file(const struct call *call)
{
	struct nvl_rpc *rpc = call->target->rpc;

	if (call->target->started || rpc->file || rpc->config->state)
		return nvl_fail(call->err, EPERM, "a state file must be named once, before anything else");
	return nvl_rpc_use_state_file(rpc, call->path, call->found, call->err);
}

int nvl_target_use_state_file(struct nvl_target *target, const char *path, bool *found, struct nvl_error *err)
{
	bool unread;

	if (!path)
		return nvl_fail(err, EINVAL, "path is NULL");
	return change(
		target,
		(struct call){ .change = use_state_file, .path = path, .found = found ? found : &unread },
		err);
}

static int load_config(const struct call *call)
{
	if (call->target->started || call->target->rpc->file)
		return nvl_fail(call->err, EPERM,
				"a configuration can be loaded once, before the target starts");
	return nvl_rpc_load_file(call->target->rpc, call->path, call->ignore_errors, call->err);
}

int nvl_target_load_config(struct nvl_target *target, const char *path, bool ignore_errors,
			   struct nvl_error *err)
{
	if (!path)
		return nvl_fail(err, EINVAL, "path is NULL");
	return change(target,
		      (struct call){ .change = load_config, .path = path, .ignore_errors = ignore_errors },
		      err);
}

static int start(const struct call *call)
{
	if (call->target->started)
		return nvl_fail(call->err, EPERM, "the target has started already");
	return nvl_rpc_start_target(call->target->rpc, call->err);
}

int nvl_target_start(struct nvl_target *target, struct nvl_error *err)
{
	return change(target, (struct call){ .change = start }, err);
}

static int serve_rpc(const struct call *call)
{
	struct nvl_target *target = call->target;

	if (!target->rpc->server)
		return nvl_fail(call->err, EINVAL, "the target was created without rpc_socket");
	if (target->serves_rpc)
		return nvl_fail(call->err, EPERM, "the RPC server can be started once");
	target->serves_rpc = true;
	return nvl_rpc_server_start(target->rpc->server, call->err);
}

int nvl_target_serve_rpc(struct nvl_target *target, struct nvl_error *err)
{
	return change(target, (struct call){ .change = serve_rpc }, err);
}

static int check_health(void *arg)
{
	const struct call *call = arg;
	const struct nvl_reactor *stalled =
		nvl_reactors_find_stalled(&call->target->reactors, call->timeout_ms * MSEC);

	if (stalled)
		return nvl_fail(call->err, ETIMEDOUT, "the reactor of core %u has taken no turn for %u ms",
				stalled->core.id, call->timeout_ms);
	return 0;
}

int nvl_target_check_health(struct nvl_target *target, unsigned timeout_ms, struct nvl_error *err)
{
	return nvl_api_blocking(target, check_health, &(struct call){ target, err, .timeout_ms = timeout_ms },
				err);
}

static int destroy(void *arg)
{
	const struct call *call = arg;
	struct nvl_target *target = call->target;
	struct nvl_upgrader *upgrader = target->rpc ? target->rpc->upgrader : NULL;

	nvl_store(target->stopping, true);
	nvl_upgrader_await(upgrader);
	nvl_metrics_stop(target->metrics);
	if (target->rpc)
		nvl_rpc_destroy(target->rpc);
	nvl_upgrader_free(upgrader);

	int rc = nvl_target_free(target, call->err);

	nvl_store(target_exists, false);
	return rc;
}

int nvl_target_destroy(struct nvl_target *target, struct nvl_error *err)
{
	if (!target)
		return 0;
	if (nvl_vendor_methods_running)
		return nvl_fail(
			err, EDEADLK,
			"a method cannot destroy the target that runs it; have another thread do that");
	return nvl_api_blocking(target, destroy, &(struct call){ target, err }, err);
}
