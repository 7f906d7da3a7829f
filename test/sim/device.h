/* What all simulated disks share: an I/O waits, takes effect, waits again, and completes in one of the ways
 * that real back ends have. */
#pragma once

#include "bdev/bdev.h"
#include "scheduler.h"

enum sim_completion { SIM_BY_MESSAGE, SIM_BY_POLLING, SIM_AT_ONCE };

/* It lies in the scratch space of its I/O. */
struct sim_operation {
	struct nvl_list link;
	uint64_t due;
	uint32_t submitted_at; /* a moment */
	bool has_effect;
};

struct sim_device {
	struct sim_actor actor;
	struct nvl_list pending; /* of operations */
	const struct sim_device_kind *kind;
	enum sim_completion completion;
};

struct sim_device_kind {
	/* Sets the I/O's status too. */
	void (*take_effect)(struct sim_device *device, struct nvl_bdev_io *io);
	uint64_t (*draw_delay)(const struct sim_device *device);
	/* Optional. It runs when the device has finished an I/O, which its reactor may hear of later. */
	void (*end)(struct sim_device *device, struct nvl_bdev_io *io);
};

struct sim_channel {
	struct nvl_bdev_channel base;
	struct nvl_list finished;
};

static inline struct sim_operation *sim_operation_of(struct nvl_bdev_io *io)
{
	return (struct sim_operation *)io->scratch;
}

static inline struct nvl_bdev_io *sim_io_of(struct sim_operation *operation)
{
	return nvl_container_of(operation, struct nvl_bdev_io, scratch);
}

void sim_device_start(struct sim_device *device, const struct sim_device_kind *kind,
		      enum sim_completion completion);
void sim_device_open_channel(struct nvl_bdev_channel *base);

/* Ends the run unless the I/O fits a disk with that many blocks. */
void sim_device_check_request(const struct nvl_bdev_io *io, uint64_t blocks);

/* The I/O has no effect before `stuck_until`. Returns false if it has completed already. */
bool sim_device_submit(struct sim_device *device, struct nvl_bdev_io *io, uint64_t stuck_until);
