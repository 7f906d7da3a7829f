/* The first table has SPDK's layout, so that scripts that read its Total line go on working. */
#include "report.h"

#include "summary.h"

#include <stdio.h>

#define ROW_NAME_SIZE (DISK_NAME_SIZE + 32)
#define RULE "========================================================"

static const char *row_name(const struct job *job, int width, char name[ROW_NAME_SIZE])
{
	snprintf(name, ROW_NAME_SIZE, "%-*s from core %2u", width, job->plan.disk->name,
		 job->plan.reactor->core.id);
	return name;
}

static struct selection only(const struct job *job)
{
	return (struct selection){ job->plan.disk, job->plan.reactor, BOTH };
}

static void print_rates(const struct run *run, const char *name, int width, struct selection selection)
{
	struct summary row;

	summarise(run, selection, &row);
	printf("%-*s: %10.2f %10.2f %10.2f %10.2f %10.2f\n", width, name, row.iops, row.mib_s,
	       mean_microseconds(&row.latency), microseconds(row.latency.min), microseconds(row.latency.max));
}

static void print_percentiles(const struct run *run, const char *name, int width, struct selection selection)
{
	struct summary row;

	summarise(run, selection, &row);
	printf("%-*s:", width, name);
	for (unsigned i = 0; i < PERCENTILES; i++)
		printf(" %10.2f",
		       microseconds(histogram_percentile(&row.latency, percentiles[i].per_million)));
	putchar('\n');
}

typedef void row_printer(const struct run *run, const char *name, int width, struct selection selection);

static void print_job_rows(const struct run *run, int disk_width, int width, row_printer *print)
{
	char name[ROW_NAME_SIZE];

	for (unsigned i = 0; i < run->job_count; i++)
		if (!run->jobs[i]->plan.is_bulk)
			print(run, row_name(run->jobs[i], disk_width, name), width, only(run->jobs[i]));
}

static void print_part_rows(const struct run *run, int width, row_printer *print)
{
	if (run->options->read_percent % 100) {
		print(run, "Reads", width, (struct selection){ .direction = READS });
		print(run, "Writes", width, (struct selection){ .direction = WRITES });
	}
	if (run->options->bulk_size)
		print(run, "Bulk writers, counted apart", width,
		      (struct selection){ .direction = BOTH, .bulk = true });
}

static void print_histogram(const struct run *run, const char *name, NVL_UNUSED int width,
			    struct selection selection)
{
	struct summary row;
	uint64_t seen = 0;

	summarise(run, selection, &row);
	printf("\nHistogram of %s\n%12s %12s %12s %12s\n", name, "From (us)", "To (us)", "I/Os",
	       "Cumulative");
	for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++) {
		uint64_t count = row.latency.buckets[bucket];

		seen += count;
		if (count)
			printf("%12.3f %12.3f %12" PRIu64 " %11.4f%%\n",
			       microseconds(histogram_bucket_bottom(bucket)),
			       microseconds(histogram_bucket_top(&row.latency, bucket)), count,
			       100 * (double)seen / (double)row.latency.count);
	}
}

static void print_controllers(const struct disks *disks)
{
	putchar('\n');
	for (unsigned i = 0; i < disks->ids.count; i++) {
		const struct nvl_nvme_ctrlr *ctrlr =
			disks->controllers[i] ? disks->controllers[i]->ctrlr : NULL;

		if (ctrlr)
			printf("%s: %u I/O queues of %u entries, %" PRIu64 " resets, %" PRIu64 " aborts\n",
			       ctrlr->address, ctrlr->queue_count, ctrlr->queues[0]->entries,
			       nvl_load(ctrlr->resets), nvl_load(ctrlr->aborts));
	}
}

static void print_totals(const struct run *run)
{
	struct totals totals = add_up(run, NULL);

	printf("\nMeasured for %.3f s%s. In all: %" PRIu64 " reads, %" PRIu64 " writes, %" PRIu64
	       " errors.\n",
	       run->seconds, run->interrupted ? ", until interrupted" : "", totals.traffic.commands[READS],
	       totals.traffic.commands[WRITES], totals.errors);
	if (run->options->verify)
		printf("Verified: %" PRIu64 " reads were right, and %" PRIu64 " were not.\n", totals.verified,
		       totals.mismatches);
}

void report_as_text(const struct run *run)
{
	const struct selection all = { .direction = BOTH };
	int disk_width = 0;

	for (unsigned i = 0; i < run->disks->count; i++)
		disk_width = NVL_MAX(disk_width, (int)strlen(run->disks->at[i].name));

	int width = disk_width + (int)strlen(" from core 00");

	printf(RULE "\n%*s\n", width + 47, "Latency(us)");
	printf("%-*s: %10s %10s %10s %10s %10s\n", width, "Device Information", "IOPS", "MiB/s", "Average",
	       "min", "max");
	print_job_rows(run, disk_width, width, print_rates);
	puts(RULE);
	print_rates(run, "Total", width, all);
	print_part_rows(run, width, print_rates);

	printf("\n%-*s:", width, "Percentiles (us)");
	for (unsigned i = 0; i < PERCENTILES; i++)
		printf(" %10s", percentiles[i].label);
	putchar('\n');
	if (run->options->latency_detail)
		print_job_rows(run, disk_width, width, print_percentiles);
	print_percentiles(run, "All", width, all);
	print_part_rows(run, width, print_percentiles);
	if (run->options->latency_detail > 1)
		print_job_rows(run, disk_width, width, print_histogram);
	if (run->options->transport_stats)
		print_controllers(run->disks);
	print_totals(run);
}
