/* Decides which reactor each connection belongs on. This code does not move connections, and knows nothing of
 * sockets.
 *
 * Connections that share an ID (a NIC queue or an incoming CPU) form a unit, and are placed on one reactor
 * together. A connection with no ID is a unit by itself. In the automatic mode a queue is split while keeping
 * it whole would leave a reactor idle or overload one, and each of its connections is then a unit by itself.
 * Any thread may call these functions. */
#pragma once

#include "util/cpus.h"
#include "util/list.h"

#include <pthread.h>

#define NVL_PLACE_NO_ID 0U
#define NVL_PLACE_CPU_ID(cpu) (0x80000000U | (uint32_t)(cpu))
#define NVL_PLACE_IS_CPU(id) ((id) >> 31)
#define NVL_PLACE_CPU_OF(id) ((id)&0x7fffffffU)

/* How often a connection that has traffic is reviewed. */
#define NVL_PLACE_PERIOD (200 * MSEC)

struct nvl_place_load {
	unsigned connections, busy;
};

struct nvl_place_unit {
	uint32_t id;
	int node;
	unsigned reactor;
	bool may_split; /* it is a queue of the automatic mode */
	struct nvl_place_load load;
	uint64_t misplaced_since;
};

/* The placement state of one connection. */
struct nvl_place {
	struct nvl_place_queue *queue; /* the connections that have its ID, or NULL */
	struct nvl_list queue_link;
	struct nvl_place_unit alone;
	uint32_t id;		 /* the ID of its queue */
	uint32_t new_id;	 /* seen, but not yet often enough to act on */
	unsigned observations;	 /* reviews in a row that have seen `new_id` */
	unsigned recent_changes; /* frequent changes of ID delay the next one */
	uint64_t changed_at, busy_until;
	bool busy, is_automatic;
	bool is_grouped;   /* at its last review, all connections with its ID belonged on its reactor */
	bool times_change; /* its reviews time a pending split or regrouping of its queue */
};

struct nvl_place_reactor {
	bool usable;
	int node;
	cpu_set_t cpus;
	struct nvl_place_load load;
	struct nvl_place_load grouped; /* the part of `load` that is in whole queues */
	uint64_t moves_in, moves_out;
};

struct nvl_placement {
	pthread_mutex_t lock;
	unsigned count, usable_count;
	unsigned epoch; /* changes whenever an idle connection may have to move */
	struct nvl_list queues;
	struct nvl_place_load total;
	struct nvl_place_load
		units; /* how many there would be, and how many busy ones, with no queue split */
	struct nvl_place_reactor reactor[NVL_MAX_REACTORS];
};

void nvl_placement_init(struct nvl_placement *placement);
void nvl_placement_add_reactor(struct nvl_placement *placement, const cpu_set_t *cpus, int node, bool usable);

/* `node` is the NIC's, or -1. Returns the reactor's index. */
unsigned nvl_place_add(struct nvl_placement *placement, struct nvl_place *place, uint32_t id, int node,
		       bool is_automatic);
/* For a connection that has just been added, and that is on `reactor` already. It may stay there, unless it
 * belongs with other connections elsewhere. */
void nvl_place_keep(struct nvl_placement *placement, struct nvl_place *place, unsigned reactor);
void nvl_place_remove(struct nvl_placement *placement, struct nvl_place *place);

/* Takes the connection's current ID and its number of receives since the last review. Returns the reactor
 * that the connection should be on. */
unsigned nvl_place_review(struct nvl_placement *placement, struct nvl_place *place, uint32_t id,
			  unsigned receives, uint64_t now);

/* Returns false if another review could change the placement even though the connection stays silent. */
static inline bool nvl_place_is_settled(const struct nvl_place *place)
{
	return !place->busy && !place->observations && !place->times_change;
}

void nvl_placement_count_move(struct nvl_placement *placement, unsigned from, unsigned to);
