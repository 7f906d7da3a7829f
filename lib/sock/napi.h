/* The interrupt settings of the NIC queues that reactors hold. A thread reads them, changes them if the
 * options ask for that, and puts them back when the queue's last holder lets go. No call but the last two
 * waits for that thread. */
#pragma once

#include "reactor/workers.h"
#include "sock/options.h"

struct nvl_napi;

struct nvl_napi_table {
	pthread_mutex_t lock;
	struct nvl_list entries;
	struct nvl_workers workers;
};

enum nvl_napi_trait {
	NVL_NAPI_SUSPENDS =
		1 << 0, /* all three settings are above 0, which serves only a program that polls */
	NVL_NAPI_THREADED = 1 << 1,
};

void nvl_napi_table_init(struct nvl_napi_table *table);

/* Returns NULL if there is no memory. */
struct nvl_napi *nvl_napi_hold(struct nvl_napi_table *table, uint32_t napi_id,
			       const struct nvl_sock_opts *opts);
void nvl_napi_release(struct nvl_napi *napi);

/* Has the settings read again, since the administrator may change them at any time. */
void nvl_napi_refresh(struct nvl_napi *napi);

/* Returns the traits that were read last, and none before the first reading. */
unsigned nvl_napi_traits(const struct nvl_napi *napi);

/* Waits until the settings of all queues are back, once none is held. Returns false after `timeout`. */
bool nvl_napi_table_await_empty(struct nvl_napi_table *table, uint64_t timeout);

/* Puts all settings back, also of queues that are still held. No other call may follow. */
void nvl_napi_table_destroy(struct nvl_napi_table *table);
