#include "bdev/health.h"

/* The spare and its threshold stay a pair, or hosts could see a spare below a threshold that is not its own.
 */
static bool has_worse_spare(const struct nvl_health *one, const struct nvl_health *other)
{
	int margin = one->available_spare - one->available_spare_threshold;
	int other_margin = other->available_spare - other->available_spare_threshold;

	if (!one->has_spare || !other->has_spare)
		return one->has_spare;
	return margin == other_margin ? one->available_spare < other->available_spare : margin < other_margin;
}

void nvl_health_merge(struct nvl_health *worst, const struct nvl_health *other)
{
	worst->critical_warning |= other->critical_warning;
	worst->temperature = NVL_MAX(worst->temperature, other->temperature);
	worst->percentage_used = NVL_MAX(worst->percentage_used, other->percentage_used);
	worst->media_errors = NVL_MAX(worst->media_errors, other->media_errors);
	worst->power_cycles = NVL_MAX(worst->power_cycles, other->power_cycles);
	worst->power_on_hours = NVL_MAX(worst->power_on_hours, other->power_on_hours);
	worst->unsafe_shutdowns = NVL_MAX(worst->unsafe_shutdowns, other->unsafe_shutdowns);
	worst->warning_temp_time = NVL_MAX(worst->warning_temp_time, other->warning_temp_time);
	worst->critical_temp_time = NVL_MAX(worst->critical_temp_time, other->critical_temp_time);
	if (has_worse_spare(other, worst)) {
		worst->has_spare = true;
		worst->available_spare = other->available_spare;
		worst->available_spare_threshold = other->available_spare_threshold;
	}
}

/* Linux's and SPDK's targets leave the temperature, the spare and its threshold at 0. That does not mean that
 * no spare is left. */
struct nvl_health nvl_health_of_page(const struct nvl_health_page *page)
{
	uint16_t temperature = nvl_composite_temperature(page);

	return (struct nvl_health){
		.media_errors = nvl_counter_value(page->media_errors),
		.power_cycles = nvl_counter_value(page->power_cycles),
		.power_on_hours = nvl_counter_value(page->power_on_hours),
		.unsafe_shutdowns = nvl_counter_value(page->unsafe_shutdowns),
		.warning_temp_time = page->warning_temp_time,
		.critical_temp_time = page->critical_temp_time,
		.temperature = temperature,
		.critical_warning = page->critical_warning,
		.percentage_used = page->percentage_used,
		.has_spare = temperature || page->available_spare || page->available_spare_threshold,
		.available_spare = page->available_spare,
		.available_spare_threshold = page->available_spare_threshold,
	};
}

void nvl_health_fill_page(const struct nvl_health *health, struct nvl_health_page *page)
{
	page->critical_warning = health->critical_warning;
	memcpy(page->composite_temperature, &health->temperature, sizeof(health->temperature));
	page->available_spare = health->has_spare ? health->available_spare : 100;
	page->available_spare_threshold = health->available_spare_threshold;
	page->percentage_used = health->percentage_used;
	page->power_cycles[0] = health->power_cycles;
	page->power_on_hours[0] = health->power_on_hours;
	page->unsafe_shutdowns[0] = health->unsafe_shutdowns;
	page->media_errors[0] = health->media_errors;
	page->warning_temp_time = health->warning_temp_time;
	page->critical_temp_time = health->critical_temp_time;
}
