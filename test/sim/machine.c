#include "machine.h"

#include "audit.h"
#include "env/env.h"
#include "env/memory.h"
#include "kernel.h"
#include "random.h"
#include "reactor/chore.h"
#include "scheduler.h"
#include "trace.h"

#include <stdlib.h>

#define NAP_MIN (5 * USEC)
#define NAP_MAX (2 * MSEC)
#define RUNS_MAX 64

struct core {
	struct sim_actor actor;
	struct nvl_reactor *reactor;
	uint64_t worked_at, sleeps_until, stalled_until;
};

static struct core cores[SIM_REACTORS_MAX];
struct sim_memory sim_memory;

/* Adjacent blocks that are freed one by one. */
static struct run {
	uint8_t *start;
	size_t size, left;
} runs[RUNS_MAX];

static bool has_input(struct nvl_reactor *reactor)
{
	nvl_list_for_each(source, &reactor->sources, struct nvl_source, link) {
		struct pollfd watched;

		if (source->watch(source, &watched, 1) && sim_epoll_is_ready(watched.fd))
			return true;
	}
	return reactor->mailbox.newest;
}

/* A reactor sleeps whenever a real one may, and wakes only for what wakes a real one. */
static void review(struct sim_actor *actor)
{
	struct core *core = nvl_container_of(actor, struct core, actor);
	const struct nvl_timer *timer = core->reactor->timers.first;

	if (core->sleeps_until > sim_now && has_input(core->reactor))
		core->sleeps_until = sim_now;
	actor->due = NVL_MIN(core->sleeps_until, timer ? timer->due : SIM_NEVER);
	actor->due = NVL_MAX(actor->due, core->stalled_until);
}

static void take_turn(struct sim_actor *actor)
{
	struct core *core = nvl_container_of(actor, struct core, actor);
	enum nvl_progress progress = nvl_reactor_turn(core->reactor);

	sim_note(SIM_TURN, core->reactor->index, progress);
	if (progress == NVL_WORKED)
		core->sleeps_until = core->worked_at = sim_now;
	else if (progress == NVL_WAITING)
		core->sleeps_until = sim_now + NVL_MIN(NAP_MIN + sim_now - core->worked_at, NAP_MAX);
	else
		core->sleeps_until = SIM_NEVER;
	sim_observe_turn(core->reactor);
}

void sim_stall_reactor(unsigned index, uint64_t duration)
{
	cores[index].stalled_until = NVL_MAX(cores[index].stalled_until, sim_now + duration);
	sim_note(SIM_REACTOR_STALL, index, duration);
}

int nvl_reactors_start(struct nvl_reactors *reactors, NVL_UNUSED struct nvl_error *err)
{
	for (unsigned i = 0; i < reactors->count; i++) {
		cores[i] = (struct core){ .reactor = reactors->at[i], .worked_at = sim_now };
		sim_actor_start(&cores[i].actor, take_turn);
		cores[i].actor.review = review;
		cores[i].actor.preemptible = true;
	}
	nvl_reactors_set_started(reactors, true);
	return 0;
}

void nvl_reactors_stop(struct nvl_reactors *reactors)
{
	nvl_reactors_sync(reactors);
	for (unsigned i = 0; i < reactors->count; i++)
		sim_actor_stop(&cores[i].actor);
	nvl_reactors_set_started(reactors, false);
	sim_audit_stopped(reactors);
}

void sim_start_reactors(struct nvl_reactors *reactors)
{
	static struct nvl_cores chosen;

	chosen.count = (unsigned)SIM_PICK(1, 2, 2, 3, SIM_REACTORS_MAX);
	for (unsigned i = 0; i < chosen.count; i++) {
		chosen.core[i].id = i;
		CPU_SET(i, &chosen.core[i].cpus);
	}
	must(nvl_reactors_create(reactors, &chosen, &err));
	must(nvl_reactors_start(reactors, &err));
}

void sim_stop_reactors(struct nvl_reactors *reactors)
{
	nvl_reactors_stop(reactors);
	nvl_reactors_destroy(reactors);
	sim_require(!sim_memory.taken, "%zu bytes of buffers outlive the process", sim_memory.taken);
}

ssize_t sim_getrandom(void *to, size_t len, unsigned flags) SIM_WRAPS(getrandom);

/* UUIDs and a store's log IDs replay with the seed. */
ssize_t sim_getrandom(void *to, size_t len, NVL_UNUSED unsigned flags)
{
	for (size_t i = 0; i < len; i++)
		((uint8_t *)to)[i] = (uint8_t)sim_below(256);
	return (ssize_t)len;
}

int nvl_env_node_of_cpu(NVL_UNUSED int cpu)
{
	return 0;
}

static void *allocate(size_t size)
{
	void *memory = aligned_alloc(4 * KIB, NVL_ROUND_UP(size, 4 * KIB));

	sim_require(memory, "the simulator is out of memory");
	sim_memory.taken += size;
	return memory;
}

void *sim_malloc(size_t size) SIM_WRAPS(malloc);
void *sim_calloc(size_t count, size_t size) SIM_WRAPS(calloc);
void *libc_malloc(size_t size) __asm__("__real_malloc");
void *libc_calloc(size_t count, size_t size) __asm__("__real_calloc");

static bool heap_fails(size_t size)
{
	if (!sim_one_in(sim_memory.heap_failure_odds))
		return false;
	sim_note(SIM_HEAP_EXHAUSTED, size, 0);
	return true;
}

void *sim_malloc(size_t size)
{
	return heap_fails(size) ? NULL : libc_malloc(size);
}

void *sim_calloc(size_t count, size_t size)
{
	return heap_fails(count * size) ? NULL : libc_calloc(count, size);
}

void *nvl_dma_alloc(size_t size, NVL_UNUSED int node)
{
	if (!sim_one_in(sim_memory.failure_odds))
		return allocate(size);
	sim_memory.failed_at = sim_moment();
	sim_note(SIM_OUT_OF_MEMORY, size, 0);
	return NULL;
}

void *nvl_dma_alloc_run(size_t size, int node)
{
	struct run *run = runs;

	while (run < runs + RUNS_MAX && run->start)
		run++;
	if (run == runs + RUNS_MAX)
		return NULL;
	*run = (struct run){ nvl_dma_alloc(size, node), size, size };
	return run->start;
}

void nvl_dma_free(void *memory, size_t size)
{
	sim_memory.taken -= size;
	for (struct run *run = runs; run < runs + RUNS_MAX; run++) {
		if (!run->start || (uintptr_t)memory - (uintptr_t)run->start >= run->size)
			continue;
		run->left -= size;
		memory = run->left ? NULL : run->start;
		run->start = run->left ? run->start : NULL;
		break;
	}
	free(memory);
}

uint64_t nvl_lockable_bytes(void)
{
	return UINT64_MAX;
}

bool nvl_chore_submit(NVL_UNUSED struct nvl_workers *workers, struct nvl_chore *chore)
{
	chore->run(chore);
	return true;
}

int nvl_bulk_alloc(struct nvl_bulk *bulk, size_t size, NVL_UNUSED int node, NVL_UNUSED struct nvl_error *err)
{
	*bulk = (struct nvl_bulk){ .memory = memset(allocate(size), 0, size), .size = size };
	return 0;
}

void nvl_bulk_free(struct nvl_bulk *bulk)
{
	nvl_dma_free(bulk->memory, bulk->size);
}

/* The scenario chooses the budgets. */
void nvl_reactors_share_memory(NVL_UNUSED struct nvl_reactors *reactors)
{
}
