/* The I/O that members get, and noticing that a member does not answer. */
#include "raid/mirror.h"

#include <stdlib.h>

/* This bit of `pending` keeps an op from ending while it is given its legs. */
#define NOT_LAUNCHED rd_bit(RD_SIDE + 1)
/* After so many ticks a read is sent to another member. */
#define READ_TICKS 2U

static void end_if_complete(struct rd_op *op)
{
	if (op->pending)
		return;
	nvl_list_remove(&op->link);
	op->done(op);
}

void nvl_rd_op_fail(struct rd_op *op, unsigned slot, uint16_t status)
{
	struct rd_mirror *mirror = op->channel->mirror;

	op->failed |= (uint16_t)rd_bit(slot);
	op->status = op->status ?: status;
	if (status == NVL_BDEV_TAKEN) {
		nvl_store(mirror->is_superseded, true);
		nvl_rd_kick(mirror);
	}
}

/* The mirror may be gone by now. */
static NVL_COLD void end_ghost(struct rd_leg *leg)
{
	if (leg->buf)
		nvl_buf_put(&leg->io.channel->reactor->pool, leg->buf);
	nvl_list_remove(&leg->link);
	free(leg);
}

static void leg_done(struct nvl_bdev_io *io)
{
	struct rd_leg *leg = nvl_container_of(io, struct rd_leg, io);
	struct rd_op *op = leg->op;

	if (unlikely(!op)) {
		end_ghost(leg);
		return;
	}
	op->pending &= (uint16_t)~rd_bit(leg->slot);
	if (likely(!io->status))
		op->succeeded |= (uint16_t)rd_bit(leg->slot);
	else
		nvl_rd_op_fail(op, leg->slot, io->status);
	rd_put(op->channel, &leg->buf);
	/* It goes to the front, so that the next leg is likely to be in the cache. */
	nvl_list_append(op->channel->free_legs.next, &leg->link);
	end_if_complete(op);
}

void nvl_rd_op_begin(struct rd_op *op, struct rd_channel *channel, enum rd_op_kind kind,
		     void (*done)(struct rd_op *op))
{
	op->channel = channel;
	op->done = done;
	op->pending = NOT_LAUNCHED;
	op->succeeded = op->failed = op->abandoned = op->status = 0;
	op->kind = (uint8_t)kind;
	op->ticks = op->spared = 0;
}

void nvl_rd_op_send(struct rd_op *op, unsigned slot, const struct rd_command *command)
{
	struct rd_channel *channel = op->channel;
	struct nvl_list *link = nvl_list_pop(&channel->free_legs);
	struct rd_leg *leg =
		likely(link) ? nvl_container_of(link, struct rd_leg, link) : calloc(1, sizeof(*leg));

	if (unlikely(!leg)) {
		nvl_rd_op_fail(op, slot, NVL_SC_INTERNAL);
		return;
	}
	leg->op = op;
	leg->slot = slot;
	leg->buf = command->buf ? nvl_buf_hold(command->buf) : NULL;
	leg->io.op = command->op;
	leg->io.flags = command->flags;
	leg->io.offset = command->offset;
	leg->io.len = command->len;
	leg->io.data = command->data;
	leg->io.done = leg_done;
	op->legs[slot] = leg;
	op->pending |= (uint16_t)rd_bit(slot);
	nvl_bdev_submit(nvl_load(channel->mirror->disks[slot])->channel[channel->base.reactor->index],
			&leg->io);
}

static void arm_tick(struct rd_channel *channel)
{
	nvl_after(channel->base.reactor, &channel->tick, channel->mirror->timeout / RD_TICKS_PER_TIMEOUT);
}

void nvl_rd_op_launch(struct rd_op *op)
{
	op->pending &= (uint16_t)~NOT_LAUNCHED;
	if (!op->pending) {
		op->done(op);
		return;
	}
	nvl_list_append(&op->channel->ops, &op->link);
	if (unlikely(!nvl_timer_armed(&op->channel->tick)))
		arm_tick(op->channel);
}

/* A leg that uses the host's buffer has to be waited for. Only disks in RAM get such legs. */
static void abandon(struct rd_op *op, unsigned slots, bool is_stuck_read)
{
	rd_for_each_slot(slot, slots & op->pending)
	{
		struct rd_leg *leg = op->legs[slot];

		if (leg->io.data && !leg->buf)
			continue;
		op->pending &= (uint16_t)~rd_bit(slot);
		op->failed |= (uint16_t)rd_bit(slot);
		op->abandoned |= (uint16_t)rd_bit(slot);
		leg->op = NULL;
		leg->ticks = op->ticks;
		leg->is_stuck_read = is_stuck_read;
		nvl_list_append(&op->channel->ghosts, &leg->link);
		/* A stuck read stays, because it shows for how long its member does not answer. */
		if (!is_stuck_read)
			nvl_bdev_cancel(&leg->io);
	}
}

void nvl_rd_op_discard(struct rd_op *op)
{
	abandon(op, op->pending, false);
	nvl_list_remove(&op->link);
}

/* `visit` may end any op, and begin new ones. */
static void for_each_op(struct rd_channel *channel, void (*visit)(struct rd_op *op))
{
	struct nvl_list ops;

	nvl_list_take_all(&ops, &channel->ops);
	nvl_list_drain(op, &ops, struct rd_op, link) {
		nvl_list_append(&channel->ops, &op->link);
		if (op->kind != RD_OP_PROBE)
			visit(op);
	}
}

static void abandon_dropped(struct rd_op *op)
{
	abandon(op, RD_ALL_MEMBERS & ~(unsigned)rd_view_of(op->channel->mirror).writable, false);
	end_if_complete(op);
}

void nvl_rd_abandon_legs(struct rd_channel *channel)
{
	unsigned writable = rd_view_of(channel->mirror).writable;

	nvl_list_for_each(ghost, &channel->ghosts, struct rd_leg, link)
		ghost->is_stuck_read &= (writable & rd_bit(ghost->slot)) != 0;
	channel->stuck &= (uint8_t)writable;
	for_each_op(channel, abandon_dropped);
}

static void report_late(struct rd_mirror *mirror, unsigned members)
{
	if (!members)
		return;
	rd_set_bits(mirror->late, (uint8_t)members);
	nvl_rd_kick(mirror);
}

static void count_tick(struct rd_op *op)
{
	op->ticks = (uint8_t)NVL_MIN(op->ticks + 1U, RD_TICKS_PER_TIMEOUT + 1);
}

static void review_reads(struct rd_channel *channel)
{
	unsigned stuck = 0, overdue = 0, current = rd_view_of(channel->mirror).current;

	nvl_list_for_each(ghost, &channel->ghosts, struct rd_leg, link) {
		if (!ghost->is_stuck_read)
			continue;
		stuck |= rd_bit(ghost->slot);
		if (++ghost->ticks > RD_TICKS_PER_TIMEOUT)
			overdue |= rd_bit(ghost->slot);
	}
	nvl_list_for_each(op, &channel->ops, struct rd_op, link) {
		if (op->kind != RD_OP_ANY)
			continue;
		count_tick(op);
		if (op->ticks > READ_TICKS)
			stuck |= op->pending;
	}
	channel->stuck = (uint8_t)stuck;
	if (current & ~stuck)
		report_late(channel->mirror, overdue);
}

/* While no current member has succeeded, there is no telling which of them is at fault, so time stands still.
 */
static void review_op(struct rd_op *op)
{
	struct rd_mirror *mirror = op->channel->mirror;
	unsigned current = rd_view_of(mirror).current;

	if (op->kind == RD_OP_ANY) {
		if (op->ticks > READ_TICKS && rd_readable(mirror) & ~(unsigned)op->channel->stuck)
			abandon(op, op->pending, true);
	} else if ((op->succeeded | op->spared) & current || !(op->pending & current)) {
		count_tick(op);
		if (op->ticks <= RD_TICKS_PER_TIMEOUT)
			return;
		report_late(mirror, op->pending & RD_ALL_MEMBERS);
		/* Only the home uses the side disk, and it can do without a witness. */
		if (op->pending & rd_bit(RD_SIDE) && mirror->data_offset)
			abandon(op, rd_bit(RD_SIDE), false);
	}
	end_if_complete(op);
}

static void tick(struct nvl_timer *timer)
{
	struct rd_channel *channel = nvl_container_of(timer, struct rd_channel, tick);

	review_reads(channel);
	for_each_op(channel, review_op);
	if (channel->stuck || !nvl_list_empty(&channel->ops))
		arm_tick(channel);
}

void nvl_rd_open_channel(struct nvl_bdev_channel *base)
{
	struct rd_channel *channel = nvl_container_of(base, struct rd_channel, base);

	channel->mirror = rd_mirror_of(base->bdev);
	channel->tick.fire = tick;
	nvl_list_init(&channel->ops);
	nvl_list_init(&channel->ghosts);
	nvl_list_init(&channel->free_legs);
	nvl_list_init(&channel->free_requests);
}

void nvl_rd_close_channel(struct rd_channel *channel)
{
	nvl_assert(nvl_list_empty(&channel->ops));
	nvl_timer_cancel(&channel->base.reactor->timers, &channel->tick);
	nvl_list_drain(ghost, &channel->ghosts, struct rd_leg, link)
		ghost->is_stuck_read = false;
	nvl_list_drain(leg, &channel->free_legs, struct rd_leg, link)
		free(leg);
	nvl_list_drain(request, &channel->free_requests, struct rd_request, link)
		free(request);
}
