/* Each run starts a target of another shape. */
#include "config.h"

#include "kernel.h"
#include "machine.h"
#include "random.h"
#include "trace.h"

#include <stdio.h>

struct sim_config sim_config;

static void create_target(void)
{
	static struct nvl_cores cores;

	cores.count = sim_config.reactor_count;
	for (unsigned i = 0; i < cores.count; i++) {
		cores.core[i].id = i;
		CPU_SET(i, &cores.core[i].cpus);
	}
	sim_must(nvl_target_new(&cores, &sim_config.target, &err));
	sim_ignore_locks(&sim_config.target->control, &sim_config.target->lock);

	size_t budget = SIM_PICK(32 * KIB, 32 * KIB, 128 * KIB, NVL_BUDGET_LIMIT);
	size_t send_budget = SIM_PICK(16 * KIB, 256 * KIB, NVL_BUDGET_LIMIT);
	uint32_t uncharged = (uint32_t)SIM_PICK(0, NVL_POOL_UNCHARGED_BYTES, NVL_POOL_UNCHARGED_BYTES);

	for (unsigned i = 0; i < cores.count; i++) {
		struct nvl_reactor *reactor = sim_config.target->reactors.at[i];

		reactor->pool.budget.limit = budget;
		reactor->pool.uncharged_max = uncharged;
		reactor->send_budget.limit = send_budget;
	}
}

static void start_sockets(void)
{
	struct nvl_target *target = sim_config.target;
	struct nvl_sock_opts *opts = &target->settings.sockets.opts[NVL_SOCK_POSIX];

	target->settings.sockets.default_kind = NVL_SOCK_POSIX;
	opts->busy_poll_usecs = 0;
	opts->enable_placement_id = (uint32_t)SIM_PICK(NVL_PLACE_BY_LOAD, NVL_PLACE_BY_NAPI, NVL_PLACE_BY_CPU,
						       NVL_PLACE_BY_CPU, NVL_PLACE_AUTOMATIC);
	opts->enable_zerocopy_send_server = !sim_one_in(3);
	opts->zerocopy_threshold = (uint32_t)SIM_PICK(0, 4 * KIB, 1);
	opts->zerocopy_force = sim_one_in(2);
	sim_must(nvl_target_start_serving(target, &err));
	target->sockets.impl[NVL_SOCK_URING] = &sim_batched_sockets;
}

static void create_transport(void)
{
	struct nvl_transport_args *opts = &sim_config.transport;

	nvl_params_set_defaults(nvl_transport_params, opts);
	snprintf(opts->trtype, sizeof(opts->trtype), "tcp");
	opts->tcp.c2h_success = !sim_one_in(4);
	opts->common.max_queue_depth = opts->common.max_aq_depth = SIM_QUEUE_SIZE;
	opts->common.max_io_size = (uint32_t)SIM_PICK(16 * KIB, 64 * KIB, 128 * KIB);
	opts->common.in_capsule_data_size = (uint32_t)SIM_PICK(0, 4 * KIB, 4 * KIB, 16 * KIB);
	opts->common.kas = 1;
	opts->common.min_kato = 1000;
	opts->common.handshake_timeout_sec = opts->common.data_timeout_sec = SIM_DATA_TIMEOUT / SEC;
	sim_must(nvl_target_create_transport(sim_config.target, opts, &err));
}

void sim_start_target(void)
{
	memset(&sim_config, 0, sizeof(sim_config));
	sim_config.reactor_count = (unsigned)SIM_PICK(1, 2, 2, 3, SIM_REACTORS_MAX);
	sim_config.subsystem_count = (unsigned)SIM_PICK(1, 1, SIM_SUBSYSTEMS);
	sim_config.volume_count = (unsigned)sim_between(sim_config.subsystem_count, SIM_VOLUMES);
	sim_config.host_count = (unsigned)sim_between(1, SIM_HOSTS);
	sim_config.reservation_odds = (unsigned)SIM_PICK(0, 0, 0, 6, 20);
	sim_config.fused_odds = (unsigned)SIM_PICK(0, 0, 3, 12);
	sim_config.copy_odds = (unsigned)SIM_PICK(0, 0, 15);
	for (unsigned i = 0; i < SIM_HOSTS; i++)
		snprintf(sim_config.hostnqn[i], NVL_NQN_SIZE, "nqn.2025-01.test.sim:host%u", i);
	create_target();
	nvl_target_begin(sim_config.target);
	start_sockets();
	create_transport();
	for (unsigned i = 0; i < sim_config.volume_count; i++)
		sim_volume_init(&sim_config.volumes[i], i);
	for (unsigned i = 0; i < sim_config.subsystem_count; i++) {
		snprintf(sim_config.subsystems[i].nqn, NVL_NQN_SIZE, "nqn.2025-01.test.sim:subsystem%u", i);
		sim_config.subsystems[i].reports_ana = sim_one_in(2);
		sim_create_subsystem(i);
	}
}

void sim_stop_target(void)
{
	sim_config.stopping = true;
	for (unsigned i = 0; i < sim_config.volume_count; i++) {
		sim_config.volumes[i].ns = NULL;
		sim_volume_heal(&sim_config.volumes[i]);
		sim_actor_stop(&sim_config.volumes[i].repair);
	}
	nvl_target_end(sim_config.target);
	sim_must(nvl_target_free(sim_config.target, &err));
	sim_config.target = NULL;
}
