/* The target's side of the wires: listening, and the system calls that lib/sock makes. */
#pragma once

#include "sock/group.h"
#include "wire.h"

/* Sockets that act like those on io_uring, in batched_sockets.c. */
extern const struct nvl_sock_impl sim_batched_sockets;

/* In listening.c. */
bool sim_is_listening(uint16_t port);
void sim_accept(struct sim_wire *wire);

/* In kernel.c. */
void sim_open_descriptor(struct sim_wire *wire);
unsigned sim_open_descriptors(void);
bool sim_epoll_is_ready(int fd);

/* In pinned.c: sends without a copy. Their memory must not change until the target has read their report. */
void sim_pin(struct sim_wire *wire, const struct msghdr *message, size_t len);
/* While this is on, some reports do not come. */
void sim_lose_reports(bool loses);
bool sim_has_report(const struct sim_wire *wire);
bool sim_read_report(struct sim_wire *wire, struct msghdr *message);
void sim_forget_pinned(struct sim_wire *wire);
