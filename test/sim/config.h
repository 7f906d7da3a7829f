/* The target's configuration, as an admin knows it. Every change goes through lib/target. */
#pragma once

#include "model.h"
#include "scheduler.h"
#include "target/target.h"

#define SIM_HOSTS 4
#define SIM_SUBSYSTEMS 2
#define SIM_PORTS 2
#define SIM_ANA_GROUPS 3 /* that are used; they count from 0 here */
#define SIM_FIRST_PORT 4420
#define SIM_QUEUE_SIZE 32U
#define SIM_DATA_TIMEOUT (2 * SEC)

struct sim_subsystem {
	char nqn[NVL_NQN_SIZE];
	struct sim_switch exists, allows[SIM_HOSTS], listens[SIM_PORTS];
	bool reports_ana;
	uint8_t ana_states[SIM_PORTS][SIM_ANA_GROUPS];
};

/* A disk, with those stacked on it. Volume N is namespace N + 1 of its subsystem. */
struct sim_volume {
	struct sim_actor repair; /* ends the faults of its error disk */
	unsigned index, subsystem;
	uint32_t block_size, blocks;
	bool is_ram, has_delay, has_faults, is_hideable;
	struct nvl_bdev *top, *faulty, *limited; /* `limited` is the layer with a rate limit, or NULL */
	struct nvl_ns *ns;			 /* NULL from when its removal begins */
	unsigned group;
	struct sim_switch attached, visible[SIM_HOSTS], reachable[SIM_PORTS];
	uint32_t resized_at, faulty_at, announced_at; /* moments */
	uint32_t removed_from;			      /* the moment when its last finished removal began */
};

struct sim_config {
	struct nvl_target *target;
	struct nvl_transport_args transport;
	unsigned reactor_count, subsystem_count, volume_count, host_count;
	struct sim_subsystem subsystems[SIM_SUBSYSTEMS];
	struct sim_volume volumes[SIM_VOLUMES];
	char hostnqn[SIM_HOSTS][NVL_NQN_SIZE];
	uint32_t port_closed_at, listeners_changed_at, access_changed_at, paused_at; /* moments */
	unsigned reservation_odds, fused_odds, copy_odds;			     /* among I/O commands */
	unsigned reservation_commands;
	bool stopping;
};
extern struct sim_config sim_config;

/* `call` may use `err`. */
#define sim_must(call)                                                                                       \
	do {                                                                                                 \
		struct nvl_error err;                                                                        \
		if (call)                                                                                    \
			sim_fail("a change of configuration failed: %s", err.message);                       \
	} while (0)

/* In config.c. */
void sim_start_target(void);
void sim_stop_target(void);

/* In changes.c. */
void sim_create_subsystem(unsigned index);
void sim_change_something(void);
/* The pause of an upgrade that is then called off. */
void sim_pause_and_resume(void);
struct nvl_subsystem *sim_real_subsystem(const struct sim_subsystem *subsystem);
struct nvl_listen_address sim_address_of(unsigned port);

/* In access.c. The first two are for a new listener and a new namespace. */
void sim_access_reset_port(struct sim_subsystem *subsystem, unsigned port);
void sim_access_open(struct sim_volume *volume);
void sim_change_access(void);

/* In volumes.c. */
void sim_volume_init(struct sim_volume *volume, unsigned index);
void sim_volume_replace_disks(struct sim_volume *volume);
void sim_volume_resize(struct sim_volume *volume);
void sim_volume_disturb(struct sim_volume *volume);
void sim_volume_limit(struct sim_volume *volume);
void sim_volume_heal(struct sim_volume *volume);
bool sim_volume_failed_since(const struct sim_volume *volume, uint32_t moment);
bool sim_volume_has_cache(const struct sim_volume *volume);

/* Checks every volume of the subsystem that hosts have seen all the time `since`. Returns how many. */
unsigned sim_subsystem_check_durable(unsigned subsystem, const struct sim_floors *floors, uint32_t since,
				     const char *place);
bool sim_subsystem_failed_since(unsigned subsystem, uint32_t moment);
