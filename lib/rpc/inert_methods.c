/* SPDK's methods that set options of things which nvlane does not have. Its saved configurations name them.
 */
#include "rpc/method.h"

#define NUMBER(key, flag) NVL_UNSTORED(UINT, key, .cli = (flag), .help = "")
#define SWITCH(key, flags) NVL_UNSTORED(BOOL, key, .cli = (flags), .help = "")
#define WORDS(key, flag) NVL_UNSTORED(TEXT, key, .cli = (flag), .help = "")
#define NO_SCHEDULER "Reactors keep their cores, and sleep when idle"

/* What they were given is saved all the same, in `section`. */
#define INERT(name, old_name, why, phases, section, ...)                                                     \
	name, old_name, why, (phases) | NVL_LENIENT | NVL_INERT, NVL_PARAMS(__VA_ARGS__),                    \
		.kind = &(const struct nvl_kind)NVL_SETTING_KIND(name, section, NVL_PARAMS(__VA_ARGS__),     \
								 .only_tunes = true),                        \
		.edit = nvl_method_set_options

const struct nvl_method nvl_inert_methods[] = {
	{ INERT("iobuf_set_options", NULL, NVL_POOLS_SIZE_THEMSELVES, NVL_AT_STARTUP, "iobuf",
		NUMBER("small_pool_count", NULL), NUMBER("large_pool_count", NULL),
		NUMBER("small_bufsize", NULL), NUMBER("large_bufsize", NULL), SWITCH("enable_numa", NULL)) },
	{ INERT("accel_set_options", NULL, "There are no accelerators", NVL_AT_STARTUP, "accel",
		NUMBER("small_cache_size", NULL), NUMBER("large_cache_size", NULL),
		NUMBER("task_count", NULL), NUMBER("sequence_count", NULL), NUMBER("buf_count", NULL)) },
	{ INERT("bdev_nvme_set_hotplug", "set_bdev_nvme_hotplug",
		"A new drive is attached only by bdev_nvme_attach_controller", NVL_AT_RUNTIME, "bdev",
		SWITCH("enable", "-e --hotplug !-d !--disable !--no-hotplug"), NUMBER("period_us", "-r")) },
	{ INERT("framework_set_scheduler", NULL, NO_SCHEDULER, NVL_ANY_TIME, "scheduler", WORDS("name", NULL),
		NUMBER("period", "-p"), NUMBER("load_limit", NULL), NUMBER("core_limit", NULL),
		NUMBER("core_busy", NULL), WORDS("mappings", NULL)),
	  .positional = "name" },
	{ INERT("scheduler_set_options", NULL, NO_SCHEDULER, NVL_AT_STARTUP, "scheduler",
		NUMBER("scheduling_core", "-s"), WORDS("isolated_core_mask", "-i")) },
	NVL_METHODS_END,
};
