/* How well a disk's media are. See nvl_bdev_set_health for how that travels up the graph. */
#pragma once

#include "spec/log_pages.h"

/* The fields are those of the SMART / Health Information log. All zeros stand for a disk that reports
 * nothing. There is no padding, so memcmp can compare two of these. */
struct nvl_health {
	uint64_t media_errors, power_cycles, power_on_hours, unsafe_shutdowns;
	uint32_t warning_temp_time, critical_temp_time; /* in minutes */
	uint16_t temperature;				/* in kelvins, or 0 without a sensor */
	uint8_t critical_warning;			/* bits of nvl_critical_warning */
	uint8_t percentage_used;
	bool has_spare; /* so the next two are valid */
	uint8_t available_spare, available_spare_threshold;
	uint8_t reserved;
};
_Static_assert(sizeof(struct nvl_health) == 48, "it has no padding");

/* Makes each figure of `worst` the worse one of the two. Counters are not added up, because several disks may
 * lie on one drive. */
void nvl_health_merge(struct nvl_health *worst, const struct nvl_health *other);

struct nvl_health nvl_health_of_page(const struct nvl_health_page *page);
/* Leaves the counters of commands and data as they are. */
void nvl_health_fill_page(const struct nvl_health *health, struct nvl_health_page *page);
