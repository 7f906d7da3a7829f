/* Looking inside the target: that everything has come back, and which rare states a run has reached. */
#pragma once

#include "sock/sock.h"
#include "wire.h"

/* In audit.c. */
void sim_audit_reset(void);

/* Waits until the hosts have nothing outstanding, and then until the target holds nothing for them. */
void sim_audit_idle(void);

/* When the reactors have stopped, and when the target is freed. */
void sim_audit_stopped(const struct nvl_reactors *reactors);
void sim_audit_freed(void);

/* A descriptor is closed while the kernel may still read the buffers of a send. */
void sim_audit_abandoned_send(uint32_t wire);

/* In observe.c. */
void sim_observe_turn(const struct nvl_reactor *reactor);
void sim_observe_move(struct nvl_sock *sock, uint32_t wire);
bool sim_observe_partial_pdu(const struct sim_wire *wire);
void sim_observe_close(const struct sim_wire *wire);
