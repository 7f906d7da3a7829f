/* A reactor that a thread of the program has adopted, and the one descriptor that it waits for. */
#pragma once

#include "reactor/pace.h"

#include <nvlane/reactor.h>

/* It outlives its reactor, so that the program can take the descriptor out of its own loop at leisure. */
struct nvl_loop {
	struct nvl_reactor *reactor; /* NULL once it has ended */
	struct nvl_loop *next;	     /* of the same thread */
	pthread_t thread;
	int epoll_fd, timer_fd;
	int wake_fd; /* a duplicate of the mailbox's */
	bool asleep; /* if not, `wake_fd` is readable */
	unsigned watched_count;
	struct pollfd watched[NVL_WATCHED_MAX];
};

int nvl_loop_new(struct nvl_reactor *reactor, struct nvl_loop **out, struct nvl_error *err);
void nvl_loop_delete(struct nvl_loop *loop);

/* After nvl_reactor_vacate: from now on the calling thread takes the turns. */
void nvl_loop_enter(struct nvl_loop *loop);
enum nvl_loop_state nvl_loop_turn(struct nvl_loop *loop);

/* On the reactor, before a descriptor that a source has watched is closed. If a child of the program holds it
 * too, closing leaves it in the loop's set, ready for ever. */
void nvl_loop_unwatch(const struct nvl_reactor *reactor, int fd);

/* Gives the result of `work`, which may wait for reactors. If the calling thread has adopted some, `work`
 * runs on another while this one takes their turns. */
int nvl_loops_turn_during(int (*work)(void *arg), void *arg, struct nvl_error *err);
