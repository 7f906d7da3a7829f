#include "entries.h"

#include <stdlib.h>

/* Five levels hold indexes below 2^30. */
#define LEVELS 5
#define BITS 6
#define SLOTS (1U << BITS)

struct node {
	uint64_t used; /* a bit for each slot that is not NULL */
	void *slot[SLOTS];
};

/* Level 0 is that of the leaves. */
static unsigned slot_of(uint32_t index, unsigned level)
{
	return (index >> (level * BITS)) % SLOTS;
}

struct check_entry *check_entries_find(const struct check_entries *entries, uint32_t index)
{
	void *at = entries->root;

	for (unsigned level = LEVELS; at && level--;)
		at = ((struct node *)at)->slot[slot_of(index, level)];
	return at;
}

struct check_entry *check_entries_next(const struct check_entries *entries, uint32_t *index)
{
	void *at = entries->root;
	unsigned level = LEVELS;

	while (at && level && *index < 1U << (LEVELS * BITS)) {
		const struct node *node = at;
		unsigned shift = --level * BITS;
		uint64_t later = node->used >> slot_of(*index, level);

		if (!later) {
			/* Start again from the root, at the first index beyond this node. */
			*index = ((*index >> (shift + BITS)) + 1) << (shift + BITS);
			at = entries->root;
			level = LEVELS;
			continue;
		}
		if (!(later & 1))
			*index = ((*index >> shift) + (unsigned)__builtin_ctzll(later)) << shift;
		at = node->slot[slot_of(*index, level)];
	}
	return level ? NULL : at;
}

/* Frees the empty nodes on the way to `index`. */
static void prune(struct check_entries *entries, uint32_t index)
{
	struct node *path[LEVELS];
	unsigned level = LEVELS;

	for (struct node *node = entries->root; node && level; node = node->slot[slot_of(index, level)])
		path[--level] = node;
	for (; level < LEVELS; level++) {
		path[level]->slot[slot_of(index, level)] = NULL;
		path[level]->used &= ~(UINT64_C(1) << slot_of(index, level));
		if (path[level]->used)
			return;
		free(path[level]);
	}
	entries->root = NULL;
}

bool check_entries_put(struct check_entries *entries, uint32_t index, struct check_entry *entry)
{
	void **place = &entries->root;

	for (unsigned level = LEVELS; level--;) {
		if (!*place)
			*place = calloc(1, sizeof(struct node));

		struct node *node = *place;

		if (!node) {
			prune(entries, index);
			return false;
		}
		node->used |= UINT64_C(1) << slot_of(index, level);
		place = &node->slot[slot_of(index, level)];
	}
	*place = entry;
	entries->count++;
	return true;
}

struct check_entry *check_entries_take(struct check_entries *entries, uint32_t index)
{
	struct check_entry *entry = check_entries_find(entries, index);

	prune(entries, index);
	entries->count--;
	return entry;
}

void check_entry_free(struct check_entry *entry)
{
	free(entry->pieces);
	free(entry);
}

void check_entries_free(struct check_entries *entries)
{
	for (uint32_t index = 0; check_entries_next(entries, &index);)
		check_entry_free(check_entries_take(entries, index));
}
