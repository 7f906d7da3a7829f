/* Which path a namespace's next command takes. */
#include "nvme/head.h"

#include <limits.h>

static bool is_connected(const struct nvl_nvme_ctrlr *ctrlr)
{
	return nvl_load(ctrlr->state) == NVL_NVME_ENABLED && !nvl_load(ctrlr->link.error);
}

static bool is_accessible(const struct nvl_nvme_ns *own)
{
	return !nvl_load(own->gone) && !(nvl_load(own->bars) & NVL_NVME_UNREACHABLE) &&
	       nvl_load(own->care.ana_state) < NVL_ANA_INACCESSIBLE;
}

/* A path that is back from an outage is unverified until the head has taken over the care for its writes. */
bool nvl_nvme_path_reaches(const struct nvl_nvme_path *path, const struct nvl_nvme_ns *ns)
{
	const struct nvl_nvme_ns *own = nvl_nvme_ns_on(path, ns);

	return own && is_connected(path->ctrlr) && is_accessible(own) &&
	       !(nvl_load(own->bars) & NVL_NVME_UNVERIFIED);
}

/* The optimized paths that work, or else all that work. */
static uint32_t find_best(const struct nvl_nvme_head *head, const struct nvl_nvme_ns *ns)
{
	uint32_t working = 0, optimized = 0;

	nvl_nvme_for_each_path(path, head)
	{
		const struct nvl_nvme_ns *own = nvl_nvme_ns_on(path, ns);

		if (!own || nvl_load(path->phase) != NVL_PATH_IN_USE || !nvl_nvme_path_reaches(path, ns))
			continue;
		working |= NVL_PATH_BIT(path->number);
		if (nvl_load(own->care.ana_state) != NVL_ANA_NON_OPTIMIZED)
			optimized |= NVL_PATH_BIT(path->number);
	}
	return optimized ?: working;
}

static bool has(uint32_t set, unsigned number)
{
	return number && set & NVL_PATH_BIT(number);
}

static unsigned first_of(uint32_t set)
{
	return 1U + (unsigned)__builtin_ctz(set);
}

static unsigned find_active(const struct nvl_nvme_head *head, const struct nvl_nvme_ns *ns, uint32_t best)
{
	unsigned current = nvl_load(ns->steering.current), preferred = nvl_load(ns->steering.preferred);
	unsigned active = first_of(best);

	if (has(best, current) && (nvl_load(head->is_failover) || head->base.opts.disable_auto_failback))
		return current;
	if (has(best, preferred))
		return preferred;
	for (best &= best - 1; best; best &= best - 1)
		if (nvl_load(head->paths[first_of(best)]->rank) < nvl_load(head->paths[active]->rank))
			active = first_of(best);
	return active;
}

static unsigned find_in_turn(uint32_t best, unsigned turn)
{
	for (turn %= (unsigned)__builtin_popcount(best); turn; turn--)
		best &= best - 1;
	return first_of(best);
}

static unsigned find_least_busy(const struct nvl_nvme_head *head, uint32_t best, unsigned queue_index)
{
	unsigned chosen = 0, least = UINT_MAX;

	for (; best; best &= best - 1) {
		unsigned outstanding = head->paths[first_of(best)]->queues[queue_index]->outstanding;

		if (outstanding < least) {
			least = outstanding;
			chosen = first_of(best);
		}
	}
	return chosen;
}

static enum nvl_nvme_selector selector_of(const struct nvl_nvme_head *head, const struct nvl_nvme_ns *ns)
{
	return nvl_load(head->is_failover) ? NVL_SELECT_ACTIVE : nvl_load(ns->steering.selector);
}

struct nvl_nvme_path *nvl_nvme_choose_path(struct nvl_nvme_head *head, struct nvl_nvme_ns *ns,
					   unsigned queue_index, unsigned turn)
{
	enum nvl_nvme_selector selector = selector_of(head, ns);
	uint32_t best = find_best(head, ns);

	if (unlikely(!best))
		return NULL;
	if (selector == NVL_SELECT_IN_TURN)
		return head->paths[find_in_turn(best, turn / NVL_MAX(nvl_load(ns->steering.min_io), 1))];
	if (selector == NVL_SELECT_LEAST_BUSY)
		return head->paths[find_least_busy(head, best, queue_index)];

	unsigned active = find_active(head, ns, best);

	if (unlikely(active != nvl_load(ns->steering.current)))
		nvl_store(ns->steering.current, (uint8_t)active);
	return head->paths[active];
}

static const char *name_ana_state(uint8_t state)
{
	static const char *const names[] = { NULL, "optimized", "non_optimized", "inaccessible",
					     "persistent_loss" };

	return state < NVL_COUNT(names) ? names[state] : "change";
}

bool nvl_nvme_view_path(const struct nvl_nvme_ctrlr *path, const struct nvl_nvme_ns *ns,
			struct nvl_nvme_path_view *view)
{
	const struct nvl_nvme_ns *own = path->path ? nvl_nvme_ns_on(path->path, ns) : ns;

	if (!own)
		return false;
	*view = (struct nvl_nvme_path_view){ .is_connected = is_connected(path),
					     .is_accessible = is_accessible(own),
					     .ana_state = name_ana_state(nvl_load(own->care.ana_state)) };
	if (!path->path) {
		view->is_current = view->is_connected && view->is_accessible;
		return true;
	}

	const struct nvl_nvme_head *head = path->path->head;
	uint32_t best = find_best(head, ns);

	view->is_current =
		has(best, path->path->number) && (selector_of(head, ns) != NVL_SELECT_ACTIVE ||
						  find_active(head, ns, best) == path->path->number);
	return true;
}

bool nvl_nvme_prefer_path(const struct nvl_nvme_ctrlr *path, struct nvl_nvme_ns *ns)
{
	if (!path->path)
		return true;
	if (!nvl_nvme_ns_on(path->path, ns))
		return false;
	nvl_store(ns->steering.preferred, path->path->number);
	nvl_store(ns->steering.current, 0);
	return true;
}

void nvl_nvme_steer(struct nvl_nvme_ns *ns, enum nvl_nvme_selector selector, uint32_t min_io)
{
	nvl_store(ns->steering.min_io, min_io);
	nvl_store(ns->steering.selector, (uint8_t)selector);
}

void nvl_nvme_rank_path(struct nvl_nvme_ctrlr *path, unsigned rank)
{
	nvl_store(path->path->rank, (uint8_t)rank);
}

void nvl_nvme_set_failover(struct nvl_nvme_ctrlr *head, bool is_failover)
{
	nvl_store(nvl_nvme_head_of(head)->is_failover, is_failover);
}

bool nvl_nvme_is_failover(const struct nvl_nvme_ctrlr *head)
{
	return nvl_load(nvl_nvme_head_of(head)->is_failover);
}
