/* What bdev_nvme_set_options sets. */
#pragma once

#include "util/param.h"

enum nvl_timeout_action { NVL_ON_TIMEOUT_NONE, NVL_ON_TIMEOUT_RESET, NVL_ON_TIMEOUT_ABORT };

struct nvl_nvme_opts {
	uint32_t action_on_timeout;
	uint64_t timeout_us, timeout_admin_us;
	int32_t bdev_retry_count;
	bool delay_cmd_submit;
	bool avoid_write_zeroes; /* set for each drive */
};
extern const struct nvl_param nvl_nvme_params[];
extern const struct nvl_param nvl_multipath_params[];
