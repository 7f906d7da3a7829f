/* Running a target's reactors on the program's own threads, in its own event loop.
 *
 * A reactor has a thread of the library until a thread of the program adopts it. That thread must then poll
 * it until it has ended: its hosts, RPCs and other threads' calls on the target wait for its turns, without
 * limit. The thread may itself make any call on the target, and the call takes the turns meanwhile. */
#ifndef NVLANE_REACTOR_H
#define NVLANE_REACTOR_H

#include <nvlane/error.h>

#ifdef __cplusplus
extern "C" {
#endif

struct nvl_target;
/* An adopted reactor. */
struct nvl_loop;

enum nvl_loop_state {
	NVL_LOOP_ENDED, /* the target is being destroyed, or has been; free the loop */
	NVL_LOOP_IDLE,	/* poll again when the descriptor is readable */
	NVL_LOOP_BUSY	/* poll again soon; the descriptor stays readable */
};

/* One for each core of `core_mask` or `core_map`. */
unsigned nvl_target_reactor_count(const struct nvl_target *target);

/* Gives reactor `index`, counted from 0, to the calling thread for good. Call it before the target starts. A
 * thread may adopt several. Its CPU affinity and its signal mask stay as they are. */
int nvl_target_adopt_reactor(struct nvl_target *target, unsigned index, struct nvl_loop **loop,
			     struct nvl_error *err);

/* For poll, select or a level-triggered epoll. It is readable whenever the reactor wants a turn, and after it
 * has ended. It stays the same until nvl_loop_free. Do not read or close it. */
int nvl_loop_fd(const struct nvl_loop *loop);

/* Takes one turn, which never sleeps, and gives an enum nvl_loop_state. It fails with -EPERM on any thread
 * but the adopting one, and with -EDEADLK inside a turn. */
int nvl_loop_poll(struct nvl_loop *loop, struct nvl_error *err);

/* Closes the descriptor. It fails with -EBUSY until the reactor has ended. `loop` may be NULL. */
int nvl_loop_free(struct nvl_loop *loop, struct nvl_error *err);

#ifdef __cplusplus
}
#endif
#endif
