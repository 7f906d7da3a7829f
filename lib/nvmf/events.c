/* Asynchronous events. Each kind is reported once, and again only after the host has read its log. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"

#define TYPE_HEALTH 1U
#define TYPE_NOTICE 2U
#define TYPE_COMMAND_SET 6U
#define NOTICE(information, page) (TYPE_NOTICE | (information) << 8 | (page) << 16)
#define HEALTH(information) (TYPE_HEALTH | (information) << 8 | NVL_PAGE_HEALTH << 16)

static const struct {
	uint32_t event, result;
} notices[] = {
	{ NVL_EVENT_NS_CHANGED, NOTICE(0x00, NVL_PAGE_CHANGED_NS) },
	{ NVL_EVENT_ANA, NOTICE(0x03, NVL_PAGE_ANA) },
	{ NVL_EVENT_RESERVATION, TYPE_COMMAND_SET | NVL_PAGE_RESERVATION << 16 },
	{ NVL_EVENT_DISCOVERY, NOTICE(0xf0, NVL_PAGE_DISCOVERY) },
	{ NVL_EVENT_HEALTH & ~(NVL_WARNING_TEMPERATURE | NVL_WARNING_SPARE), HEALTH(0x00) },
	{ NVL_WARNING_SPARE, HEALTH(0x02) },
	{ NVL_WARNING_TEMPERATURE, HEALTH(0x01) },
};

void nvl_ctrlr_raise_event(struct nvl_ctrlr *ctrlr, uint32_t event)
{
	nvl_assert_locked(&ctrlr->subsystem->nvmf->lock);
	if (!(ctrlr->events_enabled & ~ctrlr->events_pending & event))
		return;
	ctrlr->events_pending |= event;
	if (ctrlr->admin)
		nvl_qpair_signal(ctrlr->admin, NVL_SIGNAL_EVENT);
}

/* The list is kept in rising order, as the log gives it. */
void nvl_ctrlr_note_ns_change(struct nvl_ctrlr *ctrlr, uint32_t nsid)
{
	unsigned count = NVL_MIN(ctrlr->changed_count, NVL_CHANGED_NS_MAX), at = count;

	nvl_assert_locked(&ctrlr->subsystem->nvmf->lock);
	while (at && ctrlr->changed[at - 1] > nsid)
		at--;
	if (!at || ctrlr->changed[at - 1] != nsid) {
		ctrlr->changed_count = count + 1;
		if (count < NVL_CHANGED_NS_MAX) {
			memmove(&ctrlr->changed[at + 1], &ctrlr->changed[at], (count - at) * sizeof(nsid));
			ctrlr->changed[at] = nsid;
		}
	}
	nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_NS_CHANGED);
}

/* When the queue of notices is full, the last one takes the newest number. The gap in the numbers tells the
 * host that it has missed some. */
void nvl_ctrlr_notify(struct nvl_ctrlr *ctrlr, uint32_t nsid, enum nvl_reservation_notice kind)
{
	nvl_assert_locked(&ctrlr->subsystem->nvmf->lock);
	if (ctrlr->views[nsid - 1].muted_notices & 1U << kind || !nvl_ctrlr_find_ns(ctrlr, nsid))
		return;
	ctrlr->notices_ever++;
	if (ctrlr->notice_count < NVL_RESERVATION_NOTICES_MAX) {
		ctrlr->notices[ctrlr->notice_count].nsid = nsid;
		ctrlr->notices[ctrlr->notice_count++].kind = (uint8_t)kind;
	}
	ctrlr->notices[ctrlr->notice_count - 1].number = ctrlr->notices_ever;
	nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_RESERVATION);
}

void nvl_ctrlr_report_events(struct nvl_ctrlr *ctrlr)
{
	for (size_t i = 0; i < NVL_COUNT(notices) && !nvl_list_empty(&ctrlr->event_requests); i++) {
		nvl_ctrlr_lock(ctrlr);

		uint32_t due = notices[i].event & ctrlr->events_pending & ctrlr->events_enabled &
			       ~ctrlr->events_masked;

		ctrlr->events_pending &= ~due;
		ctrlr->events_masked |= due & NVL_EVENT_HEALTH ? NVL_EVENT_HEALTH : due;
		if (due)
			nvl_ctrlr_await_events(ctrlr);
		nvl_ctrlr_unlock(ctrlr);
		if (due) {
			struct nvl_req *req =
				nvl_container_of(ctrlr->event_requests.next, struct nvl_req, link);

			req->cqe.result = notices[i].result;
			nvl_req_cancel(req, NVL_SC_SUCCESS);
		}
	}
	nvl_ctrlr_send_question(ctrlr);
}

/* A controller reset ends the outstanding event requests without sending completions. */
void nvl_ctrlr_drop_event_requests(struct nvl_ctrlr *ctrlr)
{
	nvl_list_drain(req, &ctrlr->event_requests, struct nvl_req, link) {
		req->qp->slots_held--;
		nvl_req_release(req);
	}
	nvl_ctrlr_reset_question(ctrlr);
}

void nvl_run_event_request(struct nvl_req *req)
{
	struct nvl_ctrlr *ctrlr = req->qp->ctrlr;
	unsigned held = 0;

	nvl_list_for_each(other, &ctrlr->event_requests, struct nvl_req, link)
		held++;
	if (held == NVL_EVENT_REQUESTS_MAX) {
		nvl_req_refuse(req, NVL_SC_EVENT_LIMIT);
		return;
	}
	nvl_req_hold(req);
	nvl_list_append(&ctrlr->event_requests, &req->link);
	nvl_ctrlr_count_event_requests(ctrlr, held + 1);
	nvl_ctrlr_report_events(ctrlr);
}
