#include "nvme/events.h"

#include "nvme/availability.h"
#include "util/clock.h"

/* A controller that sends events without end gets no more of the monitor's time than these pauses allow. */
#define EVENT_PAUSE (100 * MSEC)
#define ONE_SHOT_PAUSE (500 * USEC)
#define FAILURE_PAUSE (10 * SEC)

enum { TYPE_ERROR, TYPE_HEALTH, TYPE_NOTICE, TYPE_ONE_SHOT = 4 };
enum { ERROR_PERSISTENT_INTERNAL = 3, NOTICE_NAMESPACES = 0 };

enum nvl_nvme_event_kind nvl_nvme_event_kind(uint32_t result)
{
	uint8_t type = result & 7, information = result >> 8 & 0xff, page = result >> 16 & 0xff;

	if (type == TYPE_ONE_SHOT)
		return NVL_NVME_EVENT_ONE_SHOT;
	if (page == NVL_PAGE_ANA)
		return NVL_NVME_EVENT_ANA;
	if (page == NVL_PAGE_CHANGED_NS || (type == TYPE_NOTICE && information == NOTICE_NAMESPACES))
		return NVL_NVME_EVENT_NAMESPACES;
	if (type == TYPE_ERROR && information == ERROR_PERSISTENT_INTERNAL)
		return NVL_NVME_EVENT_BROKEN;
	return type <= TYPE_HEALTH || page == NVL_PAGE_FIRMWARE ? NVL_NVME_EVENT_HEALTH
								: NVL_NVME_EVENT_OTHER;
}

void nvl_nvme_request_event(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_ASYNC_EVENT, .cid = NVL_NVME_EVENT_CID };

	ctrlr->link.event_arrived = false;
	ctrlr->transport->submit(ctrlr->admin, &sqe, NULL, 0);
	ctrlr->transport->ring(ctrlr->admin);
	nvl_nvme_poll_admin(ctrlr);
}

static int select_events(struct nvl_nvme_ctrlr *ctrlr, uint32_t events, struct nvl_error *err)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_SET_FEATURES, .cdw10 = NVL_FEAT_EVENTS, .cdw11 = events };

	return nvl_nvme_admin(ctrlr, "Set Features", sqe, 0, NULL, err);
}

/* A drive is asked what it offers, because a command that it refuses would stay in its error log. */
static int select_for_drive(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	const struct nvl_id_ctrlr *id = (const void *)ctrlr->admin_data;
	struct nvl_sqe sqe = { .opcode = NVL_OPC_IDENTIFY, .cdw10 = NVL_CNS_CTRLR };

	memset(ctrlr->admin_data, 0, NVL_IDENTIFY_SIZE);

	int rc = nvl_nvme_admin(ctrlr, "Identify", sqe, NVL_IDENTIFY_SIZE, NULL, err);

	if (rc)
		return rc;

	uint32_t notices = id->oaes & NVL_EVENT_NS_CHANGED;

	rc = select_events(ctrlr, NVL_WARNINGS_OF_MEDIA | notices, err);
	return rc == -EIO && notices ? select_events(ctrlr, notices, err) : rc;
}

static int select_for_remote(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	static const uint32_t choices[] = {
		NVL_EVENT_NS_CHANGED | NVL_EVENT_ANA | NVL_WARNINGS_OF_MEDIA,
		NVL_EVENT_NS_CHANGED | NVL_EVENT_ANA,
		NVL_EVENT_NS_CHANGED | NVL_WARNINGS_OF_MEDIA,
		NVL_EVENT_NS_CHANGED,
		NVL_WARNINGS_OF_MEDIA,
	};
	int rc = -EIO;

	for (size_t i = 0; rc == -EIO && i < NVL_COUNT(choices); i++)
		rc = select_events(ctrlr, choices[i], err);
	return rc;
}

/* This comes before the namespaces are identified, so that no change is missed between the two. */
int nvl_nvme_enable_events(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	ctrlr->link.event_arrived = false;
	ctrlr->link.next_event = 0;
	nvl_nvme_drop_running_query(ctrlr);
	nvl_nvme_restart_health(ctrlr);
	if (!strcmp(ctrlr->subnqn, NVL_DISCOVERY_NQN)) /* see discovery.c */
		return 0;

	int rc = ctrlr->transport->is_fabric ? select_for_remote(ctrlr, err) : select_for_drive(ctrlr, err);

	if (rc && rc != -EIO)
		return rc;
	nvl_nvme_request_event(ctrlr); /* events of errors need no enabling */
	return 0;
}

/* From the moment that a notice is read, no command goes to a namespace that it may be about. A request that
 * has failed is sent again later, unless the controller says that it would fail again. */
static void note_event(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_cqe *cqe)
{
	struct nvl_nvme_link *link = &ctrlr->link;
	uint16_t status = cqe->status >> 1;

	if (status & NVL_SC_DNR || (status & NVL_SC_MASK) == NVL_SC_INVALID_OPCODE)
		return;
	link->event_arrived = true;
	link->event_kind = status ? NVL_NVME_EVENT_OTHER : nvl_nvme_event_kind((uint32_t)cqe->result);
	if (status)
		link->next_event = nvl_clock_now() + FAILURE_PAUSE;
	if (link->event_kind == NVL_NVME_EVENT_NAMESPACES)
		nvl_nvme_bar_changing(ctrlr);
	nvl_nvme_wake_monitor(ctrlr);
}

void nvl_nvme_take_unawaited(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_cqe *cqe)
{
	if (cqe->cid == NVL_NVME_EVENT_CID)
		note_event(ctrlr, cqe);
	else if (cqe->cid == NVL_NVME_QUERY_CID)
		nvl_nvme_note_query_answer(ctrlr, cqe->status >> 1);
	else if (cqe->cid == NVL_NVME_RAW_CID)
		nvl_nvme_take_raw_answer(ctrlr, cqe);
}

bool nvl_nvme_has_unread_notice(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_cqe cqe;
	bool has_event = ctrlr->transport->peek
				 ? ctrlr->transport->peek(ctrlr->admin, NVL_NVME_EVENT_CID, &cqe)
				 : false;

	if (likely(!has_event))
		return false;
	nvl_nvme_wake_monitor(ctrlr);
	return !(cqe.status >> 1) && nvl_nvme_event_kind((uint32_t)cqe.result) == NVL_NVME_EVENT_NAMESPACES;
}

static bool lists(const uint32_t *nsids, uint32_t nsid)
{
	for (unsigned i = 0; i < NVL_CHANGED_NS_MAX && nsids[i]; i++)
		if (nsids[i] == nsid || nsids[i] == NVL_NSID_ALL)
			return true;
	return false;
}

/* Reading the log allows the controller to send the next notice. The namespaces that it does not name go on
 * at once. What has changed in the others is found with Identify. */
static const char *handle_namespace_notice(struct nvl_nvme_ctrlr *ctrlr)
{
	const uint32_t *nsids = (const void *)ctrlr->admin_data;
	int rc = nvl_nvme_read_log(ctrlr, NVL_PAGE_CHANGED_NS, 0, NVL_CHANGED_NS_MAX * sizeof(*nsids), NULL);

	if (rc && rc != -EIO)
		return "a command timed out";
	if (!rc && nsids[0]) {
		nvl_nvme_for_each_ns(ns, ctrlr)
			if (!lists(nsids, ns->nsid))
				nvl_nvme_lift(ns, NVL_NVME_CHANGING);
		nvl_nvme_resume(ctrlr);
	}
	nvl_nvme_request_event(ctrlr);
	rc = nvl_nvme_check_identity(ctrlr, NULL);
	nvl_nvme_resume(ctrlr);
	return rc ? "it has changed" : NULL;
}

const char *nvl_nvme_handle_event(struct nvl_nvme_ctrlr *ctrlr)
{
	enum nvl_nvme_event_kind kind = ctrlr->link.event_kind;
	uint64_t now = nvl_clock_now();

	if (now < nvl_nvme_event_due(ctrlr) || nvl_load(ctrlr->link.error))
		return NULL;
	/* A Ceph gateway holds writes until its one-shot event has been replaced, so that is done at once. */
	ctrlr->link.next_event = now + (kind == NVL_NVME_EVENT_ONE_SHOT ? ONE_SHOT_PAUSE : EVENT_PAUSE);
	switch (kind) {
	case NVL_NVME_EVENT_NAMESPACES:
		return handle_namespace_notice(ctrlr);
	case NVL_NVME_EVENT_ANA:
		nvl_nvme_handle_ana_notice(ctrlr);
		return NULL;
	case NVL_NVME_EVENT_BROKEN:
		return "it reports a persistent internal error";
	case NVL_NVME_EVENT_HEALTH:
		nvl_nvme_note_health_event(ctrlr);
		break;
	case NVL_NVME_EVENT_ONE_SHOT:
	case NVL_NVME_EVENT_OTHER: /* its log is not read, so it does not come again */
		break;
	}
	nvl_nvme_request_event(ctrlr);
	return NULL;
}
