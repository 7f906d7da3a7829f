/* A transport that plays a drive with faults. The test's own thread plays the monitor and the reactor. */
#pragma once

#include "unit.h"

#include "nvme/transport.h"

#define ENTRIES 4
#define IOS 6 /* more than the queue holds */

extern struct model_drive {
	bool open, enabled, shut_down, fatal, gone, ignores_disable, has_hard_reset;
	bool stalls, stalls_for_good, obeys_abort, has_event_request;
	int release_fd;
	const char *serial;
	uint64_t cap, blocks, power_cycles;
	uint64_t configured_at; /* when CC was last written */
	bool holds[ENTRIES];	/* I/O commands whose buffers it may still write to */
	uint64_t lba_of[ENTRIES];
	struct nvl_cqe done[2][NVL_NVME_ADMIN_ENTRIES];
	unsigned done_count[2];

	/* These are optional, and return false to let the model give its usual answer. `on_admin` finds the
	 * model's data filled in. */
	bool (*on_read)(enum nvl_register reg, uint32_t *value);
	bool (*on_admin)(const struct nvl_sqe *sqe, void *data);
	bool (*on_io)(const struct nvl_sqe *sqe, void *data);
} drive;

/* What the first namespace's watcher has heard. */
extern struct model_news {
	struct nvl_nvme_watcher watcher;
	bool is_unavailable;
	unsigned losses;
} news;

extern struct nvl_nvme_ctrlr *ctrlr;
extern uint64_t now; /* the I/O queue's time */
extern struct nvl_nvme_io ios[IOS];
extern unsigned completions[IOS];

/* `begin` is these two in one. Between them a test can change `drive` and `ctrlr`. */
void plug_in(enum nvl_timeout_action action, uint64_t timeout);
int attach_drive(struct nvl_error *err);
void begin(enum nvl_timeout_action action, uint64_t timeout);
void end_drive(void);

void answer(uint16_t qid, uint16_t cid, uint16_t status);
/* One round of the monitor. */
void examine(void);

/* I/O number N is for block N. */
void submit(unsigned count, uint8_t opcode);
void pass(uint64_t time);
bool all_ended_with(unsigned count, uint16_t status);
/* Runs one I/O. */
bool gives(uint8_t opcode, uint16_t status);
