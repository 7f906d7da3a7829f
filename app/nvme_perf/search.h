/* From what -r says to the controllers that it means. */
#pragma once

#include "host.h"

#define CONTROLLERS_MAX 4096U

struct id_list {
	unsigned count;
	struct transport_id *at; /* release it with free(), after a failure too */
};

/* Adds the drives that `wanted` names, which may be none. */
int search_local_drives(const struct options *options, const struct transport_id *wanted,
			struct id_list *found, struct nvl_error *err);

/* Adds one complete ID for each controller of each -r. */
int search_controllers(struct host *host, struct id_list *found, struct nvl_error *err);
