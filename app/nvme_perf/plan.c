/* Which jobs a run has, and which part of its disk each gets. */
#include "run.h"

#include "util/log.h"

#include <sys/eventfd.h>
#include <unistd.h>

#define BUFFERS_MAX_GIB UINT64_C(16)
/* For each disk. A slot takes 8 bytes of ledger. */
#define VERIFIED_SLOTS_MAX (UINT64_C(1) << 26)

/* Jobs that verify must not write over each other, on whichever path they reach a disk. */
static int take_own_part(const struct disks *disks, struct job_plan *plan, struct nvl_error *err)
{
	uint64_t sharers = 0, earlier = 0;

	for (unsigned i = 0; i < disks->count; i++) {
		const struct disk *other = &disks->at[i];

		if (!nvl_uuid_equal(&other->identity, &plan->disk->identity))
			continue;
		for (unsigned reactor = 0; reactor < disks->host->reactors.count; reactor++) {
			if (other == plan->disk && reactor == plan->reactor->index)
				earlier = sharers;
			sharers += disk_is_driven_by(disks, i, reactor);
		}
	}
	if (plan->slots > VERIFIED_SLOTS_MAX && !earlier)
		nvl_notice("--verify uses only the first %" PRIu64 " bytes of %s",
			   VERIFIED_SLOTS_MAX * plan->io_size, plan->disk->name);

	uint64_t slots = NVL_MIN(plan->slots, VERIFIED_SLOTS_MAX), parts = NVL_MAX(sharers, 1);
	uint64_t first = slots * earlier / parts;

	plan->start = first * plan->io_size;
	plan->slots = slots * (earlier + 1) / parts - first;
	if (plan->slots < plan->depth)
		return nvl_fail(err, EINVAL,
				"--verify needs a place for each I/O in flight, and %s has only %" PRIu64
				" for each core; lower -q or -o",
				plan->disk->name, plan->slots);
	return 0;
}

static int add_job(struct run *run, const struct job_plan *plan, struct nvl_error *err)
{
	if (run->job_count == JOBS_MAX)
		return nvl_fail(err, E2BIG, "cores, namespaces and bulk writers make more than %u jobs",
				JOBS_MAX);

	int rc = job_create(plan, &run->jobs[run->job_count], err);

	run->job_count += !rc;
	return rc;
}

static int add_bulk_writer(struct run *run, struct job *beside, uint64_t start, struct nvl_error *err)
{
	struct job_plan plan = { .options = run->options,
				 .disk = beside->plan.disk,
				 .reactor = beside->plan.reactor,
				 .io_size = run->options->bulk_size,
				 .depth = run->options->bulk_depth,
				 .start = start,
				 .slots = (beside->plan.disk->size - start) / run->options->bulk_size,
				 .io_limit = UINT64_MAX,
				 .is_bulk = true,
				 .wake_fd = run->wake_fd };

	if (!plan.slots)
		return nvl_fail(err, EINVAL, "with --verify, --bulk-writer must fit in half of %s",
				plan.disk->name);

	int rc = add_job(run, &plan, err);

	if (!rc)
		beside->bulk_writer = run->jobs[run->job_count - 1];
	return rc;
}

static uint64_t io_limit(const struct options *options, uint64_t slots)
{
	unsigned __int128 share = (unsigned __int128)slots * options->io_count_percent / 100;

	if (options->io_count_percent)
		return (uint64_t)NVL_MAX(NVL_MIN(share, UINT64_MAX), 1);
	return options->io_count ? options->io_count : UINT64_MAX;
}

static int add_jobs(struct run *run, struct nvl_reactor *reactor, const struct disk *disk,
		    struct nvl_error *err)
{
	const struct options *options = run->options;
	bool halves = options->verify && options->bulk_size; /* the second is the bulk writer's */
	struct job_plan plan = { .options = options,
				 .disk = disk,
				 .reactor = reactor,
				 .io_size = options->io_size,
				 .depth = options->depth,
				 .read_percent = options->read_percent,
				 .slots = disk->size / options->io_size >> halves,
				 .io_limit = io_limit(options, disk->size / options->io_size),
				 .random = options->random,
				 .verify = options->verify,
				 .wake_fd = run->wake_fd };
	uint64_t bulk_start = halves ? plan.slots * plan.io_size : 0;
	int rc = plan.verify ? take_own_part(run->disks, &plan, err) : 0;

	if (!rc)
		rc = add_job(run, &plan, err);
	if (!rc && options->bulk_size)
		rc = add_bulk_writer(run, run->jobs[run->job_count - 1], bulk_start, err);
	return rc;
}

static int check_memory(const struct run *run, struct nvl_error *err)
{
	const struct options *options = run->options;
	struct job_plan own = { .options = options, .io_size = options->io_size, .depth = options->depth };
	struct job_plan bulk = { .options = options,
				 .io_size = options->bulk_size,
				 .depth = options->bulk_depth };
	uint64_t kib = 0;

	for (unsigned reactor = 0; reactor < run->disks->host->reactors.count; reactor++)
		for (unsigned disk = 0; disk < run->disks->count; disk++)
			if (disk_is_driven_by(run->disks, disk, reactor))
				kib += job_memory_size(&own) / KIB + job_memory_size(&bulk) / KIB;

	uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) / MIB;
	uint64_t limit = NVL_MIN(BUFFERS_MAX_GIB * KIB, machine / 2);

	if (kib / KIB > limit)
		return nvl_fail(err, E2BIG,
				"the buffers would take %" PRIu64 " MiB, and the limit here is %" PRIu64
				"; lower -q or -o",
				kib / KIB, limit);
	return 0;
}

int run_plan(struct run *run, struct disks *disks, struct nvl_error *err)
{
	const struct nvl_reactors *reactors = &disks->host->reactors;

	run->options = disks->host->options;
	run->disks = disks;
	run->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (run->wake_fd < 0)
		return nvl_fail(err, errno, "cannot create an eventfd: %m");

	int rc = check_memory(run, err);

	for (unsigned reactor = 0; reactor < reactors->count; reactor++)
		for (unsigned disk = 0; !rc && disk < disks->count; disk++)
			if (disk_is_driven_by(disks, disk, reactor))
				rc = add_jobs(run, reactors->at[reactor], &disks->at[disk], err);
	return rc;
}

void run_release(struct run *run)
{
	for (unsigned i = 0; i < run->job_count; i++)
		job_destroy(run->jobs[i]);
	if (run->disks && run->wake_fd >= 0)
		close(run->wake_fd);
}
