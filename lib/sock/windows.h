/* The memory that a socket group has registered with the kernel, so that sends need not pin it.
 *
 * All parts of one send must lie in one *window*: the reactor's buffers, or up to 1 GiB of a disk's region.
 * Each window begins with room for the headers. A window is registered when sends have wanted it for a while,
 * and dropped when they no longer do, so a target that copies registers nothing. Pinning a window takes
 * milliseconds, so another thread does it, and sends go another way meanwhile. */
#pragma once

#include "sock/gather.h"

#define NVL_WINDOWS_MAX 256U
#define NVL_HEADER_CELL_MIN_SHIFT 7
#define NVL_HEADER_CELL_MAX_SHIFT 15

struct nvl_sock_group;

struct nvl_window {
	struct nvl_sock_group *group;
	struct nvl_region *region; /* NULL for the window of the reactor's buffers */
	uint8_t *start;
	size_t size;
	uint16_t slot; /* in the group's table, and in the kernel's */
	unsigned state, sends;
	size_t wanted_bytes;
	uint64_t used_at;

	/* The reactors claim the room for headers in segments, and cut their own segments into cells. */
	uint64_t *claims, own_claims, private_claims;
	uint8_t *uncut, *uncut_end;
	void *free_cells[NVL_HEADER_CELL_MAX_SHIFT - NVL_HEADER_CELL_MIN_SHIFT + 1];

	/* These belong to the thread that pins it, while it does. */
	struct nvl_chore pinning;
	int (*pin)(void *start, size_t size);
	int node, handle;
	struct nvl_list slabs;
};

struct nvl_windows {
	unsigned end;			      /* no slot from here on is in use */
	const uint8_t *keys[NVL_WINDOWS_MAX]; /* the start of a region's window, or else the pool */
	struct nvl_window *at[NVL_WINDOWS_MAX];
	struct nvl_timer timer;
	struct nvl_task review;
};

void nvl_windows_init(struct nvl_sock_group *group);
/* No send may be left. */
void nvl_windows_destroy(struct nvl_sock_group *group);

/* Returns the registered window that has all the data of `gather`, and sets `*headers` to room in it for
 * `len` bytes. Returns NULL if there is none yet. */
struct nvl_window *nvl_window_get(struct nvl_sock_group *group, const struct nvl_gather *gather,
				  uint8_t **headers, size_t len);
void nvl_window_put(struct nvl_window *window, uint8_t *headers, size_t len);
/* In place of nvl_window_put, for a send that is unreported when its group ends. */
void nvl_window_abandon_send(struct nvl_window *window);
