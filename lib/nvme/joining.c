/* Checking that a new path may join a controller, and putting a head above a controller's first path. */
#include "nvme/head.h"

#include "env/memory.h"
#include "nvme/availability.h"
#include "nvme/cache.h"
#include "util/text.h"

#include <stdlib.h>

static int check_ns(const struct nvl_nvme_ctrlr *path, const struct nvl_nvme_ns *own,
		    const struct nvl_nvme_ns *ns, struct nvl_error *err)
{
	char theirs[NVL_UUID_TEXT_SIZE], ours[NVL_UUID_TEXT_SIZE];

	if (nvl_uuid_is_null(&own->uuid) || nvl_uuid_is_null(&ns->uuid))
		return nvl_fail(
			err, EINVAL,
			"nothing shows that namespace %u of %s is the same on the other paths; give it a "
			"UUID, NGUID or EUI-64",
			ns->nsid, path->address);
	if (!nvl_uuid_equal(&own->uuid, &ns->uuid))
		return nvl_fail(err, EINVAL,
				"namespace %u of %s is another disk: it has the identifier %s, not %s",
				ns->nsid, path->address, nvl_uuid_format(&own->uuid, theirs),
				nvl_uuid_format(&ns->uuid, ours));
	if (own->block_shift != ns->block_shift || own->blocks != ns->blocks)
		return nvl_fail(err, EINVAL,
				"namespace %u of %s has %" PRIu64 " blocks of %u bytes, not %" PRIu64
				" of %u",
				ns->nsid, path->address, own->blocks, 1U << own->block_shift, ns->blocks,
				1U << ns->block_shift);
	if (memcmp(&own->protection, &ns->protection, sizeof(ns->protection)) != 0)
		return nvl_fail(err, EINVAL,
				"namespace %u of %s has other protection information than on the other paths",
				ns->nsid, path->address);
	if (own->atomic_write_size < ns->atomic_write_size || own->pair_size < ns->pair_size ||
	    own->unmapped_reads_zero < ns->unmapped_reads_zero || own->read_only > ns->read_only)
		return nvl_fail(
			err, EINVAL,
			"namespace %u of %s promises less than on the other paths: atomic writes, fused "
			"commands, zeros after a deallocation, or writing at all; attach this path first",
			ns->nsid, path->address);
	return 0;
}

static int check_namespaces(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ctrlr *path,
			    struct nvl_error *err)
{
	const struct nvl_nvme_identity *old = &ctrlr->id, *added = &path->id;

	for (const struct nvl_nvme_ns *own = added->ns; own < added->ns + added->ns_count; own++) {
		for (const struct nvl_nvme_ns *ns = old->ns; ns < old->ns + old->ns_count; ns++) {
			if (ns->gone || ns->nsid != own->nsid)
				continue;
			if (check_ns(path, own, ns, err))
				return -EINVAL;
			if (nvl_nvme_takes_pairs(ctrlr, ns) && !nvl_nvme_takes_pairs(path, own))
				return nvl_fail(err, EINVAL,
						"the queues of %s are too short for fused commands",
						path->address);
		}
	}
	return 0;
}

/* Within one subsystem, no two controllers have the same ID at the same time. */
static int check_cntlid(const struct nvl_nvme_ctrlr *other, const struct nvl_nvme_ctrlr *path,
			struct nvl_error *err)
{
	if (nvl_load(other->state) != NVL_NVME_ENABLED || nvl_load(other->id.cntlid) != path->id.cntlid)
		return 0;
	return nvl_fail(
		err, EINVAL,
		"%s has cntlid %u, as another path has; give the targets separate ranges of IDs, or use "
		"multipath 'failover'",
		path->address, path->id.cntlid);
}

static int check_together(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ctrlr *path,
			  struct nvl_error *err)
{
	if (!path->link.has_siblings)
		return nvl_fail(
			err, EINVAL,
			"%s says that its subsystem has only one controller; use multipath 'failover'",
			path->address);
	if (!nvl_nvme_is_head(ctrlr))
		return check_cntlid(ctrlr, path, err);
	nvl_nvme_for_each_path(
		other, nvl_nvme_head_of(ctrlr)) if (check_cntlid(other->ctrlr, path, err)) return -EINVAL;
	return 0;
}

int nvl_nvme_check_path(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ctrlr *path,
			bool is_failover, struct nvl_error *err)
{
	for (unsigned i = 0; i < ctrlr->queue_count; i++)
		if (!nvl_nvme_queue_beside(path, ctrlr->queues[i]))
			return nvl_fail(
				err, EINVAL,
				"%s has only %u I/O queues, and the other paths use more reactors; attach "
				"this path first",
				path->address, path->queue_count);
	if ((path->id.has_cache && !ctrlr->id.has_cache) || ctrlr->id.oncs & ~path->id.oncs & NVL_ONCS_DSM)
		return nvl_fail(
			err, EINVAL,
			"%s has a write cache or lacks deallocation, unlike the other paths; attach this "
			"path first",
			path->address);
	return check_namespaces(ctrlr, path, err) ?: is_failover ? 0 : check_together(ctrlr, path, err);
}

static bool add_queues(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ctrlr *first)
{
	for (unsigned i = 0; i < first->queue_count; i++) {
		const struct nvl_nvme_queue *model = first->queues[i];
		struct nvl_nvme_queue *queue =
			nvl_nvme_router.alloc_queue(ctrlr, model->qid, model->entries, -1);

		if (!queue)
			return false;
		ctrlr->queues[ctrlr->queue_count++] = queue;
		if (!nvl_nvme_queue_init(queue, -1))
			return false;
	}
	if (!first->zeroes)
		return true;
	ctrlr->zeroes = nvl_dma_alloc((size_t)NVL_NVME_MAX_TRANSFER, -1);
	if (ctrlr->zeroes)
		memset(ctrlr->zeroes, 0, (size_t)NVL_NVME_MAX_TRANSFER);
	return ctrlr->zeroes;
}

struct nvl_nvme_ctrlr *nvl_nvme_new_head(struct nvl_nvme_ctrlr *first)
{
	struct nvl_nvme_head *head = nvl_alloc_lines(sizeof(*head));

	if (!head)
		return NULL;

	struct nvl_nvme_ctrlr *ctrlr = &head->base;

	ctrlr->transport = &nvl_nvme_router;
	ctrlr->opts = first->opts;
	ctrlr->opts.bdev_retry_count = 0;
	head->retry_count = first->opts.bdev_retry_count;
	NVL_TEXT_COPY(ctrlr->address, first->subnqn);
	NVL_TEXT_COPY(ctrlr->subnqn, first->subnqn);
	ctrlr->node = first->node;
	ctrlr->version = first->version;
	ctrlr->fails_io_at = NVL_NVME_NEVER;
	memcpy(&ctrlr->id, &first->id, offsetof(struct nvl_nvme_identity, ns_count));
	nvl_nvme_init(ctrlr);
	head->paths[1] = calloc(1, sizeof(*head->paths[1]));
	if (head->paths[1] && add_queues(ctrlr, first))
		return ctrlr;
	nvl_nvme_discard_first_path(ctrlr);
	nvl_nvme_detach(ctrlr);
	return NULL;
}

void nvl_nvme_discard_first_path(struct nvl_nvme_ctrlr *head)
{
	free(nvl_nvme_head_of(head)->paths[1]);
}

static void take_ns(struct nvl_nvme_ns *ns, struct nvl_nvme_ns *own)
{
	*ns = (struct nvl_nvme_ns){ .user = own->user,
				    .steering = own->steering,
				    .care = { .watcher = own->care.watcher,
					      .is_announced_lost = own->care.is_announced_lost } };
	/* The queues may be changing the bars, which are taken later. */
	memcpy(ns, own, offsetof(struct nvl_nvme_ns, bars));
	memcpy(&ns->bars + 1, &own->bars + 1,
	       offsetof(struct nvl_nvme_ns, user) - offsetof(struct nvl_nvme_ns, bars) - 1);
	own->user = own->nsid ? ns : NULL;
	own->care.watcher = NULL;
}

void nvl_nvme_take_namespaces(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ctrlr *first)
{
	struct nvl_nvme_head *head = nvl_nvme_head_of(ctrlr);
	struct nvl_nvme_path *path = head->paths[1];

	path->ctrlr = first;
	path->head = head;
	path->number = head->first_path = 1;
	path->phase = NVL_PATH_IN_USE;
	memcpy(path->queues, first->queues, sizeof(path->queues));
	for (unsigned i = 0; i < first->id.ns_count; i++) {
		take_ns(&ctrlr->id.ns[i], &first->id.ns[i]);
		path->ns[i] = first->id.ns[i].nsid ? &first->id.ns[i] : NULL;
		path->blocks[i] = first->id.ns[i].blocks;
	}
	ctrlr->id.ns_count = first->id.ns_count;
	nvl_nvme_get_logs(first, &ctrlr->health.logs);
	head->first_fence = first->has_failed_io ? first->link.fence : 0;
	first->path = path;
	nvl_store(head->path_set, NVL_PATH_BIT(path->number));
}

/* The journals have moved to the head, so their epochs and all doubts about them follow. A check that the
 * first path has under way is made void. */
static void take_cache(struct nvl_nvme_ns *ns, struct nvl_nvme_ns *own)
{
	struct nvl_nvme_cache *cache = &own->cache;

	ns->cache = (struct nvl_nvme_cache){ .written = nvl_load(cache->written),
					     .flushed = nvl_load(cache->flushed),
					     .unrecorded = nvl_load(cache->unrecorded),
					     .losses = nvl_load(cache->losses),
					     .losses_reported = nvl_load(cache->losses_reported) };
	ns->cache.flushes_begun = nvl_load(cache->flushes_begun); /* last, so that no epoch is ahead of it */
	nvl_store(cache->unrecorded, 0);
	nvl_nvme_take_unreported_loss(own);
	nvl_nvme_bar(ns, nvl_load(own->bars) & ~NVL_NVME_CHANGING);
	nvl_nvme_lift(own, NVL_NVME_UNVERIFIED | NVL_NVME_FLUSH_FAILED);
	own->care.doubts++;
	own->care.wants_flush = false;
}

static void start_queue(struct nvl_nvme_queue *queue, uint64_t now, NVL_UNUSED void *arg)
{
	queue->state = NVL_NVME_ENABLED;
	nvl_nvme_queue_resume(queue, now, NULL);
}

void nvl_nvme_finish_head(struct nvl_nvme_ctrlr *head, struct nvl_nvme_ctrlr *first)
{
	for (unsigned i = 0; i < first->id.ns_count; i++) {
		take_cache(&head->id.ns[i], &first->id.ns[i]);
		if (first->is_lost)
			nvl_nvme_bar(&head->id.ns[i], NVL_NVME_UNREACHABLE);
	}
	nvl_store(first->wants_flush, false);
	if (first->state != NVL_NVME_ENABLED)
		nvl_nvme_return_io(first);
	nvl_nvme_visit(head, start_queue, NULL);
	first->link.namespaces_changed = true;
	nvl_nvme_wake_monitor(first);
	nvl_nvme_wake_monitor(head);
}
