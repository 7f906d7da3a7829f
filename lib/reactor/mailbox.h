/* Messages to a reactor, from any thread. A message is embedded in the object that it is about, so posting
 * never allocates and cannot fail. */
#pragma once

#include "util/base.h"

struct nvl_msg {
	struct nvl_msg *next;
	void (*deliver)(struct nvl_msg *msg);
};

struct nvl_mailbox {
	struct nvl_msg *newest;
	bool asleep;
	int wake_fd;
} NVL_OWN_LINE;

void nvl_mailbox_post(struct nvl_mailbox *box, struct nvl_msg *msg, void (*deliver)(struct nvl_msg *));

/* Delivers the waiting messages, oldest first. Returns false if there were none. */
bool nvl_mailbox_deliver(struct nvl_mailbox *box);

/* Between these two calls, posting a message makes `wake_fd` readable. nvl_mailbox_begin_sleep returns false
 * if a message is already waiting. */
bool nvl_mailbox_begin_sleep(struct nvl_mailbox *box);
void nvl_mailbox_end_sleep(struct nvl_mailbox *box, bool woken);
