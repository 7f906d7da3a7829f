/* What the methods about arrays share with others. Private to lib/rpc. */
#pragma once

#include "config/arrays.h"
#include "rpc/method.h"

extern const struct nvl_method nvl_raid_methods[], nvl_raid_queries[];

/* Adds "raid" to the `driver_specific` of an array's bdev. */
void nvl_put_array_details(struct json_object *details, const struct nvl_config *config,
			   const struct nvl_bdev *bdev);
