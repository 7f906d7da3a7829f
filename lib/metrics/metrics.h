/* Serves Prometheus metrics over HTTP from a separate thread, which a stuck change does not hold up. */
#pragma once

#include "handover/record.h"
#include "target/target.h"

struct nvl_metrics;

/* `address` is "ADDR:PORT" or "[IPV6]:PORT". The target need not have started. */
int nvl_metrics_start(struct nvl_target *target, const char *address, struct nvl_metrics **out,
		      struct nvl_error *err);

/* Call this while the reactors still run. `metrics` may be NULL. */
void nvl_metrics_stop(struct nvl_metrics *metrics);

/* For an upgrade. Holding waits up to a second for the answers that are being sent, and then stops the
 * server. The caller must not have the target's lock. */
void nvl_metrics_hold(struct nvl_metrics *metrics, bool hold);
void nvl_metrics_save(const struct nvl_metrics *metrics, struct nvl_writer *writer);
/* In place of nvl_metrics_start. */
int nvl_metrics_inherit(struct nvl_target *target, struct nvl_reader saved, struct nvl_metrics **out,
			struct nvl_error *err);
