#include "nvmf/outage.h"

#include "nvmf/ctrlr.h"
#include "util/clock.h"

void nvl_ana_review(struct nvl_subsystem *subsystem)
{
	uint64_t cut_off[NVL_COUNT(subsystem->cut_off_groups)] = { 0 }, working[NVL_COUNT(cut_off)] = { 0 };

	for (uint32_t nsid = 1; subsystem->ana_groups && nsid <= subsystem->opts.max_namespaces; nsid++) {
		const struct nvl_ns *ns = nvl_ns_find(subsystem, nsid);

		if (!ns)
			continue;

		uint64_t *groups = nvl_bdev_lowest(ns->bdev)->is_cut_off ? cut_off : working;

		groups[(ns->opts.anagrpid - 1) / 64] |= UINT64_C(1) << (ns->opts.anagrpid - 1) % 64;
	}
	for (size_t i = 0; i < NVL_COUNT(cut_off); i++)
		cut_off[i] &= ~working[i];
	if (!memcmp(cut_off, subsystem->cut_off_groups, sizeof(cut_off)))
		return;
	memcpy(subsystem->cut_off_groups, cut_off, sizeof(cut_off));
	subsystem->ana_changes++;
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
		nvl_ctrlr_update_views(ctrlr);
		nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
	}
}

static struct nvl_ns *find_ns_on(struct nvl_subsystem *subsystem, const struct nvl_bdev *disk)
{
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++) {
		struct nvl_ns *ns = nvl_ns_find(subsystem, nsid);

		if (ns && nvl_bdev_lowest(ns->bdev) == disk)
			return ns;
	}
	nvl_list_for_each(ns, &subsystem->draining, struct nvl_ns, link)
		if (nvl_bdev_lowest(ns->bdev) == disk)
			return ns;
	return NULL;
}

static struct nvl_subsystem *find_user(struct nvl_nvmf *nvmf, const struct nvl_bdev *disk)
{
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link)
		if (find_ns_on(subsystem, disk))
			return subsystem;
	return NULL;
}

bool nvl_nvmf_cut_off(struct nvl_nvmf *nvmf, struct nvl_bdev *disk, bool is_cut_off)
{
	pthread_mutex_lock(&nvmf->lock);

	struct nvl_subsystem *subsystem = find_user(nvmf, disk);
	bool reports = subsystem && subsystem->ana_groups;

	disk->is_cut_off = is_cut_off;
	if (reports)
		nvl_ana_review(subsystem);

	bool is_barred =
		reports && nvl_ana_group_is_cut_off(subsystem, find_ns_on(subsystem, disk)->opts.anagrpid);

	pthread_mutex_unlock(&nvmf->lock);
	return is_barred;
}

/* A queue leaves its controller only after its orphans are on record. */
static bool old_queues_have_closed(struct nvl_nvmf *nvmf, const struct nvl_bdev *disk)
{
	bool some_are_open = false;

	pthread_mutex_lock(&nvmf->lock);

	struct nvl_subsystem *subsystem = find_user(nvmf, disk);

	if (subsystem)
		nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
			some_are_open |= ctrlr->ended && ctrlr->io_queue_count;
	pthread_mutex_unlock(&nvmf->lock);
	return !some_are_open;
}

bool nvl_nvmf_drop_hosts(struct nvl_nvmf *nvmf, struct nvl_bdev *disk, uint64_t patience)
{
	pthread_mutex_lock(&nvmf->lock);

	struct nvl_subsystem *subsystem = find_user(nvmf, disk);

	if (subsystem)
		nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
			nvl_ctrlr_disconnect(ctrlr, 0);
	pthread_mutex_unlock(&nvmf->lock);
	return nvl_wait_until(old_queues_have_closed(nvmf, disk), patience);
}
