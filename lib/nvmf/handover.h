/* What lib/nvmf does in an upgrade; see target/handover.h for the order of the steps.
 *
 * While it is paused, every command except Keep Alive is parked before it begins. Transports may go on
 * reading and sending. The time limits for Keep Alive, Connect and authentication stand still. */
#pragma once

#include "handover/record.h"
#include "nvmf/qpair.h"

/* These four run on the control thread. */

/* Returns when no command is running. Those that only wait, such as for a rate limit, are parked too. If a
 * disk keeps one for longer than `patience`, it fails with ETIMEDOUT, names the disk, and stays paused. */
int nvl_nvmf_pause(struct nvl_nvmf *nvmf, uint64_t patience, struct nvl_error *err);
/* Begins the parked commands. It does nothing unless the target is paused. Resume the transports' input
 * first: the writes that have lain unread can then begin in the order of their arrival, and none is refused
 * for being older than another. */
void nvl_nvmf_resume(struct nvl_nvmf *nvmf);

/* Adds its members to the open object. The target must be paused, and the reactors parked. */
void nvl_nvmf_save(struct nvl_nvmf *nvmf, struct nvl_writer *writer);
/* For a target that has its configuration, and no connection yet. It pauses the target, and makes the
 * controllers. A controller that has no admin queue by nvl_nvmf_resume ends then. */
int nvl_nvmf_restore(struct nvl_nvmf *nvmf, struct nvl_reader saved, struct nvl_error *err);

/* For transports, which keep the member "queue" in the object of each connection. */

/* False for a queue pair that is ending anyway. The conditions of nvl_nvmf_save hold for these two. */
bool nvl_qpair_is_carried(const struct nvl_qpair *qp);
void nvl_qpair_save(const struct nvl_qpair *qp, struct nvl_writer *writer);

/* Call it on `reactor`, after nvl_qpair_init, in place of nvl_admission_launch. The queue pair joins that
 * reactor at once, and `arrive` is not called. Each request is back in its old slot, and those that the
 * transport had are again NVL_REQ_RECEIVING or NVL_REQ_REPLYING, with their data. The transport's own fields
 * of a request are zero. After a false result the queue pair is closing. */
bool nvl_qpair_restore(struct nvl_qpair *qp, struct nvl_reactor *reactor, struct nvl_reader connection);
