/* Reads and writes the interrupt settings of one NIC queue, through the "netdev" family of generic netlink.
 * The calls can block while a NIC is being reconfigured. */
#pragma once

#include "util/base.h"

enum nvl_napi_setting {
	NVL_NAPI_DEFER_HARD_IRQS,
	NVL_NAPI_GRO_FLUSH_TIMEOUT,
	NVL_NAPI_IRQ_SUSPEND_TIMEOUT,
	NVL_NAPI_SETTINGS
};

struct nvl_napi_values {
	uint64_t of[NVL_NAPI_SETTINGS]; /* the timeouts are in nanoseconds */
};

/* Both return 0 or a negative errno value, which is -EOPNOTSUPP before Linux 6.13. `is_threaded` tells
 * whether a kernel thread takes the queue's packets. */
int nvl_napi_get(uint32_t napi_id, struct nvl_napi_values *values, bool *is_threaded);
int nvl_napi_set(uint32_t napi_id, const struct nvl_napi_values *values);
