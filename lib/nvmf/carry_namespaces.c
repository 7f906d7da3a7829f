/* Saving and restoring namespaces. The record also says what hosts knew of each, so that they get an event
 * for a real difference and for nothing else. */
#include "nvmf/carry.h"

#include "nvmf/outage.h"

#include <stdlib.h>

/* Their addresses stand for writers whose controllers have ended. */
static const char departed_writers[NVL_LAST_WRITES];

static void save_usage(const struct nvl_usage *usage, const char *name, struct nvl_writer *writer)
{
	if (nvl_all_zero(usage, sizeof(*usage)))
		return;
	nvl_save_object(writer, name);
	nvl_save_uint(writer, "reads", usage->reads);
	nvl_save_uint(writer, "writes", usage->writes);
	nvl_save_uint(writer, "bytes_read", usage->bytes_read);
	nvl_save_uint(writer, "bytes_written", usage->bytes_written);
	nvl_save_uint(writer, "media_errors", usage->media_errors);
	nvl_save_end(writer);
}

static struct nvl_usage read_usage(struct nvl_reader saved)
{
	struct nvl_usage usage;

	NVL_RESTORE(usage.reads, saved, "reads");
	NVL_RESTORE(usage.writes, saved, "writes");
	NVL_RESTORE(usage.bytes_read, saved, "bytes_read");
	NVL_RESTORE(usage.bytes_written, saved, "bytes_written");
	NVL_RESTORE(usage.media_errors, saved, "media_errors");
	return usage;
}

static void save_reservation(const struct nvl_reservation *state, struct nvl_writer *writer)
{
	nvl_save_object(writer, "reservation");
	nvl_save_uint(writer, "rtype", state->type);
	nvl_save_bool(writer, "ptpls", state->persists);
	nvl_save_uint(writer, "gen", state->generation);
	nvl_save_bytes(writer, "holder", &state->holder, sizeof(state->holder));
	nvl_save_list(writer, "registrants");
	for (unsigned i = 0; i < state->count; i++) {
		nvl_save_object(writer, NULL);
		nvl_save_bytes(writer, "hostid", &state->registrants[i].host, sizeof(struct nvl_uuid));
		nvl_save_uint(writer, "rkey", state->registrants[i].key);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
	nvl_save_nonzero(writer, "aborted_at", state->aborted_at);
	nvl_save_bytes(writer, "aborted", state->aborted, state->aborted_count * sizeof(*state->aborted));
	nvl_save_end(writer);
}

static void read_reservation(struct nvl_reservation *state, struct nvl_reader saved)
{
	size_t len;
	const void *aborted = nvl_saved_bytes(saved, "aborted", sizeof(state->aborted), &len);

	state->type = (uint8_t)nvl_saved_uint(saved, "rtype", NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS);
	state->persists = nvl_saved_bool(saved, "ptpls");
	NVL_RESTORE(state->generation, saved, "gen");
	nvl_saved_copy(saved, "holder", &state->holder, sizeof(state->holder));
	nvl_for_each_saved(item, saved, "registrants") {
		struct nvl_registrant one;

		nvl_saved_copy(item, "hostid", &one.host, sizeof(one.host));
		NVL_RESTORE(one.key, item, "rkey");
		if (state->count == NVL_REGISTRANTS_MAX || !one.key || nvl_reservation_find(state, &one.host))
			nvl_saved_reject(saved);
		else
			state->registrants[state->count++] = one;
	}
	state->aborted_at = nvl_saved_instant(saved, "aborted_at");
	state->aborted_count = (unsigned)(len / sizeof(*state->aborted));
	memcpy(state->aborted, aborted, len);
}

/* The record is at least as new as the namespace's file, which also lacks the generation. */
static bool restore_reservation(struct nvl_ns *ns, struct nvl_reader saved)
{
	struct nvl_reservation **place = ns->is_waiting ? &ns->carried_reservation : &ns->reservation;
	struct nvl_reservation *state = calloc(1, sizeof(*state));

	if (!state)
		return false;
	read_reservation(state, saved);
	free(*place);
	nvl_store(*place, state);
	return true;
}

/* A writer may have been freed, so it is only compared. */
static void save_last_writes(const struct nvl_ns *ns, struct nvl_writer *writer)
{
	struct nvl_last_write writes[NVL_LAST_WRITES];

	nvl_range_get_last_writes(ns->bdev->ranges, writes);
	nvl_save_list(writer, "last_writes");
	for (unsigned i = 0; i < NVL_LAST_WRITES && writes[i].arrived_at; i++) {
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "arrived_at", writes[i].arrived_at);
		nvl_list_for_each(ctrlr, &ns->subsystem->ctrlrs, struct nvl_ctrlr, link)
			if (ctrlr == writes[i].writer && !ctrlr->ended)
				nvl_save_uint(writer, "cntlid", ctrlr->cntlid);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

static void restore_last_writes(const struct nvl_ns *ns, struct nvl_reader saved)
{
	struct nvl_last_write writes[NVL_LAST_WRITES] = { 0 };
	unsigned count = 0;

	nvl_for_each_saved(item, saved, "last_writes") {
		uint16_t cntlid = (uint16_t)nvl_saved_uint(item, "cntlid", NVL_CNTLID_MAX);
		const void *ctrlr = nvl_ctrlr_find_carried(ns->subsystem, cntlid);

		if (count == NVL_LAST_WRITES)
			break;
		writes[count].writer = ctrlr ? ctrlr : &departed_writers[count];
		writes[count++].arrived_at = nvl_saved_instant(item, "arrived_at");
	}
	nvl_range_add_last_writes(ns->bdev->ranges, writes);
}

static bool restore_untold(struct nvl_ns *ns, struct nvl_reader saved)
{
	nvl_for_each_saved(item, saved, "untold_of_lost_writes") {
		const char *hostnqn = nvl_saved_name(item, NULL);

		if (nvl_hosts_find(&ns->untold, hostnqn) || ns->untold_count == NVL_HOSTS_MAX)
			continue;

		const struct nvl_host *host = nvl_hosts_add(&ns->untold, hostnqn);

		if (!host)
			return false;
		nvl_count(ns->untold_count, 1);
	}
	return true;
}

static bool is_write_protected(const struct nvl_ns *ns)
{
	return ns->read_only || nvl_load(ns->bdev->read_only);
}

static bool is_not_ready(const struct nvl_ns *ns)
{
	return ns->is_waiting && !nvl_bdev_is_returning(ns->bdev);
}

static bool is_cut_off(const struct nvl_ns *ns)
{
	return ns->subsystem->ana_groups && nvl_ana_group_is_unavailable(ns->subsystem, nvl_ana_group_of(ns));
}

static void save_ns(struct nvl_ns *ns, struct nvl_writer *writer)
{
	const struct nvl_reservation *reservation =
		ns->is_waiting ? ns->carried_reservation : ns->reservation;
	const struct nvl_health *health = ns->has_told_health ? &ns->told_health : &ns->health;
	struct nvl_usage usage = { 0 };

	nvl_save_object(writer, NULL);
	nvl_save_uint(writer, "nsid", ns->opts.nsid);
	nvl_save_bytes(writer, "uuid", &ns->uuid, sizeof(ns->uuid));
	nvl_save_uint(writer, "nsze", nvl_load(ns->bdev->blocks));
	nvl_save_uint(writer, "lbads", ns->block_shift);
	nvl_save_nonzero(writer, "write_protected", is_write_protected(ns));
	nvl_save_nonzero(writer, "not_ready", is_not_ready(ns));
	nvl_save_nonzero(writer, "anagrpid", nvl_ana_group_of(ns));
	nvl_save_nonzero(writer, "inaccessible", is_cut_off(ns));
	nvl_save_nonzero(writer, "critical_warning", health->critical_warning);
	nvl_save_nonzero(writer, "temperature", health->temperature);
	nvl_ns_add_usage(ns, &usage);
	save_usage(&usage, "usage", writer);
	nvl_stats_save_ns(ns, writer);
	if (reservation)
		save_reservation(reservation, writer);
	save_last_writes(ns, writer);
	nvl_save_list(writer, "untold_of_lost_writes");
	nvl_list_for_each(host, &ns->untold.list, struct nvl_host, link)
		nvl_save_text(writer, NULL, host->nqn);
	nvl_save_end(writer);
	nvl_save_end(writer);
}

void nvl_namespaces_save(struct nvl_subsystem *subsystem, struct nvl_writer *writer)
{
	save_usage(&subsystem->past_usage, "past_usage", writer);
	nvl_save_list(writer, "namespaces");
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++)
		if (nvl_ns_find(subsystem, nsid))
			save_ns(nvl_ns_find(subsystem, nsid), writer);
	nvl_save_end(writer);
}

static void announce(struct nvl_subsystem *subsystem, uint32_t nsid, bool ns_has_changed,
		     bool ana_has_changed)
{
	if (!ns_has_changed && !ana_has_changed)
		return;
	subsystem->ana_changes++;
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		if (ctrlr->views[nsid - 1].bars & NVL_BAR_HIDDEN)
			continue;
		if (ns_has_changed)
			nvl_ctrlr_note_ns_change(ctrlr, nsid);
		if (ana_has_changed)
			nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
	}
}

static void announce_differences(struct nvl_ns *ns, struct nvl_reader saved)
{
	bool ns_has_changed = nvl_saved_uint(saved, "nsze", UINT64_MAX) != nvl_load(ns->bdev->blocks) ||
			      nvl_saved_uint(saved, "lbads", UINT8_MAX) != ns->block_shift ||
			      nvl_saved_bool(saved, "write_protected") != is_write_protected(ns) ||
			      nvl_saved_bool(saved, "not_ready") != is_not_ready(ns);
	bool ana_has_changed = nvl_saved_uint(saved, "anagrpid", UINT32_MAX) != nvl_ana_group_of(ns) ||
			       nvl_saved_bool(saved, "inaccessible") != is_cut_off(ns);
	struct nvl_health health = ns->health;

	announce(ns->subsystem, ns->opts.nsid, ns_has_changed, ana_has_changed);
	NVL_RESTORE(ns->told_health.critical_warning, saved, "critical_warning");
	NVL_RESTORE(ns->told_health.temperature, saved, "temperature");
	ns->has_told_health = true;
	nvl_ns_set_health(ns, &health);
}

static bool restore_ns(struct nvl_ns *ns, struct nvl_reader saved)
{
	struct nvl_usage usage = read_usage(nvl_saved(saved, "usage"));
	struct nvl_reader reservation = nvl_saved(saved, "reservation");

	ns->is_carried = true;
	announce_differences(ns, saved);
	nvl_bdev_total_stats(ns->bdev, &ns->stats_at_start);
	nvl_ns_credit_usage(ns, &usage);
	nvl_stats_restore_ns(ns, saved);
	restore_last_writes(ns, saved);

	bool has_memory = reservation.member ? restore_reservation(ns, reservation) : true;

	return has_memory ? restore_untold(ns, saved) : false;
}

static void announce_new(struct nvl_ns *ns)
{
	announce(ns->subsystem, ns->opts.nsid, true, true);
	nvl_list_for_each(ctrlr, &ns->subsystem->ctrlrs, struct nvl_ctrlr, link)
		nvl_ctrlr_show_health(ctrlr, ns);
}

bool nvl_namespaces_restore(struct nvl_subsystem *subsystem, struct nvl_reader saved)
{
	subsystem->past_usage = read_usage(nvl_saved(saved, "past_usage"));
	nvl_for_each_saved(item, saved, "namespaces") {
		uint32_t nsid = (uint32_t)nvl_saved_uint(item, "nsid", subsystem->opts.max_namespaces);
		struct nvl_ns *ns = nvl_ns_find(subsystem, nsid);
		struct nvl_uuid uuid;
		bool has_memory = true;

		nvl_saved_copy(item, "uuid", &uuid, sizeof(uuid));
		if (!nsid || (ns && ns->is_carried))
			nvl_saved_reject(item);
		else if (!ns)
			announce(subsystem, nsid, true, true);
		else if (nvl_uuid_equal(&uuid, &ns->uuid))
			has_memory = restore_ns(ns, item);
		if (!has_memory)
			return false;
	}
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++) {
		struct nvl_ns *ns = nvl_ns_find(subsystem, nsid);

		if (ns && !ns->is_carried)
			announce_new(ns);
	}
	return true;
}
