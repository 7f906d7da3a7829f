/* What the methods about stores and volumes share. Private to lib/rpc. */
#pragma once

#include "config/stores.h"
#include "rpc/method.h"

/* Exactly one of the two must be given. */
int nvl_check_store_selector(struct nvl_call *call, const char *uuid_key, const char *uuid, const char *name);

/* Completes a volume's row of bdev_get_bdevs. It replaces the aliases and the disks below. */
void nvl_put_volume_details(struct json_object *row, const struct nvl_bdev *bdev);
