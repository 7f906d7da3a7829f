/* What the table does while disks come back from an upgrade. Private to lib/config. */
#pragma once

#include "config/object.h"

/* Whether making it now would lengthen the pause. */
bool nvl_object_must_return_later(const struct nvl_object *object);

/* Lets the retrying threads work until all disks are back, or for NVL_RETURN_PATIENCE. */
void nvl_config_await_return(struct nvl_config *config);
