/* What the program's own methods and disks share. */
#pragma once

#include "api/api.h"
#include "rpc/method.h"

#include <nvlane/disk.h>

struct nvl_args {
	const struct nvl_param *table;
	const void *values;
	struct nvl_target *target; /* NULL outside a method */
	bool has_lock;
	const struct nvl_bdev *bdev; /* the disk that is being opened, or NULL */
};

/* A program's parameters as the library's own table, and the size of the struct that it describes. */
struct nvl_arg_table {
	struct nvl_param rows[NVL_ARGS_MAX + 4];
	size_t size;
};

/* Appends to the rows that `table` has. */
int nvl_arg_table_add(struct nvl_arg_table *table, const struct nvl_arg_spec *specs, struct nvl_error *err);
int nvl_vendor_check_name(const char *what, const char *name, bool underscores, size_t longest,
			  struct nvl_error *err);
int nvl_vendor_check_help(const char *name, const char *help, struct nvl_error *err);

/* Turns what a program's function has returned, and left in `err`, into a negative errno value with a
 * message. */
int nvl_vendor_outcome(int rc, const char *who, struct nvl_error *err);

/* Nonzero while this thread is in a program's function that must not call on the target. */
extern __thread unsigned nvl_vendor_barred;

/* Nonzero while this thread is in a program's method. */
extern __thread unsigned nvl_vendor_methods_running;

#define nvl_with_calls_barred(call)                                                                          \
	({                                                                                                   \
		nvl_vendor_barred++;                                                                         \
		int nvl_barred_outcome = (call);                                                             \
		nvl_vendor_barred--;                                                                         \
		nvl_barred_outcome;                                                                          \
	})

/* Only an upgrade closes a disk that stays. */
enum nvl_vendor_phase {
	NVL_VENDOR_OPEN,
	NVL_VENDOR_CLOSING,
	NVL_VENDOR_CLOSED,
	NVL_VENDOR_ABANDONED, /* it is still closing, and is opened again by the thread that closes it */
	NVL_VENDOR_LOST,      /* it could not be opened again */
};

struct nvl_vendor_disk {
	struct nvl_bdev base;
	const struct nvl_disk_kind *kind;
	struct nvl_disk_info info;
	uint8_t phase;
	int close_result;
	/* The arguments of bdev_KIND_create: one struct nvl_bdev_opts, followed by the kind's own. */
	struct nvl_bdev_opts args[];
};

struct nvl_vendor_channel {
	struct nvl_bdev_channel base;
	struct nvl_vendor_io *free;
	unsigned posting; /* other threads that may still be touching the reactor's mailbox */
};

static inline bool nvl_vendor_is_open(const struct nvl_vendor_disk *disk)
{
	return nvl_load(disk->phase) == NVL_VENDOR_OPEN;
}

/* For upgrades. The second fails unless the disk is as it was. */
int nvl_vendor_close(struct nvl_vendor_disk *disk);
int nvl_vendor_open_again(struct nvl_vendor_disk *disk, struct nvl_error *err);
extern const struct nvl_bdev_handover nvl_vendor_handover;

void nvl_vendor_open_channel(struct nvl_bdev_channel *channel);
void nvl_vendor_close_channel(struct nvl_bdev_channel *channel);
uint8_t nvl_vendor_lacks(const struct nvl_vendor_disk *disk);
void nvl_vendor_submit(struct nvl_bdev_io *upper);
