/* Which thread runs on which CPU. */
#include "env/env.h"

#include "env/limits.h"
#include "env/memory.h"
#include "util/log.h"

#include <numa.h>
#include <rte_lcore.h>
#include <rte_thread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Under ulimit -v, stacks of the usual 8 MiB would use up the address space. */
#define SMALL_STACK ((size_t)1 * MIB)

static cpu_set_t spare_cpus;

static void get_own_cpus(cpu_set_t *set)
{
	CPU_ZERO(set);
	sched_getaffinity(getpid(), sizeof(*set), set);
}

unsigned nvl_env_first_cpu(void)
{
	cpu_set_t own;

	get_own_cpus(&own);
	return (unsigned)NVL_MAX(nvl_cpus_first(&own), 0);
}

/* The inherited affinity mask leaves out isolated CPUs, which are the best ones for reactors. So this thread
 * asks for every CPU, and reads back which ones the kernel grants. */
static void *find_usable_cpus(void *set)
{
	memset(set, 0xff, sizeof(cpu_set_t));
	sched_setaffinity(0, sizeof(cpu_set_t), set);
	sched_getaffinity(0, sizeof(cpu_set_t), set);
	return NULL;
}

int nvl_env_check_cores(const struct nvl_cores *cores, struct nvl_error *err)
{
	cpu_set_t usable;
	pthread_t thread;
	char text[256];
	int rc = nvl_env_start_thread(&thread, "nvl-probe", find_usable_cpus, &usable);

	if (rc)
		return nvl_fail(err, -rc, "cannot start a thread: %m");
	pthread_join(thread, NULL);
	for (unsigned i = 0; i < cores->count; i++)
		for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
			if (CPU_ISSET(cpu, &cores->core[i].cpus) && !CPU_ISSET(cpu, &usable))
				return nvl_fail(err, EINVAL, "CPU %d is not available; choose among [%s]",
						cpu, nvl_cpus_format(&usable, text, sizeof(text)));
	return 0;
}

int nvl_env_node_of_cpu(int cpu)
{
	return numa_available() < 0 ? NVL_ANY_NODE : numa_node_of_cpu(cpu);
}

void nvl_env_enter_core(const cpu_set_t *cpus)
{
	rte_cpuset_t set = *cpus;

	if (nvl_env_owns_dpdk() ? rte_thread_set_affinity(&set) : sched_setaffinity(0, sizeof(set), &set))
		nvl_warn("cannot pin a reactor to CPU %d", nvl_cpus_first(cpus));
	if (nvl_env_owns_dpdk())
		rte_thread_register();
	/* The default timer slack would make the reactor's short sleeps much longer than it asks for. */
	prctl(PR_SET_TIMERSLACK, 1);
}

void nvl_env_leave_core(void)
{
	if (nvl_env_owns_dpdk())
		rte_thread_unregister();
}

void nvl_env_reserve_cores(const struct nvl_cores *cores)
{
	get_own_cpus(&spare_cpus);
	for (unsigned i = 0; i < cores->count; i++)
		for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
			if (CPU_ISSET(cpu, &cores->core[i].cpus))
				CPU_CLR(cpu, &spare_cpus);
	if (!CPU_COUNT(&spare_cpus))
		get_own_cpus(&spare_cpus);
}

static int create_thread(pthread_t *thread, bool is_pinned, void *(*run)(void *), void *arg)
{
	pthread_attr_t attr;

	pthread_attr_init(&attr);
	if (is_pinned)
		pthread_attr_setaffinity_np(&attr, sizeof(spare_cpus), &spare_cpus);
	if (nvl_address_space_limit() != UINT64_MAX)
		pthread_attr_setstacksize(&attr, SMALL_STACK);

	int rc = pthread_create(thread, &attr, run, arg);

	pthread_attr_destroy(&attr);
	return rc;
}

int nvl_env_start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *arg)
{
	sigset_t all, before;

	sigfillset(&all);
	if (nvl_dma_is_physical()) /* see uio.c */
		sigdelset(&all, SIGBUS);
	pthread_sigmask(SIG_SETMASK, &all, &before);

	int rc = create_thread(thread, CPU_COUNT(&spare_cpus), run, arg);

	/* The process's cpuset may have lost all of the spare CPUs since they were chosen. */
	if (rc == EINVAL || rc == EPERM)
		rc = create_thread(thread, false, run, arg);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!rc)
		pthread_setname_np(*thread, name);
	if (rc == EAGAIN)
		nvl_warn_limited(
			"no room for the thread %s; check pids.max, TasksMax, ulimit -u and ulimit -v", name);
	return -rc;
}
