/* Get Features and Set Features. Nothing is saved across resets. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"
#include "spec/extensions.h"
#include "util/log.h"

#define SAVE (1U << 31)
#define IS_PER_NAMESPACE (1U << 1)
#define CAN_CHANGE (1U << 2)
#define HOST_BEHAVIOUR_SIZE 512U

enum select { CURRENT, DEFAULT, SAVED, CAPABILITIES };

static const struct nvl_features defaults = {
	.arbitration = 7, /* no limit on bursts */
	.temperature = { UINT16_MAX, 0 },
	.write_cache = true,
};

static uint32_t events_offered(const struct nvl_ctrlr *ctrlr)
{
	if (ctrlr->subsystem->opts.ana_reporting)
		return NVL_EVENT_NS_CHANGED | NVL_EVENT_ANA;
	return ctrlr->subsystem->is_discovery ? NVL_EVENT_DISCOVERY : NVL_EVENT_NS_CHANGED;
}

void nvl_ctrlr_reset_features(struct nvl_ctrlr *ctrlr)
{
	struct nvl_features *features = &ctrlr->features;

	nvl_assert_locked(&ctrlr->subsystem->nvmf->lock);
	memcpy(features, &defaults, offsetof(struct nvl_features, write_cache));
	nvl_store(features->write_cache, defaults.write_cache);
	nvl_store(features->retry_delays, defaults.retry_delays);
	ctrlr->events_enabled = events_offered(ctrlr) | NVL_EVENT_RESERVATION;
	ctrlr->notice_count = 0;
	for (uint32_t i = 0; i < ctrlr->subsystem->opts.max_namespaces; i++)
		ctrlr->views[i].muted_notices = 0;
	ctrlr->events_pending = ctrlr->events_masked = ctrlr->changed_count = 0;
	nvl_ctrlr_await_events(ctrlr);
}

static bool applies(const struct nvl_ctrlr *ctrlr, uint8_t feature)
{
	return !ctrlr->subsystem->is_discovery || feature == NVL_FEAT_EVENTS ||
	       feature == NVL_FEAT_KEEP_ALIVE;
}

/* The answer must not change until the next reset. */
static uint32_t queue_counts(const struct nvl_qpair *admin)
{
	struct nvl_features *features = &admin->ctrlr->features;

	if (!features->io_queues)
		features->io_queues = nvl_admission_offer_queues(admin);
	return (features->io_queues - 1) * 0x10001U;
}

/* Returns which threshold of the composite temperature a command selects, or -1 if it selects another sensor
 * or type. */
static int threshold_index(const struct nvl_req *req)
{
	unsigned sensor = req->cmd.cdw11 >> 16 & 0xf, kind = req->cmd.cdw11 >> 20 & 3;

	return (sensor == 0 || sensor == 0xf) && kind < 2 ? (int)kind : -1;
}

static uint16_t get_with_data(struct nvl_req *req, const struct nvl_features *features)
{
	bool host_id = (uint8_t)req->cmd.cdw10 == NVL_FEAT_HOST_ID;

	if (host_id && !(req->cmd.cdw11 & 1)) /* fabrics have only the 128-bit ID */
		return NVL_SC_INVALID_FIELD;
	if (req->len < (host_id ? sizeof(struct nvl_uuid) : HOST_BEHAVIOUR_SIZE))
		return NVL_SC_SGL_LENGTH;
	if (host_id)
		memcpy(req->data, &req->qp->ctrlr->hostid, sizeof(struct nvl_uuid));
	else
		req->data[0] = features->retry_delays;
	return NVL_SC_SUCCESS;
}

static bool concerns_reservations(uint8_t feature)
{
	return feature == NVL_FEAT_RESERVATION_MASK || feature == NVL_FEAT_RESERVATION_PERSISTENCE;
}

static uint16_t find_reservable(struct nvl_req *req)
{
	req->ns = nvl_ctrlr_find_ns(req->qp->ctrlr, req->cmd.nsid);
	if (req->cmd.nsid == NVL_NSID_ALL || req->qp->transport->opts.masked_oncs & NVL_MASK_RESERVATIONS)
		return NVL_SC_INVALID_FIELD;
	if (!req->ns)
		return NVL_SC_INVALID_NS;
	return req->ns->is_shared ? NVL_SC_INVALID_FIELD : NVL_SC_SUCCESS;
}

static uint16_t get_for_reservations(struct nvl_req *req, enum select select, uint64_t *value)
{
	uint16_t status = find_reservable(req);

	if (status || select != CURRENT)
		return status;

	const struct nvl_reservation *reservation = nvl_load(req->ns->reservation);

	nvl_ctrlr_lock(req->qp->ctrlr);
	*value = (uint8_t)req->cmd.cdw10 == NVL_FEAT_RESERVATION_MASK
			 ? req->qp->ctrlr->views[req->cmd.nsid - 1].muted_notices
			 : reservation && reservation->persists;
	nvl_ctrlr_unlock(req->qp->ctrlr);
	return NVL_SC_SUCCESS;
}

static uint16_t get(struct nvl_req *req, enum select select, uint64_t *value)
{
	struct nvl_ctrlr *ctrlr = req->qp->ctrlr;
	const struct nvl_features *features = select == CURRENT ? &ctrlr->features : &defaults;

	switch ((uint8_t)req->cmd.cdw10) {
	case NVL_FEAT_ARBITRATION:
		*value = features->arbitration;
		break;
	case NVL_FEAT_POWER:
		*value = features->power;
		break;
	case NVL_FEAT_TEMPERATURE:
		if (threshold_index(req) < 0)
			return NVL_SC_INVALID_FIELD;
		*value = features->temperature[threshold_index(req)];
		break;
	case NVL_FEAT_ERROR_RECOVERY:
		*value = features->error_recovery;
		break;
	case NVL_FEAT_WRITE_CACHE:
		*value = features->write_cache;
		break;
	case NVL_FEAT_QUEUES:
		*value = queue_counts(req->qp);
		break;
	case NVL_FEAT_WRITE_ATOMICITY:
		*value = features->write_atomicity;
		break;
	case NVL_FEAT_EVENTS:
		*value = select == CURRENT ? ctrlr->events_enabled & ~NVL_EVENT_RESERVATION
					   : events_offered(ctrlr);
		break;
	case NVL_FEAT_KEEP_ALIVE:
		*value = select == CURRENT ? ctrlr->kato : 0;
		break;
	case NVL_FEAT_HOST_BEHAVIOUR:
	case NVL_FEAT_HOST_ID:
		return select == CAPABILITIES ? NVL_SC_SUCCESS : get_with_data(req, features);
	case NVL_FEAT_RESERVATION_MASK:
	case NVL_FEAT_RESERVATION_PERSISTENCE:
		return get_for_reservations(req, select, value);
	default:
		return NVL_SC_INVALID_FIELD;
	}
	return NVL_SC_SUCCESS;
}

void nvl_run_get_features(struct nvl_req *req)
{
	uint8_t feature = (uint8_t)req->cmd.cdw10;
	unsigned select = req->cmd.cdw10 >> 8 & 7;
	uint16_t status = select <= CAPABILITIES && applies(req->qp->ctrlr, feature)
				  ? get(req, select, &req->cqe.result)
				  : NVL_SC_INVALID_FIELD;

	if (!status && select == CAPABILITIES)
		req->cqe.result =
			feature == NVL_FEAT_HOST_ID
				? 0
				: CAN_CHANGE | (concerns_reservations(feature) ? IS_PER_NAMESPACE : 0);
	nvl_req_conclude(req, status);
}

static uint16_t set_queues(struct nvl_req *req, uint32_t value)
{
	if ((value & 0xffff) == 0xffff || value >> 16 == 0xffff)
		return NVL_SC_INVALID_FIELD;
	if (nvl_ctrlr_has_io_queues(req->qp->ctrlr))
		return NVL_SC_SEQUENCE_ERROR;
	nvl_ctrlr_expect_io_queues(req->qp);
	req->cqe.result = queue_counts(req->qp);

	uint32_t offered = req->qp->ctrlr->features.io_queues, wanted = (value & 0xffff) + 1;

	if (offered < NVL_MIN(wanted, req->qp->transport->opts.max_io_qpairs_per_ctrlr))
		nvl_warn_limited(
			"%s: host %s gets %u of the %u I/O queues that it wants; for more, raise the "
			"memory limit, max_connections or ulimit -n",
			req->qp->name, req->qp->ctrlr->hostnqn, offered, wanted);
	return NVL_SC_SUCCESS;
}

/* A warning that stands when the host enables its event is reported at once. */
static void set_events(struct nvl_ctrlr *ctrlr, uint32_t value)
{
	nvl_ctrlr_lock(ctrlr);

	uint8_t newly_enabled = value & ~ctrlr->events_enabled & NVL_EVENT_HEALTH;

	ctrlr->events_enabled = (value & (events_offered(ctrlr) | NVL_EVENT_HEALTH)) | NVL_EVENT_RESERVATION;
	if (newly_enabled) {
		ctrlr->events_pending &= ~(uint32_t)newly_enabled;
		nvl_ctrlr_raise_warnings(ctrlr, nvl_ctrlr_warnings(ctrlr) & newly_enabled);
	}
	nvl_ctrlr_await_events(ctrlr);
	nvl_qpair_signal(ctrlr->admin, NVL_SIGNAL_EVENT);
	nvl_ctrlr_unlock(ctrlr);
}

static void set_threshold(struct nvl_ctrlr *ctrlr, int index, uint16_t kelvins)
{
	nvl_ctrlr_lock(ctrlr);

	uint8_t before = nvl_ctrlr_warnings(ctrlr);

	ctrlr->features.temperature[index] = kelvins;
	nvl_ctrlr_raise_warnings(ctrlr, nvl_ctrlr_warnings(ctrlr) & ~before);
	nvl_ctrlr_unlock(ctrlr);
}

static uint16_t mute_notices(struct nvl_req *req, uint32_t value)
{
	struct nvl_ctrlr *ctrlr = req->qp->ctrlr;
	bool all = req->cmd.nsid == NVL_NSID_ALL;
	uint16_t status = all ? NVL_SC_SUCCESS : find_reservable(req);

	nvl_ctrlr_lock(ctrlr);
	for (uint32_t nsid = 1; !status && nsid <= ctrlr->subsystem->opts.max_namespaces; nsid++)
		if (all || nsid == req->cmd.nsid)
			ctrlr->views[nsid - 1].muted_notices = value & NVL_RESERVATION_NOTICES;
	nvl_ctrlr_unlock(ctrlr);
	return status;
}

static void set_persistence(struct nvl_req *req)
{
	uint16_t status = find_reservable(req);

	if (status)
		nvl_req_refuse(req, status);
	else
		nvl_run_reservation_change(req);
}

static uint16_t set(struct nvl_req *req, uint32_t value)
{
	struct nvl_features *features = &req->qp->ctrlr->features;

	switch ((uint8_t)req->cmd.cdw10) {
	case NVL_FEAT_ARBITRATION:
		features->arbitration = value & ~0xf8U;
		break;
	case NVL_FEAT_POWER:
		if (value & 0x1f) /* there is one power state */
			return NVL_SC_INVALID_FIELD;
		features->power = value & 0xff;
		break;
	case NVL_FEAT_TEMPERATURE:
		if (threshold_index(req) < 0)
			return NVL_SC_INVALID_FIELD;
		set_threshold(req->qp->ctrlr, threshold_index(req), (uint16_t)value);
		break;
	case NVL_FEAT_ERROR_RECOVERY:
		if (value & 1U << 16) /* DULBE is not supported */
			return NVL_SC_INVALID_FIELD;
		features->error_recovery = value & 0xffff;
		break;
	case NVL_FEAT_WRITE_CACHE:
		nvl_store(features->write_cache, value & 1);
		break;
	case NVL_FEAT_QUEUES:
		return set_queues(req, value);
	case NVL_FEAT_WRITE_ATOMICITY:
		features->write_atomicity = value & 1;
		break;
	case NVL_FEAT_EVENTS:
		set_events(req->qp->ctrlr, value);
		break;
	case NVL_FEAT_KEEP_ALIVE:
		nvl_ctrlr_set_kato(req->qp, value);
		break;
	case NVL_FEAT_HOST_BEHAVIOUR:
		if (req->len < HOST_BEHAVIOUR_SIZE)
			return NVL_SC_SGL_LENGTH;
		if (req->data[0] > 1)
			return NVL_SC_INVALID_FIELD;
		nvl_store(features->retry_delays, req->data[0]);
		break;
	case NVL_FEAT_RESERVATION_MASK:
		return mute_notices(req, value);
	case NVL_FEAT_SUCCESSION:
		nvl_ctrlr_succeed(req->qp->ctrlr, &req->cmd);
		break;
	case NVL_FEAT_HOST_ID: /* Connect has set it */
		return NVL_SC_SEQUENCE_ERROR;
	default:
		return NVL_SC_INVALID_FIELD;
	}
	return NVL_SC_SUCCESS;
}

void nvl_run_set_features(struct nvl_req *req)
{
	if (!applies(req->qp->ctrlr, (uint8_t)req->cmd.cdw10))
		nvl_req_refuse(req, NVL_SC_INVALID_FIELD);
	else if ((uint8_t)req->cmd.cdw10 == NVL_FEAT_RESERVATION_PERSISTENCE)
		set_persistence(req);
	else if (req->cmd.cdw10 & SAVE)
		nvl_req_refuse(req, NVL_SC_NOT_SAVEABLE);
	else
		nvl_req_conclude(req, set(req, req->cmd.cdw11));
}
