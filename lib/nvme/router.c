/* The transport of a head: it gives each command to a path, and to another if that one fails.
 *
 * A command that changes blocks is fenced if its path goes away without answering it. The target may still
 * carry it out until it has noticed the outage, and by then it could undo a later write. So until the fence
 * ends, the command neither takes another path nor fails. */
#include "nvme/head.h"

#include "nvme/cache.h"
#include "reactor/reactor.h"
#include "util/log.h"

#include <stdlib.h>

#define NO_COMPARE UINT16_MAX
#define REVIEW_PERIOD (1 * MSEC)
#define FAILURES_MAX 1000

/* The way of one command, or of a fused pair. It has the index of the command's slot, or of the Write's. */
struct route {
	struct nvl_nvme_io io; /* while no path has it, its link is on a list of the queue */
	struct router *router;
	struct nvl_nvme_path *path; /* that has it, or NULL */
	uint64_t fence;		    /* when it ends, or 0 */
	uint32_t flushed;	    /* the set of paths that have answered this Flush */
	uint16_t cid, compare_cid, failures;
	uint8_t last_path;
	uint8_t fenced_path; /* if it comes back, it may have the command again, as a single path would */
	uint8_t outages;
	bool was_unanswered;
};

struct router {
	struct nvl_nvme_queue base;
	struct nvl_list returned; /* from their paths */
	struct nvl_list set_aside;
	uint64_t next_review;
	unsigned turn;
	uint16_t compare_cid; /* of a pair whose Write is submitted next */
	struct route routes[];
};

static struct router *router_of(struct nvl_nvme_queue *queue)
{
	return nvl_container_of(queue, struct router, base);
}

static struct nvl_nvme_head *head_of(const struct route *route)
{
	return nvl_nvme_head_of(route->router->base.ctrlr);
}

static struct nvl_nvme_slot *slot_of(const struct route *route)
{
	return &route->router->base.slots[route->cid];
}

static struct nvl_nvme_queue *queue_on(const struct router *router, const struct nvl_nvme_path *path)
{
	return path->queues[router->base.qid - 1];
}

static bool is_pair(const struct nvl_nvme_slot *slot)
{
	return slot->sqe.flags & NVL_SQE_FUSED;
}

static bool changes_blocks(const struct nvl_nvme_slot *slot)
{
	return slot->sqe.opcode != NVL_OPC_READ && slot->sqe.opcode != NVL_OPC_FLUSH;
}

const uint8_t *nvl_nvme_routed_expected_data(const struct nvl_nvme_io *io)
{
	const struct route *route = nvl_container_of(io, struct route, io);

	return route->router->base.slots[route->compare_cid].data;
}

/* This may run within `submit`, where the head's queue cannot take a completion. A path's queue fails I/O
 * that its controller has not answered only after it has been frozen. */
static void take_back(struct nvl_nvme_io *io)
{
	struct route *route = nvl_container_of(io, struct route, io);
	struct nvl_nvme_path *path = route->path;

	route->was_unanswered = queue_on(route->router, path)->state != NVL_NVME_ENABLED;
	if (unlikely(route->was_unanswered) && changes_blocks(slot_of(route))) {
		route->fence = NVL_MAX(route->fence, nvl_load(path->ctrlr->link.fence));
		/* A command that meets a second outage may be their cause, so it then waits for the others.
		 */
		route->fenced_path = route->outages ? 0 : path->number;
		route->outages = 1;
	}
	route->last_path = path->number;
	route->path = NULL;
	nvl_list_append(&route->router->returned, &io->link);
}

static void describe(struct route *route, struct nvl_nvme_path *path, struct nvl_nvme_ns *own)
{
	const struct nvl_nvme_slot *slot = slot_of(route);
	const struct nvl_dsm_range *range = slot->data;
	struct nvl_nvme_io *io = &route->io;

	*io = (struct nvl_nvme_io){ .ns = own,
				    .done = take_back,
				    .data = slot->data,
				    .opcode = is_pair(slot) ? NVL_OPC_COMPARE : slot->sqe.opcode };
	if (unlikely(io->opcode == NVL_OPC_DSM)) {
		io->lba = range->slba;
		io->blocks = range->nlb;
	} else if (likely(io->opcode != NVL_OPC_FLUSH)) {
		io->lba = slot->sqe.rw.slba;
		io->blocks = slot->sqe.rw.nlb + 1U;
		io->control = slot->sqe.rw.control & (NVL_RW_FUA | NVL_RW_DEALLOCATE);
	}
	route->path = path;
}

static void mark_set_aside(struct route *route, bool is_set_aside)
{
	slot_of(route)->is_set_aside = is_set_aside;
	if (unlikely(route->compare_cid != NO_COMPARE))
		route->router->base.slots[route->compare_cid].is_set_aside = is_set_aside;
}

/* A Flush covers only what its own controller has completed. This finds a path with writes that it has yet to
 * cover. */
static struct nvl_nvme_path *find_unflushed(const struct route *route)
{
	nvl_nvme_for_each_path(path, head_of(route))
	{
		const struct nvl_nvme_ns *own = nvl_nvme_ns_on(path, slot_of(route)->io->ns);

		if (own && nvl_nvme_is_dirty(own) && !(route->flushed & NVL_PATH_BIT(path->number)))
			return path;
	}
	return NULL;
}

static bool is_fenced(const struct route *route)
{
	return route->fence > route->router->base.reactor->now;
}

/* Returns NULL if the command must wait. */
static struct nvl_nvme_path *choose(struct route *route)
{
	struct nvl_nvme_head *head = head_of(route);
	const struct nvl_nvme_slot *slot = slot_of(route);
	struct nvl_nvme_ns *ns = slot->io->ns;
	struct nvl_nvme_path *path =
		unlikely(slot->sqe.opcode == NVL_OPC_FLUSH) ? find_unflushed(route) : NULL;

	/* If that path is lost, the monitor has its writes read back through another. */
	if (path && !nvl_nvme_path_reaches(path, ns)) {
		nvl_nvme_wake_monitor(&head->base);
		return NULL;
	}
	if (path)
		return path;
	if (unlikely(nvl_load(ns->bars) & NVL_NVME_UNVERIFIED) && changes_blocks(slot))
		return NULL;
	if (likely(!is_fenced(route)))
		return nvl_nvme_choose_path(head, ns, route->router->base.qid - 1U, route->router->turn++);
	path = head->paths[route->fenced_path];
	return path && nvl_load(path->phase) == NVL_PATH_IN_USE && nvl_nvme_path_reaches(path, ns) ? path
												   : NULL;
}

/* Returns false if the command must wait. */
static bool send_on_a_path(struct route *route)
{
	struct nvl_nvme_path *path = choose(route);
	const struct nvl_nvme_io *io = slot_of(route)->io;
	struct nvl_nvme_ns *own = path ? nvl_nvme_ns_on(path, io->ns) : NULL;
	struct nvl_nvme_queue *queue = own ? queue_on(route->router, path) : NULL;

	if (unlikely(!queue || queue->state != NVL_NVME_ENABLED))
		return false;
	/* A path that reads unflushed writes back may be showing its cache, and so must be flushed. */
	if (unlikely(io->is_own) && io->opcode == NVL_OPC_READ && path->ctrlr->id.has_cache &&
	    nvl_load(io->ns->bars) & NVL_NVME_UNVERIFIED)
		nvl_nvme_note_dirty(own);
	nvl_list_remove(&route->io.link);
	mark_set_aside(route, false);
	describe(route, path, own);
	nvl_nvme_submit(queue, &route->io, queue->reactor->now);
	return true;
}

static void set_aside(struct route *route)
{
	mark_set_aside(route, true);
	nvl_list_append(&route->router->set_aside, &route->io.link);
}

static struct route *begin_route(struct router *router, uint16_t cid, uint16_t compare_cid)
{
	struct route *route = &router->routes[cid];

	*route = (struct route){ .router = router, .cid = cid, .compare_cid = compare_cid };
	return route;
}

static void submit(struct nvl_nvme_queue *queue, const struct nvl_sqe *sqe, NVL_UNUSED void *data,
		   NVL_UNUSED uint32_t len)
{
	const struct nvl_nvme_head *head = nvl_nvme_head_of(queue->ctrlr);
	struct router *router = router_of(queue);

	if (unlikely(sqe->opcode == NVL_OPC_COMPARE)) {
		router->compare_cid = sqe->cid;
		return;
	}

	struct route *route =
		begin_route(router, sqe->cid, sqe->flags & NVL_SQE_FUSED ? router->compare_cid : NO_COMPARE);

	if (unlikely(head->first_fence > queue->reactor->now) && changes_blocks(slot_of(route))) {
		route->fence = head->first_fence;
		route->fenced_path = nvl_load(head->first_path);
	}
	if (!send_on_a_path(route))
		set_aside(route);
}

static void ring(struct nvl_nvme_queue *queue)
{
	nvl_nvme_for_each_path(
		path, nvl_nvme_head_of(queue->ctrlr)) if (queue_on(router_of(queue), path)->outstanding)
		nvl_nvme_ring(queue_on(router_of(queue), path));
}

/* Writes one or two completions, and returns their number. */
static unsigned answer(struct route *route, uint16_t status, struct nvl_cqe *cqes)
{
	bool has_compare = route->compare_cid != NO_COMPARE;

	nvl_list_remove(&route->io.link);
	/* A path error would make the namespace unavailable, but a pair gets one although other paths work.
	 */
	if (unlikely(status == NVL_SC_PATH_ERROR) && is_pair(slot_of(route)))
		status = NVL_SC_QUEUE_DELETED;
	if (unlikely(has_compare))
		*cqes++ = (struct nvl_cqe){ .cid = route->compare_cid, .status = (uint16_t)(status << 1) };
	if (unlikely(has_compare) && (status & NVL_SC_MASK) == NVL_SC_COMPARE_FAILURE)
		status = NVL_SC_FAILED_FUSED;
	*cqes = (struct nvl_cqe){ .cid = route->cid, .status = (uint16_t)(status << 1) };
	return 1U + has_compare;
}

/* Each path may fail a command once without using up its retries. A pair is never sent twice. */
static bool is_hopeless(const struct route *route)
{
	const struct nvl_nvme_head *head = head_of(route);
	const struct nvl_nvme_io *io = slot_of(route)->io;
	int32_t retries = head->retry_count < 0 ? FAILURES_MAX : NVL_MIN(head->retry_count, FAILURES_MAX);

	if (nvl_load(io->ns->gone) || (!io->is_own && nvl_load(io->ns->bars) & NVL_NVME_UNREACHABLE))
		return true;
	if (is_pair(slot_of(route)))
		return route->failures;
	return route->failures >= retries + __builtin_popcount(nvl_load(head->path_set));
}

/* Returns the number of completions. */
static unsigned handle_returned(struct route *route, struct nvl_cqe *cqes)
{
	const struct nvl_nvme_slot *slot = slot_of(route);
	uint16_t status = route->io.status;

	if (unlikely(status == NVL_SC_PATH_ERROR)) {
		route->failures++;
		if (changes_blocks(slot) && slot->sqe.opcode != NVL_OPC_COMPARE)
			nvl_nvme_note_possible(&route->router->base, slot);
	} else if (likely(slot->sqe.opcode != NVL_OPC_FLUSH) || status) {
		return answer(route, status, cqes);
	} else {
		route->flushed |= route->last_path ? NVL_PATH_BIT(route->last_path) : 0;
		if (!find_unflushed(route))
			return answer(route, status, cqes);
	}
	set_aside(route);
	route->router->next_review = 0;
	return 0;
}

/* A command that is hopeless fails only after its fence, or its host would send it again too early. */
static unsigned review(struct router *router, struct nvl_cqe *cqes, unsigned room)
{
	unsigned count = 0;

	nvl_list_for_each(route, &router->set_aside, struct route, io.link) {
		if (count + 2 > room)
			return count;
		if (!is_hopeless(route))
			send_on_a_path(route);
		else if (!is_fenced(route) || !route->failures)
			count += answer(route, NVL_SC_PATH_ERROR, cqes + count);
	}
	router->next_review = router->base.reactor->now + REVIEW_PERIOD;
	return count;
}

static unsigned reap(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room)
{
	struct router *router = router_of(queue);
	uint64_t now = queue->reactor->now;
	unsigned count = 0;

	nvl_nvme_for_each_path(path, nvl_nvme_head_of(queue->ctrlr)) if (queue_on(router, path)->outstanding)
		nvl_nvme_poll(queue_on(router, path), now);
	while (!nvl_list_empty(&router->returned) && count + 2 <= room)
		count += handle_returned(
			nvl_container_of(nvl_list_pop(&router->returned), struct route, io.link),
			cqes + count);
	if (unlikely(!nvl_list_empty(&router->set_aside)) && now >= router->next_review) {
		count += review(router, cqes + count, room - count);
		ring(queue);
	}
	return count;
}

static struct nvl_nvme_queue *alloc_queue(struct nvl_nvme_ctrlr *ctrlr, uint16_t qid, uint16_t entries,
					  NVL_UNUSED int node)
{
	struct router *router = nvl_alloc_lines(sizeof(*router) + entries * sizeof(router->routes[0]));

	if (!router)
		return NULL;
	router->base = (struct nvl_nvme_queue){
		.ctrlr = ctrlr, .transport = ctrlr->transport, .qid = qid, .entries = entries
	};
	nvl_list_init(&router->returned);
	nvl_list_init(&router->set_aside);
	return &router->base;
}

static void free_queue(struct nvl_nvme_queue *queue)
{
	free(router_of(queue));
}

/* A head is never open, so it needs nothing that concerns registers or connections. */
const struct nvl_nvme_transport nvl_nvme_router = {
	.is_fabric = true,
	.alloc_queue = alloc_queue,
	.free_queue = free_queue,
	.submit = submit,
	.ring = ring,
	.reap = reap,
};

bool nvl_nvme_routes_over(struct nvl_nvme_queue *queue, const struct nvl_nvme_path *path,
			  const struct nvl_nvme_ns *ns)
{
	const struct route *routes = router_of(queue)->routes;

	for (const struct route *route = routes; route < routes + queue->entries; route++)
		if (route->path == path && (!ns || route->io.ns == ns))
			return true;
	return false;
}

void nvl_nvme_forget_path(struct nvl_nvme_queue *queue, const struct nvl_nvme_path *path)
{
	struct router *router = router_of(queue);

	nvl_nvme_queue_fail(queue_on(router, path), queue->reactor->now, NULL);
	for (struct route *route = router->routes; route < router->routes + queue->entries; route++) {
		route->flushed &= ~NVL_PATH_BIT(path->number);
		if (route->fenced_path == path->number)
			route->fenced_path = 0;
		if (route->last_path == path->number)
			route->last_path = 0;
	}
}

/* The first path's namespaces have the same places in the head's table. */
static struct nvl_nvme_ns *counterpart(const struct nvl_nvme_queue *queue,
				       const struct nvl_nvme_queue *of_first, const struct nvl_nvme_io *io)
{
	return &queue->ctrlr->id.ns[io->ns - of_first->ctrlr->id.ns];
}

static void take_waiting(struct nvl_nvme_queue *queue, const struct nvl_nvme_queue *of_first,
			 struct nvl_list *ios)
{
	nvl_list_for_each(io, ios, struct nvl_nvme_io, link) {
		if (io->is_own)
			continue;
		nvl_list_remove(&io->link);
		nvl_list_append(&queue->waiting, &io->link);
		io->ns = counterpart(queue, of_first, io);
	}
}

/* Returns the ID of the other half of a pair, or NO_COMPARE if that has been answered. */
static uint16_t find_other_half(const struct nvl_nvme_queue *queue, const struct nvl_nvme_slot *half)
{
	for (const struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++)
		if (slot != half && slot->io == half->io)
			return slot->sqe.cid;
	return NO_COMPARE;
}

/* Makes an outstanding command look as if the head had given it to the first path. */
static void take_command(struct nvl_nvme_queue *queue, struct nvl_nvme_queue *of_first,
			 struct nvl_nvme_slot *slot)
{
	struct nvl_nvme_path *path = of_first->ctrlr->path;
	struct nvl_nvme_io *io = slot->io;
	uint16_t cid = slot->sqe.cid, other = is_pair(slot) ? find_other_half(queue, slot) : NO_COMPARE;

	if (slot->sqe.opcode == NVL_OPC_COMPARE && other != NO_COMPARE)
		return; /* it goes with its Write */
	if ((uintptr_t)io->ns - (uintptr_t)of_first->ctrlr->id.ns < sizeof(of_first->ctrlr->id.ns))
		io->ns = counterpart(queue, of_first, io);

	struct route *route = begin_route(router_of(queue), cid, other);

	describe(route, path, &of_first->ctrlr->id.ns[io->ns - queue->ctrlr->id.ns]);
	route->io.blocks = 0;
	route->io.commands = 1 + (other != NO_COMPARE);
	of_first->slots[cid].io = &route->io;
	if (other != NO_COMPARE)
		of_first->slots[other].io = &route->io;
}

static void copy_slot(struct nvl_nvme_queue *queue, const struct nvl_nvme_queue *of_first, uint16_t cid)
{
	const struct nvl_nvme_slot *old = &of_first->slots[cid];
	struct nvl_nvme_slot *slot = &queue->slots[cid];

	if (!old->io || old->io->is_own) {
		slot->next_free = queue->first_free;
		queue->first_free = cid;
		return;
	}
	*slot = (struct nvl_nvme_slot){ .io = old->io,
					.data = old->data,
					.len = old->len,
					.epoch = old->epoch,
					.issued_at = old->issued_at,
					.sqe = old->sqe };
	queue->outstanding++;
	queue->ranges[cid] = of_first->ranges[cid];
	if (slot->sqe.opcode == NVL_OPC_DSM)
		slot->data = &queue->ranges[cid];
	else if (slot->data && slot->data == of_first->ctrlr->zeroes)
		slot->data = queue->ctrlr->zeroes;
}

/* The head's queue stays frozen until nvl_nvme_finish_head, so that the other queues can still use the first
 * path's epochs meanwhile. */
void nvl_nvme_take_queue(struct nvl_nvme_queue *queue, struct nvl_nvme_queue *of_first)
{
	queue->state = NVL_NVME_RESETTING;
	queue->journal = of_first->journal;
	of_first->journal = NULL;
	of_first->is_path = true;
	take_waiting(queue, of_first, &of_first->waiting);
	take_waiting(queue, of_first, &of_first->paused);
	queue->first_free = queue->entries;
	for (uint16_t cid = queue->entries; cid--;)
		copy_slot(queue, of_first, cid);
	for (struct nvl_nvme_slot *slot = queue->slots; slot < queue->slots + queue->entries; slot++)
		if (slot->io)
			take_command(queue, of_first, slot);
}
