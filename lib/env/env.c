#include "env/env.h"

#include "env/arena.h"
#include "env/limits.h"
#include "env/pages.h"
#include "env/pci.h"
#include "env/physical.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/preload.h"
#include "util/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <rte_alarm.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_lcore.h>
#include <rte_log.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <unistd.h>

/* Without hugepages DPDK's heap holds only its own bookkeeping. */
#define SMALL_HEAP_MIB 8
#define OLD_PINS_TIME (200 * MSEC)

struct eal_start {
	char text[24][300];
	char *argv[24];
	int argc, error;
};

static struct eal_start eal; /* DPDK keeps pointers into its arguments */
static bool is_deferred;
static bool started, owned, hugepages, hugepage_heap;
static char heap_folder[PATH_MAX], heap_prefix[32]; /* with --huge-dir */

__attribute__((format(printf, 2, 3))) static void add_arg(struct eal_start *start, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(start->text[start->argc], sizeof(start->text[0]), format, args);
	va_end(args);
	start->argv[start->argc] = start->text[start->argc];
	start->argc++;
}

static bool can_get_hugepage(unsigned size_shift)
{
	void *page = nvl_pages_map_huge(NULL, NVL_HUGE_PAGE, size_shift, NVL_ANY_NODE);

	if (page && munmap(page, NVL_HUGE_PAGE))
		munmap(page, (size_t)1024 * MIB);
	return page;
}

static bool wants_physical(const struct nvl_env_opts *opts)
{
	return opts->iova_mode && !strcmp(opts->iova_mode, "pa");
}

/* The arena takes hugepages of 2 MiB by itself, and needs no descriptor for them. So DPDK gets a heap of
 * hugepages only for what the arena cannot do. DPDK cannot be started again after a failure, so this tests
 * first whether the process can get a page. */
static void choose_hugepages(const struct nvl_env_opts *opts)
{
	bool has_heap_options = opts->mem_size_mib || opts->huge_dir;
	bool serves_arena = !opts->no_huge && (opts->had_hugepages || can_get_hugepage(NVL_HUGE_PAGE_SHIFT));
	bool wants_heap = !opts->no_huge && (has_heap_options || !serves_arena) && can_get_hugepage(0);

	if (wants_physical(opts))
		nvl_physical_start(serves_arena, (uint64_t)opts->mem_size_mib * MIB);
	if (nvl_dma_is_physical() && opts->huge_dir)
		nvl_notice("--huge-dir has no effect with --iova-mode pa");
	if (rte_lcore_count() || nvl_dma_is_physical()) {
		hugepages = serves_arena;
		return;
	}
	hugepage_heap = wants_heap && nvl_address_space_limit() == UINT64_MAX;
	hugepages = serves_arena || hugepage_heap;
	if (has_heap_options && !hugepage_heap)
		nvl_notice("--mem-size and --huge-dir have no effect %s: memory grows as needed",
			   wants_heap ? "under ulimit -v" : "without hugepages");
}

/* Otherwise the first disk or socket would get the number of a closed descriptor, and log lines would be
 * written to it. A descriptor of O_PATH serves where there is no /dev/null. */
static void fill_standard_descriptors(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
			open("/", O_PATH);
}

static ssize_t forward_log(NVL_UNUSED void *cookie, const char *text, size_t len)
{
	nvl_warn_limited("DPDK: %.*s", (int)(len - (len && text[len - 1] == '\n')), text);
	return (ssize_t)len;
}

/* DPDK's interrupt thread has nothing to do here, but in a preloaded stack's epoll_wait it would spin, and go
 * on using the stack during the exit. An alarm is the way to run something on that thread. */
static void park_interrupt_thread(NVL_UNUSED void *arg)
{
	for (;;)
		pause();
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
	else if (nvl_preloaded_stack())
		rte_eal_alarm_set(1, park_interrupt_thread, NULL);
	return NULL;
}

static bool has_room_for_heap(const char *folder, uint64_t size)
{
	struct statfs about;

	if (!folder)
		return nvl_pages_can_reserve(size, NVL_HUGE_PAGE) ||
		       nvl_pages_can_reserve(size, (uint64_t)1024 * MIB);
	return !statfs(folder, &about) && about.f_type == HUGETLBFS_MAGIC &&
	       nvl_pages_can_reserve(size, (uint64_t)about.f_bsize);
}

/* What --mem-size and --huge-dir ask for may have gone since the daemon's first start. DPDK would then fail,
 * and after an upgrade that would cost every connection and RAM disk. The kernel frees the pages that the old
 * program's io_uring had pinned a moment after the exec. */
static struct nvl_env_opts fit_to_free_hugepages(struct nvl_env_opts opts)
{
	if (nvl_wait_until(has_room_for_heap(opts.huge_dir, (uint64_t)opts.mem_size_mib * MIB),
			   OLD_PINS_TIME))
		return opts;
	nvl_warn("the hugepages for --mem-size or --huge-dir are no longer there, so these flags have no "
		 "effect: "
		 "memory grows as needed");
	opts.mem_size_mib = 0;
	opts.huge_dir = NULL;
	return opts;
}

static void build_args(struct eal_start *start, const struct nvl_env_opts *opts)
{
	add_arg(start, "nvlane");
	add_arg(start, "--lcores=0@%u", nvl_env_first_cpu());
	add_arg(start, "--log-level=lib.eal:error");
	add_arg(start, "--no-telemetry");
	add_arg(start, "--no-pci"); /* devices are opened one by one, never scanned */
	add_arg(start, "--iova-mode=va");
	add_arg(start, "--base-virtaddr=%#" PRIx64, nvl_arena_end());
	if (!hugepage_heap) {
		add_arg(start, "--no-huge");
		add_arg(start, "--no-shconf");
		add_arg(start, "-m%d", SMALL_HEAP_MIB);
	} else if (opts->huge_dir) {
		add_arg(start, "--huge-dir=%s", opts->huge_dir);
		add_arg(start, "--no-shconf");
		add_arg(start, "--file-prefix=nvlane%d", getpid());
		snprintf(heap_prefix, sizeof(heap_prefix), "nvlane%dmap_", getpid());
		NVL_TEXT_COPY(heap_folder, opts->huge_dir);
	} else {
		add_arg(start, "--in-memory");
	}
	if (hugepage_heap) /* or DPDK keeps a descriptor for each page */
		add_arg(start, "--single-file-segments");
	if (hugepage_heap && opts->mem_size_mib)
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

static int start_dpdk(struct nvl_error *err)
{
	pthread_t thread;

	if (!eal.error) {
		int rc = nvl_env_start_thread(&thread, "nvl-eal", start_eal, &eal);

		if (rc)
			return nvl_fail(err, -rc, "cannot start a thread: %m");
		pthread_join(thread, NULL);
		nvl_env_unlink_heap_files();
	}
	if (eal.error)
		return nvl_fail(err, eal.error, "DPDK did not start: %m%s",
				hugepage_heap ? "; check --mem-size and --huge-dir, or pass --no-huge" : "");
	return 0;
}

int nvl_env_init(const struct nvl_env_opts *opts, struct nvl_error *err)
{
	int rc = nvl_pci_set_policy(opts, err);

	fill_standard_descriptors();
	if (!rc && opts->iova_mode && !wants_physical(opts) && strcmp(opts->iova_mode, "va") != 0)
		rc = nvl_fail(err, EINVAL, "--iova-mode '%s' is neither va nor pa", opts->iova_mode);
	if (rc || started)
		return rc;
	if (eal.argc)
		return nvl_fail(err, EIO,
				"DPDK failed to start earlier, and cannot start twice in a process");
	rc = nvl_check_preloaded_stack(err);
	if (!rc)
		rc = nvl_arena_reserve(err);
	if (rc)
		return rc;
	choose_hugepages(opts);
	if (rte_lcore_count()) {
		join_running_dpdk(opts);
		return 0;
	}

	struct nvl_env_opts fitting =
		opts->defers_dpdk && hugepage_heap ? fit_to_free_hugepages(*opts) : *opts;

	build_args(&eal, &fitting);
	is_deferred = opts->defers_dpdk && !hugepage_heap;
	rc = is_deferred ? 0 : start_dpdk(err);
	started = !rc;
	owned = started && !is_deferred;
	return rc;
}

int nvl_env_need_dpdk(struct nvl_error *err)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

	pthread_mutex_lock(&lock);

	int rc = is_deferred ? start_dpdk(err) : 0;

	is_deferred = rc;
	pthread_mutex_unlock(&lock);
	return rc;
}

bool nvl_env_owns_dpdk(void)
{
	return owned;
}

bool nvl_env_has_hugepages(void)
{
	return hugepages;
}

bool nvl_env_has_hugepage_heap(void)
{
	return hugepage_heap;
}

/* DPDK refuses --huge-unlink together with --single-file-segments. It keeps its few files open, so they can
 * lose their names all the same, and then no page outlives the process. */
void nvl_env_unlink_heap_files(void)
{
	DIR *folder = *heap_folder ? opendir(heap_folder) : NULL;

	if (!folder)
		return;
	for (const struct dirent *entry; (entry = readdir(folder));)
		if (!strncmp(entry->d_name, heap_prefix, strlen(heap_prefix)))
			unlinkat(dirfd(folder), entry->d_name, 0);
	closedir(folder);
}
