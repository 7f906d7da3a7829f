/* ANA and namespaces that only some hosts see: the admin's changes, and what hosts may then be told. */
#include "host.h"

#include "random.h"
#include "spec/log_pages.h"
#include "trace.h"

static struct sim_subsystem *subsystem_of(const struct sim_volume *volume)
{
	return &sim_config.subsystems[volume->subsystem];
}

/* Follows the states and groups as they are meant to be: before the target is told, and when it has been. */
static void update_paths(bool is_done)
{
	for (unsigned i = 0; i < sim_config.volume_count; i++) {
		struct sim_volume *volume = &sim_config.volumes[i];

		for (unsigned port = 0; port < SIM_PORTS; port++) {
			uint8_t state = subsystem_of(volume)->ana_states[port][volume->group];
			enum sim_position position = state == NVL_ANA_INACCESSIBLE ? SIM_OFF : SIM_ON;

			if (volume->reachable[port].position != position)
				sim_turn(&volume->reachable[port], is_done ? position : SIM_CHANGING);
		}
	}
	sim_config.access_changed_at = is_done ? sim_moment() : SIM_ONGOING;
}

static void conclude(void)
{
	nvl_reactors_sync(&sim_config.target->reactors);
	update_paths(true);
}

void sim_access_reset_port(struct sim_subsystem *subsystem, unsigned port)
{
	memset(subsystem->ana_states[port], NVL_ANA_OPTIMIZED, sizeof(subsystem->ana_states[port]));
	update_paths(true);
}

void sim_access_open(struct sim_volume *volume)
{
	for (unsigned host = 0; host < sim_config.host_count; host++) {
		if (volume->is_hideable)
			sim_must(nvl_ns_add_host(sim_real_subsystem(subsystem_of(volume)), volume->ns,
						 sim_config.hostnqn[host], &err));
		sim_turn(&volume->visible[host], SIM_ON);
	}
}

static void toggle_visible(struct sim_volume *volume, struct sim_host *host)
{
	struct nvl_subsystem *real = sim_real_subsystem(subsystem_of(volume));
	struct sim_switch *visible = &volume->visible[host->index];
	bool shows = visible->position == SIM_OFF;

	sim_note(shows ? SIM_SHOW_NAMESPACE : SIM_HIDE_NAMESPACE, volume->index, host->index);
	sim_turn(visible, SIM_CHANGING);
	if (host->subsystem == volume->subsystem)
		sim_expect_notice(host, SIM_LOG_NAMESPACES, sim_moment());
	update_paths(false);
	if (shows)
		sim_must(nvl_ns_add_host(real, volume->ns, sim_config.hostnqn[host->index], &err));
	else
		nvl_ns_remove_host(real, volume->ns, sim_config.hostnqn[host->index]);
	conclude();
	sim_turn(visible, shows ? SIM_ON : SIM_OFF);
}

static void change_group(struct sim_volume *volume)
{
	volume->group = (volume->group + (unsigned)sim_between(1, SIM_ANA_GROUPS - 1)) % SIM_ANA_GROUPS;
	sim_note(SIM_ANA_GROUP, volume->index, volume->group);
	for (struct sim_host *host = sim_hosts; host < sim_hosts + sim_config.host_count; host++)
		if (host->subsystem == volume->subsystem && volume->visible[host->index].position == SIM_ON)
			sim_expect_notice(host, SIM_LOG_ANA, sim_moment());
	update_paths(false);
	nvl_ana_set_group(sim_real_subsystem(subsystem_of(volume)), volume->ns, volume->group + 1);
	conclude();
}

static void change_state(const struct sim_volume *volume, unsigned port)
{
	struct sim_subsystem *subsystem = subsystem_of(volume);
	struct nvl_subsystem *real = sim_real_subsystem(subsystem);
	struct nvl_listen_address address = sim_address_of(port);
	struct nvl_listener *listener;
	uint8_t state = (uint8_t)sim_between(NVL_ANA_OPTIMIZED, NVL_ANA_INACCESSIBLE);
	uint8_t *states = subsystem->ana_states[port];
	uint8_t others[NVL_ANA_GROUPS_MAX] = { 0 };
	bool for_all = sim_one_in(4);

	if (subsystem->listens[port].position != SIM_ON)
		return;
	sim_note(SIM_ANA_STATE, volume->index, port << 4 | state);
	for (struct sim_host *host = sim_hosts; host < sim_hosts + sim_config.host_count; host++)
		if (host->subsystem == volume->subsystem && host->port == port &&
		    states[volume->group] != state)
			sim_expect_notice(host, SIM_LOG_ANA, sim_moment());
	memset(for_all ? states : states + volume->group, state, for_all ? SIM_ANA_GROUPS : 1);
	update_paths(false);
	sim_must(nvl_target_find_listener(sim_config.target, real, &address, &listener, &err));
	if (!for_all) {
		memcpy(others, listener->ana_states, real->ana_groups);
		others[volume->group] = 0;
	}
	nvl_ana_set_states(real, listener, state, others);
	conclude();
}

void sim_change_access(void)
{
	struct sim_volume *volume = &sim_config.volumes[sim_below(sim_config.volume_count)];

	if (!volume->ns)
		return;
	if (volume->is_hideable && sim_one_in(2))
		toggle_visible(volume, &sim_hosts[sim_below(sim_config.host_count)]);
	else if (subsystem_of(volume)->reports_ana && sim_one_in(4))
		change_group(volume);
	else if (subsystem_of(volume)->reports_ana)
		change_state(volume, (unsigned)sim_below(SIM_PORTS));
}

/* A controller whose listener has gone reaches nothing while it closes. */
static bool has_listener(const struct sim_host *host)
{
	return sim_stayed(&sim_config.subsystems[host->subsystem].listens[host->port], SIM_ON, host->began);
}

bool sim_access_was_open(const struct sim_host *host, const struct sim_command *command)
{
	const struct sim_volume *volume = &sim_config.volumes[command->extent.volume];

	if (sim_stayed(&volume->visible[host->index], SIM_OFF, command->began) &&
	    volume->attached.position != SIM_CHANGING)
		return false;
	return !sim_stayed(&volume->reachable[host->port], SIM_OFF, command->began) || !has_listener(host);
}

bool sim_access_was_cut(const struct sim_host *host, const struct sim_command *command)
{
	const struct sim_volume *volume = &sim_config.volumes[command->extent.volume];

	return subsystem_of(volume)->reports_ana &&
	       (!sim_stayed(&volume->reachable[host->port], SIM_ON, command->began) || !has_listener(host));
}

static void check_group(const struct sim_host *host, const struct nvl_ana_group *group, const uint32_t *nsids,
			uint32_t since)
{
	unsigned listed = 0, wanted = 0, unsure = 0;

	for (unsigned i = 0; i < group->nnsids; i++)
		listed |= 1U << (nsids[i] - 1);
	for (unsigned i = host->subsystem; i < sim_config.volume_count; i += sim_config.subsystem_count) {
		const struct sim_volume *volume = &sim_config.volumes[i];

		if (volume->attached.position == SIM_CHANGING || volume->attached.since > since)
			unsure |= 1U << i;
		else if (volume->ns && volume->group + 1 == group->grpid &&
			 volume->visible[host->index].position == SIM_ON)
			wanted |= 1U << i;
	}
	sim_require((listed & ~unsure) == wanted &&
			    group->state == sim_config.subsystems[host->subsystem]
						    .ana_states[host->port][group->grpid - 1],
		    "the ANA log of host %u is wrong about group %u", host->index, group->grpid);
}

void sim_access_check_log(const struct sim_host *host, const struct sim_command *command)
{
	const uint8_t *next = command->data + sizeof(struct nvl_ana_header);

	if (sim_config.stopping || sim_config.access_changed_at > command->began || !has_listener(host))
		return;
	for (uint32_t id = 1; id <= SIM_ANA_GROUPS; id++) {
		struct {
			struct nvl_ana_group group;
			uint32_t nsids[SIM_VOLUMES];
		} entry; /* in the log, it may not be aligned */

		memcpy(&entry, next, sizeof(entry));
		sim_require(entry.group.grpid == id && entry.group.nnsids <= SIM_VOLUMES,
			    "the ANA log is malformed at group %u", id);
		check_group(host, &entry.group, entry.nsids, command->began);
		next += sizeof(entry.group) + entry.group.nnsids * sizeof(uint32_t);
	}
	sim_note(SIM_ANA_LOG, host->index, 0);
}
