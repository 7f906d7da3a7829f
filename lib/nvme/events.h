/* Asynchronous events, of PCIe drives and remote controllers alike. Private to lib/nvme. Unless a comment
 * says otherwise, the caller holds the monitor's lock. */
#pragma once

#include "nvme/transport.h"

/* These command IDs of the admin queue are reserved, for commands that nobody waits for. */
#define NVL_NVME_EVENT_CID (NVL_NVME_ADMIN_ENTRIES - 1)
#define NVL_NVME_QUERY_CID (NVL_NVME_ADMIN_ENTRIES - 2)
#define NVL_NVME_RAW_CID (NVL_NVME_ADMIN_ENTRIES - 3)

enum nvl_nvme_event_kind {
	NVL_NVME_EVENT_NAMESPACES,
	NVL_NVME_EVENT_ANA,
	NVL_NVME_EVENT_HEALTH, /* the SMART, error or firmware log tells more */
	NVL_NVME_EVENT_BROKEN, /* a persistent internal error */
	NVL_NVME_EVENT_ONE_SHOT,
	NVL_NVME_EVENT_OTHER,
};

/* Takes the result of an Asynchronous Event Request. */
enum nvl_nvme_event_kind nvl_nvme_event_kind(uint32_t result);

/* For a controller that has just been enabled. It is no error if the controller refuses some events, or all.
 */
int nvl_nvme_enable_events(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err);

/* Takes a completion of the admin queue that is not the one which its reader waits for. */
void nvl_nvme_take_unawaited(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_cqe *cqe);

/* Handles the event that has arrived, if its time has come, and asks for the next one. Returns why the
 * controller must be reset, as a static string, or NULL. */
const char *nvl_nvme_handle_event(struct nvl_nvme_ctrlr *ctrlr);

/* A drive that activates firmware answers nothing, and must not be reset for that. */
static inline uint64_t nvl_nvme_event_due(const struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->paused_until)
		return NVL_NVME_NEVER;
	return ctrlr->link.event_arrived && ctrlr->state == NVL_NVME_ENABLED ? ctrlr->link.next_event
									     : NVL_NVME_NEVER;
}

/* For an I/O queue that is not frozen, without the lock. A PCIe drive raises no interrupt, so the monitor may
 * not have seen an event yet; this wakes it then. Returns whether that event is a notice of changed
 * namespaces. The queue must then issue nothing, until the monitor resumes it. After false, look at the
 * namespace's bars. */
bool nvl_nvme_has_unread_notice(struct nvl_nvme_ctrlr *ctrlr);

/* In reconnect.c. */
void nvl_nvme_handle_ana_notice(struct nvl_nvme_ctrlr *ctrlr);
