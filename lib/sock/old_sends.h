/* The sends without a copy that the previous program has left unfinished in an upgrade.
 *
 * io_uring's reports of them have gone with the old ring. But the kernel needs a send's memory only until the
 * peer has acknowledged its bytes, or the connection has been reset. */
#pragma once

#include "sock/sock.h"

/* In the old program, while the reactors are parked: visits all that unreported sends have borrowed. */
void nvl_old_sends_visit(const struct nvl_sock_layer *layer,
			 void (*visit)(const struct nvl_lent *lent, void *arg), void *arg);

/* In the new program, before it has sent anything: notes how much each TCP socket of the process has queued.
 * Only the first call does anything. */
void nvl_old_sends_find(void);
/* Whether the kernel may still read those bytes. It never blocks, and only one reactor may call it. */
bool nvl_old_sends_remain(uint64_t now);
