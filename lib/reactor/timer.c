#include "reactor/timer.h"

static struct nvl_timer *meld(struct nvl_timer *a, struct nvl_timer *b)
{
	if (!a || !b)
		return a ? a : b;

	struct nvl_timer *parent = b->due < a->due ? b : a, *child = parent == a ? b : a;

	child->before = parent;
	child->sibling = parent->child;
	if (child->sibling)
		child->sibling->before = child;
	parent->child = child;
	return parent;
}

/* Melds neighbouring siblings in pairs from the left, and then melds the pairs from the right. This keeps the
 * heap shallow. */
static struct nvl_timer *meld_siblings(struct nvl_timer *first)
{
	struct nvl_timer *pairs = NULL, *root = NULL;

	while (first) {
		struct nvl_timer *second = first->sibling, *rest = second ? second->sibling : NULL;
		struct nvl_timer *pair = meld(first, second);

		pair->sibling = pairs;
		pairs = pair;
		first = rest;
	}
	while (pairs) {
		struct nvl_timer *pair = pairs;

		pairs = pair->sibling;
		pair->sibling = NULL;
		root = meld(root, pair);
	}
	return root;
}

/* A timer that is still armed on one reactor must not be armed or cancelled on another. */
static void check_heap(NVL_UNUSED const struct nvl_timers *timers, NVL_UNUSED struct nvl_timer *timer)
{
#if NVL_ASSERTIONS
	nvl_assert(!nvl_timer_armed(timer) || timer->heap == timers);
	timer->heap = timers;
#endif
}

void nvl_timer_cancel(struct nvl_timers *timers, struct nvl_timer *timer)
{
	if (!nvl_timer_armed(timer))
		return;
	check_heap(timers, timer);
	if (timer == timers->first) {
		timers->first = NULL;
	} else {
		if (timer->before->child == timer)
			timer->before->child = timer->sibling;
		else
			timer->before->sibling = timer->sibling;
		if (timer->sibling)
			timer->sibling->before = timer->before;
	}
	timers->first = meld(timers->first, meld_siblings(timer->child));
	timer->due = 0;
}

void nvl_timer_arm(struct nvl_timers *timers, struct nvl_timer *timer, uint64_t due)
{
	nvl_timer_cancel(timers, timer);
	check_heap(timers, timer);
	timer->due = NVL_MAX(due, 1);
	timer->child = timer->sibling = timer->before = NULL;
	timers->first = meld(timers->first, timer);
}

void nvl_timers_run(struct nvl_timers *timers, uint64_t now)
{
	for (struct nvl_timer *timer; (timer = timers->first) && timer->due <= now;) {
		nvl_timer_cancel(timers, timer);
		timer->fire(timer);
	}
}
