/* Finds a layer's bytes among partly written entries. Another thread may be changing the map. */
#include "lvol/map.h"

/* What find_piece returns if an opaque entry hides the piece. */
static const struct lv_entry hidden;

/* Returns NULL if no entry has the piece or hides it. */
static const struct lv_entry *find_piece(const struct lv_entry *entry, uint32_t piece)
{
	while (entry) {
		/* An entry first gains the pieces of those below it, then becomes opaque, and then drops its
		 * links to them. Reading in the opposite order cannot miss a piece. */
		const struct lv_shortcut *shortcut = nvl_load(entry->shortcut);
		const struct lv_entry *below = nvl_load(entry->below);
		bool is_opaque = nvl_load(entry->is_opaque);

		if (nvl_lv_has_piece(entry, piece))
			return entry;
		if (is_opaque)
			return &hidden;
		entry = shortcut && !nvl_lv_bit(shortcut->passed, piece) ? shortcut->target : below;
	}
	return NULL;
}

/* Shortens `len` to the bytes that have the same source as the first. */
static const struct lv_entry *find_run(const struct lv_map *map, const struct lv_entry *top, uint32_t start,
				       uint32_t *len)
{
	uint32_t piece = start >> map->page_shift, end = start + *len;
	const struct lv_entry *source = find_piece(top, piece);

	while (top && ++piece << map->page_shift < end) {
		if (find_piece(top, piece) != source) {
			*len = (piece << map->page_shift) - start;
			break;
		}
	}
	return source;
}

struct lv_run nvl_lv_locate_pieces(const struct lv_map *map, const struct lv_layer *layer, uint32_t index,
				   uint32_t start, uint32_t len)
{
	struct lv_external *origin;
	const struct lv_entry *source;

	/* If the external parent has changed meanwhile, the entries that were read may belong with either. */
	do {
		origin = nvl_lv_origin(layer, index);
		source = find_run(map, nvl_lv_top(layer, index), start, &len);
	} while (unlikely(!source && origin != nvl_lv_origin(layer, index)));

	if (!source && origin)
		return (struct lv_run){ LV_RUN_EXTERNAL, nvl_lv_bytes(map, index) + start, len, origin };
	if (!source || source == &hidden)
		return (struct lv_run){ .kind = LV_RUN_ZEROS, .len = len };
	return (struct lv_run){ .kind = nvl_load(source->owner) == layer ? LV_RUN_OWN : LV_RUN_INHERITED,
				.offset = nvl_lv_cluster_offset(map, source->cluster) + start,
				.len = len };
}
