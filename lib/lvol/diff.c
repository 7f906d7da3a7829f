/* The differences between two snapshots, from their maps alone. The home reactor finds them, a little in each
 * turn, because the background may be changing the map. */
#include "lvol/control.h"

#define COST_PER_CALL 65536U

struct search {
	const struct lv_layer *from, *to;
	uint64_t offset;
	struct nvl_lvol_range *ranges;
	unsigned count, room, cost;
	bool is_full;
};

/* What two layers see at one index. */
struct pair {
	const struct lv_entry *tops[2];
	const struct lv_entry *common; /* where their chains meet, or NULL */
	bool differs_everywhere;
};

/* The external parent that shows where the chain has no piece, or NULL if zeros do. */
static const struct lv_external *background(const struct lv_layer *layer, const struct lv_entry *entry,
					    uint32_t index)
{
	while (entry && entry->below)
		entry = entry->below;
	return layer && !(entry && entry->is_opaque) ? nvl_lv_origin(layer, index) : NULL;
}

static struct pair pair_at(const struct search *search, uint32_t index)
{
	const struct lv_entry *a = search->from ? nvl_lv_top(search->from, index) : NULL;
	const struct lv_entry *b = nvl_lv_top(search->to, index);
	struct pair pair = { .tops = { a, b } };

	while (a && b && a != b) {
		if (a->depth >= b->depth)
			a = a->below;
		else
			b = b->below;
	}
	pair.common = a == b ? a : NULL;
	pair.differs_everywhere = !pair.common && background(search->from, pair.tops[0], index) !=
							  background(search->to, pair.tops[1], index);
	return pair;
}

static uint64_t differing_pieces(const struct lv_map *map, const struct pair *pair, uint32_t word,
				 unsigned *cost)
{
	uint64_t pieces = pair->differs_everywhere ? nvl_lv_full_word(map, word) : 0;

	for (unsigned side = 0; side < 2; side++) {
		for (const struct lv_entry *at = pair->tops[side]; at != pair->common; at = at->below) {
			pieces |= nvl_lv_word(map, at, word);
			++*cost;
		}
	}
	return pieces;
}

/* Stops the search if the range needs a place and there is none. */
static void add_range(struct search *search, uint64_t start, uint64_t end)
{
	struct nvl_lvol_range *next = search->ranges + search->count;

	start = NVL_MAX(start, search->offset);
	search->cost++;
	if (start >= end)
		return;
	if (search->count && next[-1].offset + next[-1].len == start) {
		next[-1].len += end - start;
	} else if (search->count < search->room) {
		*next = (struct nvl_lvol_range){ start, end - start };
		search->count++;
	} else {
		search->offset = start;
		search->is_full = true;
	}
}

static void search_cluster(const struct lv_map *map, struct search *search, uint32_t index)
{
	struct pair pair = pair_at(search, index);
	bool may_differ = pair.tops[0] != pair.tops[1] || pair.differs_everywhere;

	for (uint32_t word = 0; may_differ && word < map->word_count; word++) {
		uint64_t base = nvl_lv_bytes(map, index) + ((uint64_t)64 * word << map->page_shift);

		for (uint64_t pieces = differing_pieces(map, &pair, word, &search->cost); pieces;) {
			/* Adding its lowest bit clears the first run of ones, and sets the bit after that. */
			uint64_t carried = pieces + nvl_lowest_bit(pieces);
			uint64_t first = (uint64_t)__builtin_ctzll(pieces);
			uint64_t end = carried ? (uint64_t)__builtin_ctzll(carried) : 64;

			add_range(search, base + (first << map->page_shift), base + (end << map->page_shift));
			if (search->is_full)
				return;
			pieces &= carried;
		}
	}
	search->offset = nvl_lv_bytes(map, index + 1);
}

static void search_on(struct nvl_lvs *store, void *arg)
{
	struct search *search = arg;
	uint64_t size = nvl_lv_bytes(&store->map, search->to->record.size);

	for (search->cost = 0; search->offset < size && !search->is_full && search->cost < COST_PER_CALL;
	     search->cost++)
		search_cluster(&store->map, search, nvl_lv_index_of(&store->map, search->offset));
}

static int check_snapshot(const struct nvl_lvol *volume, const struct nvl_lvol *other, struct nvl_error *err)
{
	if (volume->info.store != other->info.store)
		return nvl_fail(err, EINVAL, "volumes '%s' and '%s' are in different lvstores",
				volume->info.name, other->info.name);
	if (!volume->info.is_read_only)
		return nvl_fail(err, EINVAL, "volume '%s' is writable; take a snapshot of it first",
				volume->info.name);
	return 0;
}

int nvl_lvol_diff(struct nvl_lvol *from, struct nvl_lvol *to, uint64_t *offset, struct nvl_lvol_range *ranges,
		  unsigned room, struct nvl_error *err)
{
	struct nvl_lvs *store = to->info.store;
	struct search search = { .from = from ? from->layer : NULL,
				 .to = to->layer,
				 .offset = NVL_MIN(*offset, to->info.size),
				 .ranges = ranges,
				 .room = NVL_MIN(room, INT_MAX) };
	int rc = check_snapshot(to, to, err) ?: from ? check_snapshot(from, to, err) : 0;

	if (rc)
		return rc;
	search.offset -= search.offset % store->map.page_size;
	while (search.offset < to->info.size && !search.is_full)
		nvl_lv_call(store, search_on, &search);
	*offset = search.offset;
	return (int)search.count;
}
