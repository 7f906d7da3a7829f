/* Finding a PCIe drive again after its address has changed. */
#pragma once

#include "bdev/controller.h"

/* State files store this text. */
void nvl_drive_identify(const struct nvl_nvme_ctrlr *ctrlr, char identity[NVL_DRIVE_IDENTITY_SIZE]);

/* Like nvl_controller_attach, but takes only the drive that has `opts->identity`, at whatever address that is
 * now. Gives ESTALE if that drive is not found and another one is at `traddr`. Only one thread at a time may
 * call this. */
int nvl_drive_attach_known(const struct nvl_controller_opts *opts, const struct nvl_controller_env *env,
			   struct nvl_controller **out, struct nvl_error *err);
