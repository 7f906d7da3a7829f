/* Checking a configuration without running it, and applying one to a running target. */
#ifndef NVLANE_CONFIG_H
#define NVLANE_CONFIG_H

#include <nvlane/target.h>

#ifdef __cplusplus
extern "C" {
#endif

/* `mistake` is one line of UTF-8, "PATH:LINE: cause; remedy", and lasts until the handler returns. */
typedef void nvl_config_reporter(void *context, const char *mistake);

/* Checks a configuration file or a state file, and reports its mistakes in the order of their lines, 1,000 at
 * most. `report` may be NULL. It touches no disk, port or name server, starts no thread, and needs no target,
 * though one may be running. Options that would have no effect go to the log.
 *
 * Returns 0 if there is no mistake, -EINVAL if there is one, and another negative errno value if the file
 * cannot be read. A failure fills in `err` unless that is NULL. */
int nvl_config_check(const char *path, nvl_config_reporter *report, void *context, struct nvl_error *err);

#define NVL_APPLY_PRUNE 1U   /* also remove the objects that the file lacks */
#define NVL_APPLY_DRY_RUN 2U /* only report the changes */

/* Makes a target that has started match a configuration file, as `rpc.py apply_config` does. `report`, which
 * may be NULL, gets a line for each of the file's mistakes, or else for each change and each note. It blocks.
 *
 * Returns the number of changes, or a negative errno value. A failure undoes the changes that were made. */
int nvl_target_apply_config(struct nvl_target *target, const char *path, unsigned flags,
			    nvl_config_reporter *report, void *context, struct nvl_error *err);

#ifdef __cplusplus
}
#endif
#endif
