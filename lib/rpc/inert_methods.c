/* SPDK's methods that set options of things which nvlane does not have. Its saved configurations name them.
 */
#include "rpc/method.h"

#define NUMBER(key, flag) NVL_UNSTORED(UINT, key, .cli = (flag), .help = "")
#define SWITCH(key, flags) NVL_UNSTORED(BOOL, key, .cli = (flags), .help = "")
#define WORDS(key, flag) NVL_UNSTORED(TEXT, key, .cli = (flag), .help = "")

const struct nvl_method nvl_inert_methods[] = {
	{ "iobuf_set_options", NULL, NVL_POOLS_SIZE_THEMSELVES, NVL_AT_STARTUP | NVL_LENIENT,
	  NVL_PARAMS(NUMBER("small_pool_count", NULL), NUMBER("large_pool_count", NULL),
		     NUMBER("small_bufsize", NULL), NUMBER("large_bufsize", NULL),
		     SWITCH("enable_numa", NULL)),
	  .saved_in = "iobuf" },
	{ "accel_set_options", NULL, "There are no accelerators", NVL_AT_STARTUP | NVL_LENIENT,
	  NVL_PARAMS(NUMBER("small_cache_size", NULL), NUMBER("large_cache_size", NULL),
		     NUMBER("task_count", NULL), NUMBER("sequence_count", NULL), NUMBER("buf_count", NULL)),
	  .saved_in = "accel" },
	{ "bdev_set_options", "set_bdev_options",
	  "Block I/O is part of each command, and disks are not examined", NVL_AT_STARTUP | NVL_LENIENT,
	  NVL_PARAMS(NUMBER("bdev_io_pool_size", "-p"), NUMBER("bdev_io_cache_size", "-c"),
		     SWITCH("bdev_auto_examine", "-e --auto-examine --enable-auto-examine !-d "
						 "!--no-auto-examine !--disable-auto-examine"),
		     NUMBER("iobuf_small_cache_size", NULL), NUMBER("iobuf_large_cache_size", NULL)),
	  .saved_in = "bdev" },
	{ "bdev_raid_set_options", NULL, "There is no RAID", NVL_ANY_TIME | NVL_LENIENT,
	  NVL_PARAMS(NUMBER("process_window_size_kb", "-w"), NUMBER("process_max_bandwidth_mb_sec", "-b")),
	  .saved_in = "bdev" },
	{ "bdev_nvme_set_hotplug", "set_bdev_nvme_hotplug",
	  "A new drive is attached only by bdev_nvme_attach_controller", NVL_AT_RUNTIME | NVL_LENIENT,
	  NVL_PARAMS(SWITCH("enable", "-e --hotplug !-d !--disable !--no-hotplug"),
		     NUMBER("period_us", "-r")),
	  .saved_in = "bdev" },
	{ "framework_set_scheduler", NULL, "Reactors keep their cores, and sleep when idle",
	  NVL_ANY_TIME | NVL_LENIENT,
	  NVL_PARAMS(WORDS("name", NULL), NUMBER("period", "-p"), NUMBER("load_limit", NULL),
		     NUMBER("core_limit", NULL), NUMBER("core_busy", NULL), WORDS("mappings", NULL)),
	  .positional = "name", .saved_in = "scheduler" },
	{ "scheduler_set_options", NULL, "Reactors keep their cores, and sleep when idle",
	  NVL_AT_STARTUP | NVL_LENIENT,
	  NVL_PARAMS(NUMBER("scheduling_core", "-s"), WORDS("isolated_core_mask", "-i")),
	  .saved_in = "scheduler" },
	NVL_METHODS_END,
};
