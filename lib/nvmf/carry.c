/* Saving and restoring the target as a whole, and its subsystems. The configuration has made those again.
 * Only what has happened since their creation is carried. */
#include "nvmf/carry.h"

#include "util/clock.h"
#include "util/text.h"

#include <stdlib.h>

const char *nvl_saved_name(struct nvl_reader reader, const char *name)
{
	const char *text = nvl_saved_text(reader, name, NVL_NQN_MAX + 1);

	if (nvl_text_is_printable(text))
		return text;
	nvl_saved_reject(reader);
	return "";
}

unsigned nvl_saved_choice(struct nvl_reader reader, const char *name, const char *const *choices)
{
	const char *text = nvl_saved_text(reader, name, SIZE_MAX);

	for (unsigned i = 0; choices[i]; i++)
		if (!strcmp(text, choices[i]))
			return i;
	nvl_saved_reject(reader);
	return 0;
}

static void save_listeners(struct nvl_subsystem *subsystem, struct nvl_writer *writer)
{
	nvl_save_list(writer, "listeners");
	nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link) {
		const struct nvl_port *port = &listener->port;

		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "trtype", port->transport->ops->wire_type);
		nvl_save_text(writer, "traddr", port->address.traddr);
		nvl_save_text(writer, "trsvcid", port->address.trsvcid);
		nvl_save_uint(writer, "portid", nvl_portid(subsystem->nvmf, port));
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

static const struct nvl_port *find_port(struct nvl_subsystem *subsystem, struct nvl_reader saved)
{
	uint64_t trtype = nvl_saved_uint(saved, "trtype", UINT8_MAX);
	const char *traddr = nvl_saved_text(saved, "traddr", SIZE_MAX);
	const char *trsvcid = nvl_saved_text(saved, "trsvcid", SIZE_MAX);

	nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link) {
		const struct nvl_port *port = &listener->port;

		if (port->transport->ops->wire_type == trtype && !strcmp(port->address.trsvcid, trsvcid) &&
		    !strcmp(port->address.traddr, traddr))
			return port;
	}
	return NULL;
}

/* Returns whether the subsystem has the same listeners as before. */
static bool restore_listeners(struct nvl_subsystem *subsystem, struct nvl_reader saved)
{
	struct nvl_portids *ids = &subsystem->nvmf->portids;
	size_t count = 0, found = 0;

	nvl_for_each_saved(item, saved, "listeners") {
		const struct nvl_port *port = find_port(subsystem, item);

		count++;
		if (!port)
			continue;
		found++;
		NVL_RESTORE(ids->carried[port->id], item, "portid");
		ids->highest = NVL_MAX(ids->highest, ids->carried[port->id]);
	}
	return count == found && found == subsystem->listener_count;
}

static bool make_room_for_portids(struct nvl_nvmf *nvmf)
{
	uint32_t count = 1;

	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link)
		nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link)
			count = NVL_MAX(count, listener->port.id + 1);
	nvmf->portids.carried = calloc(count, sizeof(*nvmf->portids.carried));
	nvmf->portids.count = nvmf->portids.carried ? count : 0;
	return nvmf->portids.carried;
}

static void save_subsystem(struct nvl_subsystem *subsystem, struct nvl_writer *writer)
{
	nvl_save_object(writer, NULL);
	nvl_save_text(writer, "nqn", subsystem->opts.nqn);
	nvl_save_nonzero(writer, "last_cntlid", subsystem->last_cntlid);
	nvl_save_nonzero(writer, "ana_chgcnt", subsystem->ana_changes);
	nvl_save_nonzero(writer, "spare_anagrpid", subsystem->spare_group);
	nvl_save_nonzero(writer, "refuses_until", subsystem->refuses_until);
	save_listeners(subsystem, writer);
	nvl_ctrlrs_save(subsystem, writer);
	nvl_namespaces_save(subsystem, writer);
	nvl_stats_save_hosts(subsystem, writer);
	nvl_save_end(writer);
}

/* Restored controllers may have any IDs, so new ones have to be checked against them. */
static void restore_last_cntlid(struct nvl_subsystem *subsystem, struct nvl_reader saved)
{
	uint16_t last = (uint16_t)nvl_saved_uint(saved, "last_cntlid", NVL_CNTLID_MAX);

	subsystem->last_cntlid = NVL_MAX(last, subsystem->last_cntlid);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		subsystem->cntlids_wrapped |= ctrlr->cntlid > subsystem->last_cntlid;
}

static bool restore_subsystem(struct nvl_subsystem *subsystem, struct nvl_reader saved)
{
	uint32_t spare = (uint32_t)nvl_saved_uint(saved, "spare_anagrpid", subsystem->ana_groups);

	NVL_RESTORE(subsystem->ana_changes, saved, "ana_chgcnt");
	subsystem->refuses_until = nvl_saved_instant(saved, "refuses_until");
	if (spare && subsystem->spare_group && !subsystem->census[spare - 1].members)
		subsystem->spare_group = spare;

	bool has_memory = nvl_ctrlrs_restore(subsystem, saved) && nvl_namespaces_restore(subsystem, saved) &&
			  nvl_stats_restore_hosts(subsystem, saved);

	restore_last_cntlid(subsystem, saved);
	return has_memory;
}

static void save_groups(const struct nvl_nvmf *nvmf, struct nvl_writer *writer)
{
	nvl_save_list(writer, "poll_groups");
	for (const struct nvl_poll_group *group = nvmf->groups; group < nvmf->groups + nvmf->reactors->count;
	     group++) {
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "admin_qpairs", group->admin_qpairs_ever);
		nvl_save_uint(writer, "io_qpairs", group->io_qpairs_ever);
		nvl_save_uint(writer, "completed_nvme_io", group->completed);
		nvl_save_uint(writer, "pending_bdev_io", group->parked_ever);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

/* If there are fewer reactors now, the sums stay right. */
static void restore_groups(struct nvl_nvmf *nvmf, struct nvl_reader saved)
{
	unsigned index = 0;

	nvl_for_each_saved(item, saved, "poll_groups") {
		struct nvl_poll_group *group = &nvmf->groups[index++ % nvmf->reactors->count];

		nvl_count(group->admin_qpairs_ever, nvl_saved_uint(item, "admin_qpairs", UINT64_MAX));
		nvl_count(group->io_qpairs_ever, nvl_saved_uint(item, "io_qpairs", UINT64_MAX));
		nvl_count(group->completed, nvl_saved_uint(item, "completed_nvme_io", UINT64_MAX));
		nvl_count(group->parked_ever, nvl_saved_uint(item, "pending_bdev_io", UINT64_MAX));
	}
}

void nvl_nvmf_save(struct nvl_nvmf *nvmf, struct nvl_writer *writer)
{
	pthread_mutex_lock(&nvmf->lock);
	nvl_save_uint(writer, "started_at", nvmf->started_at);
	nvl_save_uint(writer, "paused_at", nvmf->paused_at);
	nvl_save_uint(writer, "genctr", nvmf->generation);
	nvl_save_uint(writer, "last_statistics_id", nvmf->stats.last_id);
	save_groups(nvmf, writer);
	nvl_save_list(writer, "subsystems");
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link)
		save_subsystem(subsystem, writer);
	nvl_save_end(writer);
	pthread_mutex_unlock(&nvmf->lock);
}

/* The controllers of a subsystem that has not come back are left out, and so their connections close. */
static bool restore_subsystems(struct nvl_nvmf *nvmf, struct nvl_reader saved)
{
	bool log_is_same = true;

	nvl_for_each_saved(item, saved, "subsystems") {
		struct nvl_subsystem *subsystem = nvl_subsystem_find(nvmf, nvl_saved_name(item, "nqn"));

		if (!subsystem) {
			log_is_same = false;
			continue;
		}
		log_is_same &= restore_listeners(subsystem, item);

		bool has_memory = restore_subsystem(subsystem, item);

		if (!has_memory)
			return false;
	}
	if (!log_is_same)
		nvl_discovery_changed(nvmf, NULL);
	return true;
}

/* A record from before a reboot, such as a stored example, may have instants that lie in the future. */
int nvl_nvmf_restore(struct nvl_nvmf *nvmf, struct nvl_reader saved, struct nvl_error *err)
{
	uint64_t now = nvl_clock_now(), paused_at = nvl_saved_instant(saved, "paused_at") ?: now;
	uint64_t started_at = nvl_saved_instant(saved, "started_at") ?: now;

	nvl_nvmf_stop_commands(nvmf, NVL_MIN(paused_at, now));
	pthread_mutex_lock(&nvmf->lock);
	nvmf->started_at = NVL_MIN(started_at, now);
	NVL_RESTORE(nvmf->generation, saved, "genctr");
	nvl_stats_reserve_ids(&nvmf->stats, nvl_saved_uint(saved, "last_statistics_id", INT64_MAX));
	restore_groups(nvmf, saved);

	bool has_memory = make_room_for_portids(nvmf) && restore_subsystems(nvmf, saved);

	pthread_mutex_unlock(&nvmf->lock);
	return has_memory ? 0 : nvl_fail_no_memory(err);
}
