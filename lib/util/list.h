/* An intrusive, circular, doubly linked list. A head needs nvl_list_init; a zeroed link is on no list. */
#pragma once

#include "util/assert.h"
#include "util/base.h"

struct nvl_list {
	struct nvl_list *next, *prev;
#if NVL_ASSERTIONS
	/* Points to the link itself while it is on a list. `next` cannot tell that for a link that is
	 * uninitialised, or shares a union with other data. It is volatile, or the compiler would drop the
	 * store that clears it before a free(). */
	const struct nvl_list *volatile self;
#endif
};

/* Asserts that a link is never put on a list while it is on one already. */
static inline void nvl_list_track(NVL_UNUSED struct nvl_list *link, NVL_UNUSED bool is_linked)
{
#if NVL_ASSERTIONS
	/* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): garbage passes */
	nvl_assert(!is_linked || link->self != link);
	link->self = is_linked ? link : NULL;
#endif
}

static inline void nvl_list_init(struct nvl_list *head)
{
	head->next = head->prev = head;
}

static inline bool nvl_list_empty(const struct nvl_list *head)
{
	return head->next == head;
}

static inline bool nvl_list_linked(const struct nvl_list *link)
{
	return link->next != NULL;
}

static inline void nvl_list_append(struct nvl_list *head, struct nvl_list *link)
{
	nvl_list_track(link, true);
	link->prev = head->prev;
	link->next = head;
	head->prev->next = link;
	head->prev = link;
}

static inline void nvl_list_append_once(struct nvl_list *head, struct nvl_list *link)
{
	if (!nvl_list_linked(link))
		nvl_list_append(head, link);
}

/* Does nothing to a link that is on no list. */
static inline void nvl_list_remove(struct nvl_list *link)
{
	if (!nvl_list_linked(link))
		return;
	link->prev->next = link->next;
	link->next->prev = link->prev;
	link->next = NULL;
	nvl_list_track(link, false);
}

static inline struct nvl_list *nvl_list_pop(struct nvl_list *head)
{
	struct nvl_list *first = head->next;

	if (first == head)
		return NULL;
	head->next = first->next;
	first->next->prev = head;
	first->next = NULL;
	nvl_list_track(first, false);
	return first;
}

/* Makes `to` a list of everything that was on `from`. */
static inline void nvl_list_take_all(struct nvl_list *to, struct nvl_list *from)
{
	nvl_list_init(to);
	if (nvl_list_empty(from))
		return;
	*to = *from;
	to->next->prev = to->prev->next = to;
	nvl_list_init(from);
}

static inline void *nvl_list_item(const struct nvl_list *head, struct nvl_list *link, size_t offset)
{
	return link && link != head ? (char *)link - offset : NULL;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` and `item` form a declaration */
#define nvl_list_at(head, link, type, member) ((type *)nvl_list_item((head), (link), offsetof(type, member)))
#define nvl_list_first(head, type, member) nvl_list_at(head, (head)->next, type, member)

/* The body may remove `item`, but no other. */
#define nvl_list_for_each(item, head, type, member)                                                          \
	for (type *item = nvl_list_first(head, type, member), *item##_next;                                  \
	     item && (item##_next = nvl_list_at(head, item->member.next, type, member), true);               \
	     item = item##_next)

/* Takes items off the list until it is empty. The body may add and remove any. */
#define nvl_list_drain(item, head, type, member)                                                             \
	for (type * item; (item = nvl_list_at(head, nvl_list_pop(head), type, member));)
/* NOLINTEND(bugprone-macro-parentheses) */
