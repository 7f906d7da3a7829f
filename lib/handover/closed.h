/* The connections that an upgrade could not carry over, for the result of framework_upgrade. */
#pragma once

#include "handover/record.h"

/* The result names this many, and counts the rest. */
#define NVL_CLOSED_LISTED 256U

struct nvl_closed_connection {
	char transport[16], peer[80], hostnqn[224], subnqn[224], reason[160];
};

/* Any thread may call it, in the old program and in the new one. `hostnqn` and `subnqn` may be NULL. */
void nvl_handover_note_closed(const char *transport, const char *peer, const char *hostnqn,
			      const char *subnqn, const char *reason);

/* The rest is for the code that leads an upgrade, while nothing is being noted. */
void nvl_closed_save(struct nvl_writer *writer);
void nvl_closed_restore(struct nvl_reader upgrade);
size_t nvl_closed_count(void);
/* Returns NULL after the last one that is listed. */
const struct nvl_closed_connection *nvl_closed_at(size_t index);
void nvl_closed_forget(void);
