/* Kinds of disk of the program's own: back ends, and disks that are built on others. */
#ifndef NVLANE_DISK_H
#define NVLANE_DISK_H

#include <nvlane/method.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NVL_IO_BUFFERS_MAX 4
#define NVL_IO_BUFFER_SIZE_MAX 2097152

/* Later releases may add more, but only for a disk whose `open` asks for them. */
enum nvl_disk_op { NVL_DISK_READ, NVL_DISK_WRITE, NVL_DISK_UNMAP, NVL_DISK_ZERO, NVL_DISK_FLUSH };

/* One I/O. It is within the disk and in whole blocks; a flush has no range. It lasts until it is completed.
 * I/Os under way have no order, and may overlap. A flush must make durable all that was completed before it
 * came, on any reactor. */
struct nvl_io {
	size_t size; /* of this struct in the library that runs */
	enum nvl_disk_op op;
	unsigned reactor;     /* counted from 0; each has one thread at a time */
	uint64_t offset, len; /* in bytes */
	void *data;	      /* of a read or a write; that of a write must not be changed */
	bool durable;	      /* only with `can_fua`: it must survive a loss of power once it is completed */
	bool may_unmap;	      /* zeroing may free the space; the range must read as zeros either way */
	void *scratch[4];     /* the disk's own; NULL at first */
};

struct nvl_disk;

/* What `open` says of a disk. For one that stacks, the sizes and `read_only` come as those of the disk below.
 * Everything else that `open` may set comes as zero. */
struct nvl_disk_info {
	size_t size;	   /* of this struct in the library that runs */
	unsigned reactors; /* given: how many there are */
	void *state;	   /* passed to the kind's other functions */
	uint64_t blocks;
	uint32_t block_size;	      /* a multiple of 512, up to 128 KiB */
	uint32_t physical_block_size; /* or 0 */
	uint32_t alignment;	      /* that `data` needs: a power of 2 up to 4,096, or 0 */
	bool read_only;
	bool has_cache; /* completed writes may be lost until a flush; otherwise a back end gets none */
	bool can_fua;	/* it honours `durable`; otherwise a flush follows such a write */
	bool can_zero;	/* otherwise zeroing comes as writes */
	bool can_unmap; /* otherwise unmapping succeeds, and does nothing */
	bool unmapped_reads_zero;
	/* It stacks, is as large as the disk below, and takes that one's new size without being told. */
	bool follows_size;
	/* Optional: text that names the data for ever, such as a serial number. The UUID derives from it, and
	 * from that of the first disk below. A state file records it, and a disk that comes back with another
	 * is not served until bdev_accept_replacement. */
	char identity[256];
	/* Optional, in bytes. A write that crosses no multiple of `atomic_write_size`, a power of 2, is never
	 * torn, by a loss of power or by another write. Linux believes `physical_block_size` only up to that
	 * size. `discard_granularity` is the unit in which unmapping frees space, a multiple of `block_size`
	 * below 4 GiB. */
	uint64_t atomic_write_size, discard_granularity;
	/* It works while any one of its lower disks does, as a mirror can. Otherwise it is unavailable, and
	 * gets no commands from hosts, as soon as one of them is lost. */
	bool is_redundant;
	/* Given: names the disk in the functions that begin with nvl_disk_, until `close` returns. */
	struct nvl_disk *disk;
};

/* Set `size` to the struct's sizeof. A kind named KIND gets the methods bdev_KIND_create, bdev_KIND_delete
 * and, with `rescan`, bdev_KIND_rescan. Its disks are part of save_config and the state file, with all
 * their parameters. One that stacks gets flushes whatever `has_cache` says, and must pass them below. */
struct nvl_disk_kind {
	size_t size;
	const char *name; /* a-z and 0-9, beginning with a letter; 32 bytes at most */
	const char *help;
	const struct nvl_arg_spec *args; /* besides name, uuid and base_bdev_name; or NULL */
	bool stacks;			 /* on the disk that base_bdev_name names */
	void *context;

	/* These three may block. Each returns 0 or a negative errno value. Calls on the target fail in them
	 * with EDEADLK. `close` comes when no I/O is left, and not after a failed `open`. No flush precedes
	 * it: it must make what was written durable, so it is optional only without `has_cache`. */
	int (*open)(void *context, const struct nvl_args *args, struct nvl_disk_info *info,
		    struct nvl_error *err);
	int (*close)(void *state);
	int (*rescan)(void *state, uint64_t *blocks,
		      struct nvl_error *err); /* optional; I/O goes on meanwhile */

	/* These two run on the reactors, several at once, and must not block. `poll` is optional: a reactor
	 * calls it every turn while it has I/O that is not completed. It returns whether it found work. */
	void (*submit)(void *state, struct nvl_io *io);
	bool (*poll)(void *state, unsigned reactor);
};

/* As nvl_register_method: the texts and the table must last. */
int nvl_register_disk_kind(const struct nvl_disk_kind *kind, struct nvl_error *err);

/* One of the disks that a disk is built on. Set `size` to the struct's sizeof. */
struct nvl_lower_disk {
	size_t size;
	unsigned index; /* for nvl_io_submit_to; that of base_bdev_name is 0 */
	uint64_t blocks;
	uint32_t block_size, physical_block_size;
	bool read_only;
	uint64_t atomic_write_size, discard_granularity; /* each may be 0 */
};

/* In `open`: describes the disk that base_bdev_name, or a parameter of the type NVL_ARG_DISK or
 * NVL_ARG_DISK_TO_READ, names. Fails with ENOENT if it was left out, and with EINVAL if `lower` has no size.
 * A disk that can write to one gets flushes, and must pass them on. */
int nvl_arg_lower_disk(const struct nvl_args *args, const char *name, struct nvl_lower_disk *lower);

/* In a method: the `state` of the disk that the text parameter `name` names, if it is of that kind. It
 * lasts until the method returns or deletes the disk. */
int nvl_arg_disk(const struct nvl_args *args, const char *name, const char *kind, void **state,
		 struct nvl_error *err);

/* Ends an I/O, once, from any thread. `result` is 0, a negative errno value, or what came from below. Hosts
 * can tell ENOSPC, EROFS and ERANGE from other errors. ENOLINK is a path error: the host tries again, on
 * another path if it has one. */
void nvl_io_complete(struct nvl_io *io, int result);

/* From any thread: says that the disk has lost access to its data, or has it again. In between, hosts are
 * sent to their other paths, and the disk gets no new commands from them. Call it before failing I/O with
 * ENOLINK. */
void nvl_disk_set_available(struct nvl_disk *disk, bool is_available);

/* From any thread: says that completed writes may have been lost from the disk's cache. The next Flush of
 * each host that has written then fails. Call it before another flush is completed. */
void nvl_disk_report_lost_writes(struct nvl_disk *disk);

/* The bits of the Critical Warning field in NVMe's SMART / Health Information log. */
enum nvl_disk_warning {
	NVL_DISK_SPARE_LOW = 1 << 0,
	NVL_DISK_TEMPERATURE = 1 << 1,
	NVL_DISK_DEGRADED = 1 << 2,
	NVL_DISK_READ_ONLY = 1 << 3,
	NVL_DISK_BACKUP_FAILED = 1 << 4 /* of its volatile memory */
};

/* Set `size` to the struct's sizeof, and leave at zero what the disk does not know. */
struct nvl_disk_health {
	size_t size;
	uint32_t critical_warning; /* bits of nvl_disk_warning; none follows from the other fields */
	uint32_t temperature;	   /* in kelvins */
	uint32_t percentage_used;  /* of its rated life; hosts see at most 255 */
	bool has_spare;
	uint32_t available_spare, available_spare_threshold; /* in percent */
	uint64_t media_errors, power_cycles, power_on_hours, unsafe_shutdowns;
};

/* From any thread, also in `open`: replaces what the disk has said of its own health. Hosts see the worst of
 * that and of the disks below it. A warning that comes or goes is logged. Fails with EINVAL, and changes
 * nothing, if a value is out of range. `err` may be NULL. */
int nvl_disk_report_health(struct nvl_disk *disk, const struct nvl_disk_health *health,
			   struct nvl_error *err);

/* From any thread: has the I/O's reactor call `next`. Until then the I/O must be left alone. */
void nvl_io_continue(struct nvl_io *io, void (*next)(void *state, struct nvl_io *io));

/* The rest works only in a function that the I/O's reactor has called for this disk. */

/* Page-aligned memory that a drive can reach, until the I/O is completed. NULL beyond the limits above. */
void *nvl_io_buffer(struct nvl_io *io, size_t size);

/* `result` is 0, or a positive number to pass to nvl_io_complete. */
typedef void nvl_below_done(void *state, struct nvl_io *io, void *context, int result);

/* Starts an I/O on the disk below, on behalf of `io`; several may be under way. `data` lies in one of the
 * I/O's buffers or in its own data, which for a write may only be written out. `done` comes later, on the
 * same reactor; NULL, for the only one, completes `io`. Writing and zeroing take `durable` and `may_unmap`
 * from `io`; unmapping is durable only after a flush. Returns 0, or a negative errno value, and then `done`
 * does not come.
 */
int nvl_io_submit_below(struct nvl_io *io, enum nvl_disk_op op, uint64_t offset, uint64_t len, void *data,
			nvl_below_done *done, void *context);

/* The same for the lower disk with this index. Fails with ENODEV if there is none, and with EROFS for a
 * change to one that is `read_only`. */
int nvl_io_submit_to(struct nvl_io *io, unsigned index, enum nvl_disk_op op, uint64_t offset, uint64_t len,
		     void *data, nvl_below_done *done, void *context);

#ifdef __cplusplus
}
#endif
#endif
