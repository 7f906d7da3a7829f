/* The life of a request, and hosts' writes and flushes. */
#include "raid/mirror.h"

#include <stdlib.h>

static struct rd_mirror *mirror_of(const struct rd_request *request)
{
	return request->op.channel->mirror;
}

static void end_request(struct rd_request *request, uint16_t status)
{
	struct nvl_bdev_io *io = request->io;

	if (unlikely(!io)) {
		nvl_rd_end_sync_step(mirror_of(request), status);
		return;
	}
	nvl_list_append(request->op.channel->free_requests.next, &request->link);
	nvl_bdev_complete(io, unlikely(status == NVL_BDEV_TAKEN) ? NVL_SC_PATH_ERROR : status);
}

static void deliver_piece(struct nvl_msg *msg)
{
	struct rd_request *request = nvl_container_of(msg, struct rd_request, msg);

	if (request->io || !mirror_of(request)->is_stopped)
		nvl_rd_start_piece(request);
}

/* The next piece follows by message, so that a long request does not hold up the reactor's other work. */
void nvl_rd_end_piece(struct rd_request *request, uint16_t status)
{
	rd_put(request->op.channel, &request->buf);
	request->offset += request->len;
	request->attempts = 0;
	if (likely(request->offset == request->end) || status)
		end_request(request, status);
	else
		nvl_post(request->op.channel->base.reactor, &request->msg, deliver_piece);
}

void nvl_rd_cut_piece(struct rd_request *request, uint64_t len_max)
{
	uint64_t region_size = mirror_of(request)->region_size;

	request->region = (uint32_t)(request->offset / region_size);
	request->len = NVL_MIN(request->end, (request->region + UINT64_C(1)) * region_size) - request->offset;
	request->len = NVL_MIN(request->len, len_max);
}

static void heard_from_home(struct rd_request *request)
{
	if (request->status)
		request->settled(request, request->status);
	else
		nvl_rd_settle(request, request->settled);
}

void nvl_rd_settle(struct rd_request *request, void (*settled)(struct rd_request *request, uint16_t status))
{
	const struct rd_mirror *mirror = mirror_of(request);
	bool has_suspects = nvl_load(mirror->suspects);
	union rd_view view = rd_view_of(mirror);

	if (unlikely(nvl_load(mirror->is_superseded))) {
		settled(request, NVL_BDEV_TAKEN);
	} else if (unlikely(!(request->good & view.current) && !has_suspects)) {
		settled(request, RD_NOBODY_HAS_IT);
	} else if (unlikely(request->bad || has_suspects || !view.is_settled)) {
		request->settled = settled;
		nvl_rd_ask_home(request, heard_from_home);
	} else {
		settled(request, NVL_SC_SUCCESS);
	}
}

/* If the only members that succeeded have been dropped since, the others get another chance. */
static bool may_repeat(struct rd_request *request)
{
	const struct rd_op *op = &request->op;

	return (request->good & request->asked || !op->status) && ++request->attempts < RD_ATTEMPTS_MAX;
}

static void send_write(struct rd_request *request);

static void write_settled(struct rd_request *request, uint16_t status)
{
	if (unlikely(status == RD_NOBODY_HAS_IT)) {
		if (may_repeat(request)) {
			send_write(request);
			return;
		}
		status = request->op.status ?: NVL_SC_WRITE_FAULT;
	}
	/* A write that fails may still have reached some of the members. */
	if (unlikely(status))
		nvl_rd_mark_unsynced(mirror_of(request), request->region);
	nvl_rd_unlock(request);
	nvl_rd_end_piece(request, status);
}

static void write_done(struct rd_op *op)
{
	struct rd_request *request = nvl_container_of(op, struct rd_request, op);

	request->good = (uint8_t)op->succeeded;
	request->bad = (uint8_t)(op->failed & ~op->abandoned);
	nvl_rd_settle(request, write_settled);
}

/* Members may keep different bytes after an unmap, so they are told to zero, which also frees the space. */
static void describe_unmap(struct rd_command *command, const struct nvl_bdev *disk)
{
	bool only_unmaps = disk->lacks & NVL_BDEV_LACKS_ZERO && !(disk->lacks & NVL_BDEV_LACKS_UNMAP) &&
			   disk->unmapped_reads_zero;

	command->op = only_unmaps ? NVL_BDEV_UNMAP : NVL_BDEV_ZERO;
	command->flags = only_unmaps ? 0 : NVL_BDEV_DEALLOCATE;
}

static void fail_before_writing(struct rd_request *request, uint16_t status)
{
	if (request->attempts)
		nvl_rd_mark_unsynced(mirror_of(request), request->region);
	nvl_rd_unlock(request);
	nvl_rd_end_piece(request, status);
}

static void send_write(struct rd_request *request)
{
	struct rd_channel *channel = request->op.channel;
	struct rd_mirror *mirror = channel->mirror;
	const struct nvl_bdev_io *io = request->io;
	union rd_view view = rd_view_of(mirror);
	struct rd_command command = { .op = io->op,
				      .flags = io->flags & (NVL_BDEV_FUA | NVL_BDEV_DEALLOCATE),
				      .offset = mirror->data_offset + request->offset,
				      .len = request->len };

	if (likely(io->op == NVL_BDEV_WRITE))
		command.data = io->data + (request->offset - io->offset);
	if (command.data && view.writable & ~nvl_load(mirror->in_ram)) {
		rd_put(channel, &request->buf);
		command.buf = request->buf = nvl_buf_get(&channel->base.reactor->pool, request->len);
		if (unlikely(!command.buf)) {
			fail_before_writing(request, NVL_SC_INTERNAL);
			return;
		}
		command.data = memcpy(command.buf->data, command.data, request->len);
	}
	request->asked = view.current;
	nvl_rd_op_begin(&request->op, channel, RD_OP_ALL, write_done);
	rd_for_each_slot(slot, likely(view.current) ? view.writable : 0)
	{
		if (unlikely(io->op == NVL_BDEV_UNMAP))
			describe_unmap(&command, nvl_load(mirror->disks[slot]));
		nvl_rd_op_send(&request->op, slot, &command);
	}
	nvl_rd_op_launch(&request->op);
}

static void write_locked(struct rd_request *request);

static void bit_is_set(struct rd_request *request)
{
	if (request->status)
		fail_before_writing(request, request->status);
	else
		write_locked(request);
}

static void write_locked(struct rd_request *request)
{
	if (likely(nvl_rd_touch(mirror_of(request), request->region))) {
		send_write(request);
		return;
	}
	request->good = request->bad = 0;
	nvl_rd_ask_home(request, bit_is_set);
}

static void send_flush(struct rd_request *request);

static void flush_settled(struct rd_request *request, uint16_t status)
{
	struct rd_mirror *mirror = mirror_of(request);

	if (status == RD_NOBODY_HAS_IT) {
		if (may_repeat(request)) {
			send_flush(request);
			return;
		}
		status = request->op.status ?: NVL_SC_WRITE_FAULT;
	}
	/* Members that fail a flush may each have kept other writes. */
	if (status) {
		nvl_store(mirror->may_differ, true);
		nvl_rd_kick(mirror);
	}
	if ((!status || status == NVL_BDEV_WRITES_LOST) && nvl_load(mirror->has_untold_loss) &&
	    rd_take(mirror->has_untold_loss))
		status = NVL_BDEV_WRITES_LOST;
	end_request(request, status);
}

static void flush_done(struct rd_op *op)
{
	struct rd_request *request = nvl_container_of(op, struct rd_request, op);

	request->good = (uint8_t)op->succeeded;
	request->bad = (uint8_t)(op->failed & ~op->abandoned);
	nvl_rd_settle(request, flush_settled);
}

static void send_flush(struct rd_request *request)
{
	union rd_view view = rd_view_of(mirror_of(request));

	request->asked = view.current;
	nvl_rd_op_begin(&request->op, request->op.channel, RD_OP_ALL, flush_done);
	rd_for_each_slot(slot, view.current ? view.writable : 0)
		nvl_rd_op_send(&request->op, slot, &(struct rd_command){ .op = NVL_BDEV_FLUSH });
	nvl_rd_op_launch(&request->op);
}

void nvl_rd_start_piece(struct rd_request *request)
{
	const struct nvl_bdev_io *io = request->io;

	if (unlikely(!io)) {
		nvl_rd_mend_piece(request, 0);
	} else if (io->op == NVL_BDEV_READ) {
		nvl_rd_read_piece(request);
	} else {
		nvl_rd_cut_piece(request,
				 io->op == NVL_BDEV_WRITE ? mirror_of(request)->piece_max : UINT64_MAX);
		nvl_rd_lock(request, write_locked);
	}
}

void nvl_rd_submit(struct nvl_bdev_io *io)
{
	struct rd_channel *channel = nvl_container_of(io->channel, struct rd_channel, base);
	bool is_flush = io->op == NVL_BDEV_FLUSH;

	if (unlikely(!io->len && !is_flush)) {
		nvl_bdev_complete(io, NVL_SC_SUCCESS);
		return;
	}

	struct nvl_list *link = nvl_list_pop(&channel->free_requests);
	struct rd_request *request =
		likely(link) ? nvl_container_of(link, struct rd_request, link) : calloc(1, sizeof(*request));

	if (unlikely(!request)) {
		nvl_bdev_complete(io, NVL_SC_INTERNAL);
		return;
	}
	request->op.channel = channel;
	request->io = io;
	request->offset = io->offset;
	request->end = io->offset + io->len;
	request->mend_until = request->singly_until = 0;
	request->attempts = 0;
	if (unlikely(is_flush))
		send_flush(request);
	else
		nvl_rd_start_piece(request);
}
