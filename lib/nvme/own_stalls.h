/* Keeps a stall of our own from counting against a controller. Private to lib/nvme.
 *
 * The process may be stopped or starved, and a queue's thread may be a fio job that sleeps. Commands then lie
 * unsent and answers unread, so that time is added to every deadline. The monitor and each queue notice their
 * own stalls. */
#pragma once

#include "nvme/transport.h"
#include "util/clock.h"

/* Returns the time without the monitor's stalls. Whoever uses the admin queue must call this at least every
 * 100 ms while waiting, since a long gap between calls counts as a stall. */
uint64_t nvl_nvme_running_time(struct nvl_nvme_ctrlr *ctrlr);

/* Like nvl_wait_until, with a timeout in running time. The last poll comes after the deadline. */
#define nvl_nvme_wait_until(ctrlr, condition, timeout)                                                       \
	({                                                                                                   \
		uint64_t nvl_end = nvl_nvme_running_time(ctrlr) + (timeout);                                 \
		bool nvl_is_late;                                                                            \
		nvl_wait_until(                                                                              \
			(nvl_is_late = nvl_nvme_running_time(ctrlr) >= nvl_end, (condition) || nvl_is_late), \
			NVL_NVME_NEVER / 2);                                                                 \
	})

/* Makes a queue's commands younger by the time for which its thread has not polled it. */
void nvl_nvme_excuse_queue(struct nvl_nvme_queue *queue, uint64_t stall, uint64_t now);
