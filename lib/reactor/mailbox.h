/* Messages to a reactor, from any thread. A message is part of its subject, so posting cannot fail. */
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

/* Delivers what has arrived, oldest first. False if nothing had. */
bool nvl_mailbox_deliver(struct nvl_mailbox *box);

/* Between these two, posting makes `wake_fd` readable. The first is false if there is mail already. */
bool nvl_mailbox_begin_sleep(struct nvl_mailbox *box);
void nvl_mailbox_end_sleep(struct nvl_mailbox *box, bool woken);
