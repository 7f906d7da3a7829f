/* Serves Prometheus metrics over HTTP from a separate thread, which a stuck change does not hold up. */
#pragma once

#include "target/target.h"

struct nvl_metrics;

/* `address` is "ADDR:PORT" or "[IPV6]:PORT". The target need not have started. */
int nvl_metrics_start(struct nvl_target *target, const char *address, struct nvl_metrics **out,
		      struct nvl_error *err);

/* Call this while the reactors still run. `metrics` may be NULL. */
void nvl_metrics_stop(struct nvl_metrics *metrics);
