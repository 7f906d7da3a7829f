/* The summary of health in lists. Private to lib/rpc. */
#pragma once

#include "bdev/health.h"
#include "jsonrpc/build.h"
#include "nvme/nvme.h"

/* Each adds the member `health`, unless nothing is known. */
void nvl_put_health(struct json_object *row, const struct nvl_health *health);
void nvl_put_controller_health(struct json_object *row, struct nvl_nvme_ctrlr *ctrlr);
