/* The disk that bdev_error_create makes: it fails, holds or corrupts I/O on request. */
#pragma once

#include "bdev/bdev.h"

/* The kinds of I/O are in the order of enum nvl_bdev_op. */
enum { NVL_FAULT_ALL = NVL_BDEV_OPS, NVL_FAULT_CLEAR };
enum nvl_fault_type {
	NVL_FAULT_FAIL,
	NVL_FAULT_STATUS,
	NVL_FAULT_HOLD,
	NVL_FAULT_CORRUPT,
	NVL_FAULT_NO_MEMORY
};

struct nvl_fault {
	char name[NVL_BDEV_NAME_SIZE];
	uint32_t io_type, error_type, num, queue_depth, corrupt_offset;
	uint8_t nvme_sct, nvme_sc, corrupt_value;
};
extern const struct nvl_param nvl_fault_params[];

int nvl_fault_inject(struct nvl_bdev *bdev, const struct nvl_fault *fault, struct nvl_error *err);

/* Lets held I/O go on, and holds no more. Other planned faults stay. */
void nvl_fault_resume(struct nvl_bdev *bdev);
