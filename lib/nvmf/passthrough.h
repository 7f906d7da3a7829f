/* Admin commands that only read, and that the drive answers for a subsystem which lies on one drive. The
 * options of nvmf_set_config turn each kind on. Call these on the admin queue's reactor. */
#pragma once

#include "nvmf/qpair.h"
#include "spec/identify.h"

/* For a new namespace, on the control thread. It sets `drive` and `drive_nsid`. */
void nvl_ns_find_drive(struct nvl_ns *ns);

/* Puts the drive's facts into Identify Controller data. They come from memory, so a host that connects never
 * waits for the drive. */
void nvl_passthrough_describe(const struct nvl_subsystem *subsystem, struct nvl_id_ctrlr *id);

/* Returns a namespace on the drive that is to answer an Identify or a Get Log Page, or NULL. */
struct nvl_ns *nvl_passthrough_route(const struct nvl_req *req);
/* Sends the command there, and completes the request, in 5 s at most. */
void nvl_passthrough_run(struct nvl_req *req, struct nvl_ns *ns, uint32_t len);
