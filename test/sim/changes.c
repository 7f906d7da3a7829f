/* Changes to the configuration while hosts are at work. */
#include "config.h"

#include "disk.h"
#include "history.h"
#include "nvmf/handover.h"
#include "random.h"
#include "trace.h"
#include "util/clock.h"
#include "util/text.h"

#include <stdio.h>

/* A removal may time out only while a disk is stuck, and must end when it is repeated. */
#define must_drain(call)                                                                                     \
	for (bool done = false; !done;) {                                                                    \
		struct nvl_error err;                                                                        \
		uint64_t began = sim_now;                                                                    \
		done = has_drained((call), began, &err);                                                     \
	}

static bool has_drained(int rc, uint64_t began, const struct nvl_error *err)
{
	bool stuck = false;

	if (!rc)
		return true;
	for (unsigned i = 0; i < sim_config.volume_count; i++)
		stuck |= sim_disks[i].stuck_until > began + NVL_DRAIN_TIMEOUT / 2;
	sim_require(rc == -ETIMEDOUT && stuck, "a removal failed: %s", err->message);
	sim_note(SIM_REMOVAL_TIMES_OUT, 0, 0);
	return false;
}

struct nvl_subsystem *sim_real_subsystem(const struct sim_subsystem *subsystem)
{
	return nvl_target_find_subsystem(sim_config.target, subsystem->nqn, NULL);
}

/* Returns whether it is being turned on. */
static bool begin_toggle(struct sim_switch *which, enum sim_event on, enum sim_event off, unsigned subject)
{
	bool turns_on = which->position == SIM_OFF;

	sim_note(turns_on ? on : off, subject, 0);
	sim_turn(which, SIM_CHANGING);
	return turns_on;
}

static void toggle_namespace(struct sim_volume *volume)
{
	struct nvl_subsystem *subsystem = sim_real_subsystem(&sim_config.subsystems[volume->subsystem]);
	struct nvl_ns_opts opts = { .nsid = volume->index + 1,
				    .no_auto_visible = volume->is_hideable,
				    .anagrpid = subsystem->ana_groups ? volume->group + 1 : 0 };

	if (volume->attached.position == SIM_OFF && sim_one_in(8))
		sim_volume_replace_disks(volume);

	bool adds = begin_toggle(&volume->attached, SIM_ADD_NAMESPACE, SIM_REMOVE_NAMESPACE, volume->index);

	NVL_TEXT_COPY(opts.bdev_name, volume->top->opts.name);
	volume->announced_at = sim_moment();
	if (adds) {
		sim_must(nvl_target_add_ns(sim_config.target, subsystem, &opts, NULL, &err));
		volume->ns = nvl_ns_find(subsystem, opts.nsid);
		sim_history_restart(volume->index);
		sim_access_open(volume);
	} else {
		volume->ns = NULL;
		must_drain(nvl_target_remove_ns(sim_config.target, subsystem, opts.nsid, NVL_DRAIN_TIMEOUT,
						&err));
		volume->removed_from = volume->attached.since;
		sim_require(!nvl_bdev_in_flight(volume->top),
			    "a removed namespace still has I/O on its disk");
	}
	sim_turn(&volume->attached, adds ? SIM_ON : SIM_OFF);
}

/* So that commands wait through the end of one namespace and find another with its ID. */
static void toggle_namespace_twice(struct sim_volume *volume)
{
	toggle_namespace(volume);
	toggle_namespace(volume);
}

static void remove_host(struct nvl_subsystem *subsystem, const char *hostnqn)
{
	uint64_t timeout = sim_skewed(100) * MSEC;

	if (!nvl_target_remove_host(sim_config.target, subsystem, hostnqn, timeout, NULL))
		return;
	sim_note(SIM_REMOVAL_TIMES_OUT, 0, timeout);
	must_drain(nvl_target_remove_host(sim_config.target, subsystem, hostnqn, NVL_DRAIN_TIMEOUT, &err));
}

static void toggle_host(struct sim_subsystem *subsystem, unsigned host)
{
	bool adds = begin_toggle(&subsystem->allows[host], SIM_ADD_HOST, SIM_REMOVE_HOST, host);

	if (adds)
		sim_must(nvl_subsystem_add_host(sim_real_subsystem(subsystem), sim_config.hostnqn[host],
						&(struct nvl_host_keys){ 0 }, &err));
	else
		remove_host(sim_real_subsystem(subsystem), sim_config.hostnqn[host]);
	sim_turn(&subsystem->allows[host], adds ? SIM_ON : SIM_OFF);
}

struct nvl_listen_address sim_address_of(unsigned port)
{
	struct nvl_listen_address address = { "tcp", NVL_ADRFAM_IPV4, "127.0.0.1" };

	snprintf(address.trsvcid, sizeof(address.trsvcid), "%u", SIM_FIRST_PORT + port);
	return address;
}

static void toggle_listener(struct sim_subsystem *subsystem, unsigned port)
{
	struct nvl_listen_address address = sim_address_of(port);
	bool adds = begin_toggle(&subsystem->listens[port], SIM_ADD_LISTENER, SIM_REMOVE_LISTENER, port);

	sim_config.listeners_changed_at = sim_moment();
	if (adds) {
		sim_must(nvl_target_add_listener(
			sim_config.target, sim_real_subsystem(subsystem), &address,
			&(struct nvl_listener_opts){ port ? NVL_SOCK_URING : NVL_SOCK_POSIX,
						     NVL_ANA_OPTIMIZED },
			&err));
		sim_access_reset_port(subsystem, port);
	} else {
		sim_config.port_closed_at = SIM_ONGOING;
		sim_must(nvl_target_remove_listener(sim_config.target, sim_real_subsystem(subsystem),
						    &address, &err));
		sim_config.port_closed_at = sim_moment();
	}
	sim_turn(&subsystem->listens[port], adds ? SIM_ON : SIM_OFF);
}

/* Turns on all that is off in the subsystem. Listeners come last, as they do at a start. */
static void complete_subsystem(unsigned index)
{
	struct sim_subsystem *subsystem = &sim_config.subsystems[index];

	for (unsigned i = 0; i < sim_config.volume_count; i++)
		if (sim_config.volumes[i].subsystem == index &&
		    sim_config.volumes[i].attached.position == SIM_OFF)
			toggle_namespace(&sim_config.volumes[i]);
	for (unsigned host = 0; host < sim_config.host_count; host++)
		if (subsystem->allows[host].position == SIM_OFF)
			toggle_host(subsystem, host);
	for (unsigned port = 0; port < SIM_PORTS; port++)
		if (subsystem->listens[port].position == SIM_OFF)
			toggle_listener(subsystem, port);
}

void sim_create_subsystem(unsigned index)
{
	struct sim_subsystem *subsystem = &sim_config.subsystems[index];
	struct nvl_subsystem_opts opts = { 0 };

	nvl_params_set_defaults(nvl_subsystem_params, &opts);
	NVL_TEXT_COPY(opts.nqn, subsystem->nqn);
	opts.ana_reporting = subsystem->reports_ana;
	sim_note(SIM_CREATE_SUBSYSTEM, index, 0);
	sim_must(nvl_subsystem_create(sim_config.target->nvmf, &opts, &err));
	sim_turn(&subsystem->exists, SIM_ON);
	complete_subsystem(index);
}

static void turn_everything(unsigned index, enum sim_position position)
{
	struct sim_subsystem *subsystem = &sim_config.subsystems[index];

	sim_turn(&subsystem->exists, position);
	for (unsigned host = 0; host < SIM_HOSTS; host++)
		sim_turn(&subsystem->allows[host], position);
	for (unsigned port = 0; port < SIM_PORTS; port++)
		sim_turn(&subsystem->listens[port], position);
	for (unsigned i = 0; i < sim_config.volume_count; i++) {
		if (sim_config.volumes[i].subsystem == index) {
			sim_turn(&sim_config.volumes[i].attached, position);
			sim_config.volumes[i].ns = NULL;
		}
	}
	sim_config.port_closed_at = position == SIM_CHANGING ? SIM_ONGOING : sim_moment();
}

static void delete_subsystem(unsigned index)
{
	sim_note(SIM_DELETE_SUBSYSTEM, index, 0);
	turn_everything(index, SIM_CHANGING);
	must_drain(nvl_target_delete_subsystem(sim_config.target, sim_config.subsystems[index].nqn,
					       NVL_DRAIN_TIMEOUT, &err));
	turn_everything(index, SIM_OFF);
}

void sim_change_something(void)
{
	struct sim_volume *volume = &sim_config.volumes[sim_below(sim_config.volume_count)];
	struct sim_subsystem *subsystem = &sim_config.subsystems[volume->subsystem];
	uint64_t choice = sim_below(20);

	if (subsystem->exists.position == SIM_OFF)
		sim_create_subsystem(volume->subsystem);
	else if (choice < 9)
		complete_subsystem(volume->subsystem);
	else if (choice < 11)
		toggle_namespace(volume);
	else if (choice < 14)
		toggle_namespace_twice(volume);
	else if (choice < 16)
		sim_volume_resize(volume);
	else if (choice < 18)
		toggle_host(subsystem, (unsigned)sim_below(sim_config.host_count));
	else if (choice < 19)
		toggle_listener(subsystem, (unsigned)sim_below(SIM_PORTS));
	else
		delete_subsystem(volume->subsystem);
}

/* It is short, since admin commands wait for it too. */
void sim_pause_and_resume(void)
{
	struct nvl_nvmf *nvmf = sim_config.target->nvmf;
	int rc = nvl_nvmf_pause(nvmf, sim_skewed(10) * MSEC, NULL);

	sim_note(rc ? SIM_PAUSE_TIMES_OUT : SIM_PAUSE, 0, 0);
	nvl_clock_sleep(sim_below(2 * MSEC));
	for (unsigned i = 0; i < sim_config.reactor_count; i++) {
		nvl_list_for_each(qp, &nvmf->groups[i].qpairs, struct nvl_qpair, link) {
			for (uint32_t slot = 0; slot < qp->slots_made; slot++) {
				const struct nvl_req *req = nvl_qpair_slot(qp, slot);

				sim_require(rc || req->state != NVL_REQ_RUNNING,
					    "%s runs a command in the pause", qp->name);
				if (req->state == NVL_REQ_PARKED && req->was_withdrawn)
					sim_note(SIM_WITHDRAWN, qp->qid, req->cmd.cid);
			}
		}
	}
	sim_config.paused_at = sim_moment();
	nvl_nvmf_resume(nvmf);
}
