#include "env/env.h"

#include "env/memory.h"
#include "env/pci.h"
#include "util/log.h"
#include "util/text.h"

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_lcore.h>
#include <rte_log.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Without hugepages DPDK's heap holds only its own bookkeeping. */
#define SMALL_HEAP_MIB 8

struct eal_start {
	char text[24][300];
	char *argv[24];
	int argc, error;
};

static bool started, owned, hugepages;

__attribute__((format(printf, 2, 3))) static void add_arg(struct eal_start *start, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(start->text[start->argc], sizeof(start->text[0]), format, args);
	va_end(args);
	start->argv[start->argc] = start->text[start->argc];
	start->argc++;
}

/* DPDK cannot be started again after a failure, so test first whether this user can get a hugepage of the
 * default size. */
static bool can_get_hugepages(void)
{
	void *page = mmap(NULL, NVL_HUGE_PAGE, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | MAP_POPULATE, -1, 0);

	if (page == MAP_FAILED)
		return false;
	if (munmap(page, NVL_HUGE_PAGE))
		munmap(page, (size_t)1024 * MIB);
	return true;
}

static ssize_t forward_log(NVL_UNUSED void *cookie, const char *text, size_t len)
{
	nvl_warn_limited("DPDK: %.*s", (int)(len - (len && text[len - 1] == '\n')), text);
	return (ssize_t)len;
}

/* This runs on a temporary thread, because DPDK pins the thread that starts it to a CPU. */
static void *start_eal(void *arg)
{
	struct eal_start *start = arg;
	FILE *log = fopencookie(NULL, "w", (cookie_io_functions_t){ .write = forward_log });

	if (log)
		rte_openlog_stream(log);
	if (rte_eal_init(start->argc, start->argv) < 0)
		start->error = rte_errno ? rte_errno : EIO;
	return NULL;
}

static void build_args(struct eal_start *start, const struct nvl_env_opts *opts)
{
	add_arg(start, "nvlane");
	add_arg(start, "--lcores=0@%u", nvl_env_first_cpu());
	add_arg(start, "--log-level=lib.eal:error");
	add_arg(start, "--no-telemetry");
	add_arg(start, "--no-pci"); /* devices are opened one by one, never scanned */
	add_arg(start, "--iova-mode=va");
	add_arg(start, "--base-virtaddr=%#" PRIx64, nvl_dma_arena_end());
	if (!hugepages) {
		add_arg(start, "--no-huge");
		add_arg(start, "--no-shconf");
		add_arg(start, "-m%d", SMALL_HEAP_MIB);
	} else if (opts->huge_dir) {
		add_arg(start, "--huge-dir=%s", opts->huge_dir);
		add_arg(start, "--huge-unlink");
		add_arg(start, "--no-shconf");
		add_arg(start, "--file-prefix=nvlane%d", getpid());
	} else {
		add_arg(start, "--in-memory");
	}
	if (hugepages && opts->mem_size_mib)
		add_arg(start, "-m%u", opts->mem_size_mib);
	if (opts->vfio_vf_token)
		add_arg(start, "--vfio-vf-token=%s", opts->vfio_vf_token);
}

static void join_running_dpdk(const struct nvl_env_opts *opts)
{
	if (opts->mem_size_mib || opts->huge_dir || opts->vfio_vf_token)
		nvl_notice("mem_size_mib, huge_dir and vfio_vf_token have no effect: the program has started "
			   "DPDK");
	started = true;
}

int nvl_env_init(const struct nvl_env_opts *opts, struct nvl_error *err)
{
	static struct eal_start start; /* DPDK keeps pointers into its arguments */
	pthread_t thread;
	int rc = nvl_pci_set_policy(opts, err);

	if (rc || started)
		return rc;
	if (start.argc)
		return nvl_fail(err, EIO,
				"DPDK failed to start earlier, and cannot start twice in a process");
	rc = nvl_dma_reserve_arena(err);
	if (rc)
		return rc;
	hugepages = !opts->no_huge && can_get_hugepages();
	if (rte_lcore_count()) {
		join_running_dpdk(opts);
		return 0;
	}
	if (!hugepages && (opts->mem_size_mib || opts->huge_dir))
		nvl_notice(
			"--mem-size and --huge-dir have no effect without hugepages: memory grows as needed");
	build_args(&start, opts);
	rc = nvl_env_start_thread(&thread, "nvl-eal", start_eal, &start);
	if (rc)
		return nvl_fail(err, -rc, "cannot start a thread: %m");
	pthread_join(thread, NULL);
	if (start.error)
		return nvl_fail(err, start.error, "DPDK did not start: %m%s",
				hugepages ? "; check --mem-size and --huge-dir, or pass --no-huge" : "");
	started = owned = true;
	return 0;
}

bool nvl_env_owns_dpdk(void)
{
	return owned;
}

bool nvl_env_has_hugepages(void)
{
	return hugepages;
}
