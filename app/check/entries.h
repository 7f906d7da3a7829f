/* A layer's entries, by index. It is a radix tree, so a layer's size costs neither memory nor time. */
#pragma once

#include "check.h"

#define CHECK_NONE UINT32_MAX

struct check_entry {
	uint32_t cluster; /* CHECK_NONE for a hole */
	bool is_opaque, has_all_pieces;
	uint64_t *pieces; /* NULL if it has none, or all */
};

struct check_entries {
	void *root;
	uint32_t count;
};

struct check_entry *check_entries_find(const struct check_entries *entries, uint32_t index);

/* Returns the first entry at `*index` or later and sets `*index` to its place, or returns NULL. */
struct check_entry *check_entries_next(const struct check_entries *entries, uint32_t *index);

/* There must be no entry at `index`. Returns false without memory. */
bool check_entries_put(struct check_entries *entries, uint32_t index, struct check_entry *entry);

/* There must be an entry at `index`. The caller then owns it. */
struct check_entry *check_entries_take(struct check_entries *entries, uint32_t index);

void check_entry_free(struct check_entry *entry);
void check_entries_free(struct check_entries *entries);
