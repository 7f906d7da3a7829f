/* The health of controllers and disks in results. */
#include "rpc/health.h"

#include "nvme/warnings.h"
#include "rpc/method.h"
#include "util/clock.h"
#include "util/text.h"

/* After this long the logs that were read last are given instead. */
#define REFRESH_PATIENCE (2 * SEC)

struct health_args {
	char name[NVL_BDEV_NAME_SIZE];
};

/* A temperature of 0 K means that there is no sensor, and becomes null. */
static void put_celsius(struct json_object *object, const char *key, uint16_t kelvins)
{
	if (kelvins)
		nvl_put_int(object, key, kelvins - NVL_ZERO_CELSIUS);
	else
		nvl_put(object, key, NULL);
}

static void put_warnings(struct json_object *object, uint8_t warnings)
{
	nvl_put_uint(object, "critical_warning", warnings);

	struct json_object *names = nvl_put_array(object, "warnings");

	for (unsigned bit = 0; bit < NVL_WARNING_BITS; bit++)
		if (warnings & 1U << bit)
			nvl_put_text(names, NULL, nvl_warning_names[bit]);
}

void nvl_put_health(struct json_object *row, const struct nvl_health *health)
{
	if (nvl_all_zero(health, sizeof(*health)))
		return;

	struct json_object *object = nvl_put_object(row, "health");

	put_warnings(object, health->critical_warning);
	if (health->temperature)
		put_celsius(object, "temperature_celsius", health->temperature);
	if (health->has_spare) {
		nvl_put_uint(object, "available_spare_percentage", health->available_spare);
		nvl_put_uint(object, "available_spare_threshold_percentage",
			     health->available_spare_threshold);
	}
	nvl_put_uint(object, "percentage_used", health->percentage_used);
	nvl_put_uint(object, "media_errors", health->media_errors);
}

void nvl_put_controller_health(struct json_object *row, struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_logs logs;

	nvl_nvme_get_logs(ctrlr, &logs);

	struct nvl_health health = nvl_health_of_page(&logs.smart);

	nvl_put_health(row, &health);
}

/* json-c has no integer of 128 bits, but prints a number as the text that it was made from. */
static void put_counter(struct json_object *object, const char *key, const uint64_t counter[2])
{
	unsigned __int128 value = (unsigned __int128)counter[1] << 64 | counter[0];
	char text[40] = { 0 }, *digits = text + sizeof(text) - 1;

	if (!counter[1]) {
		nvl_put_uint(object, key, counter[0]);
		return;
	}
	for (unsigned __int128 rest = value; rest; rest /= 10)
		*--digits = (char)('0' + rest % 10);
	nvl_put(object, key, json_object_new_double_s((double)value, digits));
}

/* SPDK repeats one key for every sensor, so that its clients see the last. */
static void put_sensors(struct json_object *result, const struct nvl_health_page *page)
{
	struct json_object *all = nvl_put_array(result, "temperature_sensors_celsius");

	for (size_t i = 0; i < NVL_COUNT(page->temperature_sensors); i++) {
		if (!page->temperature_sensors[i])
			continue;
		put_celsius(result, "temperature_sensor_celsius", page->temperature_sensors[i]);
		put_celsius(all, NULL, page->temperature_sensors[i]);
	}
}

static void put_smart_log(struct json_object *result, const struct nvl_health_page *page)
{
	put_warnings(result, page->critical_warning);
	put_celsius(result, "temperature_celsius", nvl_composite_temperature(page));
	nvl_put_uint(result, "available_spare_percentage", page->available_spare);
	nvl_put_uint(result, "available_spare_threshold_percentage", page->available_spare_threshold);
	nvl_put_uint(result, "percentage_used", page->percentage_used);
	put_counter(result, "data_units_read", page->data_units_read);
	put_counter(result, "data_units_written", page->data_units_written);
	put_counter(result, "host_read_commands", page->host_read_commands);
	put_counter(result, "host_write_commands", page->host_write_commands);
	put_counter(result, "controller_busy_time", page->controller_busy_time);
	put_counter(result, "power_cycles", page->power_cycles);
	put_counter(result, "power_on_hours", page->power_on_hours);
	put_counter(result, "unsafe_shutdowns", page->unsafe_shutdowns);
	put_counter(result, "media_errors", page->media_errors);
	put_counter(result, "num_err_log_entries", page->error_log_entries);
	nvl_put_uint(result, "warning_temperature_time_minutes", page->warning_temp_time);
	nvl_put_uint(result, "critical_composite_temperature_time_minutes", page->critical_temp_time);
	put_sensors(result, page);
}

static void put_error_log(struct json_object *rows, const struct nvl_nvme_logs *logs)
{
	for (const struct nvl_error_entry *entry = logs->errors; entry < logs->errors + NVL_NVME_ERRORS_KEPT;
	     entry++) {
		if (!entry->error_count)
			continue;

		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_uint(row, "error_count", entry->error_count);
		nvl_put_uint(row, "sqid", entry->sqid);
		nvl_put_uint(row, "cid", entry->cid);
		nvl_put_uint(row, "status", entry->status >> 1 & NVL_SC_MASK);
		nvl_put_uint(row, "nsid", entry->nsid);
		nvl_put_uint(row, "lba", entry->lba);
	}
}

static void put_firmware_log(struct json_object *rows, const struct nvl_firmware_page *page)
{
	for (unsigned slot = 1; slot <= NVL_COUNT(page->frs); slot++) {
		char revision[sizeof(page->frs[0]) + 1];

		if (nvl_all_zero(page->frs[slot - 1], sizeof(page->frs[0])))
			continue;
		nvl_text_unpad(revision, page->frs[slot - 1], sizeof(page->frs[0]));

		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_uint(row, "slot", slot);
		nvl_put_text(row, "revision", revision);
		nvl_put_bool(row, "active", (page->afi & 7U) == slot);
		nvl_put_bool(row, "active_after_reset", (page->afi >> 4 & 7U) == slot);
	}
}

static int get_health_info(struct nvl_call *call, const void *arguments)
{
	const struct health_args *args = arguments;
	struct nvl_controller *controller = nvl_target_find_controller(call->target, args->name, call->err);
	uint64_t waited = call->request->waited;
	char firmware[NVL_NVME_FIRMWARE_SIZE];
	struct nvl_nvme_logs logs;

	if (!controller)
		return -ENODEV;

	struct nvl_nvme_ctrlr *ctrlr = controller->ctrlr;
	bool is_ready =
		waited >= REFRESH_PATIENCE ? true : nvl_nvme_refresh_logs(ctrlr, nvl_clock_now() - waited);

	if (!is_ready)
		return NVL_RPC_NOT_YET;
	nvl_nvme_get_logs(ctrlr, &logs);
	if (!logs.read_at)
		return nvl_fail(call->err, ENODATA, "controller '%s' has not given its SMART log",
				args->name);

	struct json_object *result = nvl_call_result(call, json_object_new_object());

	nvl_put_text(result, "model_number", ctrlr->id.model);
	nvl_put_text(result, "serial_number", ctrlr->id.serial);
	nvl_put_text(result, "firmware_revision", nvl_nvme_get_firmware(ctrlr, firmware));
	nvl_put_text(result, "traddr", nvl_controller_live_path(controller)->opts.at.traddr);
	put_smart_log(result, &logs.smart);
	put_error_log(nvl_put_array(result, "error_log"), &logs);
	put_firmware_log(nvl_put_array(result, "firmware_slots"), &logs.firmware);
	nvl_put_uint(result, "age_seconds", (nvl_clock_now() - logs.read_at) / SEC);
	return 0;
}

const struct nvl_method nvl_health_methods[] = {
	{ "bdev_nvme_get_controller_health_info", NULL, "Show a controller's SMART, error and firmware logs",
	  NVL_QUERY,
	  NVL_ARGS(struct health_args, NVL_PARAM(TEXT, struct health_args, name, .flags = NVL_REQUIRED,
						 .cli = "-c", .help = "The controller")),
	  .run = get_health_info },
	NVL_METHODS_END,
};
