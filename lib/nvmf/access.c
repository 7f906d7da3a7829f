/* Which namespaces a controller sees, and which of them its path reaches (ANA). Each controller has the
 * answer in a table, so that I/O looks at one byte. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"
#include "nvmf/outage.h"

#include <stdlib.h>

const char *const nvl_ana_state_names[] = { "", "optimized", "non_optimized", "inaccessible", NULL };

/* A controller whose listener has gone is closing. */
static enum nvl_ana_state state_of(const struct nvl_subsystem *subsystem, const struct nvl_listener *listener,
				   uint32_t group)
{
	if (!listener || subsystem->nvmf->is_drained || nvl_ana_group_is_unavailable(subsystem, group))
		return NVL_ANA_INACCESSIBLE;
	return listener->ana_states[group - 1];
}

static void update_view(struct nvl_ctrlr *ctrlr, const struct nvl_listener *listener, const struct nvl_ns *ns)
{
	uint8_t bars = 0, old_bars = ctrlr->views[ns->opts.nsid - 1].bars;

	if (ns->opts.no_auto_visible && !nvl_hosts_find(&ns->hosts, ctrlr->hostnqn))
		bars |= NVL_BAR_HIDDEN;
	if (ctrlr->subsystem->ana_groups &&
	    state_of(ctrlr->subsystem, listener, nvl_ana_group_of(ns)) == NVL_ANA_INACCESSIBLE)
		bars |= NVL_BAR_INACCESSIBLE;
	/* A host that is to take another path need not wait for the congestion on this one. */
	if (ns->is_waiting || (ns->is_congested && !(bars & NVL_BAR_INACCESSIBLE)))
		bars |= NVL_BAR_WAITING;
	if (ns->is_gone)
		bars |= NVL_BAR_GONE;
	nvl_store(ctrlr->views[ns->opts.nsid - 1].bars, bars);
	if (old_bars != bars && (old_bars || bars & NVL_BAR_HIDDEN))
		nvl_ctrlr_retry_waiting(ctrlr);
}

void nvl_ctrlr_update_view(struct nvl_ctrlr *ctrlr, const struct nvl_ns *ns)
{
	update_view(ctrlr, nvl_subsystem_find_listener(ctrlr->subsystem, ctrlr->port_id), ns);
}

void nvl_ctrlr_update_views(struct nvl_ctrlr *ctrlr)
{
	const struct nvl_listener *listener = nvl_subsystem_find_listener(ctrlr->subsystem, ctrlr->port_id);

	for (uint32_t nsid = 1; nsid <= ctrlr->subsystem->opts.max_namespaces; nsid++)
		if (nvl_ns_find(ctrlr->subsystem, nsid))
			update_view(ctrlr, listener, nvl_ns_find(ctrlr->subsystem, nsid));
}

/* `hostnqn` is the one host concerned, or NULL. It lets go of the lock. */
static void end_ns_change(struct nvl_subsystem *subsystem, const struct nvl_ns *ns, const char *hostnqn)
{
	subsystem->ana_changes++;
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		if (hostnqn && strcmp(ctrlr->hostnqn, hostnqn) != 0)
			continue;
		nvl_ctrlr_update_view(ctrlr, ns);
		if (!hostnqn && !nvl_ctrlr_find_ns(ctrlr, ns->opts.nsid))
			continue;
		if (hostnqn)
			nvl_ctrlr_show_health(ctrlr, ns);
		nvl_ctrlr_note_ns_change(ctrlr, ns->opts.nsid);
		nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
	}
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

int nvl_ns_add_host(struct nvl_subsystem *subsystem, struct nvl_ns *ns, const char *hostnqn,
		    struct nvl_error *err)
{
	int rc = nvl_hosts_begin_adding(subsystem, &ns->hosts, hostnqn, err);

	if (!rc)
		end_ns_change(subsystem, ns, hostnqn);
	return rc;
}

void nvl_ns_remove_host(struct nvl_subsystem *subsystem, struct nvl_ns *ns, const char *hostnqn)
{
	struct nvl_host *host = nvl_hosts_find(&ns->hosts, hostnqn);

	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_hosts_remove(&ns->hosts, host);
	end_ns_change(subsystem, ns, hostnqn);
	free(host);
}

void nvl_ana_set_group(struct nvl_subsystem *subsystem, struct nvl_ns *ns, uint32_t group)
{
	if (group == ns->opts.anagrpid)
		return;
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_ana_leave_group(ns);
	nvl_store(ns->opts.anagrpid, group);
	nvl_ana_join_group(ns);
	end_ns_change(subsystem, ns, NULL);
}

void nvl_ana_set_states(struct nvl_subsystem *subsystem, struct nvl_listener *listener,
			enum nvl_ana_state usual, const uint8_t *exceptions)
{
	bool changed = false;

	pthread_mutex_lock(&subsystem->nvmf->lock);
	for (uint32_t i = 0; i < subsystem->ana_groups; i++) {
		uint8_t state = exceptions && exceptions[i] ? exceptions[i] : (uint8_t)usual;

		changed |= listener->ana_states[i] != state;
		listener->ana_states[i] = state;
	}
	changed &= !subsystem->nvmf->is_drained;
	subsystem->ana_changes += changed;
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		if (changed && ctrlr->port_id == listener->port.id) {
			nvl_ctrlr_update_views(ctrlr);
			nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
		}
	}
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

/* Empty groups are listed too: Linux looks a new namespace's group up in its last copy. */
void nvl_build_ana_log(const struct nvl_ctrlr *ctrlr, bool groups_only, struct nvl_log_window *window)
{
	struct nvl_subsystem *subsystem = ctrlr->subsystem;
	const struct nvl_listener *listener = nvl_subsystem_find_listener(subsystem, ctrlr->port_id);
	struct nvl_ana_header header = { .chgcnt = subsystem->ana_changes,
					 .ngrps = (uint16_t)subsystem->ana_groups };
	uint32_t highest = groups_only ? 0 : subsystem->opts.max_namespaces,
		 unlisted = subsystem->opts.max_namespaces;
	uint32_t place[NVL_ANA_GROUPS_MAX] = { 0 }; /* each group's count, and then where its next ID goes */
	const struct nvl_ns *ns;

	for (uint32_t nsid = 1; nsid <= highest; nsid++)
		if ((ns = nvl_ctrlr_find_ns(ctrlr, nsid))) /* NOLINT(bugprone-assignment-in-if-condition) */
			place[nvl_ana_group_of(ns) - 1]++;
	nvl_log_append(window, &header, sizeof(header));
	for (uint32_t id = 1; id <= subsystem->ana_groups; id++) {
		struct nvl_ana_group group = { id, place[id - 1], subsystem->ana_changes + 1,
					       state_of(subsystem, listener, id) };

		nvl_log_append(window, &group, sizeof(group));
		place[id - 1] = (uint32_t)window->size;
		nvl_log_append(window, NULL, group.nnsids * sizeof(uint32_t));
		unlisted -= group.nnsids;
	}
	for (uint32_t nsid = 1; nsid <= highest; nsid++) {
		struct nvl_log_window at = *window;

		ns = nvl_ctrlr_find_ns(ctrlr, nsid);
		if (!ns)
			continue;
		at.size = place[nvl_ana_group_of(ns) - 1];
		place[nvl_ana_group_of(ns) - 1] += sizeof(nsid);
		nvl_log_append(&at, &nsid, sizeof(nsid));
	}
	nvl_log_append(window, NULL, unlisted * sizeof(uint32_t));
}
