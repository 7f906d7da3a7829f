#include "request.h"

#include "env/memory.h"
#include "files.h"
#include "util/log.h"

static NVL_COLD int refuse(const struct io_u *unit, const struct nvl_bdev *bdev, int error,
			   const char *reason)
{
	nvl_log_limited(NVL_LOG_ERROR,
			"a %s of %llu bytes at %llu %s: bdev '%s' has %" PRIu64 " blocks of %u bytes",
			io_ddir_name(unit->ddir), unit->xfer_buflen, unit->offset, reason, bdev->opts.name,
			nvl_load(bdev->blocks), bdev->block_size);
	return error;
}

static int check_range(const struct io_u *unit, const struct nvl_bdev *bdev)
{
	uint64_t size = nvl_load(bdev->blocks) * bdev->block_size;

	if (unlikely(!unit->xfer_buflen || unit->offset % bdev->block_size ||
		     unit->xfer_buflen % bdev->block_size))
		return refuse(unit, bdev, EINVAL, "is not in whole blocks");
	if (unlikely(unit->offset > size || unit->xfer_buflen > size - unit->offset))
		return refuse(unit, bdev, ERANGE, "goes past the end");
	if (unlikely(bdev->read_only) && unit->ddir != DDIR_READ)
		return refuse(unit, bdev, EROFS, "would change a read-only disk");
	return 0;
}

static int use_aligned_buffer(struct request *request)
{
	struct nvl_bdev_io *io = &request->io;

	if (request->aligned_size < io->len) {
		/* Few sizes, since freed DMA memory is reused only for the same one. */
		size_t size = (size_t)2 << nvl_log2(io->len - 1);

		request_destroy(request);
		request->aligned = nvl_dma_alloc(size, NVL_ANY_NODE);
		request->aligned_size = request->aligned ? size : 0;
	}
	if (!request->aligned)
		return ENOMEM;
	if (io->op == NVL_BDEV_WRITE)
		memcpy(request->aligned, io->data, io->len);
	io->data = request->aligned;
	return 0;
}

int request_prepare(struct request *request, const struct thread_data *td, struct io_u *unit)
{
	static const uint8_t ops[DDIR_RWDIR_CNT] = {
		[DDIR_READ] = NVL_BDEV_READ, [DDIR_WRITE] = NVL_BDEV_WRITE, [DDIR_TRIM] = NVL_BDEV_UNMAP
	};
	struct nvl_bdev *bdev = file_bdev(unit->file);
	struct nvl_bdev_io *io = &request->io;

	request->unit = unit;
	request->bdev = bdev;
	*io = (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH };
	if (unlikely(!ddir_rw(unit->ddir)))
		return ddir_sync(unit->ddir) ? 0 : EOPNOTSUPP;

	int error = check_range(unit, bdev);

	io->op = ops[unit->ddir];
	io->offset = unit->offset;
	io->len = unit->xfer_buflen;
	if (error || io->op == NVL_BDEV_UNMAP)
		return error;
	io->flags = io->op == NVL_BDEV_WRITE && td->o.sync_io ? NVL_BDEV_FUA : 0;
	io->data = unit->xfer_buf;
	return unlikely((uintptr_t)io->data & (bdev->alignment - 1)) ? use_aligned_buffer(request) : 0;
}

static int errno_of_status(uint16_t status)
{
	switch (status & NVL_SC_MASK) {
	case NVL_SC_CAPACITY_EXCEEDED:
		return ENOSPC;
	case NVL_SC_WRITE_PROTECTED:
		return EROFS;
	case NVL_SC_LBA_OUT_OF_RANGE:
		return ERANGE;
	default:
		return EIO;
	}
}

void request_finish(struct request *request)
{
	const struct nvl_bdev_io *io = &request->io;

	if (unlikely(io->status))
		request->unit->error = errno_of_status(io->status);
	else if (unlikely(io->data == request->aligned) && io->op == NVL_BDEV_READ)
		memcpy(request->unit->xfer_buf, io->data, io->len);
}

void request_destroy(struct request *request)
{
	nvl_dma_free(request->aligned, request->aligned_size);
}
