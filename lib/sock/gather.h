/* The bytes of one send. Headers are written side by side into scratch space; data stays where it is. */
#pragma once

#include "reactor/region.h"

#include <sys/uio.h>

/* What one send may have at most. The kernel takes no more parts than IOV_MAX. */
#define NVL_SEND_PARTS 1024
#define NVL_SEND_SCRATCH ((size_t)32 * KIB)

/* What one PDU may add at most. */
#define NVL_GATHER_STEP_BYTES 512
#define NVL_GATHER_STEP_PARTS 4

struct nvl_gather {
	struct iovec *parts, *next, *parts_end;
	uint8_t *scratch_start, *scratch, *scratch_end;
	size_t bytes, budget;

	/* Only zero-copy sends need these. */
	struct nvl_buf **bufs, **next_buf;
	struct nvl_lent *lent, *next_lent;
	size_t largest_part;
};

/* Begins another send behind the last one. The caller has checked that there is room for a whole send. */
static inline void nvl_gather_restart(struct nvl_gather *gather)
{
	gather->parts = gather->next;
	gather->parts_end = gather->parts + NVL_SEND_PARTS;
	gather->scratch_start = gather->scratch;
	gather->scratch_end = gather->scratch + NVL_SEND_SCRATCH;
	gather->next_buf = gather->bufs;
	gather->next_lent = gather->lent;
	gather->bytes = gather->largest_part = 0;
}

static inline bool nvl_gather_has_room(const struct nvl_gather *gather)
{
	return gather->bytes < gather->budget && gather->next + NVL_GATHER_STEP_PARTS <= gather->parts_end &&
	       gather->scratch + NVL_GATHER_STEP_BYTES <= gather->scratch_end;
}

/* Adds data without copying it. `buf` is the buffer that contains the data, or NULL if the data is lent, or
 * if the owner keeps it unchanged by itself; see nvl_zerocopy_has_send_before. */
static inline void nvl_gather_data(struct nvl_gather *gather, const void *data, size_t len,
				   struct nvl_buf *buf)
{
	*gather->next++ = (struct iovec){ (void *)data, len };
	gather->bytes += len;
	gather->largest_part = NVL_MAX(gather->largest_part, len);
	if (buf)
		*gather->next_buf++ = buf;
}

/* Call this for data that a disk has lent, and add that data too. */
static inline void nvl_gather_note_loan(struct nvl_gather *gather, struct nvl_region *region,
					const uint8_t *data, size_t len)
{
	*gather->next_lent++ = (struct nvl_lent){ region, data, len };
}

static inline bool nvl_gather_is_scratch(const struct nvl_gather *gather, const struct iovec *part)
{
	return (uintptr_t)part->iov_base - (uintptr_t)gather->scratch_start <
	       (size_t)(gather->scratch - gather->scratch_start);
}

/* Adds `len` bytes of scratch space, for the caller to fill. */
static inline void *nvl_gather_scratch(struct nvl_gather *gather, size_t len)
{
	uint8_t *at = gather->scratch;

	gather->scratch += len;
	if (gather->next > gather->parts &&
	    (uint8_t *)gather->next[-1].iov_base + gather->next[-1].iov_len == at)
		gather->next[-1].iov_len += len;
	else
		*gather->next++ = (struct iovec){ at, len };
	gather->bytes += len;
	return at;
}

/* Drops the first `len` bytes, which an earlier send has delivered. At least one byte must remain. */
static inline void nvl_gather_skip(struct nvl_gather *gather, size_t len)
{
	gather->bytes -= len;
	for (; len >= gather->parts->iov_len; gather->parts++)
		len -= gather->parts->iov_len;
	gather->parts->iov_base = (uint8_t *)gather->parts->iov_base + len;
	gather->parts->iov_len -= len;
}
