#include "api/api.h"

#include <nvlane/config.h>

int nvl_config_check(const char *path, nvl_config_reporter *report, void *context, struct nvl_error *err)
{
	struct nvl_error unread;

	if (!path)
		return nvl_fail(err, EFAULT, "there is no path to check");
	return nvl_rpc_check_file(path, report, context, err ? err : &unread);
}
