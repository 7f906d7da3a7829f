/* The commands that make life.c a program with a DPDK of its own. */
#include <dlfcn.h>
#include <errno.h>
#include <nvlane/error.h>
#include <rte_eal.h>
#include <rte_lcore.h>
#include <rte_log.h>
#include <rte_malloc.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

int run_dpdk_command(const char *word, struct nvl_error *err);

static bool claims_physical;

/* The real mode needs hugepages and privilege. */
enum rte_iova_mode rte_eal_iova_mode(void)
{
	enum rte_iova_mode (*real)(void) = dlsym(RTLD_NEXT, "rte_eal_iova_mode");

	return claims_physical ? RTE_IOVA_PA : real();
}

static int start_dpdk(void)
{
	static char lcores[32];
	static char *argv[] = { "life",	    lcores,	   "--no-huge",	     "-m16",
				"--no-pci", "--no-shconf", "--no-telemetry", "--iova-mode=va" };

	snprintf(lcores, sizeof(lcores), "--lcores=0@%d", sched_getcpu());
	rte_openlog_stream(tmpfile());
	return rte_eal_init(sizeof(argv) / sizeof(argv[0]), argv) < 0 ? -EIO : 0;
}

static int describe_dpdk(struct nvl_error *err)
{
	struct rte_malloc_socket_stats heap;

	rte_malloc_get_socket_stats(rte_socket_id_by_idx(0), &heap);
	snprintf(err->message, sizeof(err->message), "lcores %u, log %p, heap %zu", rte_lcore_count(),
		 (void *)rte_log_get_stream(), heap.heap_allocsz_bytes);
	return 0;
}

int run_dpdk_command(const char *word, struct nvl_error *err)
{
	if (!strcmp(word, "start_dpdk"))
		return start_dpdk();
	if (!strcmp(word, "describe_dpdk"))
		return describe_dpdk(err);
	if (!strcmp(word, "end_dpdk"))
		return rte_eal_cleanup();
	if (strcmp(word, "claim_physical") != 0)
		return -ENOSYS;
	claims_physical = true;
	return 0;
}
