#include "sock/group.h"

#include "env/memory.h"

#include <stdlib.h>
#include <unistd.h>

#define WANTED_FROM ((size_t)1 * MIB)
/* The pool's window takes memory of its own, and a region's does not. */
#define POOL_IDLE_MAX (2 * SEC)
#define REGION_IDLE_MAX (10 * SEC)
#define REVIEW_PERIOD (1 * SEC)
#define PAUSE_AFTER_DROP (10 * MSEC)
#define SEGMENT_SIZE ((size_t)1 << NVL_HEADER_CELL_MAX_SHIFT)

_Static_assert(NVL_WINDOW_HEADERS == 64 * SEGMENT_SIZE, "one word has a bit for each segment");
_Static_assert(NVL_WINDOW_HEADERS == NVL_BUF_MAX, "a pool leaves the first slab of its window unused");
_Static_assert(NVL_SEND_SCRATCH <= SEGMENT_SIZE, "a send's headers fit into one cell");

/* PINNING ends when the other thread sets PINNED, or when the reactor sets ABANDONED. Whichever of the two
 * comes second frees the window. */
enum state { WANTED, PINNING, PINNED, ABANDONED, REGISTERED, REFUSED };

/* Of all targets in the process. */
static uint64_t pinned_bytes;

static void unpin(struct nvl_window *window)
{
	if (window->handle < 0)
		return;
	close(window->handle);
	nvl_atomic_add(pinned_bytes, -window->size);
}

static void free_window(struct nvl_window *window, struct nvl_reactor *reactor)
{
	for (struct nvl_list *slab; (slab = nvl_list_pop(&window->slabs));)
		nvl_pool_free_slab(slab);
	if (window->region)
		nvl_region_put(window->region, reactor);
	free(window);
}

/* Returns a handle or a negative errno value. Half of a limit on locked memory is left for the rings, for
 * RDMA and for sends that pin. */
static int pin_within_limit(struct nvl_window *window)
{
	uint64_t total = nvl_atomic_add(pinned_bytes, window->size);
	int handle = total <= nvl_lockable_bytes() / 2 ? 0 : -EDQUOT;

	if (!handle && !window->region)
		window->start = nvl_pool_make_window(&window->slabs, window->size, window->node);
	if (!handle)
		handle = window->start ? window->pin(window->start, window->size) : -ENOMEM;
	if (handle < 0)
		nvl_atomic_add(pinned_bytes, -window->size);
	return handle;
}

static void run_pinning(struct nvl_chore *chore)
{
	struct nvl_window *window = nvl_container_of(chore, struct nvl_window, pinning);

	window->handle = pin_within_limit(window);
	for (struct nvl_list *slab; window->handle < 0 && (slab = nvl_list_pop(&window->slabs));)
		nvl_pool_free_slab(slab);
	if (__atomic_exchange_n(&window->state, PINNED, __ATOMIC_ACQ_REL) != ABANDONED)
		return;
	unpin(window);
	free_window(window, NULL);
}

static NVL_COLD void start_pinning(struct nvl_window *window)
{
	struct nvl_pool *pool = &window->group->reactor->pool;

	if (!window->region)
		window->size = nvl_pool_window_size(pool);
	window->state = PINNING;

	bool is_queued = window->size ? nvl_chore_submit(pool->trimmer, &window->pinning) : false;

	if (!is_queued)
		window->state = REFUSED;
}

static NVL_COLD void finish_pinning(struct nvl_window *window)
{
	struct nvl_sock_group *group = window->group;
	int rc = window->handle < 0 ? window->handle
				    : group->impl->register_window(group, window->slot, window->handle);

	if (rc) {
		unpin(window);
		window->state = REFUSED;
		nvl_sock_tell_once(group->layer, NVL_TOLD_CANNOT_REGISTER,
				   "large batches are sent from pages that are pinned for each send, because "
				   "%zu MiB cannot be registered: %s",
				   window->size / MIB,
				   rc == -EDQUOT ? "raise the locked-memory limit (ulimit -l)"
						 : strerrordesc_np(-rc));
		return;
	}
	close(window->handle);
	window->state = REGISTERED;
	if (!window->region)
		nvl_pool_open_window(&group->reactor->pool, &window->slabs, window->start, window->size);
}

static void give_up_cells(struct nvl_window *window)
{
	__atomic_fetch_and(window->claims, ~window->own_claims, __ATOMIC_RELEASE);
	window->own_claims = 0;
	window->uncut = window->uncut_end = NULL;
	memset((void *)window->free_cells, 0, sizeof(window->free_cells));
}

static void drop(struct nvl_window *window)
{
	struct nvl_sock_group *group = window->group;

	nvl_assert(!window->sends);
	group->windows.at[window->slot] = NULL;
	group->windows.keys[window->slot] = NULL;

	unsigned state = __atomic_exchange_n(&window->state, ABANDONED, __ATOMIC_ACQ_REL);

	if (state == PINNING)
		return;
	if (state == PINNED)
		unpin(window);
	if (state == REGISTERED) {
		group->impl->unregister_window(group, window->slot);
		nvl_atomic_add(pinned_bytes, -window->size);
		give_up_cells(window);
		if (!window->region)
			nvl_pool_close_window(&group->reactor->pool);
	}
	free_window(window, group->reactor);
}

static bool is_retired(const struct nvl_window *window)
{
	return window->region && nvl_load(window->region->is_retired);
}

static bool is_idle(const struct nvl_window *window)
{
	return window->group->reactor->now >=
	       window->used_at + (window->region ? REGION_IDLE_MAX : POOL_IDLE_MAX);
}

/* Unpinning a window of small pages takes milliseconds, and a large RAM disk has many windows. So a review
 * drops only one, and the next review follows soon. */
static void review(struct nvl_task *task)
{
	struct nvl_sock_group *group = nvl_container_of(task, struct nvl_sock_group, windows.review);
	struct nvl_windows *windows = &group->windows;
	bool has_dropped = false;

	for (unsigned slot = 0; slot < windows->end && !has_dropped; slot++) {
		struct nvl_window *window = windows->at[slot];

		if (!window || window->sends)
			continue;
		if (nvl_load(window->state) == PINNED)
			finish_pinning(window);
		has_dropped = is_retired(window) || is_idle(window);
		if (has_dropped)
			drop(window);
		else if (window->own_claims)
			give_up_cells(window);
	}
	while (windows->end && !windows->at[windows->end - 1])
		windows->end--;
	if (windows->end)
		nvl_after(group->reactor, &windows->timer, has_dropped ? PAUSE_AFTER_DROP : REVIEW_PERIOD);
}

static void review_on_time(struct nvl_timer *timer)
{
	review(&nvl_container_of(timer, struct nvl_windows, timer)->review);
}

void nvl_windows_init(struct nvl_sock_group *group)
{
	group->windows.timer.fire = review_on_time;
	group->windows.review.run = review;
	if (group->zerocopy.best == NVL_SEND_REGISTERED)
		group->reactor->region_user = &group->windows.review;
}

void nvl_windows_destroy(struct nvl_sock_group *group)
{
	for (unsigned slot = 0; slot < group->windows.end; slot++)
		if (group->windows.at[slot])
			drop(group->windows.at[slot]);
	nvl_timer_cancel(&group->reactor->timers, &group->windows.timer);
	nvl_list_remove(&group->windows.review.link);
	if (group->zerocopy.best == NVL_SEND_REGISTERED)
		group->reactor->region_user = NULL;
}

static NVL_COLD struct nvl_window *add_window(struct nvl_sock_group *group, struct nvl_region *region,
					      const uint8_t *key)
{
	struct nvl_windows *windows = &group->windows;
	unsigned slot = 0;

	while (slot < windows->end && windows->at[slot])
		slot++;

	struct nvl_window *window = slot < NVL_WINDOWS_MAX ? malloc(sizeof(*window)) : NULL;

	if (!window)
		return NULL;
	*window = (struct nvl_window){ .group = group,
				       .region = region,
				       .slot = (uint16_t)slot,
				       .used_at = group->reactor->now,
				       .claims = &window->private_claims,
				       .pinning.run = run_pinning,
				       .pin = group->impl->pin_window,
				       .node = group->reactor->node };
	nvl_list_init(&window->slabs);
	if (region) {
		size_t offset = (size_t)(key - region->memory);

		nvl_region_get(region);
		window->start = region->memory + offset;
		window->size = NVL_MIN(region->size - offset, NVL_WINDOW_SIZE);
		window->claims = &region->header_claims[offset / NVL_WINDOW_SIZE];
	}
	windows->at[slot] = window;
	windows->keys[slot] = key;
	windows->end = NVL_MAX(windows->end, slot + 1);
	if (!nvl_timer_armed(&windows->timer))
		nvl_after(group->reactor, &windows->timer, REVIEW_PERIOD);
	return window;
}

static bool has_all_data(const struct nvl_gather *gather, const uint8_t *start, size_t size)
{
	for (const struct iovec *part = gather->parts; part < gather->next; part++)
		if ((uintptr_t)part->iov_base - (uintptr_t)start >= size &&
		    !nvl_gather_is_scratch(gather, part))
			return false;
	return true;
}

static struct nvl_window *find_by_key(const struct nvl_windows *windows, const uint8_t *key)
{
	for (unsigned slot = 0; slot < windows->end; slot++)
		if (windows->keys[slot] == key)
			return windows->at[slot];
	return NULL;
}

static struct nvl_window *window_for_loans(struct nvl_sock_group *group, const struct nvl_gather *gather)
{
	struct nvl_region *region = gather->lent->region;
	size_t offset = (size_t)(gather->lent->data - region->memory) / NVL_WINDOW_SIZE * NVL_WINDOW_SIZE;
	const uint8_t *start = region->memory + offset;

	if (!region->header_claims ||
	    !has_all_data(gather, start, NVL_MIN(region->size - offset, NVL_WINDOW_SIZE))) {
		nvl_sock_tell_once(group->layer, NVL_TOLD_NO_WINDOW,
				   "batches from a RAM disk below 64 MiB, or from several windows of memory, "
				   "are pinned for each send, or copied if they are small");
		return NULL;
	}
	return find_by_key(&group->windows, start) ?: add_window(group, region, start);
}

/* Buffers that were taken before the window was opened lie outside it. The initiator may also send from
 * memory that is not the pool's at all. */
static struct nvl_window *window_for_buffers(struct nvl_sock_group *group, const struct nvl_gather *gather)
{
	const struct nvl_pool *pool = &group->reactor->pool;
	struct nvl_window *window = find_by_key(&group->windows, (const uint8_t *)pool);

	if (pool->window)
		return has_all_data(gather, pool->window, pool->window_size) ? window : NULL;
	if (window)
		return window;
	for (const struct iovec *part = gather->parts; part < gather->next; part++)
		if (!nvl_gather_is_scratch(gather, part))
			return nvl_pool_contains(pool, part->iov_base)
				       ? add_window(group, NULL, (const uint8_t *)pool)
				       : NULL;
	return NULL;
}

static unsigned cell_class(size_t len)
{
	return nvl_size_class(NVL_MAX(len, 1), NVL_HEADER_CELL_MIN_SHIFT);
}

static bool claim_segment(struct nvl_window *window)
{
	for (uint64_t claims; (claims = nvl_load(*window->claims)) != UINT64_MAX;) {
		unsigned index = (unsigned)__builtin_ctzll(~claims);
		uint64_t bit = UINT64_C(1) << index;

		if (__atomic_fetch_or(window->claims, bit, __ATOMIC_ACQ_REL) & bit)
			continue;
		window->own_claims |= bit;
		window->uncut = window->start + index * SEGMENT_SIZE;
		window->uncut_end = window->uncut + SEGMENT_SIZE;
		return true;
	}
	return false;
}

static uint8_t *take_cell(struct nvl_window *window, size_t len)
{
	unsigned size_class = cell_class(len);
	size_t size = (size_t)1 << (size_class + NVL_HEADER_CELL_MIN_SHIFT);
	void **cell = window->free_cells[size_class];

	if (likely(cell)) {
		window->free_cells[size_class] = *cell;
		return (uint8_t *)cell;
	}

	bool has_room = size <= (size_t)(window->uncut_end - window->uncut) ? true : claim_segment(window);

	if (!has_room)
		return NULL;
	window->uncut += size;
	return window->uncut - size;
}

struct nvl_window *nvl_window_get(struct nvl_sock_group *group, const struct nvl_gather *gather,
				  uint8_t **headers, size_t len)
{
	struct nvl_window *window = gather->next_lent > gather->lent ? window_for_loans(group, gather)
								     : window_for_buffers(group, gather);
	unsigned state = window ? nvl_load(window->state) : REFUSED;

	/* A window that was refused is left to expire, and is then tried again. */
	if (state == REFUSED)
		return NULL;
	window->used_at = group->reactor->now;
	if (likely(state == REGISTERED)) {
		*headers = take_cell(window, len);
		window->sends += *headers != NULL;
		return *headers ? window : NULL;
	}
	window->wanted_bytes += gather->bytes;
	if (state == WANTED && (window->wanted_bytes >= WANTED_FROM || group->opts->zerocopy_force))
		start_pinning(window);
	else if (state == PINNED)
		finish_pinning(window);
	return NULL;
}

void nvl_window_put(struct nvl_window *window, uint8_t *headers, size_t len)
{
	void **list = &window->free_cells[cell_class(len)];

	memcpy(headers, (void *)list, sizeof(*list));
	*list = headers;
	if (!--window->sends && unlikely(is_retired(window)))
		nvl_defer(window->group->reactor, &window->group->windows.review);
}

/* The window's segments stay claimed, because the region may outlive the group. */
void nvl_window_abandon_send(struct nvl_window *window)
{
	window->sends--;
	window->own_claims = 0;
}
