/* A disk that has lost writes fails one flush. That is not enough when several hosts use the disk, or when
 * the flush was the target's own. So the next Flush of every host that has written fails too, whichever of
 * its controllers it uses, and even if it has connected anew. */
#pragma once

#include "nvmf/qpair.h"

/* The caller holds the nvmf lock. */
void nvl_ns_note_lost_writes(struct nvl_ns *ns);

/* Returns the status for a request whose flush of `req->ns` has ended with `status`. */
uint16_t nvl_req_flush_status(struct nvl_req *req, uint16_t status);
