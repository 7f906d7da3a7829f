/* Prometheus metrics over HTTP, from a thread of their own. A change that is stuck does not hold it up. */
#pragma once

#include "target/target.h"

struct nvl_metrics;

/* `address` is "ADDR:PORT" or "[IPV6]:PORT". The target need not have started. */
int nvl_metrics_start(struct nvl_target *target, const char *address, struct nvl_metrics **out,
		      struct nvl_error *err);

/* While the reactors still run. Does nothing with NULL. */
void nvl_metrics_stop(struct nvl_metrics *metrics);
