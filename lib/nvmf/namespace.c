#include "nvmf/ctrlr.h"
#include "nvmf/outage.h"

#include <stdlib.h>

struct nvl_ns *nvl_ns_find_draining(struct nvl_subsystem *subsystem, uint32_t nsid)
{
	nvl_list_for_each(ns, &subsystem->draining, struct nvl_ns, link)
		if (ns->opts.nsid == nsid)
			return ns;
	return NULL;
}

static int choose_nsid(struct nvl_subsystem *subsystem, uint32_t *nsid, struct nvl_error *err)
{
	const char *nqn = subsystem->opts.nqn;
	uint32_t max = subsystem->opts.max_namespaces;

	if (*nsid > max)
		return nvl_fail(err, EINVAL, "nsid %u is above the max_namespaces of %s, %u", *nsid, nqn,
				max);
	if (nvl_ns_find(subsystem, *nsid) && !nvl_ns_find(subsystem, *nsid)->is_waiting)
		return nvl_fail(err, EEXIST, "nsid %u already exists in %s", *nsid, nqn);
	if (nvl_ns_find_draining(subsystem, *nsid))
		return nvl_fail(err, EBUSY,
				"nsid %u of %s is still draining; repeat nvmf_subsystem_remove_ns", *nsid,
				nqn);
	for (uint32_t free_id = 1; !*nsid && free_id <= max; free_id++)
		if (!nvl_ns_find(subsystem, free_id) && !nvl_ns_find_draining(subsystem, free_id))
			*nsid = free_id;
	if (!*nsid)
		return nvl_fail(err, ENOSPC, "%s already has its max_namespaces, %u; create it with more",
				nqn, max);
	return 0;
}

/* A host takes two namespaces with one identifier for two paths to the same data. */
static int check_unique(struct nvl_subsystem *subsystem, const struct nvl_ns *ns, struct nvl_error *err)
{
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++) {
		const struct nvl_ns *other = nvl_ns_find(subsystem, nsid);
		const char *same = NULL;

		if (!other || nsid == ns->opts.nsid)
			continue;
		if (nvl_uuid_equal(&other->uuid, &ns->uuid))
			same = "uuid";
		else if (!ns->opts.no_nguid && !memcmp(other->nguid, ns->nguid, sizeof(ns->nguid)))
			same = "nguid";
		else if (!nvl_all_zero(ns->opts.eui64, sizeof(ns->opts.eui64)) &&
			 !memcmp(other->opts.eui64, ns->opts.eui64, sizeof(ns->opts.eui64)))
			same = "eui64";
		if (same)
			return nvl_fail(err, EEXIST,
					"namespace %u of %s has the same %s; give this one another", nsid,
					subsystem->opts.nqn, same);
	}
	return 0;
}

static int check_opts(const struct nvl_subsystem *subsystem, struct nvl_bdev *bdev,
		      const struct nvl_ns_opts *opts, struct nvl_error *err)
{
	if (subsystem->is_discovery)
		return nvl_fail(err, EINVAL, "nqn '%s' is the discovery subsystem, which has no namespaces",
				subsystem->opts.nqn);
	if (nvl_bdev_check_unused(bdev, err))
		return -EBUSY;
	if (!nvl_is_power_of_2(bdev->block_size))
		return nvl_fail(err, EINVAL, "bdev '%s' has block_size %u, and NVMe needs a power of 2",
				bdev->opts.name, bdev->block_size);
	if (opts->no_nguid && !nvl_all_zero(opts->nguid, sizeof(opts->nguid)))
		return nvl_fail(err, EINVAL, "no_nguid and nguid exclude each other; leave one out");
	if (*opts->ptpl_file && nvl_bdev_is_shared(bdev))
		return nvl_fail(err, EINVAL,
				"bdev '%s' is shared with other daemons, and so has no reservations; leave "
				"ptpl_file out",
				bdev->opts.name);
	return subsystem->ana_groups ? nvl_ana_check_group(subsystem, opts->anagrpid, err) : 0;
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
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (nvl_ctrlr_find_ns(ctrlr, ns->opts.nsid))
			nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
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

/* A command reads the table first and its view second. So the views go on holding commands until no reactor
 * can have the old entry any more. */
static void replace_waiting(struct nvl_subsystem *subsystem, struct nvl_ns *waiting, struct nvl_ns *ns)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
	if (is_same_to_hosts(waiting, ns))
		ns->serial = waiting->serial;
	ns->is_waiting = ns->is_unavailable = true;
	ns->opts.anagrpid = waiting->opts.anagrpid;
	ns->hosts = waiting->hosts;
	nvl_list_take_all(&ns->hosts.list, &waiting->hosts.list);
	nvl_list_remove(&waiting->stats.link);
	nvl_store(subsystem->namespaces[ns->opts.nsid - 1], ns);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	nvl_reactors_sync(subsystem->nvmf->reactors);
	pthread_mutex_lock(&subsystem->nvmf->lock);
	count_waiting(waiting, -1);
	ns->is_waiting = false;
	nvl_ana_recount(ns);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		nvl_ctrlr_update_view(ctrlr, ns);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	nvl_ns_free(subsystem, waiting);
}

static void follow_disk(struct nvl_bdev_user *user, enum nvl_bdev_event event)
{
	struct nvl_ns *ns = nvl_container_of(user, struct nvl_ns, user);
	struct nvl_subsystem *subsystem = ns->subsystem;

	pthread_mutex_lock(&subsystem->nvmf->lock);

	bool is_seen = nvl_ns_find(subsystem, ns->opts.nsid) == ns;

	if (is_seen && event != NVL_BDEV_RESIZED)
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
			       .is_waiting = nvl_bdev_is_absent(bdev),
			       .writes_if_equal = nvl_bdev_writes_if_equal(bdev) };
	memcpy(ns->nguid, opts->nguid, sizeof(ns->nguid));
	if (!opts->no_nguid && nvl_all_zero(ns->nguid, sizeof(ns->nguid)))
		memcpy(ns->nguid, ns->uuid.bytes, sizeof(ns->nguid));
	nvl_list_init(&ns->hosts.list);
}

int nvl_ns_add(struct nvl_subsystem *subsystem, struct nvl_bdev *bdev, const struct nvl_ns_opts *opts,
	       struct nvl_reservation_store *store, uint32_t *nsid, struct nvl_error *err)
{
	struct nvl_ns *ns = nvl_alloc_lines(sizeof(*ns));

	if (!ns)
		return nvl_fail_no_memory(err);
	describe(ns, subsystem, bdev, opts);

	int rc = check_opts(subsystem, bdev, opts, err);

	if (!rc)
		rc = choose_nsid(subsystem, &ns->opts.nsid, err);
	if (!rc)
		rc = check_unique(subsystem, ns, err);
	if (!rc && !nvl_stats_add_ns(subsystem, ns))
		rc = nvl_fail_no_memory(err);
	if (rc) {
		free(ns);
		return rc;
	}
	if (subsystem->ana_groups && !opts->anagrpid)
		ns->opts.anagrpid = (ns->opts.nsid - 1) % subsystem->ana_groups + 1;
	ns->serial = ++subsystem->nvmf->last_ns_serial;
	ns->store = store;
	if (store) {
		ns->reservation = store->loaded;
		store->loaded = NULL;
	}
	nvl_bdev_total_stats(bdev, &ns->stats_at_start);
	nvl_bdev_attach(bdev, &ns->user, NULL);
	*nsid = ns->opts.nsid;
	if (nvl_ns_find(subsystem, *nsid))
		replace_waiting(subsystem, nvl_ns_find(subsystem, *nsid), ns);
	else
		publish(subsystem, ns);
	nvl_ns_announce(subsystem, *nsid);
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
	if (ns->store)
		ns->store->close(ns->store);
	free(ns->reservation);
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
