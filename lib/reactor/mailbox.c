#include "reactor/mailbox.h"

#include <sys/eventfd.h>

void nvl_mailbox_post(struct nvl_mailbox *box, struct nvl_msg *msg, void (*deliver)(struct nvl_msg *))
{
	struct nvl_msg *newest = nvl_load(box->newest);

	msg->deliver = deliver;
	do
		msg->next = newest;
	while (!__atomic_compare_exchange_n(&box->newest, &newest, msg, true, __ATOMIC_SEQ_CST,
					    __ATOMIC_RELAXED));
	if (!newest && __atomic_load_n(&box->asleep, __ATOMIC_SEQ_CST))
		eventfd_write(box->wake_fd, 1);
}

bool nvl_mailbox_deliver(struct nvl_mailbox *box)
{
	struct nvl_msg *oldest = NULL, *msg;

	if (likely(!nvl_load(box->newest)))
		return false;
	for (struct nvl_msg *next = __atomic_exchange_n(&box->newest, NULL, __ATOMIC_ACQUIRE);
	     (msg = next);) {
		next = msg->next;
		msg->next = oldest;
		oldest = msg;
	}
	while ((msg = oldest)) {
		oldest = msg->next;
		msg->deliver(msg);
	}
	return true;
}

bool nvl_mailbox_begin_sleep(struct nvl_mailbox *box)
{
	__atomic_store_n(&box->asleep, true, __ATOMIC_SEQ_CST);
	return !__atomic_load_n(&box->newest, __ATOMIC_SEQ_CST);
}

void nvl_mailbox_end_sleep(struct nvl_mailbox *box, bool woken)
{
	nvl_store(box->asleep, false);
	if (woken)
		eventfd_read(box->wake_fd, &(eventfd_t){ 0 });
}
