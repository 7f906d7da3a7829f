/* One HTTP connection, which carries one request and its answer. No function here waits for the client. */
#pragma once

#include "metrics/page.h"

#define NVL_HTTP_REQUEST_MAX (8 * KIB)
#define NVL_HTTP_REQUEST_TIME (10 * SEC)
#define NVL_HTTP_ANSWER_TIME (60 * SEC)

enum nvl_exchange_phase {
	NVL_EXCHANGE_READING,
	NVL_EXCHANGE_ANSWERING,
	/* Waiting for the client to close. Closing a socket that has unread input resets the connection, and
	 * the client could lose the answer. */
	NVL_EXCHANGE_ENDING,
};

struct nvl_exchange {
	int fd;
	enum nvl_exchange_phase phase;
	uint64_t deadline;
	uint64_t served_at; /* when the client connected, or last read part of its answer */
	bool chunked;
	struct nvl_page page; /* has a snapshot while there is more of the page */
	size_t sent, len;     /* of `buffer`, which holds the request and then a part of the answer */
	char buffer[2 * NVL_PAGE_STEP_MAX];
};

/* Takes over a non-blocking descriptor. Returns NULL if there is no memory. */
struct nvl_exchange *nvl_exchange_open(int fd);
void nvl_exchange_close(struct nvl_exchange *exchange);

/* What poll() should wait for. */
short nvl_exchange_events(const struct nvl_exchange *exchange);

/* Receives or sends once. Returns false when the connection should be closed. */
bool nvl_exchange_advance(struct nvl_exchange *exchange, struct nvl_target *target);
