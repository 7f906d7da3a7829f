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
	if (nvl_ns_find(subsystem, *nsid))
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

		if (!other)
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
	if (bdev->owner)
		return nvl_fail(err, EBUSY, "bdev '%s' is used by %s; remove it there first", bdev->opts.name,
				bdev->owner);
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

/* The lock keeps a new controller from missing it. Its views are right before any I/O can find it. */
static void publish(struct nvl_subsystem *subsystem, struct nvl_ns *ns)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		nvl_ctrlr_update_view(ctrlr, ns);
		ctrlr->views[ns->opts.nsid - 1].muted_notices = 0;
	}
	nvl_store(subsystem->namespaces[ns->opts.nsid - 1], ns);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (nvl_ctrlr_find_ns(ctrlr, ns->opts.nsid))
			nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
	subsystem->ana_changes++;
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	nvl_ns_announce(subsystem, ns->opts.nsid);
}

int nvl_ns_add(struct nvl_subsystem *subsystem, struct nvl_bdev *bdev, const struct nvl_ns_opts *opts,
	       struct nvl_reservation_store *store, uint32_t *nsid, struct nvl_error *err)
{
	struct nvl_ns draft = { .bdev = bdev,
				.opts = *opts,
				.block_shift = (uint8_t)nvl_log2(bdev->block_size),
				.read_only = bdev->read_only || opts->read_only,
				.is_shared = nvl_bdev_is_shared(bdev),
				.writes_if_equal = nvl_bdev_writes_if_equal(bdev),
				.reservation = store ? store->loaded : NULL,
				.store = store,
				.locks_mutex = PTHREAD_MUTEX_INITIALIZER };

	draft.uuid = nvl_uuid_is_null(&opts->uuid) ? bdev->uuid : opts->uuid;
	memcpy(draft.nguid, opts->nguid, sizeof(draft.nguid));
	if (!opts->no_nguid && nvl_all_zero(draft.nguid, sizeof(draft.nguid)))
		memcpy(draft.nguid, draft.uuid.bytes, sizeof(draft.nguid));

	int rc = check_opts(subsystem, bdev, opts, err);

	if (!rc)
		rc = choose_nsid(subsystem, &draft.opts.nsid, err);
	if (!rc)
		rc = check_unique(subsystem, &draft, err);
	if (rc)
		return rc;

	struct nvl_ns *ns = nvl_alloc_lines(sizeof(*ns));

	if (!ns)
		return nvl_fail_no_memory(err);
	*ns = draft;
	if (subsystem->ana_groups && !opts->anagrpid)
		ns->opts.anagrpid = (ns->opts.nsid - 1) % subsystem->ana_groups + 1;
	nvl_list_init(&ns->hosts.list);
	nvl_list_init(&ns->locks);
	if (!nvl_stats_add_ns(subsystem, ns)) {
		free(ns);
		return nvl_fail_no_memory(err);
	}
	ns->serial = ++subsystem->nvmf->last_ns_serial;
	nvl_bdev_total_stats(bdev, &ns->stats_at_start);
	bdev->owner = subsystem->opts.nqn;
	*nsid = ns->opts.nsid;
	if (store)
		store->loaded = NULL;
	publish(subsystem, ns);
	return 0;
}

void nvl_ns_hide(struct nvl_subsystem *subsystem, struct nvl_ns *ns)
{
	/* Under the lock, so that the health log counts it exactly once. */
	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_store(subsystem->namespaces[ns->opts.nsid - 1], NULL);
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
	ns->bdev->owner = NULL;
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
	nvl_ana_review(subsystem);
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
