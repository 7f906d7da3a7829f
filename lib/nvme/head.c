/* A head's namespaces and paths, and the work of its monitor. A path's monitor may take the lock of the
 * head's monitor, but not the other way round. */
#include "nvme/head.h"

#include "nvme/availability.h"
#include "nvme/cache.h"
#include "nvme/checks.h"
#include "nvme/own_stalls.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>

#define RETIRE_TIMEOUT (2 * SEC)

static bool is_same(const struct nvl_nvme_ns *a, const struct nvl_nvme_ns *b)
{
	return a->nsid == b->nsid && a->block_shift == b->block_shift && nvl_uuid_equal(&a->uuid, &b->uuid) &&
	       !memcmp(&a->protection, &b->protection, sizeof(a->protection));
}

static size_t index_of(const struct nvl_nvme_head *head, const struct nvl_nvme_ns *ns)
{
	return (size_t)(ns - head->base.id.ns);
}

/* A path cannot be asked to flush any more, so the head reads all unflushed writes back through another. The
 * namespace is barred even if it looks clean, since a queue may not have noted its latest write yet. */
static void take_over_writes(struct nvl_nvme_ns *ns, struct nvl_nvme_ns *own)
{
	if (!nvl_nvme_is_dirty(own))
		return;

	uint64_t epoch = nvl_nvme_begin_flush(own);

	ns->care.doubts++;
	nvl_nvme_bar(ns, NVL_NVME_UNVERIFIED);
	nvl_nvme_note_flushed(own, epoch);
}

void nvl_nvme_pass_loss_on(struct nvl_nvme_ctrlr *path, const struct nvl_nvme_ns *own)
{
	if (own->user)
		nvl_nvme_bar(own->user, NVL_NVME_FLUSH_FAILED);
	nvl_nvme_wake_monitor(&path->path->head->base);
}

static unsigned count_paths_to(const struct nvl_nvme_head *head, const struct nvl_nvme_ns *ns)
{
	unsigned count = 0;

	nvl_nvme_for_each_path(path, head) count += nvl_nvme_ns_on(path, ns) != NULL;
	return count;
}

static void unlink_ns(struct nvl_nvme_path *path, struct nvl_nvme_ns *ns)
{
	struct nvl_nvme_ns *own = nvl_nvme_ns_on(path, ns);

	take_over_writes(ns, own);
	own->user = NULL;
	nvl_store(path->ns[index_of(path->head, ns)], NULL);
	if (!count_paths_to(path->head, ns))
		nvl_store(ns->gone, true);
}

/* Returns the head's entry for a namespace of a path, which may be a new one, or NULL. */
static struct nvl_nvme_ns *find_entry(struct nvl_nvme_head *head, const struct nvl_nvme_ns *own)
{
	struct nvl_nvme_identity *table = &head->base.id;
	struct nvl_nvme_ns *vacant = NULL;

	nvl_nvme_for_each_ns(ns, &head->base) {
		/* Without an identifier, nothing shows that two paths reach the same namespace. */
		if (is_same(ns, own))
			return nvl_uuid_is_null(&ns->uuid) && count_paths_to(head, ns) ? NULL : ns;
		if (!ns->nsid && !vacant)
			vacant = ns;
	}
	if (!vacant && table->ns_count == NVL_NVME_MAX_NAMESPACES)
		return NULL;

	struct nvl_nvme_ns *ns = vacant ?: &table->ns[table->ns_count];

	memcpy(ns, own, offsetof(struct nvl_nvme_ns, user));
	nvl_store(ns->bars, 0);
	head->pathless_since[index_of(head, ns)] = 0;
	table->ns_count += !vacant;
	return ns;
}

static void link_ns(struct nvl_nvme_path *path, struct nvl_nvme_ns *own)
{
	struct nvl_nvme_ns *ns = find_entry(path->head, own);

	if (!ns) {
		nvl_warn_limited("controller %s: namespace %u is not used on this path: %s",
				 path->ctrlr->address, own->nsid,
				 nvl_uuid_is_null(&own->uuid) ? "it has no UUID, NGUID or EUI-64"
							      : "there are too many");
		return;
	}
	if (ns->gone)
		nvl_nvme_doubt_cache(ns);
	own->user = ns;
	nvl_store(path->ns[index_of(path->head, ns)], own);
	nvl_store(ns->gone, false);
}

/* In a path's table, `user` is the head's entry. */
static void link_namespaces(struct nvl_nvme_path *path)
{
	nvl_nvme_for_each_ns(own, path->ctrlr) {
		if (!own->gone || !own->user)
			continue;
		if (path->ctrlr->id.has_cache) /* a write may yet end there, after the link is gone */
			nvl_nvme_note_dirty(own);
		unlink_ns(path, own->user);
	}
	nvl_nvme_for_each_ns(own, path->ctrlr) {
		if (!own->gone && !own->user)
			link_ns(path, own);
		if (own->user)
			path->blocks[index_of(path->head, own->user)] = own->blocks;
	}
	path->head->base.link.namespaces_changed = true;
	nvl_nvme_wake_monitor(&path->head->base);
}

struct search {
	const struct nvl_nvme_path *path;
	const struct nvl_nvme_ns *own;
	bool is_found;
};

static void search_routes(struct nvl_nvme_queue *queue, NVL_UNUSED uint64_t now, void *arg)
{
	struct search *search = arg;

	if (nvl_nvme_routes_over(queue, search->path, search->own))
		nvl_store(search->is_found, true);
}

static bool has_commands(const struct nvl_nvme_path *path, const struct nvl_nvme_ns *own)
{
	struct search search = { path, own };

	nvl_nvme_visit(&path->head->base, search_routes, &search);
	return search.is_found;
}

bool nvl_nvme_follow_path(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_ctrlr *head = &ctrlr->path->head->base;
	bool is_complete = true;

	if (pthread_mutex_trylock(&head->monitor.lock))
		return false;
	link_namespaces(ctrlr->path);
	nvl_nvme_for_each_ns(own, ctrlr) {
		if (!own->gone || !own->nsid)
			continue;
		if (has_commands(ctrlr->path, own))
			is_complete = false;
		else
			nvl_nvme_forget_namespace(own);
	}
	pthread_mutex_unlock(&head->monitor.lock);
	return is_complete;
}

/* Paths hear of a new size one after another. It counts once all that work report it. */
static void follow_size(struct nvl_nvme_head *head, struct nvl_nvme_ns *ns)
{
	uint64_t blocks = 0;
	uint32_t pair_size = UINT32_MAX;
	bool do_agree = true;

	nvl_nvme_for_each_path(path, head)
	{
		if (!nvl_nvme_path_reaches(path, ns))
			continue;
		do_agree &= !blocks || blocks == path->blocks[index_of(head, ns)];
		blocks = path->blocks[index_of(head, ns)];
		pair_size = NVL_MIN(pair_size, nvl_load(nvl_nvme_ns_on(path, ns)->pair_size));
	}
	if (blocks)
		nvl_store(ns->pair_size, pair_size);
	if (!blocks || !do_agree || blocks == ns->blocks)
		return;
	ns->blocks = blocks;
	head->base.link.namespaces_changed = true;
}

/* Returns whether any path works. */
static bool follow_paths(struct nvl_nvme_head *head, struct nvl_nvme_ns *ns)
{
	bool has_path = false;

	nvl_nvme_for_each_path(path, head)
	{
		struct nvl_nvme_ns *own = nvl_nvme_ns_on(path, ns);

		if (nvl_nvme_path_reaches(path, ns))
			has_path = true;
		else if (own)
			take_over_writes(ns, own);
	}
	follow_size(head, ns);
	return has_path;
}

/* The head has the state of its best path, and the sums of their counters. Returns how long I/O waits: as
 * long as the most patient path allows, and not at all for paths that have given up. */
static uint64_t follow_states(struct nvl_nvme_head *head)
{
	enum nvl_nvme_state best = NVL_NVME_FAILED;
	uint64_t patience = 0, resets = head->past_resets, aborts = head->past_aborts;

	nvl_nvme_for_each_path(path, head)
	{
		enum nvl_nvme_state state = nvl_load(path->ctrlr->state);

		best = NVL_MIN(best, state);
		resets += nvl_load(path->ctrlr->resets);
		aborts += nvl_load(path->ctrlr->aborts);
		if (state != NVL_NVME_FAILED)
			patience = NVL_MAX(patience, nvl_nvme_outage_patience(&path->ctrlr->opts));
	}
	nvl_store(head->base.state, best);
	nvl_store(head->base.resets, resets);
	nvl_store(head->base.aborts, aborts);
	return patience;
}

/* Returns how much longer the namespace's I/O may wait. */
static uint64_t limit_wait(struct nvl_nvme_head *head, struct nvl_nvme_ns *ns, uint64_t waited,
			   uint64_t patience)
{
	if (nvl_load(ns->bars) & NVL_NVME_UNREACHABLE || patience == NVL_NVME_NEVER)
		return NVL_NVME_NEVER;
	if (waited < patience)
		return patience - waited;
	nvl_warn_limited("controller %s: no path reaches namespace %u; its I/O fails until one does",
			 head->base.address, ns->nsid);
	nvl_nvme_bar(ns, NVL_NVME_UNREACHABLE);
	nvl_nvme_resume(&head->base);
	return NVL_NVME_NEVER;
}

uint64_t nvl_nvme_examine_head(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_head *head = nvl_nvme_head_of(ctrlr);
	uint64_t patience = follow_states(head), now = nvl_nvme_running_time(ctrlr), left = NVL_NVME_NEVER;

	nvl_nvme_for_each_ns(ns, ctrlr) {
		uint64_t *since = &head->pathless_since[index_of(head, ns)];
		bool has_path = ns->gone ? true : follow_paths(head, ns);

		/* The time without a path does not count against the limit on a pause. */
		if (*since || !has_path)
			ns->care.paused_at = 0;
		*since = has_path ? 0 : *since ?: now;
		if (!has_path)
			left = NVL_MIN(left, limit_wait(head, ns, now - *since, patience));
	}
	if (ctrlr->link.namespaces_changed)
		nvl_nvme_resume(ctrlr);

	uint64_t next_check = nvl_nvme_run_checks(ctrlr), next_limit = nvl_nvme_limit_waiting(ctrlr);

	return NVL_MIN(NVL_MIN(next_check, next_limit),
		       left == NVL_NVME_NEVER ? left : nvl_clock_now() + left);
}

/* Of the connected paths, it takes the first, or one that warns of more. */
static struct nvl_nvme_ctrlr *find_worst_logs(struct nvl_nvme_head *head, struct nvl_nvme_logs *worst)
{
	struct nvl_nvme_ctrlr *source = NULL;
	struct nvl_nvme_logs logs;

	nvl_nvme_for_each_path(path, head)
	{
		if (nvl_load(path->ctrlr->state) != NVL_NVME_ENABLED ||
		    nvl_load(path->phase) != NVL_PATH_IN_USE)
			continue;
		nvl_nvme_get_logs(path->ctrlr, &logs);
		if (source && logs.smart.critical_warning <= worst->smart.critical_warning)
			continue;
		source = path->ctrlr;
		*worst = logs;
	}
	return source;
}

/* Returns whether the path's logs are as new as that. The head and the path wake each other, so a path that
 * has been asked already is left alone. */
static bool relay_wish(const struct nvl_nvme_path *path, uint64_t wanted_as_of)
{
	struct nvl_nvme_health *health = &path->ctrlr->health;

	pthread_mutex_lock(&health->lock);

	bool is_current = health->current_as_of >= wanted_as_of,
	     is_asked = health->wanted_as_of >= wanted_as_of;

	pthread_mutex_unlock(&health->lock);
	if (!is_asked)
		nvl_nvme_refresh_logs(path->ctrlr, wanted_as_of);
	return is_current || nvl_load(path->ctrlr->state) != NVL_NVME_ENABLED;
}

uint64_t nvl_nvme_relay_health(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_head *head = nvl_nvme_head_of(ctrlr);
	struct nvl_nvme_health *health = &ctrlr->health;
	struct nvl_nvme_logs logs;
	bool is_current = true;

	pthread_mutex_lock(&health->lock);

	uint64_t wanted_as_of = health->wanted_as_of;

	pthread_mutex_unlock(&health->lock);
	nvl_nvme_for_each_path(path, head) if (nvl_load(path->phase) == NVL_PATH_IN_USE) is_current &=
		relay_wish(path, wanted_as_of);

	struct nvl_nvme_ctrlr *source = find_worst_logs(head, &logs);
	bool is_news = source && logs.read_at != health->logs.read_at;
	char firmware[NVL_NVME_FIRMWARE_SIZE];

	if (source)
		nvl_nvme_get_firmware(source, firmware);
	pthread_mutex_lock(&health->lock);
	if (source) {
		health->logs = logs;
		NVL_TEXT_COPY(ctrlr->id.firmware, firmware);
	}
	if (is_current)
		health->current_as_of = wanted_as_of;
	pthread_mutex_unlock(&health->lock);
	if (is_news)
		nvl_nvme_announce_health(ctrlr);
	nvl_nvme_pass_queries_on(ctrlr, source);
	return NVL_NVME_NEVER;
}

/* Prefers the queue with the same index, so that reads and writes stay on separate connections. */
struct nvl_nvme_queue *nvl_nvme_queue_beside(const struct nvl_nvme_ctrlr *path,
					     const struct nvl_nvme_queue *near)
{
	for (unsigned i = 0; i < path->queue_count; i++) {
		struct nvl_nvme_queue *queue = path->queues[(near->qid - 1 + i) % path->queue_count];

		if (queue->reactor == near->reactor)
			return queue;
	}
	return NULL;
}

int nvl_nvme_add_path(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ctrlr *added, struct nvl_error *err)
{
	struct nvl_nvme_head *head = nvl_nvme_head_of(ctrlr);
	struct nvl_nvme_path *path = ~head->path_set ? calloc(1, sizeof(*path)) : NULL;

	if (!path)
		return nvl_fail_no_memory(err);
	path->ctrlr = added;
	path->head = head;
	path->number = (uint8_t)(1 + __builtin_ctz(~head->path_set));
	path->rank = UINT8_MAX;
	for (unsigned i = 0; i < ctrlr->queue_count; i++)
		path->queues[i] = nvl_nvme_queue_beside(added, ctrlr->queues[i]);
	for (unsigned i = 0; i < added->queue_count; i++)
		added->queues[i]->is_path = true;
	added->path = path;
	head->paths[path->number] = path;
	nvl_store(head->path_set, head->path_set | NVL_PATH_BIT(path->number));
	link_namespaces(path);
	return 0;
}

void nvl_nvme_use_path(struct nvl_nvme_ctrlr *path)
{
	nvl_store(path->path->phase, NVL_PATH_IN_USE);
}

/* Asks for a Flush if the path needs one. Returns whether there is nothing more to wait for. */
static bool poll_retirement(struct nvl_nvme_path *path)
{
	struct nvl_nvme_ctrlr *head = &path->head->base;

	pthread_mutex_lock(&head->monitor.lock);

	bool is_busy = has_commands(path, NULL), is_dirty = false;

	nvl_nvme_for_each_ns(ns, head)
		is_dirty |= nvl_nvme_path_reaches(path, ns) && nvl_nvme_is_dirty(ns) &&
			    nvl_nvme_is_dirty(nvl_nvme_ns_on(path, ns));
	pthread_mutex_unlock(&head->monitor.lock);
	if (is_dirty && !is_busy) {
		nvl_store(head->wants_flush, true);
		nvl_nvme_wake_monitor(head);
	}
	return !is_busy && !is_dirty;
}

void nvl_nvme_stop_using_path(struct nvl_nvme_ctrlr *path)
{
	pthread_mutex_lock(&path->path->head->base.monitor.lock);
	nvl_store(path->path->phase, NVL_PATH_RETIRING);
	pthread_mutex_unlock(&path->path->head->base.monitor.lock);
}

void nvl_nvme_retire_path(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_stop_using_path(ctrlr);

	bool is_idle = nvl_wait_until(poll_retirement(ctrlr->path), RETIRE_TIMEOUT);

	/* The connections are then reset, which discards the commands that have not left this machine. */
	if (!is_idle)
		nvl_nvme_report_link_error(ctrlr, "it is being detached");
	nvl_nvme_stop_monitor(ctrlr);
	if (is_idle || !ctrlr->is_open)
		return;
	/* Commands may go back only once the transport has let go of their buffers. RDMA can be closed only
	 * after the reactors have begun another turn, which this look makes them do. */
	poll_retirement(ctrlr->path);
	nvl_nvme_close(ctrlr);
	nvl_nvme_set_fence(ctrlr);
}

static void forget_path(struct nvl_nvme_queue *queue, NVL_UNUSED uint64_t now, void *path)
{
	nvl_nvme_forget_path(queue, path);
}

void nvl_nvme_drop_path(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_path *path = ctrlr->path;
	struct nvl_nvme_head *head = path->head;

	nvl_nvme_for_each_ns(ns, &head->base) {
		if (nvl_nvme_ns_on(path, ns))
			unlink_ns(path, ns);
		if (nvl_load(ns->steering.preferred) == path->number)
			nvl_store(ns->steering.preferred, 0);
	}
	head->past_resets += ctrlr->resets;
	head->past_aborts += ctrlr->aborts;
	if (head->first_path == path->number)
		nvl_store(head->first_path, 0);
	nvl_store(head->path_set, head->path_set & ~NVL_PATH_BIT(path->number));
	/* After this visit no queue uses the path, or its entry in `paths`. */
	nvl_nvme_visit(&head->base, forget_path, path);
	head->paths[path->number] = NULL;
	head->base.link.namespaces_changed = true;
	nvl_nvme_wake_monitor(&head->base);
}
