/* The health of a program's own disks. */
#include "api/vendor.h"

#include "nvme/warnings.h"

_Static_assert((int)NVL_DISK_SPARE_LOW == NVL_WARNING_SPARE &&
		       (int)NVL_DISK_TEMPERATURE == NVL_WARNING_TEMPERATURE &&
		       (int)NVL_DISK_DEGRADED == NVL_WARNING_RELIABILITY &&
		       (int)NVL_DISK_READ_ONLY == NVL_WARNING_READ_ONLY &&
		       (int)NVL_DISK_BACKUP_FAILED == NVL_WARNING_VOLATILE_BACKUP,
	       "the public bits are the specification's");

static int check(const struct nvl_disk_health *health, struct nvl_error *err)
{
	if (health->critical_warning & ~NVL_WARNINGS_OF_MEDIA)
		return nvl_fail(err, EINVAL, "critical_warning %#x has a bit that is no nvl_disk_warning",
				health->critical_warning);
	if (health->available_spare > 100 || health->available_spare_threshold > 100)
		return nvl_fail(err, EINVAL,
				"available_spare %u and available_spare_threshold %u must be percentages",
				health->available_spare, health->available_spare_threshold);
	if (!health->has_spare && (health->available_spare || health->available_spare_threshold))
		return nvl_fail(err, EINVAL, "available_spare and its threshold need has_spare");
	if (health->temperature > UINT16_MAX)
		return nvl_fail(err, EINVAL, "temperature %u is above %u kelvins", health->temperature,
				UINT16_MAX);
	return 0;
}

int nvl_disk_report_health(struct nvl_disk *disk, const struct nvl_disk_health *theirs, struct nvl_error *err)
{
	struct nvl_bdev *bdev = (struct nvl_bdev *)disk;
	struct nvl_disk_health given = { 0 };
	int rc = disk && theirs ? nvl_api_copy_opts(&given, sizeof(given), theirs, err)
				: nvl_fail(err, EINVAL, "disk or health is NULL");

	if (!rc)
		rc = check(&given, err);
	if (rc)
		return rc;

	struct nvl_health health = { .media_errors = given.media_errors,
				     .power_cycles = given.power_cycles,
				     .power_on_hours = given.power_on_hours,
				     .unsafe_shutdowns = given.unsafe_shutdowns,
				     .temperature = (uint16_t)given.temperature,
				     .critical_warning = (uint8_t)given.critical_warning,
				     .percentage_used = (uint8_t)NVL_MIN(given.percentage_used, UINT8_MAX),
				     .has_spare = given.has_spare,
				     .available_spare = (uint8_t)given.available_spare,
				     .available_spare_threshold = (uint8_t)given.available_spare_threshold };
	uint8_t old_warnings = nvl_bdev_set_health(bdev, &health);

	nvl_log_warnings("bdev", bdev->opts.name, old_warnings, health.critical_warning);
	return 0;
}
