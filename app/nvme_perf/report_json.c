#include "report.h"

#include "document.h"
#include "summary.h"

static void put_histogram(struct json_object *to, const struct histogram *latency)
{
	struct json_object *rows = nvl_put_array(to, "histogram");

	for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++) {
		if (!latency->buckets[bucket])
			continue;

		struct json_object *row = nvl_put_object(rows, NULL);

		put_real(row, "from_us", microseconds(histogram_bucket_bottom(bucket)), 3);
		put_real(row, "to_us", microseconds(histogram_bucket_top(latency, bucket)), 3);
		nvl_put_uint(row, "ios", latency->buckets[bucket]);
	}
}

static void put_summary(struct json_object *to, const struct run *run, struct selection selection)
{
	struct summary summary;

	summarise(run, selection, &summary);
	nvl_put_uint(to, "ios", summary.ios);
	put_real(to, "iops", summary.iops, 3);
	put_real(to, "mib_s", summary.mib_s, 3);
	put_real(to, "mean_us", mean_microseconds(&summary.latency), 3);
	put_real(to, "min_us", microseconds(summary.latency.min), 3);
	put_real(to, "max_us", microseconds(summary.latency.max), 3);
	for (const struct percentile *one = percentiles; one < percentiles + PERCENTILES; one++)
		put_real(to, one->key, microseconds(histogram_percentile(&summary.latency, one->per_million)),
			 3);
	if (run->options->latency_detail > 1)
		put_histogram(to, &summary.latency);
}

static void put_totals(struct json_object *to, const struct run *run, const struct disk *disk)
{
	struct totals totals = add_up(run, disk);

	nvl_put_uint(to, "reads", totals.traffic.commands[READS]);
	nvl_put_uint(to, "writes", totals.traffic.commands[WRITES]);
	nvl_put_uint(to, "bytes_read", totals.traffic.bytes[READS]);
	nvl_put_uint(to, "bytes_written", totals.traffic.bytes[WRITES]);
	nvl_put_uint(to, "errors", totals.errors);
	nvl_put_uint(to, "unfinished", totals.unfinished);
	if (!run->options->verify)
		return;
	nvl_put_uint(to, "verified", totals.verified);
	nvl_put_uint(to, "mismatches", totals.mismatches);
}

static void put_namespaces(struct json_object *rows, const struct run *run)
{
	const struct nvl_reactors *reactors = &run->disks->host->reactors;

	for (unsigned i = 0; i < run->disks->count; i++) {
		const struct disk *disk = &run->disks->at[i];
		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_text(row, "name", disk->name);
		put_transport_id(row, disk->id);
		nvl_put_uint(row, "nsid", disk->nsid);

		struct json_object *cores = nvl_put_array(row, "cores");

		for (unsigned reactor = 0; reactor < reactors->count; reactor++)
			if (disk_is_driven_by(run->disks, i, reactor))
				nvl_put_uint(cores, NULL, reactors->at[reactor]->core.id);
		put_summary(row, run, (struct selection){ .disk = disk, .direction = BOTH });
		put_totals(row, run, disk);
	}
}

static void put_cores(struct json_object *rows, const struct run *run)
{
	const struct nvl_reactors *reactors = &run->disks->host->reactors;

	for (unsigned i = 0; i < reactors->count; i++) {
		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_uint(row, "core", reactors->at[i]->core.id);
		put_summary(row, run, (struct selection){ .reactor = reactors->at[i], .direction = BOTH });
	}
}

static void put_controllers(struct json_object *rows, const struct disks *disks)
{
	for (unsigned i = 0; i < disks->ids.count; i++) {
		if (!disks->controllers[i])
			continue;

		const struct nvl_nvme_ctrlr *ctrlr = disks->controllers[i]->ctrlr;
		struct json_object *row = nvl_put_object(rows, NULL);

		put_transport_id(row, &disks->ids.at[i]);
		nvl_put_uint(row, "io_queues", ctrlr->queue_count);
		nvl_put_uint(row, "io_queue_size", ctrlr->queues[0]->entries);
		nvl_put_uint(row, "resets", nvl_load(ctrlr->resets));
		nvl_put_uint(row, "aborts", nvl_load(ctrlr->aborts));
	}
}

void report_as_json(const struct run *run)
{
	struct json_object *report = json_object_new_object();

	put_summary(report, run, (struct selection){ .direction = BOTH });
	put_real(report, "seconds", run->seconds, 6);
	nvl_put_bool(report, "interrupted", run->interrupted);
	put_totals(report, run, NULL);
	put_summary(nvl_put_object(report, "read"), run, (struct selection){ .direction = READS });
	put_summary(nvl_put_object(report, "write"), run, (struct selection){ .direction = WRITES });
	if (run->options->bulk_size)
		put_summary(nvl_put_object(report, "bulk"), run,
			    (struct selection){ .direction = BOTH, .bulk = true });
	put_namespaces(nvl_put_array(report, "namespaces"), run);
	put_cores(nvl_put_array(report, "cores"), run);
	put_controllers(nvl_put_array(report, "controllers"), run->disks);
	print_json(report);
}
