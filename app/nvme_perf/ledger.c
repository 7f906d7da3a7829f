#include "ledger.h"

#include <stdlib.h>

#define TRIES_FOR_A_READ 8

bool ledger_init(struct ledger *ledger, uint32_t slots)
{
	*ledger = (struct ledger){ .entries = calloc(slots, sizeof(ledger->entries[0])),
				   .written = calloc(slots, sizeof(ledger->written[0])),
				   .slots = slots };
	return ledger->entries && ledger->written;
}

void ledger_destroy(struct ledger *ledger)
{
	free(ledger->entries);
	free(ledger->written);
}

void ledger_begin_write(struct ledger *ledger, uint64_t *slot)
{
	while (ledger->entries[*slot].busy)
		*slot = (*slot + 1) % ledger->slots;
	ledger->entries[*slot].busy = true;
	ledger->entries[*slot].version++;
}

static bool take_for_read(struct ledger *ledger, uint64_t candidate, uint64_t *slot)
{
	struct ledger_entry *entry = &ledger->entries[candidate];

	if (entry->busy || !entry->known)
		return false;
	entry->busy = true;
	*slot = candidate;
	return true;
}

bool ledger_begin_read(struct ledger *ledger, uint64_t *slot, struct dice *dice)
{
	if (take_for_read(ledger, *slot, slot))
		return true;
	for (unsigned tries = 0; ledger->written_count && tries < TRIES_FOR_A_READ; tries++)
		if (take_for_read(ledger, ledger->written[dice_below(dice, ledger->written_count)], slot))
			return true;
	return false;
}

bool ledger_begin_read_back(struct ledger *ledger, uint64_t *slot)
{
	while (ledger->read_back < ledger->written_count)
		if (take_for_read(ledger, ledger->written[ledger->read_back++], slot))
			return true;
	return false;
}

void ledger_end_write(struct ledger *ledger, uint64_t slot, bool succeeded)
{
	struct ledger_entry *entry = &ledger->entries[slot];

	if (!entry->listed)
		ledger->written[ledger->written_count++] = (uint32_t)slot;
	entry->listed = true;
	entry->known = succeeded;
	entry->busy = false;
}

void ledger_end_read(struct ledger *ledger, uint64_t slot)
{
	ledger->entries[slot].busy = false;
}
