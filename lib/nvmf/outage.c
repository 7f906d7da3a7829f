#include "nvmf/outage.h"

#include "nvmf/ctrlr.h"
#include "util/clock.h"

static void count(const struct nvl_ns *ns, int members, int unavailable)
{
	struct nvl_subsystem *subsystem = ns->subsystem;
	uint32_t group = ns->opts.anagrpid;

	if (!subsystem->ana_groups)
		return;

	bool was_unavailable = nvl_ana_group_is_unavailable(subsystem, group);

	subsystem->census[group - 1].members += members;
	subsystem->census[group - 1].unavailable += unavailable;
	if (nvl_ana_group_is_unavailable(subsystem, group) == was_unavailable)
		return;
	subsystem->ana_changes++;
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		nvl_ctrlr_update_views(ctrlr);
		nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
	}
}

static bool is_unavailable(const struct nvl_ns *ns)
{
	return ns->is_waiting || nvl_load(ns->bdev->is_unavailable);
}

void nvl_ana_join_group(struct nvl_ns *ns)
{
	ns->is_unavailable = is_unavailable(ns);
	count(ns, 1, ns->is_unavailable);
}

void nvl_ana_leave_group(struct nvl_ns *ns)
{
	count(ns, -1, -ns->is_unavailable);
}

void nvl_ana_recount(struct nvl_ns *ns)
{
	bool was_unavailable = ns->is_unavailable;

	ns->is_unavailable = is_unavailable(ns);
	count(ns, 0, ns->is_unavailable - was_unavailable);
}

static bool is_inaccessible(struct nvl_bdev_user *user)
{
	const struct nvl_ns *ns = nvl_container_of(user, struct nvl_ns, user);
	const struct nvl_subsystem *subsystem = ns->subsystem;

	pthread_mutex_lock(&subsystem->nvmf->lock);

	bool is_unavailable =
		subsystem->ana_groups && nvl_ana_group_is_unavailable(subsystem, ns->opts.anagrpid);

	pthread_mutex_unlock(&subsystem->nvmf->lock);
	return is_unavailable;
}

bool nvl_nvmf_mark_unavailable(struct nvl_bdev *disk, bool is_unavailable)
{
	nvl_bdev_set_availability(disk, is_unavailable ? NVL_BDEV_UNAVAILABLE : NVL_BDEV_BACK);
	return nvl_bdev_visit_users(disk, NVL_USER_NAMESPACE, is_inaccessible);
}

/* A queue leaves its controller only after its orphans are on record. */
static bool has_old_queues(struct nvl_bdev_user *user)
{
	struct nvl_subsystem *subsystem = nvl_container_of(user, struct nvl_ns, user)->subsystem;
	bool some_are_open = false;

	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		some_are_open |= ctrlr->ended && ctrlr->io_queue_count;
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	return some_are_open;
}

static bool disconnect_hosts(struct nvl_bdev_user *user)
{
	nvl_subsystem_disconnect(nvl_container_of(user, struct nvl_ns, user)->subsystem, NULL, 0);
	return true;
}

bool nvl_nvmf_drop_hosts(struct nvl_bdev *disk, uint64_t patience)
{
	nvl_bdev_visit_users(disk, NVL_USER_NAMESPACE, disconnect_hosts);
	return nvl_wait_until(!nvl_bdev_visit_users(disk, NVL_USER_NAMESPACE, has_old_queues), patience);
}
