/* The namespaces under test, their controllers, and which core drives which. */
#pragma once

#include "bdev/controller.h"
#include "search.h"

#define DISKS_MAX 4096U
#define DISK_NAME_SIZE 600
/* An I/O that takes longer is given up. A lost controller is, after 60 s. */
#define PATIENCE (90 * SEC)

/* What has succeeded, counted as the drive counts it. The index is NVL_BDEV_READ or NVL_BDEV_WRITE. */
struct traffic {
	uint64_t commands[2], bytes[2];
};

struct disk {
	char name[DISK_NAME_SIZE];
	const struct transport_id *id;
	struct nvl_bdev *bdev;
	uint64_t size;
	uint32_t nsid;
	uint64_t command_max, boundary; /* in bytes: what makes the driver split an I/O */
	struct nvl_uuid identity;	/* the same on every path to it */
	struct traffic guard_reads;
};

struct disks {
	struct host *host;
	struct nvl_controller_env env;
	struct id_list ids;
	struct nvl_controller
		*controllers[CONTROLLERS_MAX]; /* by ID; NULL where an earlier ID has the same drive */
	unsigned count;
	struct disk at[DISKS_MAX];
};

/* Detach after a failure too. */
int disks_attach(struct disks *disks, struct host *host, struct nvl_error *err);
void disks_detach(struct disks *disks);

bool disks_have_io_in_flight(const struct disks *disks);
bool disk_is_driven_by(const struct disks *disks, unsigned disk, unsigned reactor);

static inline void disk_count_io(const struct disk *disk, const struct nvl_bdev_io *io,
				 struct traffic *traffic)
{
	uint64_t at = io->offset, end = at + io->len;

	traffic->bytes[io->op] += io->len;
	do {
		uint64_t to_boundary =
			disk->boundary ? disk->boundary - (at & (disk->boundary - 1)) : UINT64_MAX;

		at += NVL_MIN(disk->command_max, to_boundary);
		traffic->commands[io->op]++;
	} while (at < end);
}
