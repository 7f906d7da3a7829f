/* Creating, opening, growing and closing a store. */
#include "lvol/control.h"

#include "bdev/blocking.h"
#include "env/memory.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

/* Signatures of partition tables, arrays and file systems lie within this distance of a disk's ends. */
#define SIGNATURES_SIZE ((uint64_t)MIB)
#define CLEARING_PATIENCE SEC

static int open_nothing(NVL_UNUSED struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

static void open_channel(struct nvl_bdev_channel *base)
{
	struct lv_channel *channel = nvl_container_of(base, struct lv_channel, base);

	channel->store = nvl_container_of(base->bdev, struct nvl_lvs, bdev);
	channel->disk = channel->store->base->channel[base->reactor->index];
}

static void refuse_io(struct nvl_bdev_io *io)
{
	nvl_bdev_complete(io, NVL_SC_LBA_OUT_OF_RANGE | NVL_SC_DNR);
}

static const struct nvl_bdev_driver store_driver = {
	.name = "lvstore",
	.product = "Logical Volume Store",
	.size = sizeof(struct nvl_lvs),
	.channel_size = sizeof(struct lv_channel),
	.handover = &nvl_lv_store_handover,
	.open = open_nothing,
	.open_channel = open_channel,
	.close_channel = nvl_lv_free_parts,
	.submit = refuse_io,
};

static void hear(struct nvl_bdev_user *user, enum nvl_bdev_event event)
{
	if (event == NVL_BDEV_LOST_WRITES)
		nvl_lv_note_status(nvl_container_of(user, struct nvl_lvs, listener), NVL_BDEV_WRITES_LOST);
}

/* The name is what other users of the store's disks are told. */
static void name_disk(struct nvl_lvs *store, const char *name)
{
	char escaped[NVL_BDEV_NAME_SIZE / 2];

	nvl_text_escape(escaped, sizeof(escaped), name);
	snprintf(store->bdev.opts.name, sizeof(store->bdev.opts.name), "lvstore '%s'", escaped);
}

static void free_store(struct nvl_lvs *store)
{
	nvl_list_for_each(external, &store->map.externals, struct lv_external, link)
		if (external->bdev)
			nvl_bdev_detach(&external->user);
	if (store->listener.bdev)
		nvl_bdev_detach(&store->listener);
	nvl_lv_free_volumes(store);
	nvl_lv_map_destroy(&store->map);
	nvl_lv_trash_free(&store->reclaim.durable);
	nvl_lv_trash_free(&store->reclaim.batch);
	if (store->log.buffer)
		nvl_dma_free(store->log.buffer, LV_LOG_BUFFER_SIZE);
	free(store->log.batch.bytes);
	free(store->control.records.bytes);
	pthread_mutex_destroy(&store->lock);
	if (store->bdev.transfer)
		nvl_bdev_close(&store->bdev);
	nvl_bdev_free(&store->bdev);
}

static void init_store(struct nvl_lvs *store, struct nvl_bdev *base, const struct nvl_lvs_opts *opts)
{
	store->base = base;
	store->home = base->reactors->at[nvl_text_hash(base->opts.name) % base->reactors->count];
	store->timeout = opts && opts->timeout ? opts->timeout : NVL_LVS_TIMEOUT_DEFAULT;
	store->journal_max = opts ? opts->journal_max : 0;
	store->is_durable = true;
	store->bdev.takes_many_writers = store->bdev.keeps_size = true;
	store->listener = (struct nvl_bdev_user){ NVL_USER_JOB, true, store->bdev.opts.name, hear };
	pthread_mutex_init(&store->lock, NULL);
	nvl_list_init(&store->map.externals);
	nvl_list_init(&store->volumes);
	nvl_list_init(&store->touched);
	nvl_list_init(&store->requests);
	nvl_list_init(&store->ready_ops);
	nvl_list_init(&store->ops_without_space);
	nvl_list_init(&store->ops_in_grace);
	for (unsigned i = 0; i < LV_LOCK_BUCKETS; i++)
		nvl_list_init(&store->locks[i]);
	nvl_lv_log_init(&store->log);
}

/* Returns a store that is the disk's user, and has read nothing yet. */
static int claim(struct nvl_bdev *base, const struct nvl_lvs_opts *opts, struct nvl_lvs **out,
		 struct nvl_error *err)
{
	if (!base->reactors->count)
		return nvl_fail(err, ENODEV, "bdev '%s' is only a stand-in", base->opts.name);
	if (nvl_bdev_is_shared(base))
		return nvl_fail(err, EINVAL,
				"bdev '%s' is shared, and two targets that use one lvstore would destroy it",
				base->opts.name);

	struct nvl_bdev *bdev =
		nvl_bdev_new(&store_driver, &(struct nvl_bdev_opts){ .name = "an lvstore" }, base->reactors);

	if (!bdev)
		return nvl_fail_no_memory(err);

	struct nvl_lvs *store = nvl_container_of(bdev, struct nvl_lvs, bdev);

	init_store(store, base, opts);

	int rc = nvl_bdev_attach(bdev, &store->listener, err) ?: nvl_bdev_add_lower(bdev, base, false, err);

	/* A write of the disk's last user could land on what the store writes. */
	if (!rc && !nvl_wait_until(!nvl_bdev_in_flight(base), store->timeout))
		rc = nvl_fail(err, ETIMEDOUT, "bdev '%s' has not finished its earlier I/O", base->opts.name);
	if (rc)
		free_store(store);
	else
		*out = store;
	return rc;
}

/* A disk fails one flush for writes that it has lost earlier, which do not concern the store. */
static int flush_earlier_writes(struct nvl_lvs *store, struct nvl_error *err)
{
	int rc = nvl_bdev_flush(store->base, store->timeout, err);

	return rc == -EIO ? nvl_bdev_flush(store->base, store->timeout, err) : rc;
}

/* What the disk shows may only be in its cache. The store must not build on anything that could still vanish.
 */
static int read_store(struct nvl_lvs *store, struct nvl_error *err)
{
	struct lv_log *log = &store->log;
	int rc = store->base->read_only ? 0 : flush_earlier_writes(store, err);

	nvl_store(store->has_ghost, false);
	log->mishaps_seen = nvl_load(store->mishaps);
	rc = rc ?: nvl_lv_read_super(store->base, store->timeout, &log->super, &log->good_copy, err);
	if (rc)
		return rc;
	log->buffer = nvl_dma_alloc(LV_LOG_BUFFER_SIZE, store->home->node);
	if (!log->buffer || !nvl_lv_map_init(&store->map, &log->super))
		return nvl_fail_no_memory(err);
	store->uuid = log->super.uuid;
	store->bdev.block_size = log->super.block_size;
	store->max_size = nvl_lv_largest_size(&log->super);
	store->is_read_only = store->base->read_only || log->super.write_features;
	return nvl_lv_replay(store, err);
}

static void start(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	nvl_lv_tidy_restart(store, &(struct lv_job){ 0 });
	nvl_lv_run(store);
}

/* Frees the store if it fails. */
static int load(struct nvl_lvs *store, struct nvl_lvs **out, struct nvl_error *err)
{
	int rc = read_store(store, err) ?: nvl_bdev_open(&store->bdev, err);

	if (rc == -EUCLEAN)
		nvl_error_prefix(err, "the lvstore on bdev '%s' is damaged, and is left as it is: ",
				 store->base->opts.name);
	if (rc) {
		free_store(store);
		return rc;
	}
	name_disk(store, store->described.name);
	if (store->log.super.write_features)
		nvl_warn("%s has features of a newer nvlane, so it is only read", store->bdev.opts.name);
	nvl_lv_call(store, start, NULL);
	*out = store;
	return 0;
}

int nvl_lvs_open(struct nvl_bdev *base, const struct nvl_lvs_opts *opts, struct nvl_lvs **out,
		 struct nvl_error *err)
{
	struct nvl_lvs *store = NULL;

	return claim(base, opts, &store, err) ?: load(store, out, err);
}

static uint64_t size_of(const struct nvl_bdev *base)
{
	return nvl_load(base->blocks) * base->block_size;
}

/* Large disks get their clusters aligned to the stripes and objects that may lie below. */
static uint64_t data_offset_for(uint64_t disk_size)
{
	if (disk_size >= (uint64_t)4096 * MIB)
		return (uint64_t)4 * MIB;
	return disk_size >= (uint64_t)32 * MIB ? MIB : LV_HEAD_SIZE;
}

static int choose_units(const struct nvl_bdev *base, const struct nvl_lvs_opts *opts, struct lv_super *super,
			struct nvl_error *err)
{
	/* A write to a smaller page could be torn together with its neighbours. */
	uint32_t page_min = (uint32_t)NVL_MIN(nvl_lowest_bit(base->physical_block_size), LV_PAGE_MAX);

	super->block_size = base->block_size;
	super->page_size = NVL_MAX(opts->page_size ?: LV_PAGE_MIN, page_min);
	super->cluster_size = opts->cluster_size ?: NVL_LVS_CLUSTER_DEFAULT;
	if (!nvl_is_power_of_2(base->block_size) || base->block_size > LV_PAGE_MAX)
		return nvl_fail(err, EINVAL,
				"bdev '%s' has blocks of %u bytes; an lvstore needs a power of 2, up to %u",
				base->opts.name, base->block_size, LV_PAGE_MAX);
	super->page_size = NVL_MAX(super->page_size, base->block_size);
	if (opts->page_size && (!nvl_is_power_of_2(opts->page_size) || opts->page_size < LV_PAGE_MIN ||
				opts->page_size > LV_PAGE_MAX))
		return nvl_fail(err, EINVAL, "the page size is a power of 2 from %u to %u, not %u",
				LV_PAGE_MIN, LV_PAGE_MAX, opts->page_size);
	if (super->cluster_size % super->page_size || super->cluster_size > NVL_LVS_CLUSTER_MAX)
		return nvl_fail(err, EINVAL, "the cluster size is a multiple of %u, up to %u, not %u",
				super->page_size, NVL_LVS_CLUSTER_MAX, super->cluster_size);
	return 0;
}

static int design(const struct nvl_bdev *base, const struct nvl_lvs_opts *opts, struct lv_super *super,
		  struct nvl_error *err)
{
	*super = (struct lv_super){ .version = LV_VERSION,
				    .uuid = opts->uuid,
				    .generation = 1,
				    .data_offset = data_offset_for(size_of(base)),
				    .log_id = nvl_lv_new_log_id() };

	int rc = nvl_lv_check_name(opts->name, err) ?: choose_units(base, opts, super, err);

	if (rc)
		return rc;
	if (base->read_only)
		return nvl_fail(err, EROFS, "bdev '%s' is read-only", base->opts.name);

	uint64_t fitting = nvl_lv_plan(super, size_of(base));

	if (!fitting)
		return nvl_fail(
			err, ENOSPC,
			"bdev '%s' is too small for an lvstore's metadata and one cluster of %u bytes",
			base->opts.name, super->cluster_size);
	if (fitting > NVL_LVS_CLUSTERS_MAX)
		return nvl_fail(err, EINVAL,
				"bdev '%s' would have more than %u clusters of %u bytes; choose larger ones",
				base->opts.name, NVL_LVS_CLUSTERS_MAX, super->cluster_size);
	if (nvl_uuid_is_null(&super->uuid))
		nvl_uuid_random(&super->uuid);
	super->checkpoint_size = super->log_size = super->page_size;
	nvl_lv_stamp(&super->stamp, LV_SUPER_MAGIC, sizeof(*super));
	return 0;
}

static int write_page(const struct nvl_lvs *store, uint64_t offset, uint32_t page_size, const void *bytes,
		      size_t len, struct nvl_error *err)
{
	uint8_t *page = calloc(1, page_size);

	if (!page)
		return nvl_fail_no_memory(err);

	int rc =
		nvl_bdev_write(store->base, offset, memcpy(page, bytes, len), page_size, store->timeout, err);

	free(page);
	return rc;
}

/* A loss during these writes may have been reported to another flush. */
static int flush_own_writes(struct nvl_lvs *store, uint64_t mishaps, struct nvl_error *err)
{
	int rc = nvl_bdev_flush(store->base, store->timeout, err);

	if (!rc && nvl_load(store->mishaps) != mishaps)
		return nvl_fail(err, EIO, "bdev '%s' has lost writes", store->base->opts.name);
	return rc;
}

/* The label goes first, so that a crash leaves either the whole store or none. */
static int erase_head(struct nvl_lvs *store, uint64_t len, uint64_t mishaps, struct nvl_error *err)
{
	return nvl_bdev_clear(store->base, NVL_BDEV_ZERO, 0, LV_PAGE_MAX, store->timeout, err)
		       ?: flush_own_writes(store, mishaps, err)
		       ?: nvl_bdev_clear(store->base, NVL_BDEV_ZERO, LV_PAGE_MAX, len - LV_PAGE_MAX, store->timeout, err);
}

static int write_empty_store(struct nvl_lvs *store, const struct lv_super *super,
			     const struct nvl_lvs_opts *opts, struct nvl_error *err)
{
	uint64_t mishaps = nvl_load(store->mishaps), size = size_of(store->base);
	uint64_t tail = NVL_MIN(size - super->data_offset, SIGNATURES_SIZE);
	struct lv_label label = { .uuid = super->uuid };
	struct {
		struct lv_commit header;
		struct lv_store_record record;
	} commit = { .record = { LV_HEAD(LV_STORE, commit.record, 0), opts->clear_method } };
	uint32_t page = super->page_size;

	if (opts->clear_method > NVL_LVOL_CLEAR_ZEROES)
		commit.record.clear_method = NVL_LVOL_CLEAR_UNMAP;
	nvl_lv_set_name(commit.record.name, opts->name);
	nvl_lv_finish_commit(&commit, sizeof(commit), super->log_id, 0);
	nvl_lv_stamp(&label.stamp, LV_LABEL_MAGIC, sizeof(label));

	int rc = erase_head(store, super->data_offset, mishaps, err);

	rc = rc ?: nvl_bdev_clear(store->base, NVL_BDEV_ZERO, size - tail, tail, store->timeout, err);
	rc = rc ?: write_page(store, nvl_lv_log_offset(super), page, &commit, sizeof(commit), err);
	for (unsigned copy = 0; copy < 2; copy++)
		rc = rc ?: write_page(store, LV_SUPER_OFFSET(copy), page, super, sizeof(*super), err);
	rc = rc ?: flush_own_writes(store, mishaps, err);
	rc = rc ?: write_page(store, 0, page, &label, sizeof(label), err);
	return rc ?: flush_own_writes(store, mishaps, err);
}

int nvl_lvs_create(struct nvl_bdev *base, const struct nvl_lvs_opts *opts, struct nvl_lvs **out,
		   struct nvl_error *err)
{
	struct nvl_lvs *store = NULL;
	struct lv_super super;
	int rc = design(base, opts, &super, err) ?: claim(base, opts, &store, err);

	if (rc)
		return rc;
	rc = flush_earlier_writes(store, err) ?: write_empty_store(store, &super, opts, err);
	if (!rc)
		return load(store, out, err);
	free_store(store);
	return rc;
}

static bool has_external_reads(const struct nvl_lvs *store)
{
	nvl_list_for_each(external, &store->map.externals, struct lv_external, link)
		if (nvl_load(external->reads))
			return true;
	return false;
}

/* A held store starts nothing, so what is under way comes to an end. */
static void stop_if_idle(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	const struct lv_reclaim *reclaim = &store->reclaim;

	nvl_timer_cancel(&store->home->timers, &store->log.timer);
	nvl_timer_cancel(&store->home->timers, &store->tidy.timer);
	store->is_stopped = !store->is_kicked && !store->log.is_busy && !reclaim->is_clearing &&
			    reclaim->graces_begun == reclaim->graces_ended && !has_external_reads(store);
}

static bool try_to_stop(struct nvl_lvs *store)
{
	nvl_lv_call(store, stop_if_idle, NULL);
	return store->is_stopped;
}

static void resume(struct nvl_lvs *store, NVL_UNUSED void *arg)
{
	store->log.is_seal_due = true;
}

/* Flushes and seals the store, and ends all its activity. After any result but EBUSY it can be freed. */
static int stop(struct nvl_lvs *store, struct nvl_error *err)
{
	nvl_list_for_each(volume, &store->volumes, struct nvl_lvol, link)
		if (volume->info.bdev || volume->copies)
			return nvl_fail(err, EBUSY, "volume '%s' of %s is in use", volume->info.name,
					store->bdev.opts.name);
	nvl_wait_until(!nvl_load(store->map.pending_count), CLEARING_PATIENCE);

	bool is_held = !nvl_lv_hold(store, false, NULL);
	uint64_t losses = nvl_load(store->losses);
	int rc = is_held && !store->is_read_only ? nvl_lv_commit(store, err) : 0;

	if (!rc && nvl_load(store->losses) != losses)
		rc = nvl_fail(err, EIO, "bdev '%s' has lost writes", store->base->opts.name);
	if (is_held && nvl_wait_until(try_to_stop(store), rc == -ETIMEDOUT ? 0 : store->timeout))
		return rc;
	if (is_held) {
		nvl_lv_call(store, resume, NULL);
		nvl_lv_end(store, 0);
	}
	return nvl_fail(err, EBUSY, "%s cannot be closed yet: a disk has not returned its I/O",
			store->bdev.opts.name);
}

int nvl_lvs_close(struct nvl_lvs *store, struct nvl_error *err)
{
	int rc = stop(store, err);

	if (rc != -EBUSY)
		free_store(store);
	return rc;
}

/* Clears, 64 clusters at a time, wherever some are in use, in the most thorough way that a volume asks for.
 * As ever, nothing depends on that. */
static void clear_clusters(struct nvl_lvs *store)
{
	const struct lv_map *map = &store->map;
	uint32_t method = map->record.clear_method;
	int rc = 0;

	for (const struct lv_layer *layer = NULL; (layer = nvl_lv_next_layer(map, layer, NULL));)
		method = NVL_MAX(method, layer->record.clear_method);
	for (uint32_t first = 0; !rc && method != NVL_LVOL_CLEAR_NONE && first < map->cluster_count;
	     first += 64)
		if (map->taken[first / 64])
			rc = nvl_bdev_clear(store->base,
					    method == NVL_LVOL_CLEAR_UNMAP ? NVL_BDEV_UNMAP : NVL_BDEV_ZERO,
					    nvl_lv_cluster_offset(map, first),
					    nvl_lv_bytes(map, NVL_MIN(map->cluster_count - first, 64)),
					    store->timeout, NULL);
}

int nvl_lvs_destroy(struct nvl_lvs *store, struct nvl_error *err)
{
	if (store->is_read_only) {
		int rc = nvl_fail(err, EROFS, "%s is read-only, so it is only closed", store->bdev.opts.name);

		return nvl_lvs_close(store, err) ?: rc;
	}
	if (stop(store, err) == -EBUSY)
		return -EBUSY;

	uint64_t mishaps = nvl_load(store->mishaps);
	int rc = erase_head(store, LV_HEAD_SIZE, mishaps, err) ?: flush_own_writes(store, mishaps, err);

	if (!rc)
		clear_clusters(store);
	free_store(store);
	return rc;
}

int nvl_lvs_rename(struct nvl_lvs *store, const char *name, struct nvl_error *err)
{
	struct lv_store_record record = store->described;
	int rc = nvl_lv_check_name(name, err) ?: nvl_lv_begin(store, false, err);

	if (rc)
		return rc;
	nvl_lv_set_name(record.name, name);
	nvl_lv_add(store, &record.head);
	rc = nvl_lv_commit(store, err);
	if (!rc)
		name_disk(store, record.name);
	return nvl_lv_end(store, rc);
}

int nvl_lvs_grow(struct nvl_lvs *store, struct nvl_error *err)
{
	struct lv_super *geometry = &store->control.geometry;
	int rc = nvl_lv_begin(store, false, err);

	if (rc)
		return rc;
	*geometry = store->log.super;
	nvl_lv_plan(geometry, size_of(store->base));
	if (!nvl_lv_map_reserve(&store->map, geometry))
		rc = nvl_fail_no_memory(err);
	/* The first checkpoint may only move the log out of the way. */
	for (unsigned i = 0; !rc && i < 2 && geometry->cluster_count > store->map.cluster_count; i++)
		rc = nvl_lv_commit(store, err);
	return nvl_lv_end(store, rc);
}

int nvl_lvs_settle(struct nvl_lvs *store, uint64_t timeout, struct nvl_error *err)
{
	if (nvl_wait_until(nvl_load(store->tidy.doing) == LV_NO_JOB && !nvl_load(store->map.pending_count),
			   timeout))
		return 0;
	return nvl_fail(err, ETIMEDOUT, "%s still copies or frees clusters in the background",
			store->bdev.opts.name);
}
