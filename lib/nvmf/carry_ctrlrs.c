/* Saving and restoring controllers. They are made before their queue pairs, which then come back on all
 * reactors at once. Until the target resumes, each counts one extra I/O queue as alive, so that it is not
 * freed if a queue pair closes. */
#include "nvmf/carry.h"

#include "handover/closed.h"
#include "util/text.h"

/* In the order of enum nvl_setup. */
static const char *const setup_names[] = { "not_begun", "preparing", "connecting", "over", NULL };

static uint32_t hash_of(const struct nvl_subsystem *subsystem, uint16_t cntlid)
{
	return subsystem->by_nqn.hash + cntlid;
}

struct nvl_ctrlr *nvl_ctrlr_find_carried(const struct nvl_subsystem *subsystem, uint16_t cntlid)
{
	uint32_t hash = hash_of(subsystem, cntlid);

	nvl_index_for_each(ctrlr, &subsystem->nvmf->carried_ctrlrs, hash, struct nvl_ctrlr, by_cntlid)
		if (ctrlr->subsystem == subsystem && ctrlr->cntlid == cntlid)
			return ctrlr;
	return NULL;
}

static void save_features(const struct nvl_ctrlr *ctrlr, struct nvl_writer *writer)
{
	const struct nvl_features *features = &ctrlr->features;

	nvl_save_object(writer, "features");
	nvl_save_uint(writer, "arbitration", features->arbitration);
	nvl_save_nonzero(writer, "power", features->power);
	nvl_save_nonzero(writer, "error_recovery", features->error_recovery);
	nvl_save_nonzero(writer, "write_atomicity", features->write_atomicity);
	nvl_save_nonzero(writer, "io_queues", features->io_queues);
	nvl_save_nonzero(writer, "over_temperature", features->temperature[0]);
	nvl_save_nonzero(writer, "under_temperature", features->temperature[1]);
	nvl_save_nonzero(writer, "write_cache", features->write_cache);
	nvl_save_nonzero(writer, "acre", features->retry_delays);
	nvl_save_list(writer, "reservation_masks");
	for (uint32_t i = 0; i < ctrlr->subsystem->opts.max_namespaces; i++) {
		if (!ctrlr->views[i].muted_notices)
			continue;
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "nsid", i + 1);
		nvl_save_uint(writer, "mask", ctrlr->views[i].muted_notices);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
	nvl_save_end(writer);
}

/* Returns 0 after it has rejected the ID. */
static uint32_t read_nsid(const struct nvl_ctrlr *ctrlr, struct nvl_reader saved, const char *name)
{
	uint32_t nsid = (uint32_t)nvl_saved_uint(saved, name, ctrlr->subsystem->opts.max_namespaces);

	if (!nsid)
		nvl_saved_reject(saved);
	return nsid;
}

static void restore_features(struct nvl_ctrlr *ctrlr, struct nvl_reader saved)
{
	struct nvl_features *features = &ctrlr->features;

	NVL_RESTORE(features->arbitration, saved, "arbitration");
	NVL_RESTORE(features->power, saved, "power");
	NVL_RESTORE(features->error_recovery, saved, "error_recovery");
	NVL_RESTORE(features->write_atomicity, saved, "write_atomicity");
	features->io_queues = (uint32_t)nvl_saved_uint(saved, "io_queues", UINT16_MAX);
	NVL_RESTORE(features->temperature[0], saved, "over_temperature");
	NVL_RESTORE(features->temperature[1], saved, "under_temperature");
	features->write_cache = nvl_saved_bool(saved, "write_cache");
	features->retry_delays = nvl_saved_bool(saved, "acre");
	nvl_for_each_saved(item, saved, "reservation_masks") {
		uint32_t nsid = read_nsid(ctrlr, item, "nsid");

		if (nsid)
			NVL_RESTORE(ctrlr->views[nsid - 1].muted_notices, item, "mask");
	}
}

static void save_events(const struct nvl_ctrlr *ctrlr, struct nvl_writer *writer)
{
	nvl_save_object(writer, "events");
	nvl_save_nonzero(writer, "enabled", ctrlr->events_enabled);
	nvl_save_nonzero(writer, "pending", ctrlr->events_pending);
	nvl_save_nonzero(writer, "masked", ctrlr->events_masked);
	nvl_save_nonzero(writer, "too_many_changed", ctrlr->changed_count > NVL_CHANGED_NS_MAX);
	nvl_save_list(writer, "changed_nsids");
	for (unsigned i = 0; i < NVL_MIN(ctrlr->changed_count, NVL_CHANGED_NS_MAX); i++)
		nvl_save_uint(writer, NULL, ctrlr->changed[i]);
	nvl_save_end(writer);
	nvl_save_nonzero(writer, "lpc", ctrlr->notices_ever);
	nvl_save_list(writer, "reservation_notices");
	for (unsigned i = 0; i < ctrlr->notice_count; i++) {
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "lpc", ctrlr->notices[i].number);
		nvl_save_uint(writer, "rnlpt", ctrlr->notices[i].kind);
		nvl_save_uint(writer, "nsid", ctrlr->notices[i].nsid);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
	nvl_save_end(writer);
}

/* Listing a namespace raises an event, so the masks are restored afterwards. */
static void restore_events(struct nvl_ctrlr *ctrlr, struct nvl_reader saved)
{
	nvl_for_each_saved(item, saved, "changed_nsids")
		nvl_ctrlr_note_ns_change(ctrlr, read_nsid(ctrlr, item, NULL));
	if (nvl_saved_bool(saved, "too_many_changed"))
		ctrlr->changed_count = NVL_CHANGED_NS_MAX + 1;
	NVL_RESTORE(ctrlr->events_enabled, saved, "enabled");
	NVL_RESTORE(ctrlr->events_pending, saved, "pending");
	NVL_RESTORE(ctrlr->events_masked, saved, "masked");
	NVL_RESTORE(ctrlr->notices_ever, saved, "lpc");
	nvl_for_each_saved(item, saved, "reservation_notices") {
		if (ctrlr->notice_count == NVL_RESERVATION_NOTICES_MAX)
			break; /* the gap in the numbers tells the host */
		NVL_RESTORE(ctrlr->notices[ctrlr->notice_count].number, item, "lpc");
		NVL_RESTORE(ctrlr->notices[ctrlr->notice_count].kind, item, "rnlpt");
		ctrlr->notices[ctrlr->notice_count++].nsid = read_nsid(ctrlr, item, "nsid");
	}
}

/* The entries are those of the Error Information log, the oldest first. */
static void save_errors(const struct nvl_ctrlr *ctrlr, struct nvl_writer *writer)
{
	nvl_save_list(writer, "errors");
	for (uint64_t age = NVL_MIN(ctrlr->error_count, NVL_ERROR_LOG_ENTRIES); age--;)
		nvl_save_bytes(writer, NULL,
			       &ctrlr->errors[(ctrlr->error_count - age) % NVL_ERROR_LOG_ENTRIES],
			       sizeof(*ctrlr->errors));
	nvl_save_end(writer);
}

static void restore_errors(struct nvl_ctrlr *ctrlr, struct nvl_reader saved)
{
	nvl_for_each_saved(item, saved, "errors") {
		struct nvl_error_entry entry;

		nvl_saved_copy(item, NULL, &entry, sizeof(entry));
		ctrlr->error_count = entry.error_count;
		ctrlr->errors[entry.error_count % NVL_ERROR_LOG_ENTRIES] = entry;
	}
}

/* The lease is not extended by the pause, since the host may give its writes up meanwhile. */
static void save_presence(const struct nvl_ctrlr *ctrlr, struct nvl_writer *writer)
{
	nvl_save_object(writer, "presence");
	nvl_save_nonzero(writer, "kato", ctrlr->kato);
	nvl_save_text(writer, "setup", setup_names[ctrlr->setup]);
	nvl_save_uint(writer, "lease_ends", ctrlr->lease_ends);
	nvl_save_nonzero(writer, "doubted_at", ctrlr->doubted_at);
	nvl_save_nonzero(writer, "takes_events", ctrlr->origin.can_be_asked);
	nvl_save_nonzero(writer, "most_event_requests", ctrlr->event_requests_peak);
	nvl_save_nonzero(writer, "present_at", ctrlr->origin.present_at);
	nvl_save_nonzero(writer, "asked_at", nvl_load(ctrlr->origin.asked_at));
	nvl_save_nonzero(writer, "question_sent_at", ctrlr->question_sent_at);
	nvl_save_nonzero(writer, "first_wrote_at", nvl_load(ctrlr->origin.first_wrote_at));
	nvl_save_end(writer);
}

static void restore_presence(struct nvl_ctrlr *ctrlr, struct nvl_reader saved)
{
	NVL_RESTORE(ctrlr->kato, saved, "kato");
	ctrlr->setup = nvl_saved_choice(saved, "setup", setup_names);
	NVL_RESTORE(ctrlr->lease_ends, saved, "lease_ends");
	ctrlr->doubted_at = nvl_saved_instant(saved, "doubted_at");
	ctrlr->origin.can_be_asked = nvl_saved_bool(saved, "takes_events");
	ctrlr->event_requests_peak =
		(unsigned)nvl_saved_uint(saved, "most_event_requests", NVL_EVENT_REQUESTS_MAX);
	ctrlr->origin.present_at = nvl_saved_instant(saved, "present_at");
	ctrlr->origin.asked_at = nvl_saved_instant(saved, "asked_at");
	ctrlr->question_sent_at = nvl_saved_instant(saved, "question_sent_at");
	ctrlr->origin.first_wrote_at = nvl_saved_instant(saved, "first_wrote_at");
}

static void save_repetition(const struct nvl_repetition *repetition, struct nvl_writer *writer)
{
	if (!repetition->failures)
		return;
	nvl_save_object(writer, "repetition");
	nvl_save_uint(writer, "command", repetition->command);
	nvl_save_uint(writer, "failed_at", repetition->failed_at);
	nvl_save_uint(writer, "failures", repetition->failures);
	nvl_save_end(writer);
}

static void restore_repetition(struct nvl_repetition *repetition, struct nvl_reader saved)
{
	NVL_RESTORE(repetition->command, saved, "command");
	repetition->failed_at = nvl_saved_instant(saved, "failed_at");
	NVL_RESTORE(repetition->failures, saved, "failures");
}

static void save_succession(const struct nvl_succession *succession, struct nvl_writer *writer)
{
	if (!succession->process)
		return;
	nvl_save_object(writer, "succession");
	nvl_save_uint(writer, "process", succession->process);
	nvl_save_uint(writer, "role", succession->role);
	nvl_save_uint(writer, "number", succession->number);
	nvl_save_end(writer);
}

static void restore_succession(struct nvl_succession *succession, struct nvl_reader saved)
{
	NVL_RESTORE(succession->process, saved, "process");
	NVL_RESTORE(succession->role, saved, "role");
	NVL_RESTORE(succession->number, saved, "number");
}

static void save_ctrlr(const struct nvl_ctrlr *ctrlr, struct nvl_writer *writer)
{
	nvl_save_object(writer, NULL);
	nvl_save_uint(writer, "cntlid", ctrlr->cntlid);
	nvl_save_text(writer, "hostnqn", ctrlr->hostnqn);
	nvl_save_bytes(writer, "hostid", &ctrlr->hostid, sizeof(ctrlr->hostid));
	nvl_save_nonzero(writer, "cap", ctrlr->cap);
	nvl_save_nonzero(writer, "cc", ctrlr->cc);
	nvl_save_nonzero(writer, "csts", ctrlr->csts);
	nvl_save_nonzero(writer, "takes_io_queues", ctrlr->takes_io_queues);
	nvl_save_nonzero(writer, "reads_ana_log", ctrlr->reads_ana_log);
	save_features(ctrlr, writer);
	save_events(ctrlr, writer);
	save_errors(ctrlr, writer);
	save_presence(ctrlr, writer);
	save_repetition(&ctrlr->repetition, writer);
	save_succession(&ctrlr->succession, writer);
	nvl_save_end(writer);
}

static void restore_ctrlr(struct nvl_ctrlr *ctrlr, struct nvl_reader saved)
{
	ctrlr->awaits_admin = ctrlr->ended = true;
	ctrlr->io_queues_alive = 1;
	nvl_index_add(&ctrlr->subsystem->nvmf->carried_ctrlrs, &ctrlr->by_cntlid,
		      hash_of(ctrlr->subsystem, ctrlr->cntlid));
	nvl_saved_copy(saved, "hostid", &ctrlr->hostid, sizeof(ctrlr->hostid));
	NVL_RESTORE(ctrlr->cap, saved, "cap");
	NVL_RESTORE(ctrlr->cc, saved, "cc");
	NVL_RESTORE(ctrlr->csts, saved, "csts");
	ctrlr->takes_io_queues = nvl_saved_bool(saved, "takes_io_queues");
	ctrlr->reads_ana_log = nvl_saved_bool(saved, "reads_ana_log");
	restore_features(ctrlr, nvl_saved(saved, "features"));
	restore_events(ctrlr, nvl_saved(saved, "events"));
	restore_errors(ctrlr, saved);
	restore_presence(ctrlr, nvl_saved(saved, "presence"));
	restore_repetition(&ctrlr->repetition, nvl_saved(saved, "repetition"));
	restore_succession(&ctrlr->succession, nvl_saved(saved, "succession"));
	nvl_ctrlr_update_views(ctrlr);
}

void nvl_ctrlrs_save(struct nvl_subsystem *subsystem, struct nvl_writer *writer)
{
	nvl_save_list(writer, "controllers");
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (!ctrlr->ended)
			save_ctrlr(ctrlr, writer);
	nvl_save_end(writer);
}

bool nvl_ctrlrs_restore(struct nvl_subsystem *subsystem, struct nvl_reader saved)
{
	nvl_for_each_saved(item, saved, "controllers") {
		uint16_t cntlid = (uint16_t)nvl_saved_uint(item, "cntlid", NVL_CNTLID_MAX);

		if (!cntlid || nvl_ctrlr_find_carried(subsystem, cntlid)) {
			nvl_saved_reject(item);
			continue;
		}

		struct nvl_ctrlr *ctrlr =
			nvl_ctrlr_create(subsystem, cntlid, nvl_saved_name(item, "hostnqn"));

		if (!ctrlr)
			return false;
		restore_ctrlr(ctrlr, item);
	}
	return true;
}

static void end_restoring(struct nvl_ctrlr *ctrlr)
{
	nvl_index_remove(&ctrlr->subsystem->nvmf->carried_ctrlrs, &ctrlr->by_cntlid);
	ctrlr->io_queues_alive--;
	ctrlr->awaits_admin = false;
	if (ctrlr->admin) {
		nvl_qpair_signal(ctrlr->admin, NVL_SIGNAL_EVENT);
		return;
	}
	nvl_store(ctrlr->lease_ends, 0);
	nvl_list_for_each(qp, &ctrlr->io_queues, struct nvl_qpair, ctrlr_link)
		nvl_handover_note_closed(qp->ops->name, qp->name, ctrlr->hostnqn, ctrlr->subsystem->opts.nqn,
					 "its controller has lost its admin queue");
	nvl_ctrlr_close_io_queues(ctrlr);
	nvl_ctrlr_free_if_unused(ctrlr);
}

void nvl_ctrlrs_end_restoring(struct nvl_nvmf *nvmf)
{
	if (!nvmf->carried_ctrlrs.count)
		return;
	pthread_mutex_lock(&nvmf->lock);
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link)
		nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
			if (nvl_ctrlr_find_carried(subsystem, ctrlr->cntlid) == ctrlr)
				end_restoring(ctrlr);
	pthread_mutex_unlock(&nvmf->lock);
}
