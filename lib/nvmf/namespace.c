#include "nvmf/ctrlr.h"
#include "nvmf/lost_writes.h"
#include "nvmf/outage.h"
#include "nvmf/passthrough.h"
#include "util/assert.h"
#include "util/clock.h"

#include <stdlib.h>

#define BATCH_SPAN (200 * MSEC)
/* A held command goes on after a signal to its queue pair, and a timer. */
#define TURNS_TO_RETRY 3U

struct nvl_ns *nvl_ns_find_draining(struct nvl_subsystem *subsystem, uint32_t nsid)
{
	nvl_list_for_each(ns, &subsystem->draining, struct nvl_ns, link)
		if (ns->opts.nsid == nsid)
			return ns;
	return NULL;
}

const struct nvl_ns *nvl_subsystem_find_busy(struct nvl_subsystem *subsystem)
{
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++) {
		const struct nvl_ns *ns = nvl_ns_find(subsystem, nsid);

		if (ns && nvl_bdev_in_flight(ns->bdev))
			return ns;
	}
	nvl_list_for_each(ns, &subsystem->draining, struct nvl_ns, link)
		if (nvl_bdev_in_flight(ns->bdev))
			return ns;
	return NULL;
}

/* The caller holds the nvmf lock. */
static void count_waiting(const struct nvl_ns *ns, int change)
{
	struct nvl_subsystem *subsystem = ns->subsystem;

	if (!nvl_bdev_is_absent(ns->bdev))
		return;
	nvl_count(subsystem->waiting_count, change);
	subsystem->waiting_shared_count += ns->is_shared ? change : 0;
}

/* The lock keeps a new controller from missing the namespace. The controllers' views are right before any
 * I/O can find it. */
static void publish(struct nvl_subsystem *subsystem, struct nvl_ns *ns)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_ana_join_group(ns);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		nvl_ctrlr_update_view(ctrlr, ns);
		ctrlr->views[ns->opts.nsid - 1].muted_notices = 0;
	}
	nvl_store(subsystem->namespaces[ns->opts.nsid - 1], ns);
	subsystem->ns_count++;
	count_waiting(ns, 1);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		if (nvl_ctrlr_find_ns(ctrlr, ns->opts.nsid))
			nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
		nvl_ctrlr_show_health(ctrlr, ns);
	}
	subsystem->ana_changes++;
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

/* The held commands were meant for the disk that the waiting namespace describes. They fail if another one
 * has come, or if its blocks have another size. */
static bool is_same_to_hosts(const struct nvl_ns *waiting, const struct nvl_ns *ns)
{
	return !waiting->bdev->blocks ||
	       (nvl_uuid_equal(&waiting->uuid, &ns->uuid) && waiting->block_shift == ns->block_shift);
}

/* For a disk that has come back late after an upgrade. Nobody can see `ns` yet. */
static void take_over_carried(struct nvl_ns *waiting, struct nvl_ns *ns)
{
	struct nvl_usage usage = { 0 };

	if (waiting->carried_reservation) {
		free(ns->reservation);
		ns->reservation = waiting->carried_reservation;
		waiting->carried_reservation = NULL;
	}
	ns->untold = waiting->untold;
	nvl_list_take_all(&ns->untold.list, &waiting->untold.list);
	waiting->untold.by_nqn = (struct nvl_index){ 0 };
	ns->untold_count = waiting->untold_count;
	ns->stats.id = waiting->stats.id;
	for (unsigned i = 0; i < ns->subsystem->nvmf->reactors->count; i++)
		nvl_counters_add(&ns->counters[0].counters, &waiting->counters[i].counters);
	nvl_ns_add_usage(waiting, &usage);
	nvl_ns_credit_usage(ns, &usage);

	struct nvl_last_write writes[NVL_LAST_WRITES];

	nvl_range_get_last_writes(waiting->bdev->ranges, writes);
	nvl_range_add_last_writes(ns->bdev->ranges, writes);
}

/* A write is refused if another controller's write, which came 0.4 s later, has begun first; see
 * bdev/slow_writes.c. So the held ones begin in batches, the oldest first. */
static void admit_held_writes(struct nvl_subsystem *subsystem, struct nvl_ns *ns, uint64_t oldest)
{
	uint64_t end = nvl_clock_now();

	for (uint64_t until = oldest + BATCH_SPAN; oldest && until < end; until += BATCH_SPAN) {
		nvl_store(ns->admits_until, until);
		pthread_mutex_lock(&subsystem->nvmf->lock);
		nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
			nvl_ctrlr_retry_waiting(ctrlr);
		pthread_mutex_unlock(&subsystem->nvmf->lock);
		for (unsigned turn = 0; turn < TURNS_TO_RETRY; turn++)
			nvl_reactors_sync(subsystem->nvmf->reactors);
	}
}

/* A command reads the table first and its view second. So the views go on holding commands until no reactor
 * can have the old entry any more. */
static void replace_waiting(struct nvl_subsystem *subsystem, struct nvl_ns *waiting, struct nvl_ns *ns)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
	if (is_same_to_hosts(waiting, ns))
		ns->serial = waiting->serial;
	if (ns->serial == waiting->serial && waiting->is_carried)
		take_over_carried(waiting, ns);
	ns->is_waiting = true;
	ns->is_unavailable = waiting->is_unavailable;
	ns->opts.anagrpid = waiting->opts.anagrpid;
	ns->hosts = waiting->hosts;
	nvl_list_take_all(&ns->hosts.list, &waiting->hosts.list);
	nvl_list_remove(&waiting->stats.link);
	nvl_store(subsystem->namespaces[ns->opts.nsid - 1], ns);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	nvl_reactors_sync(subsystem->nvmf->reactors);
	if (nvl_bdev_is_returning(waiting->bdev))
		admit_held_writes(subsystem, ns, nvl_load(waiting->oldest_held));
	pthread_mutex_lock(&subsystem->nvmf->lock);
	count_waiting(waiting, -1);
	nvl_store(ns->admits_until, 0);
	ns->is_waiting = false;
	nvl_ana_recount(ns);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		nvl_ctrlr_update_view(ctrlr, ns);
		nvl_ctrlr_show_health(ctrlr, ns);
	}
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	nvl_ns_free(subsystem, waiting);
}

static void follow_disk(struct nvl_bdev_user *user, enum nvl_bdev_event event)
{
	struct nvl_ns *ns = nvl_container_of(user, struct nvl_ns, user);
	struct nvl_subsystem *subsystem = ns->subsystem;

	pthread_mutex_lock(&subsystem->nvmf->lock);

	bool is_seen = nvl_ns_find(subsystem, ns->opts.nsid) == ns;

	if (event == NVL_BDEV_HEALTH)
		nvl_ns_set_health(ns, &ns->bdev->health);
	else if (is_seen && event == NVL_BDEV_LOST_WRITES)
		nvl_ns_note_lost_writes(ns);
	else if (is_seen && event != NVL_BDEV_RESIZED)
		nvl_ana_recount(ns);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	if (is_seen && event == NVL_BDEV_RESIZED)
		nvl_ns_announce(subsystem, ns->opts.nsid);
}

static void describe(struct nvl_ns *ns, struct nvl_subsystem *subsystem, struct nvl_bdev *bdev,
		     const struct nvl_ns_opts *opts)
{
	*ns = (struct nvl_ns){ .bdev = bdev,
			       .subsystem = subsystem,
			       .user = { NVL_USER_NAMESPACE, false, subsystem->opts.nqn, follow_disk },
			       .opts = *opts,
			       .uuid = nvl_uuid_is_null(&opts->uuid) ? bdev->uuid : opts->uuid,
			       .block_shift = (uint8_t)nvl_log2(bdev->block_size),
			       .read_only = bdev->read_only || opts->read_only,
			       .is_shared = nvl_bdev_is_shared(bdev),
			       .has_other_hosts = nvl_bdev_has_other_hosts(bdev),
			       .is_waiting = nvl_bdev_is_absent(bdev),
			       .writes_if_equal = nvl_bdev_writes_if_equal(bdev) };
	memcpy(ns->nguid, opts->nguid, sizeof(ns->nguid));
	if (!opts->no_nguid && nvl_all_zero(ns->nguid, sizeof(ns->nguid)))
		memcpy(ns->nguid, ns->uuid.bytes, sizeof(ns->nguid));
	nvl_list_init(&ns->hosts.list);
	nvl_list_init(&ns->untold.list);
	nvl_ns_find_drive(ns);
}

int nvl_ns_add(struct nvl_subsystem *subsystem, struct nvl_bdev *bdev, const struct nvl_ns_opts *opts,
	       struct nvl_reservation_store *store, struct nvl_error *err)
{
	struct nvl_ns *waiting = nvl_ns_find(subsystem, opts->nsid);

	nvl_assert(opts->nsid - 1 < subsystem->opts.max_namespaces && (!waiting || waiting->is_waiting));
	if (nvl_bdev_check_unused(bdev, err))
		return -EBUSY;

	struct nvl_ns *ns = nvl_alloc_lines(sizeof(*ns));

	if (ns)
		describe(ns, subsystem, bdev, opts);
	if (!ns || !nvl_stats_add_ns(subsystem, ns)) {
		free(ns);
		return nvl_fail_no_memory(err);
	}
	if (subsystem->ana_groups && !opts->anagrpid)
		ns->opts.anagrpid = nvl_ana_default_group(&subsystem->opts, opts->nsid);
	ns->serial = ++subsystem->nvmf->last_ns_serial;
	ns->store = store;
	if (store) {
		ns->reservation = store->loaded;
		store->loaded = NULL;
	}
	nvl_bdev_total_stats(bdev, &ns->stats_at_start);
	nvl_bdev_attach(bdev, &ns->user, NULL);

	bool is_news = !waiting || !nvl_bdev_is_returning(waiting->bdev) ||
		       !nvl_bdev_profiles_equal(waiting->bdev, bdev);

	if (waiting)
		replace_waiting(subsystem, waiting, ns);
	else
		publish(subsystem, ns);
	if (is_news)
		nvl_ns_announce(subsystem, opts->nsid);
	return 0;
}

void nvl_ns_hide(struct nvl_subsystem *subsystem, struct nvl_ns *ns)
{
	/* Under the lock, so that the health log counts it exactly once. */
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_store(subsystem->namespaces[ns->opts.nsid - 1], NULL);
	subsystem->ns_count--;
	count_waiting(ns, -1);
	nvl_ana_leave_group(ns);
	nvl_ns_add_usage(ns, &subsystem->past_usage);
	nvl_list_remove(&ns->stats.link);
	nvl_list_append(&subsystem->draining, &ns->link);

	bool is_busy = nvl_bdev_in_flight(ns->bdev);

	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (is_busy || ctrlr->views[ns->opts.nsid - 1].bars)
			nvl_ctrlr_retry_waiting(ctrlr);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	nvl_ns_announce(subsystem, ns->opts.nsid);
}

void nvl_ns_free(struct nvl_subsystem *subsystem, struct nvl_ns *ns)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_remove(&ns->link);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	nvl_bdev_detach(&ns->user);
	if (nvl_bdev_is_absent(ns->bdev))
		nvl_bdev_destroy(ns->bdev);
	nvl_stats_free_ns(ns);
	nvl_hosts_free(&ns->hosts);
	nvl_hosts_free(&ns->untold);
	if (ns->store)
		ns->store->close(ns->store);
	free(ns->reservation);
	free(ns->carried_reservation);
	free(ns);
}

void nvl_ns_announce(struct nvl_subsystem *subsystem, uint32_t nsid)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
	subsystem->ana_changes++;
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (!(ctrlr->views[nsid - 1].bars & NVL_BAR_HIDDEN))
			nvl_ctrlr_note_ns_change(ctrlr, nsid);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

void nvl_ns_add_usage(const struct nvl_ns *ns, struct nvl_usage *sum)
{
	const struct nvl_bdev_stats *start = &ns->stats_at_start;
	struct nvl_bdev_stats now;

	nvl_bdev_total_stats(ns->bdev, &now);
	sum->reads += now.op[NVL_BDEV_READ].ops - start->op[NVL_BDEV_READ].ops;
	sum->writes += now.op[NVL_BDEV_WRITE].ops - start->op[NVL_BDEV_WRITE].ops;
	sum->bytes_read += now.op[NVL_BDEV_READ].bytes - start->op[NVL_BDEV_READ].bytes;
	sum->bytes_written += now.op[NVL_BDEV_WRITE].bytes - start->op[NVL_BDEV_WRITE].bytes;
	sum->media_errors += now.media_errors - start->media_errors;
}

/* The differences above come out right even if the starting points wrap around. */
void nvl_ns_credit_usage(struct nvl_ns *ns, const struct nvl_usage *usage)
{
	struct nvl_bdev_stats *start = &ns->stats_at_start;

	start->op[NVL_BDEV_READ].ops -= usage->reads;
	start->op[NVL_BDEV_WRITE].ops -= usage->writes;
	start->op[NVL_BDEV_READ].bytes -= usage->bytes_read;
	start->op[NVL_BDEV_WRITE].bytes -= usage->bytes_written;
	start->media_errors -= usage->media_errors;
}
