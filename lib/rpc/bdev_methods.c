/* Methods that create, change and delete disks. A row's `data` is its back end. */
#include "rpc/method.h"

#include "bdev/faults.h"
#include "bdev/qos.h"

struct bdev_args {
	char name[NVL_BDEV_NAME_SIZE];
	uint64_t new_size, latency_us;
	uint32_t latency_type;
};

int nvl_bdev_method_create(struct nvl_call *call, const void *args)
{
	struct nvl_bdev *bdev;
	int rc = nvl_target_create_bdev(call->target, call->method->data, args, &bdev, call->err);

	if (!rc && bdev->driver != &nvl_error_driver) /* SPDK answers that one with true */
		nvl_call_result(call, json_object_new_string(bdev->opts.name));
	return rc;
}

struct nvl_bdev *nvl_call_find_disk(struct nvl_call *call, const char *name)
{
	const struct nvl_bdev_driver *driver = call->method->data;
	struct nvl_bdev *bdev = nvl_target_find_bdev(call->target, name, call->err);

	if (!bdev || bdev->driver == driver)
		return bdev;
	nvl_error_set(call->err, ENODEV, "No such device: bdev '%s' is of the kind %s, not %s", name,
		      bdev->driver->name, driver->name);
	return NULL;
}

int nvl_bdev_method_delete(struct nvl_call *call, const void *args)
{
	struct nvl_bdev *bdev = nvl_call_find_disk(call, args);

	return bdev ? nvl_target_delete_bdev(call->target, bdev, call->err) : -ENODEV;
}

static int rescan(struct nvl_call *call, const void *args)
{
	struct nvl_bdev *bdev = nvl_call_find_disk(call, ((const struct bdev_args *)args)->name);

	return bdev ? nvl_target_rescan_bdev(call->target, bdev, call->err) : -ENODEV;
}

static int resize(struct nvl_call *call, const void *arguments)
{
	const struct bdev_args *args = arguments;
	struct nvl_bdev *bdev = nvl_call_find_disk(call, args->name);

	if (!bdev)
		return -ENODEV;

	uint64_t blocks = args->new_size * MIB / bdev->block_size;

	if (blocks < bdev->blocks)
		return nvl_fail(call->err, EINVAL, "new_size %" PRIu64 " MiB would make '%s' smaller",
				args->new_size, args->name);
	return nvl_target_resize_bdev(call->target, bdev, blocks);
}

static int update_latency(struct nvl_call *call, const void *arguments)
{
	const struct bdev_args *args = arguments;
	struct nvl_bdev *bdev = nvl_call_find_disk(call, args->name);

	if (!bdev)
		return -ENODEV;
	nvl_store(bdev->opts.latency_us[args->latency_type], args->latency_us);
	return 0;
}

static int inject_error(struct nvl_call *call, const void *args)
{
	struct nvl_bdev *bdev = nvl_call_find_disk(call, ((const struct nvl_fault *)args)->name);

	return bdev ? nvl_fault_inject(bdev, args, call->err) : -ENODEV;
}

static int resume_pending(struct nvl_call *call, const void *args)
{
	struct nvl_bdev *bdev = nvl_call_find_disk(call, ((const struct bdev_args *)args)->name);

	if (!bdev)
		return -ENODEV;
	nvl_fault_resume(bdev);
	return 0;
}

struct qos_args {
	uint64_t limits[NVL_QOS_LIMITS]; /* first, for nvl_qos_params */
	char name[NVL_BDEV_NAME_SIZE];
};

#define LIMIT(key, index, text)                                                                              \
	{                                                                                                    \
		.name = (key), .type = NVL_PARAM_UINT, .offset = (index) * sizeof(uint64_t),                 \
		.size = sizeof(uint64_t), .max = NVL_QOS_RATE_MAX,                                           \
		.help = text "; 0 for no limit, and unchanged if left out"                                   \
	}
#define LIMITS                                                                                               \
	LIMIT("rw_ios_per_sec", NVL_QOS_IOS, "Reads and writes a second"),                                   \
		LIMIT("rw_mbytes_per_sec", NVL_QOS_MIB, "MiB read and written a second"),                    \
		LIMIT("r_mbytes_per_sec", NVL_QOS_READ_MIB, "MiB read a second"),                            \
		LIMIT("w_mbytes_per_sec", NVL_QOS_WRITE_MIB, "MiB written a second")

const struct nvl_param nvl_qos_params[] = { LIMITS, NVL_PARAMS_END };

static int set_limits(struct nvl_call *call, const void *arguments)
{
	struct qos_args args = *(const struct qos_args *)arguments;
	struct nvl_bdev *bdev = nvl_target_find_bdev(call->target, args.name, call->err);
	bool any = false;

	if (!bdev)
		return -ENODEV;
	for (const struct nvl_param *limit = nvl_qos_params; limit->name; limit++)
		any |= json_object_object_get(call->request->params, limit->name) != NULL;
	if (!any)
		return nvl_fail(call->err, EINVAL, "no limit is given; name one, such as rw_ios_per_sec");
	memcpy(args.limits, bdev->limits, sizeof(args.limits));
	nvl_call_overlay(call, &args);
	return nvl_qos_set(bdev, args.limits, call->err);
}

/* Disks are ready as soon as they are created. */
static int wait_for_examine(NVL_UNUSED struct nvl_call *call, NVL_UNUSED const void *args)
{
	return 0;
}

#define NAME NVL_PARAM(TEXT, struct bdev_args, name, .flags = NVL_REQUIRED, .help = "The disk")
#define CREATE(kind)                                                                                         \
	NVL_AT_RUNTIME, nvl_##kind##_params, sizeof(struct nvl_bdev_opts), .run = nvl_bdev_method_create,    \
									   .data = &nvl_##kind##_driver
#define ON_DISK(kind, action)                                                                                \
	NVL_AT_RUNTIME, NVL_ARGS(struct bdev_args, NAME), .positional = "name", .run = (action),             \
							  .data = &nvl_##kind##_driver

static const struct nvl_param latency_params[] = {
	{ .name = "delay_bdev_name",
	  .type = NVL_PARAM_TEXT,
	  .flags = NVL_REQUIRED,
	  .offset = offsetof(struct bdev_args, name),
	  .size = NVL_BDEV_NAME_SIZE,
	  .help = "The delay disk" },
	NVL_PARAM(CHOICE, struct bdev_args, latency_type, .flags = NVL_REQUIRED,
		  .choices = NVL_CHOICES("avg_read", "avg_write", "p99_read", "p99_write"),
		  .help = "Which latency"),
	NVL_PARAM(UINT, struct bdev_args, latency_us, .flags = NVL_REQUIRED, .max = NVL_LATENCY_MAX_US,
		  .help = "Microseconds, for I/O that begins from now on"),
	NVL_PARAMS_END,
};

const struct nvl_method nvl_bdev_methods[] = {
	{ "bdev_malloc_create", "construct_malloc_bdev", "Create a RAM disk", CREATE(malloc),
	  .positional = "total_size block_size" },
	{ "bdev_malloc_delete", "delete_malloc_bdev", "Delete a RAM disk",
	  ON_DISK(malloc, nvl_bdev_method_delete) },
	{ "bdev_null_create", "construct_null_bdev", "Create a disk that forgets writes and reads as zeros",
	  CREATE(null), .positional = "name total_size block_size" },
	{ "bdev_null_delete", "delete_null_bdev", "Delete a null disk",
	  ON_DISK(null, nvl_bdev_method_delete) },
	{ "bdev_null_resize", NULL, "Make a null disk larger", NVL_AT_RUNTIME,
	  NVL_ARGS(struct bdev_args, NAME,
		   NVL_PARAM(UINT, struct bdev_args, new_size, .flags = NVL_REQUIRED, .min = 1,
			     .max = INT64_MAX / MIB, .help = "Size in MiB")),
	  .positional = "name new_size", .run = resize, .data = &nvl_null_driver },
	{ "bdev_aio_create", "construct_aio_bdev", "Use a file or block device as a disk, through Linux AIO",
	  CREATE(aio), .positional = "filename name block_size?" },
	{ "bdev_aio_delete", "delete_aio_bdev", "Flush and close an aio disk; its file stays",
	  ON_DISK(aio, nvl_bdev_method_delete) },
	{ "bdev_aio_rescan", NULL, "Take an aio disk's new size, and tell the hosts", ON_DISK(aio, rescan) },
	{ "bdev_uring_create", NULL, "Use a file or block device as a disk, through io_uring", CREATE(uring),
	  .positional = "filename name block_size?" },
	{ "bdev_uring_delete", NULL, "Flush and close a uring disk; its file stays",
	  ON_DISK(uring, nvl_bdev_method_delete) },
	{ "bdev_uring_rescan", NULL, "Take a uring disk's new size, and tell the hosts",
	  ON_DISK(uring, rescan) },
	{ "bdev_delay_create", NULL, "Put a slow disk on top of another", CREATE(delay) },
	{ "bdev_delay_delete", NULL, "Delete a delay disk; the one below stays",
	  ON_DISK(delay, nvl_bdev_method_delete) },
	{ "bdev_delay_update_latency", NULL, "Change one of a delay disk's latencies", NVL_AT_RUNTIME,
	  latency_params, sizeof(struct bdev_args), .positional = "delay_bdev_name latency_type latency_us",
	  .run = update_latency, .data = &nvl_delay_driver },
	{ "bdev_error_create", "construct_error_bdev",
	  "Put a disk that can be made to fail on top of another", CREATE(error), .positional = "base_name" },
	{ "bdev_error_delete", "delete_error_bdev", "Delete an error disk; the one below stays",
	  ON_DISK(error, nvl_bdev_method_delete) },
	/* These two must get through while a removal waits for the I/O that the disk holds. */
	{ "bdev_error_inject_error", "bdev_inject_error", "Plan faults on an error disk; they are not saved",
	  NVL_QUERY, nvl_fault_params, sizeof(struct nvl_fault), .positional = "name io_type error_type",
	  .run = inject_error, .data = &nvl_error_driver },
	{ "bdev_error_resume_pending", NULL, "Let an error disk's held I/O go on, and hold no more",
	  NVL_QUERY, NVL_ARGS(struct bdev_args, NAME), .positional = "name", .run = resume_pending,
	  .data = &nvl_error_driver },
	{ "bdev_set_qos_limit", "set_bdev_qos_limit", "Limit a disk's rate of reads and writes",
	  NVL_AT_RUNTIME,
	  NVL_ARGS(struct qos_args,
		   NVL_PARAM(TEXT, struct qos_args, name, .flags = NVL_REQUIRED, .help = "The disk"), LIMITS),
	  .positional = "name", .run = set_limits },
	{ "bdev_wait_for_examine", NULL, "Answer once every disk is ready", NVL_AT_RUNTIME,
	  .run = wait_for_examine },
	NVL_METHODS_END,
};
