/* The set is a treap: a search tree by start and rank, and a heap by a hash of the rank. The hash keeps its
 * depth logarithmic for any intervals, which also bounds the recursion. */
#include "util/intervals.h"

/* NOLINTBEGIN(misc-no-recursion) */

struct search {
	uint64_t start, end, limit;
	uint64_t best_rank;
	struct nvl_interval *best;
};

static uint64_t priority(const struct nvl_interval *node)
{
	uint64_t hash = node->rank * UINT64_C(0x9e3779b97f4a7c15);

	hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
	return hash ^ hash >> 32;
}

static bool is_before(const struct nvl_interval *a, const struct nvl_interval *b)
{
	return a->start != b->start ? a->start < b->start : a->rank < b->rank;
}

static void include_child(struct nvl_interval *node, const struct nvl_interval *child)
{
	if (!child)
		return;
	node->last_end = NVL_MAX(node->last_end, child->last_end);
	node->lowest_rank = NVL_MIN(node->lowest_rank, child->lowest_rank);
	node->highest_rank = NVL_MAX(node->highest_rank, child->highest_rank);
}

static struct nvl_interval *summarise(struct nvl_interval *node)
{
	node->last_end = node->end;
	node->lowest_rank = node->highest_rank = node->rank;
	include_child(node, node->left);
	include_child(node, node->right);
	return node;
}

/* Divides a tree into the nodes before `key` and the others. */
static void split(struct nvl_interval *tree, const struct nvl_interval *key, struct nvl_interval **before,
		  struct nvl_interval **after)
{
	if (!tree) {
		*before = *after = NULL;
	} else if (is_before(tree, key)) {
		split(tree->right, key, &tree->right, after);
		*before = summarise(tree);
	} else {
		split(tree->left, key, before, &tree->left);
		*after = summarise(tree);
	}
}

static struct nvl_interval *join(struct nvl_interval *before, struct nvl_interval *after)
{
	if (!before || !after)
		return before ?: after;
	if (priority(before) > priority(after)) {
		before->right = join(before->right, after);
		return summarise(before);
	}
	after->left = join(before, after->left);
	return summarise(after);
}

void nvl_intervals_add(struct nvl_intervals *set, struct nvl_interval *interval)
{
	struct nvl_interval *before, *after;

	split(set->root, interval, &before, &after);
	interval->left = interval->right = NULL;
	set->root = join(join(before, summarise(interval)), after);
}

static struct nvl_interval *without(struct nvl_interval *tree, const struct nvl_interval *interval)
{
	if (!tree)
		return NULL;
	if (tree == interval)
		return join(tree->left, tree->right);
	if (is_before(tree, interval))
		tree->right = without(tree->right, interval);
	else
		tree->left = without(tree->left, interval);
	return summarise(tree);
}

void nvl_intervals_remove(struct nvl_intervals *set, struct nvl_interval *interval)
{
	set->root = without(set->root, interval);
}

static void search_in(struct nvl_interval *tree, struct search *search)
{
	if (!tree || tree->last_end <= search->start || tree->lowest_rank >= search->limit ||
	    tree->highest_rank <= search->best_rank)
		return;

	bool overlaps = NVL_MAX(tree->start, search->start) < NVL_MIN(tree->end, search->end);
	struct nvl_interval *left = tree->left, *right = tree->start < search->end ? tree->right : NULL;

	if (overlaps && tree->rank < search->limit && tree->rank > search->best_rank) {
		search->best = tree;
		search->best_rank = tree->rank;
	}

	/* A good result from the more promising side cuts the other side short. */
	bool left_first = left && right && left->highest_rank > right->highest_rank;

	search_in(left_first ? left : right, search);
	search_in(left_first ? right : left, search);
}

struct nvl_interval *nvl_intervals_find(const struct nvl_intervals *set, uint64_t start, uint64_t end,
					uint64_t limit)
{
	struct search search = { .start = start, .end = end, .limit = limit };

	search_in(set->root, &search);
	return search.best;
}

/* NOLINTEND(misc-no-recursion) */
