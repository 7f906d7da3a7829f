/* Frees the memory and the clusters that the map has retired, once no reactor and no I/O can still use them.
 *
 * Each reactor counts its I/Os to the store's disk in the current one of two phases. A grace period is a
 * message that visits the reactors in turn. On each it switches the phase, and stays until the old phase has
 * no I/O. */
#include "lvol/store.h"

#include <stdlib.h>

#define ITEMS_PER_TURN 4096U
#define CLEAR_BYTES_MAX ((uint64_t)64 * MIB)

static struct nvl_lvs *store_of_visit(struct nvl_msg *msg)
{
	return nvl_container_of(msg, struct nvl_lvs, reclaim.visit);
}

static void visit(struct nvl_msg *msg)
{
	struct nvl_lvs *store = store_of_visit(msg);
	struct lv_channel *channel = nvl_lv_channel(store, store->bdev.reactors->at[store->reclaim.visited]);

	channel->phase = !channel->phase;
	if (channel->active[!channel->phase])
		channel->ends_grace = true;
	else
		nvl_lv_grace_move_on(channel);
}

static void begin_grace(struct nvl_lvs *store)
{
	store->reclaim.graces_begun++;
	store->reclaim.visited = 0;
	nvl_post(store->bdev.reactors->at[0], &store->reclaim.visit, visit);
}

static void end_grace(struct nvl_msg *msg)
{
	struct nvl_lvs *store = store_of_visit(msg);

	if (++store->reclaim.graces_ended < store->reclaim.grace_wanted)
		begin_grace(store);
	nvl_lv_kick(store);
}

void nvl_lv_grace_move_on(struct lv_channel *channel)
{
	struct nvl_lvs *store = channel->store;
	struct lv_reclaim *reclaim = &store->reclaim;

	channel->ends_grace = false;
	if (++reclaim->visited < store->bdev.reactors->count)
		nvl_post(store->bdev.reactors->at[reclaim->visited], &reclaim->visit, visit);
	else
		nvl_post(store->home, &reclaim->visit, end_grace);
}

uint64_t nvl_lv_take_ticket(struct nvl_lvs *store)
{
	struct lv_reclaim *reclaim = &store->reclaim;

	reclaim->grace_wanted = reclaim->graces_begun + 1;
	if (reclaim->graces_begun == reclaim->graces_ended)
		begin_grace(store);
	return reclaim->grace_wanted;
}

static void free_cleared(struct nvl_lvs *store)
{
	struct lv_reclaim *reclaim = &store->reclaim;

	if (!reclaim->cleared_count)
		return;
	nvl_lv_free_clusters(&store->map, reclaim->first_cleared, reclaim->cleared_count);
	reclaim->cleared_count = 0;
	nvl_list_drain(op, &store->ops_without_space, struct lv_op, link)
		nvl_lv_op_defer(op, op->resume);
}

/* Nothing depends on clearing, so a failure does not keep the clusters from being used. */
static void clearing_done(struct nvl_bdev_io *io)
{
	struct nvl_lvs *store = nvl_container_of(io, struct nvl_lvs, reclaim.io);

	nvl_lv_note_status(store, io->status);
	store->reclaim.is_clearing = false;
	nvl_lv_kick(store);
}

/* Takes the next entries whose clusters follow each other, and clears those. Returns how many they are. */
static unsigned clear_run(struct nvl_lvs *store)
{
	struct lv_reclaim *reclaim = &store->reclaim;
	const struct lv_entry *entry = (const struct lv_entry *)reclaim->batch.entries.first;
	uint32_t first = entry->cluster, count = 0;
	uint8_t method = entry->clear_method;

	while (entry && entry->cluster == first + count && entry->clear_method == method &&
	       count < ITEMS_PER_TURN && nvl_lv_bytes(&store->map, count) < CLEAR_BYTES_MAX) {
		free(nvl_lv_chain_pop(&reclaim->batch.entries));
		entry = (const struct lv_entry *)reclaim->batch.entries.first;
		count++;
	}
	reclaim->first_cleared = first;
	reclaim->cleared_count = count;
	if (method == NVL_LVOL_CLEAR_NONE) {
		free_cleared(store);
		return count;
	}
	reclaim->is_clearing = true;
	reclaim->io =
		(struct nvl_bdev_io){ .op = method == NVL_LVOL_CLEAR_UNMAP ? NVL_BDEV_UNMAP : NVL_BDEV_ZERO,
				      .offset = nvl_lv_cluster_offset(&store->map, first),
				      .len = nvl_lv_bytes(&store->map, count),
				      .done = clearing_done };
	nvl_lv_submit_at_home(store, &reclaim->io);
	return count;
}

static bool is_empty(const struct lv_trash *trash)
{
	return !trash->memory.first && !trash->entries.first;
}

void nvl_lv_reclaim_run(struct nvl_lvs *store)
{
	struct lv_reclaim *reclaim = &store->reclaim;
	unsigned items = 0;

	if (reclaim->is_clearing || store->is_broken)
		return;
	free_cleared(store);
	if (is_empty(&reclaim->batch) && !is_empty(&reclaim->durable)) {
		reclaim->batch = reclaim->durable;
		reclaim->durable = (struct lv_trash){ 0 };
		reclaim->ticket = nvl_lv_take_ticket(store);
	}
	if (is_empty(&reclaim->batch) || !nvl_lv_grace_has_ended(store, reclaim->ticket))
		return;
	for (; items < ITEMS_PER_TURN && reclaim->batch.memory.first; items++)
		free(nvl_lv_chain_pop(&reclaim->batch.memory));
	while (items < ITEMS_PER_TURN && reclaim->batch.entries.first && !reclaim->cleared_count)
		items += clear_run(store);
	nvl_lv_kick(store);
}
