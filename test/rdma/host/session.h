/* A controller with one I/O queue, for namespace 1, whose blocks have 512 bytes. */
#pragma once

#include "link.h"

enum { BLOCK = 512, SLOW_NSID = 2, SLOWEST_NSID = 3 };

struct session {
	struct link admin, io;
	uint16_t cntlid;
};

/* Connects the admin queue and enables the controller. */
void session_open(struct session *session);
/* With no `receives`, only its Connect can be answered. */
void session_add_io_queue(struct session *session, uint8_t responder_resources, unsigned receives);

/* Fails unless the admin queue still answers. Close the I/O queue first. */
void session_close(struct session *session);

/* Fills a slot with a command whose data is the slot's part of the link's. */
struct capsule *prepare_io(struct link *link, unsigned slot, uint8_t opcode, size_t disk_offset,
			   size_t length);
void set_keyed(struct capsule *capsule, struct nvl_keyed_sgl sgl);

/* Sends slot 0, with this much data in its capsule, and returns what link_receive does. */
int execute(struct link *link, size_t capsule_data);

/* Never gives the same bytes twice. */
void fill_randomly(void *data, size_t length);

/* These use slot 0 and a plain descriptor. */
void write_disk(struct link *link, size_t disk_offset, const void *data, size_t length);
void expect_on_disk(struct link *link, size_t disk_offset, const void *data, size_t length);
