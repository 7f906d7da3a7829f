#include "metrics/snapshot.h"

#include "config/object.h"
#include "util/clock.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define LOCK_PATIENCE (500 * MSEC)

static struct nvl_row *add_row(struct nvl_snapshot *snapshot, enum nvl_row_kind kind, const char *format, ...)
	NVL_PRINTF(3);

static struct nvl_row *add_row(struct nvl_snapshot *snapshot, enum nvl_row_kind kind, const char *format, ...)
{
	char labels[NVL_LABELS_SIZE];
	va_list args;

	va_start(args, format);
	vsnprintf(labels, sizeof(labels), format, args);
	va_end(args);

	size_t size = strlen(labels) + 1;
	struct nvl_row *row = calloc(1, sizeof(*row) + size);

	if (!row) {
		snapshot->incomplete = true;
		return NULL;
	}
	memcpy(row->labels, labels, size);
	nvl_list_append(&snapshot->rows[kind], &row->link);
	return row;
}

/* Names are printable UTF-8, or they would have been refused. `to` holds twice what `text` does. */
static const char *escape(char *to, const char *text)
{
	char *end = to;

	for (; *text; text++) {
		if (*text == '\\' || *text == '"')
			*end++ = '\\';
		*end++ = *text;
	}
	*end = '\0';
	return to;
}

static void copy_class(struct nvl_row *row, unsigned kind, const struct nvl_class_counters *counters)
{
	row->ops[kind] = counters->ops;
	row->bytes[kind] = counters->bytes;
	row->errors[kind] = counters->errors;
	row->time[kind] = counters->time;
	for (unsigned from = 0, to = 0; from < NVL_LATENCY_BUCKETS; from++) {
		to += to < NVL_SCRAPE_BUCKETS - 1 &&
		      nvl_latency_bucket_start(from) >= NVL_SCRAPE_BUCKET_END(to);
		row->buckets[kind][to] += counters->buckets[from];
	}
}

static void add_report(const struct nvl_stats_report *report, void *snapshot)
{
	char subsystem[2 * NVL_NQN_SIZE], name[2 * NVL_BDEV_NAME_SIZE];
	struct nvl_row *row;

	escape(subsystem, report->subsystem);
	escape(name, report->name);
	if (report->nsid)
		row = add_row(snapshot, NVL_ROW_NAMESPACE, "subsystem=\"%s\",nsid=\"%u\",bdev=\"%s\"",
			      subsystem, report->nsid, name);
	else
		row = add_row(snapshot, NVL_ROW_HOST, "subsystem=\"%s\",host=\"%s\"", subsystem, name);
	if (!row)
		return;
	row->controllers = report->controllers;
	row->io_queues = report->io_queues;
	for (unsigned kind = 0; kind < NVL_IO_CLASSES; kind++)
		copy_class(row, kind, &report->counters.of[kind]);
}

static void add_reactor(struct nvl_snapshot *snapshot, const struct nvl_reactor *reactor, uint64_t commands,
			const struct nvl_sock_report *report)
{
	struct nvl_row *row = add_row(snapshot, NVL_ROW_REACTOR, "core=\"%u\"", reactor->core.id);

	if (row) {
		row->busy_time = nvl_load(reactor->busy_time);
		row->commands = commands;
		row->connections = report->connections;
		row->nic_queues = report->queue_count;
	}
	for (unsigned i = 0; i < report->queue_count; i++) {
		row = add_row(snapshot, NVL_ROW_NIC_QUEUE, "core=\"%u\",napi_id=\"%u\"", reactor->core.id,
			      report->queues[i].napi_id);
		if (row)
			row->connections = report->queues[i].connections;
	}
}

static void add_reactors(struct nvl_snapshot *snapshot, struct nvl_target *target, bool started)
{
	struct nvl_sock_report *reports = calloc(target->reactors.count, sizeof(*reports));

	if (!reports) {
		snapshot->incomplete = true;
		return;
	}
	if (started)
		nvl_sock_layer_report(&target->sockets, reports);
	for (unsigned i = 0; i < target->reactors.count; i++)
		add_reactor(snapshot, target->reactors.at[i],
			    started ? nvl_load(target->nvmf->groups[i].completed) : 0, &reports[i]);
	free(reports);
}

static void add_waiting_object(struct nvl_snapshot *snapshot, const struct nvl_object *object)
{
	char name[NVL_ID_SIZE], escaped[2 * NVL_ID_SIZE];
	struct nvl_row *row =
		add_row(snapshot, NVL_ROW_WAITING, "type=\"%s\",name=\"%s\",reason=\"%s\"",
			nvl_families[object->kind->family].name,
			escape(escaped, nvl_id_show(object->name->text, name)), nvl_object_reason(object));

	if (row)
		row->waited = nvl_clock_now() - object->since;
}

/* A change can hold the lock while it waits for a reactor that is stuck. The other figures matter most just
 * then, so these are left out. */
static void add_waiting(struct nvl_snapshot *snapshot, struct nvl_target *target)
{
	if (!nvl_wait_until(!pthread_mutex_trylock(&target->lock), LOCK_PATIENCE))
		return;

	struct nvl_row *total =
		target->config ? add_row(snapshot, NVL_ROW_CONFIG, "version=\"" NVL_VERSION "\"") : NULL;

	if (total) {
		nvl_list_for_each(object, &target->config->pending, struct nvl_object, in_pending) {
			add_waiting_object(snapshot, object);
			total->waiting++;
		}
	}
	pthread_mutex_unlock(&target->lock);
}

struct nvl_snapshot *nvl_snapshot_take(struct nvl_target *target)
{
	struct nvl_snapshot *snapshot = calloc(1, sizeof(*snapshot));
	bool started = nvl_load(target->started);

	if (!snapshot)
		return NULL;
	for (unsigned kind = 0; kind < NVL_ROW_KINDS; kind++)
		nvl_list_init(&snapshot->rows[kind]);

	struct nvl_row *row = add_row(snapshot, NVL_ROW_TARGET, "version=\"" NVL_VERSION "\"");

	if (row)
		row->started = started;
	add_reactors(snapshot, target, started);
	if (started) {
		nvl_stats_walk(target->nvmf, NULL, add_report, snapshot);
		add_waiting(snapshot, target);
	}
	if (!snapshot->incomplete)
		return snapshot;
	nvl_snapshot_free(snapshot);
	return NULL;
}

void nvl_snapshot_free(struct nvl_snapshot *snapshot)
{
	for (unsigned kind = 0; snapshot && kind < NVL_ROW_KINDS; kind++)
		nvl_list_drain(row, &snapshot->rows[kind], struct nvl_row, link)
			free(row);
	free(snapshot);
}
