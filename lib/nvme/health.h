/* A controller's SMART, error and firmware logs. The monitor reads them in a round of queries: at the attach,
 * after a reset or an event, on request, and otherwise every 30 s. */
#pragma once

#include "nvme/query.h"
#include "spec/log_pages.h"

#define NVL_NVME_ERRORS_KEPT 16U

/* Each log is all zeros until the controller has given it. */
struct nvl_nvme_logs {
	uint64_t read_at; /* when the SMART log was last read, or 0 */
	struct nvl_health_page smart;
	struct nvl_error_entry errors[NVL_NVME_ERRORS_KEPT]; /* the newest first */
	struct nvl_firmware_page firmware;
};

struct nvl_nvme_health {
	pthread_mutex_t
		lock; /* for the next three and `id.firmware`; it is never held across anything slow */
	struct nvl_nvme_logs logs;
	uint64_t current_as_of; /* when the latest round that has ended began */
	uint64_t wanted_as_of;

	/* The rest is under the monitor's lock. */
	struct nvl_nvme_query query;
	struct nvl_nvme_logs arriving;
	uint64_t began_at, due, event_pause;
	unsigned step;
	uint8_t refused; /* bit N: the controller lacks the log of step N */
	bool is_reading, is_reported_slow;
};

#define NVL_NVME_FIRMWARE_SIZE 9

/* Any thread may call these three, and they never block. The first returns `to`, with the revision that the
 * controller gave when it was last identified. */
const char *nvl_nvme_get_firmware(struct nvl_nvme_ctrlr *ctrlr, char to[NVL_NVME_FIRMWARE_SIZE]);
void nvl_nvme_get_logs(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_logs *logs);
/* Asks for a round that begins at `time` or later. Returns true once such a round has ended, or if the
 * controller is away. The monitor must be running. */
bool nvl_nvme_refresh_logs(struct nvl_nvme_ctrlr *ctrlr, uint64_t time);

/* The rest is private to lib/nvme, and needs the monitor's lock or a monitor that does not run. */

void nvl_nvme_note_firmware(struct nvl_nvme_ctrlr *ctrlr, const char *revision);
/* For the attach. It waits for the first round, but only briefly. */
void nvl_nvme_read_first_logs(struct nvl_nvme_ctrlr *ctrlr);
/* For a controller that has just been enabled. */
void nvl_nvme_restart_health(struct nvl_nvme_ctrlr *ctrlr);
void nvl_nvme_note_health_event(struct nvl_nvme_ctrlr *ctrlr);
/* Begins a round if one is due, and runs the queries. Returns the time at which it must be called again. */
uint64_t nvl_nvme_follow_health(struct nvl_nvme_ctrlr *ctrlr);
