/* What a verifying job has written where. A slot is one I/O's worth of its part of the disk. */
#pragma once

#include "dice.h"

struct ledger_entry {
	uint32_t version : 29;
	uint32_t busy : 1;   /* two I/Os at once would leave the outcome open */
	uint32_t known : 1;  /* its last write succeeded */
	uint32_t listed : 1; /* in `written` */
};

struct ledger {
	struct ledger_entry *entries;
	uint32_t *written;
	uint32_t slots, written_count, read_back;
};

bool ledger_init(struct ledger *ledger, uint32_t slots);
void ledger_destroy(struct ledger *ledger);

/* Each takes `*slot`, or another if that will not do. There must be more slots than are busy. */
void ledger_begin_write(struct ledger *ledger, uint64_t *slot);
bool ledger_begin_read(struct ledger *ledger, uint64_t *slot, struct dice *dice);

/* Gives each slot with known data once, and then false. */
bool ledger_begin_read_back(struct ledger *ledger, uint64_t *slot);

void ledger_end_write(struct ledger *ledger, uint64_t slot, bool succeeded);
void ledger_end_read(struct ledger *ledger, uint64_t slot);
