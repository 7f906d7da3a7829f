#include "summary.h"

const struct percentile percentiles[PERCENTILES] = {
	{ "P50", "p50_us", 500000 },	{ "P90", "p90_us", 900000 },	  { "P99", "p99_us", 990000 },
	{ "P99.9", "p999_us", 999000 }, { "P99.99", "p9999_us", 999900 }, { "P99.999", "p99999_us", 999990 },
};

void summarise(const struct run *run, struct selection selection, struct summary *summary)
{
	uint64_t io_size = selection.bulk ? run->options->bulk_size : run->options->io_size;

	memset(summary, 0, sizeof(*summary));
	for (unsigned i = 0; i < run->job_count; i++) {
		const struct job *job = run->jobs[i];

		if (job->plan.is_bulk != selection.bulk ||
		    (selection.disk && selection.disk != job->plan.disk) ||
		    (selection.reactor && selection.reactor != job->plan.reactor))
			continue;
		for (enum direction direction = READS; direction < BOTH; direction++) {
			if (selection.direction != BOTH && selection.direction != direction)
				continue;
			summary->ios += job->measured[direction].ios;
			histogram_merge(&summary->latency, &job->measured[direction].latency);
		}
	}
	summary->iops = run->seconds > 0 ? (double)summary->ios / run->seconds : 0;
	summary->mib_s = summary->iops * (double)io_size / MIB;
}

static void add_traffic(struct traffic *sum, const struct traffic *part)
{
	for (enum direction direction = READS; direction < BOTH; direction++) {
		sum->commands[direction] += part->commands[direction];
		sum->bytes[direction] += part->bytes[direction];
	}
}

struct totals add_up(const struct run *run, const struct disk *disk)
{
	struct totals totals = { 0 };

	for (unsigned i = 0; i < run->disks->count; i++)
		if (!disk || disk == &run->disks->at[i])
			add_traffic(&totals.traffic, &run->disks->at[i].guard_reads);
	for (unsigned i = 0; i < run->job_count; i++) {
		const struct job *job = run->jobs[i];

		if (disk && disk != job->plan.disk)
			continue;
		add_traffic(&totals.traffic, &job->traffic);
		totals.errors += job->errors + job->unfinished;
		totals.mismatches += job->mismatches;
		totals.verified += job->verified;
		totals.unfinished += job->unfinished;
	}
	return totals;
}
