/* A reactor that a thread of the program has adopted, and the one descriptor that it waits for. */
#pragma once

#include "reactor/pace.h"

#include <nvlane/reactor.h>

/* The loop outlives its reactor, so that the program can remove the descriptor from its own event loop at any
 * later time. */
struct nvl_loop {
	struct nvl_reactor *reactor; /* NULL once it has ended */
	struct nvl_loop *next;	     /* the next loop of the same thread */
	pthread_t thread;
	int epoll_fd, timer_fd;
	int wake_fd; /* a duplicate of the mailbox's */
	bool asleep; /* if not, `wake_fd` is readable */
	unsigned watched_count;
	struct pollfd watched[NVL_WATCHED_MAX];
};

int nvl_loop_new(struct nvl_reactor *reactor, struct nvl_loop **out, struct nvl_error *err);
void nvl_loop_delete(struct nvl_loop *loop);

/* Makes the calling thread take the reactor's turns from now on. Call nvl_reactor_vacate first. */
void nvl_loop_enter(struct nvl_loop *loop);
enum nvl_loop_state nvl_loop_turn(struct nvl_loop *loop);

/* Call this on the reactor before closing a descriptor that a source has watched. If a child process holds
 * the descriptor too, closing alone would leave it in the loop's epoll set, where it would stay ready for
 * ever. */
void nvl_loop_unwatch(const struct nvl_reactor *reactor, int fd);

/* Runs `work`, which may wait for reactors, and returns its result. If the calling thread has adopted
 * reactors, waiting for them would deadlock. So `work` then runs on a temporary thread while the caller takes
 * their turns. */
int nvl_loops_turn_during(int (*work)(void *arg), void *arg, struct nvl_error *err);
