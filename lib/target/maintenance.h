/* An admin's own commands to a controller, and firmware updates. Both yield, so the caller must keep the
 * controller from being detached. */
#pragma once

#include "nvme/raw.h"
#include "target/target.h"

#define NVL_FIRMWARE_SIZE_MAX ((size_t)256 * MIB)

/* Fails with EBUSY if the command could destroy or reshape a namespace that is in use. Afterwards the
 * controller's bdevs follow what the command has done. */
int nvl_target_send_raw(struct nvl_target *target, struct nvl_controller *controller,
			struct nvl_nvme_raw *raw, struct nvl_error *err);

/* Commits the image in the file, and resets the controller to activate it. If that takes another kind of
 * reset, `*needs` names it, and nothing is reset. */
int nvl_target_apply_firmware(struct nvl_target *target, struct nvl_controller *controller, const char *path,
			      const char **needs, struct nvl_error *err);
