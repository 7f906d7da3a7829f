#include "api/api.h"

#include <nvlane/config.h>

int nvl_config_check(const char *path, nvl_config_reporter *report, void *context, struct nvl_error *err)
{
	struct nvl_error unread;

	if (!path)
		return nvl_fail(err, EFAULT, "there is no path to check");
	return nvl_rpc_check_file(path, report, context, err ? err : &unread);
}

struct application {
	struct nvl_target *target;
	const char *path;
	struct nvl_apply_opts opts;
	nvl_config_reporter *report;
	void *context;
	struct nvl_error *err;
};

static int apply(void *arg)
{
	const struct application *job = arg;

	if (!nvl_load(job->target->started))
		return nvl_fail(job->err, EPERM,
				"a configuration can be applied only after the target has started");
	return nvl_rpc_apply_file(job->target->rpc, job->path, &job->opts, job->report, job->context,
				  job->err);
}

int nvl_target_apply_config(struct nvl_target *target, const char *path, unsigned flags,
			    nvl_config_reporter *report, void *context, struct nvl_error *err)
{
	struct nvl_error unread;
	struct application job = { target, path,    { flags & NVL_APPLY_PRUNE, flags & NVL_APPLY_DRY_RUN },
				   report, context, err ?: &unread };

	if (!path)
		return nvl_fail(err, EINVAL, "path is NULL");
	if (flags & ~(unsigned)(NVL_APPLY_PRUNE | NVL_APPLY_DRY_RUN))
		return nvl_fail(err, ENOTSUP, "a flag is set that nvlane " NVL_VERSION " does not have");
	return nvl_api_blocking(target, apply, &job, err);
}
