#pragma once

#include "metrics/metrics.h"
#include "rpc/rpc.h"

#include <nvlane/target.h>

/* Copies an options struct of any release into one of this release. Each starts with its own size. */
int nvl_api_copy_opts(void *ours, size_t our_size, const void *theirs, struct nvl_error *err);
