/* The simulated disk. It keeps only which write each block holds, in its cache and on its media. An I/O
 * takes effect at some time between its submission and its completion, in any order. */
#pragma once

#include "device.h"
#include "model.h"

/* It outlives the bdev, so that a completion that arrives late can still be checked against it. */
struct sim_disk {
	uint32_t blocks; /* what a rescan finds */
	bool has_cache;
	uint32_t alignment;
	enum sim_completion completion;
	uint64_t latency;
	unsigned slow_odds, failure_odds;
	uint64_t stuck_until;
	uint32_t failed_at; /* a moment */
	uint32_t cached[SIM_BLOCKS], durable[SIM_BLOCKS];
};
extern struct sim_disk sim_disks[SIM_VOLUMES];

/* Its `numa_id` option chooses among sim_disks. */
extern const struct nvl_bdev_driver sim_disk_driver;

void sim_disk_check_durable(const struct sim_floors *floors, struct sim_extent extent, const char *place);
