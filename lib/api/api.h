#pragma once

#include "metrics/metrics.h"
#include "rpc/rpc.h"

#include <nvlane/target.h>

/* Copies an options struct of any release into one of this release. Each starts with its own size. */
int nvl_api_copy_opts(void *ours, size_t our_size, const void *theirs, struct nvl_error *err);

/* Every call that takes the target's locks or waits for a reactor goes through here. Gives the result of
 * `work`, which runs on a temporary thread if the caller has reactors to turn. Without running it, this fails
 * with EDEADLK inside a turn, and with EAGAIN if there is no thread to be had. `work` may free the target. */
int nvl_api_blocking(struct nvl_target *target, int (*work)(void *arg), void *arg, struct nvl_error *err);
