/* Statistics for each namespace, and for each host of a subsystem.
 *
 * A namespace has a page of counters for each reactor, which takes memory only once that reactor has written
 * to it. A host's counters are those of its I/O queues, which take them along when they move, and the sum of
 * its queues that have ended. All else here is under the nvmf lock. */
#pragma once

#include "nvmf/counters.h"
#include "util/index.h"
#include "util/list.h"

/* Hosts with no controller that are remembered, in all subsystems together. The first to leave goes first. */
#define NVL_DEPARTED_HOSTS_MAX 1024U

struct nvl_nvmf;
struct nvl_subsystem;
struct nvl_ns;
struct nvl_host_stats;

/* A namespace's or a host's place in the list that readers walk. */
struct nvl_stats_entry {
	struct nvl_list link;
	uint64_t id; /* rises along the list, and is never used twice; 0 marks a reader's place */
	struct nvl_subsystem *subsystem;
	bool is_host;
};

struct nvl_stats {
	struct nvl_list entries, departed;
	unsigned departed_count;
	uint64_t last_id;
};

struct nvl_ns_counters {
	struct nvl_counters counters;
} __attribute__((aligned(4 * KIB)));

struct nvl_queue_stats {
	struct nvl_list link;
	struct nvl_counters counters NVL_OWN_LINE;
};

void nvl_stats_init(struct nvl_stats *stats);

/* Without the lock. The first is false if there is no memory. */
bool nvl_stats_add_ns(struct nvl_subsystem *subsystem, struct nvl_ns *ns);
void nvl_stats_free_ns(struct nvl_ns *ns);
void nvl_stats_forget_hosts(struct nvl_subsystem *subsystem);

/* With it. Those that add give NULL if there is no memory. */
struct nvl_host_stats *nvl_stats_add_ctrlr(struct nvl_subsystem *subsystem, const char *hostnqn);
void nvl_stats_end_ctrlr(struct nvl_host_stats *host);
struct nvl_queue_stats *nvl_stats_add_queue(struct nvl_host_stats *host);
void nvl_stats_end_queue(struct nvl_host_stats *host, struct nvl_queue_stats *queue);

/* A copy of one entry's figures. */
struct nvl_stats_report {
	uint64_t id;
	uint32_t nsid;			 /* 0 for a host */
	unsigned controllers, io_queues; /* of a host, with those that are closing */
	const char *subsystem;
	const char *name; /* the disk's, or the host's NQN */
	struct nvl_counters counters;
};

/* From any thread but a reactor. Visits what existed at the call and still does, in `only` or, if that is
 * NULL, everywhere. The lock is taken for one entry at a time, and is not held for `visit`. */
void nvl_stats_walk(struct nvl_nvmf *nvmf, const struct nvl_subsystem *only,
		    void (*visit)(const struct nvl_stats_report *report, void *arg), void *arg);
