#include "api/api.h"

#include <stdio.h>
#include <stdlib.h>

const char *nvl_version(void)
{
	return NVL_VERSION;
}

int nvl_api_copy_opts(void *ours, size_t our_size, const void *theirs, struct nvl_error *err)
{
	size_t their_size = *(const size_t *)theirs;

	if (their_size < sizeof(size_t))
		return nvl_fail(err, EINVAL, "the options' size is %zu; set it to their sizeof", their_size);
	if (their_size > our_size && !nvl_all_zero((const char *)theirs + our_size, their_size - our_size))
		return nvl_fail(err, ENOTSUP, "an option is set that nvlane " NVL_VERSION " does not have");
	memset(ours, 0, our_size);
	memcpy(ours, theirs, NVL_MIN(our_size, their_size));
	return 0;
}

static int choose_cores(const struct nvl_target_opts *opts, struct nvl_cores *cores, struct nvl_error *err)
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

	int rc = nvl_env_check_cores(cores, err);

	if (rc)
		nvl_error_prefix(err, "%s '%s': ", opts->core_map ? "--lcores" : "-m (--cpumask)",
				 opts->core_map ? opts->core_map : mask);
	return rc;
}

static int start_reactors(const struct nvl_target_opts *opts, struct nvl_target **target,
			  struct nvl_error *err)
{
	struct nvl_env_opts env = { .no_huge = opts->no_huge,
				    .no_pci = opts->no_pci,
				    .mem_size_mib = opts->mem_size_mib,
				    .huge_dir = opts->huge_dir,
				    .vfio_vf_token = opts->vfio_vf_token,
				    .pci_allowed = opts->pci_allowed,
				    .pci_blocked = opts->pci_blocked };
	struct nvl_cores cores;
	int rc = choose_cores(opts, &cores, err);

	if (!rc)
		rc = nvl_env_init(&env, err);
	if (!rc)
		rc = nvl_target_new(&cores, target, err);
	if (!rc)
		nvl_notice("nvlane " NVL_VERSION " has %u reactor%s, %s hugepages", cores.count,
			   cores.count > 1 ? "s" : "", nvl_env_has_hugepages() ? "with" : "without");
	return rc;
}

int nvl_target_create(const struct nvl_target_opts *their_opts, struct nvl_target **out,
		      struct nvl_error *err)
{
	struct nvl_target_opts opts;
	struct nvl_target *target;
	int rc = nvl_api_copy_opts(&opts, sizeof(opts), their_opts, err);

	if (!rc)
		rc = start_reactors(&opts, &target, err);
	if (rc)
		return rc;
	target->rpc = nvl_rpc_create(target);
	if (!target->rpc)
		rc = nvl_fail_no_memory(err);
	else if (opts.rpc_socket)
		rc = nvl_rpc_listen(target->rpc, opts.rpc_socket, opts.rpcs_allowed, err);
	if (!rc && opts.metrics)
		rc = nvl_metrics_start(target, opts.metrics, &target->metrics, err);
	if (rc)
		nvl_target_destroy(target, NULL);
	else
		*out = target;
	return rc;
}

int nvl_target_use_state_file(struct nvl_target *target, const char *path, bool *found, struct nvl_error *err)
{
	struct nvl_error unread;

	nvl_target_begin(target);

	int rc = target->started || target->rpc->file || target->rpc->state
			 ? nvl_fail(err, EPERM, "a state file must be named once, before anything else")
			 : nvl_rpc_use_state_file(target->rpc, path, found, err ? err : &unread);

	nvl_target_end(target);
	return rc;
}

int nvl_target_load_config(struct nvl_target *target, const char *path, bool ignore_errors,
			   struct nvl_error *err)
{
	struct nvl_error unread;

	nvl_target_begin(target);

	int rc =
		target->started || target->rpc->file
			? nvl_fail(err, EPERM, "a configuration can be loaded once, before the target starts")
			: nvl_rpc_load_file(target->rpc, path, ignore_errors, err ? err : &unread);

	nvl_target_end(target);
	return rc;
}

int nvl_target_start(struct nvl_target *target, struct nvl_error *err)
{
	struct nvl_error unread;

	nvl_target_begin(target);

	int rc = target->started ? nvl_fail(err, EPERM, "the target has started already")
				 : nvl_rpc_start_target(target->rpc, err ? err : &unread);

	nvl_target_end(target);
	return rc;
}

int nvl_target_serve_rpc(struct nvl_target *target, struct nvl_error *err)
{
	if (!target->rpc->server)
		return nvl_fail(err, EINVAL, "the target was created without rpc_socket");
	return nvl_rpc_server_start(target->rpc->server, err);
}

int nvl_target_check_health(struct nvl_target *target, unsigned timeout_ms, struct nvl_error *err)
{
	const struct nvl_reactor *stalled = nvl_reactors_find_stalled(&target->reactors, timeout_ms * MSEC);

	if (stalled)
		return nvl_fail(err, ETIMEDOUT, "the reactor of core %u has taken no turn for %u ms",
				stalled->core.id, timeout_ms);
	return 0;
}

int nvl_target_destroy(struct nvl_target *target, struct nvl_error *err)
{
	nvl_store(target->stopping, true);
	nvl_metrics_stop(target->metrics);
	if (target->rpc)
		nvl_rpc_destroy(target->rpc);
	return nvl_target_free(target, err);
}
