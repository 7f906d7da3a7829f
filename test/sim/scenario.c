/* A run: storms of work and trouble, each followed by a calm in which everything must come to rest. */
#include "scenario.h"

#include "audit.h"
#include "disk.h"
#include "history.h"
#include "host.h"
#include "kernel.h"
#include "machine.h"
#include "random.h"
#include "trace.h"
#include "util/clock.h"

#define STORMS_MAX 3
#define GUSTS_MAX 40
#define CREDIT_MAX 12
#define STALL_MAX (3 * MSEC)
#define STUCK_DISK_ODDS 40
#define LOST_PATH_ODDS 2

/* The odds of each kind of trouble in a gust. Some are off in each storm, so that the others go deep. */
struct weather {
	unsigned mishap, change, disk, move, stall, access, limit, pause;
	uint64_t gust_max;
};

static void move_some_queue(void)
{
	struct sim_host *host = &sim_hosts[sim_below(sim_config.host_count)];
	struct sim_wire *wire = host->queues[sim_below(SIM_QUEUES)].wire;

	if (wire)
		wire->cpu = (int)sim_below(sim_config.reactor_count);
}

/* Placement is reviewed five times a second, and a storm is shorter than that. */
static void hurry_placement(void)
{
	for (unsigned i = 0; i < sim_config.reactor_count; i++) {
		for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++) {
			struct nvl_sock_group *group = sim_config.target->sockets.group[i][kind];

			if (group && nvl_timer_armed(&group->review))
				nvl_timer_arm(
					&group->reactor->timers, &group->review,
					NVL_MIN(group->review.due, sim_now + sim_below(200 * USEC + 1)));
		}
	}
}

static void blow_gust(const struct weather *weather)
{
	for (unsigned i = 0; i < sim_config.host_count; i++)
		sim_host_grant(&sim_hosts[i], (unsigned)sim_between(1, CREDIT_MAX));
	if (sim_one_in(weather->disk))
		sim_volume_disturb(&sim_config.volumes[sim_below(sim_config.volume_count)]);
	if (sim_one_in(weather->limit))
		sim_volume_limit(&sim_config.volumes[sim_below(sim_config.volume_count)]);
	if (sim_one_in(weather->move))
		move_some_queue();
	if (weather->move)
		hurry_placement();
	nvl_clock_sleep(sim_between(1, weather->gust_max));
	if (sim_one_in(weather->stall)) {
		unsigned reactor = (unsigned)sim_below(sim_config.reactor_count);

		sim_stall_reactor(reactor, sim_skewed(STALL_MAX / USEC) * USEC);
	}
	if (sim_one_in(weather->mishap))
		sim_cause_mishap();
	if (sim_one_in(weather->change))
		sim_change_something();
	if (sim_one_in(weather->access))
		sim_change_access();
	if (sim_one_in(weather->pause))
		sim_pause_and_resume();
}

/* For longer than any Keep Alive timeout, or even than a removal waits. */
static void stick_some_disk(void)
{
	unsigned volume = (unsigned)sim_below(sim_config.volume_count);

	sim_disks[volume].stuck_until = sim_now + (sim_one_in(6) ? NVL_DRAIN_TIMEOUT + SEC : 4 * SEC);
	sim_note(SIM_DISK_STUCK, volume, sim_disks[volume].stuck_until - sim_now);
}

static void withdraw_credit(void)
{
	for (unsigned i = 0; i < sim_config.host_count; i++)
		sim_hosts[i].credit = 0;
}

static unsigned reactor_of_last_queue(const struct sim_host *host)
{
	const struct sim_wire *wire = host->queues[host->queue_count - 1].wire;
	const struct nvl_sock *sock =
		wire && nvl_list_linked(&wire->epoll_link) ? wire->interest.data.ptr : NULL;

	return sock ? sock->group->reactor->index : 0;
}

static void stall_for_long(struct sim_host *host, uint64_t duration)
{
	sim_note(SIM_LONG_STALL, 0, duration);
	sim_stall_reactor(reactor_of_last_queue(host), duration);
	sim_count_stall(duration);
	sim_host_grant(host, CREDIT_MAX);
}

/* Either the disks or one reactor keep a host's last writes. That host then vanishes without a word, and the
 * storm goes on as soon as it has timed out. */
static void lose_a_path(void)
{
	struct sim_host *host = &sim_hosts[sim_below(sim_config.host_count)];
	uint64_t duration = SIM_SHORTEST_TIMEOUT + sim_between(20, 100) * MSEC;
	bool stalls = sim_one_in(2) && sim_mishaps_are_over();

	if (host->phase != SIM_READY || !host->kato)
		return;
	sim_note(SIM_PATH_DIES, host->index, duration);
	for (unsigned i = 0; i < sim_config.volume_count && (!stalls || sim_one_in(2)); i++)
		sim_disks[i].stuck_until = sim_now + duration + sim_below(100) * MSEC;
	sim_host_grant(host, CREDIT_MAX);
	if (stalls) {
		nvl_clock_sleep(sim_below(200 * USEC));
		stall_for_long(host, duration);
	}
	nvl_clock_sleep(sim_between(1, 2 * MSEC));
	withdraw_credit();
	if (host->kato)
		sim_host_drop(host, true);
	nvl_clock_sleep(SIM_SHORTEST_TIMEOUT);
	for (unsigned i = 0; i < sim_config.volume_count; i++)
		sim_disks[i].stuck_until = 0;
}

/* A stalled reactor leaves a host's writes unread, while other hosts write much later. That host stays, and
 * so hears that its writes are refused. */
static void let_writes_grow_old(void)
{
	struct sim_host *host = &sim_hosts[sim_below(sim_config.host_count)];
	uint64_t duration = SIM_SHORTEST_TIMEOUT + sim_between(20, 100) * MSEC;

	if (host->phase != SIM_READY || sim_config.host_count == 1 || sim_config.reactor_count == 1 ||
	    !sim_mishaps_are_over())
		return;
	withdraw_credit();
	nvl_clock_sleep(5 * MSEC);
	stall_for_long(host, duration);
	nvl_clock_sleep(SIM_SHORTEST_TIMEOUT);
	for (unsigned i = 0; i < sim_config.host_count; i++)
		sim_host_grant(&sim_hosts[i], CREDIT_MAX);
	nvl_clock_sleep(duration - SIM_SHORTEST_TIMEOUT + 5 * MSEC);
}

static void blow_storm(bool may_stick)
{
	struct weather weather;

	weather.mishap = (unsigned)SIM_PICK(0, 1, 2, 5);
	weather.change = (unsigned)SIM_PICK(0, 0, 2, 6);
	weather.disk = (unsigned)SIM_PICK(0, 3, 10);
	weather.move = (unsigned)SIM_PICK(0, 1, 1);
	weather.stall = (unsigned)SIM_PICK(0, 4);
	weather.access = (unsigned)SIM_PICK(0, 0, 2, 6);
	weather.limit = (unsigned)SIM_PICK(0, 0, 0, 3);
	weather.pause = (unsigned)SIM_PICK(0, 0, 0, 4);
	weather.gust_max = SIM_PICK(200 * USEC, 1 * MSEC, 3 * MSEC);
	for (uint64_t gusts = sim_between(GUSTS_MAX / 4, GUSTS_MAX); gusts; gusts--) {
		if (may_stick && gusts == GUSTS_MAX / 5 && sim_one_in(STUCK_DISK_ODDS))
			stick_some_disk();
		if (may_stick && gusts == GUSTS_MAX / 4 && sim_one_in(LOST_PATH_ODDS))
			lose_a_path();
		else if (may_stick && gusts == GUSTS_MAX / 4)
			let_writes_grow_old();
		blow_gust(&weather);
	}
}

static void calm_down(void)
{
	withdraw_credit();
	sim_audit_idle();
}

static void leave_or_stay(void)
{
	for (unsigned i = 0; i < sim_config.host_count; i++)
		if (sim_one_in(2))
			sim_host_drop(&sim_hosts[i], false);
}

uint64_t sim_run(uint64_t seed, bool print_trace)
{
	sim_random_state = sim_scramble(seed + UINT64_C(0x5851f42d4c957f2d));
	sim_scheduler_reset();
	sim_trace_begin(seed, print_trace);
	sim_model_reset();
	sim_history_reset();
	sim_wires_reset();
	sim_audit_reset();
	sim_memory = (struct sim_memory){ .failure_odds = sim_one_in(10) ? 2 : 0 };
	sim_start_target();
	sim_hosts_start();
	for (uint64_t storms = sim_between(1, STORMS_MAX); storms; storms--) {
		bool stops_under_load = storms == 1 && sim_one_in(4);

		blow_storm(!stops_under_load);
		if (stops_under_load)
			sim_note(SIM_STOP_UNDER_LOAD, 0, 0);
		else
			calm_down();
	}
	leave_or_stay();
	sim_stop_target();
	withdraw_credit();
	sim_audit_freed();
	return sim_trace_end();
}
