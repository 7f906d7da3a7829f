/* An I/O of a raid0 or a concat that goes to the members in several pieces.
 *
 * A cancelled I/O must have had no effect, but each piece waits on its own member. So a piece that is
 * cancelled is only *withdrawn*. If the others turn out to have run, it is submitted again. */
#include "raid/stripe.h"

#include <stdlib.h>

/* A transfer over many small strips has at most this many pieces under way, or one for each member. */
#define PIECES_AT_ONCE 32U

struct nvl_stripe_piece {
	struct nvl_bdev_io io;
	struct nvl_stripe_split *split;
	struct nvl_bdev *member;
	struct nvl_list link;
	struct nvl_stripe_piece *next_free;
};

struct nvl_stripe_split {
	struct nvl_bdev_io *upper;
	struct nvl_list running, withdrawn;
	unsigned pieces;     /* on those two lists */
	uint64_t begun, end; /* in bytes, or in members */
	uint16_t status;
	uint8_t flags; /* of its pieces */
	bool is_by_member;
	bool is_busy; /* a caller further up the stack goes on with it */
	bool has_ended_piece, is_cancelled, must_finish;
	struct nvl_stripe_split *next_free;
};

static struct nvl_stripe_channel *channel_of(const struct nvl_bdev_io *upper)
{
	return nvl_container_of(upper->channel, struct nvl_stripe_channel, stack.base);
}

void nvl_stripe_free_splits(struct nvl_stripe_channel *channel)
{
	for (struct nvl_stripe_split *split; (split = channel->free_splits); free(split))
		channel->free_splits = split->next_free;
	for (struct nvl_stripe_piece *piece; (piece = channel->free_pieces); free(piece))
		channel->free_pieces = piece->next_free;
}

/* How many of the bytes of a raid0 that come before `offset` lie in this member. */
static uint64_t share_before(const struct nvl_stripe *stripe, unsigned member, uint64_t offset)
{
	uint64_t strip_size = UINT64_C(1) << stripe->strip_shift, strip = offset >> stripe->strip_shift;
	uint64_t in_rows = strip / stripe->array.base.lower_count * strip_size;
	uint64_t column = strip % stripe->array.base.lower_count;

	if (member == column)
		return in_rows + offset % strip_size;
	return member < column ? in_rows + strip_size : in_rows;
}

/* The strips that a member has of a range lie side by side there. So only data needs a piece for each. */
static struct nvl_span take_span(struct nvl_stripe_split *split)
{
	const struct nvl_bdev_io *upper = split->upper;
	const struct nvl_stripe *stripe = nvl_stripe_of(upper->channel->bdev);

	if (!split->is_by_member) {
		struct nvl_span span =
			nvl_stripe_locate(stripe, upper->offset + split->begun, upper->len - split->begun);

		split->begun += span.len;
		return span;
	}

	unsigned index = (unsigned)split->begun++;
	struct nvl_span span = { nvl_bdev_lower(&stripe->array.base, index) };

	if (upper->op != NVL_BDEV_FLUSH) {
		uint64_t first = share_before(stripe, index, upper->offset);

		span.offset = stripe->data_offset + first;
		span.len = share_before(stripe, index, upper->offset + upper->len) - first;
	}
	return span;
}

/* A member reports a loss of writes only once, so no other error may hide it. */
static void note_status(struct nvl_stripe_split *split, uint16_t status)
{
	if (!split->status || status == NVL_BDEV_WRITES_LOST)
		split->status = status;
}

static void release(struct nvl_stripe_piece *piece)
{
	struct nvl_stripe_channel *channel = channel_of(piece->split->upper);

	piece->split->pieces--;
	piece->next_free = channel->free_pieces;
	channel->free_pieces = piece;
}

static void advance(struct nvl_stripe_split *split);

static void piece_done(struct nvl_bdev_io *io)
{
	struct nvl_stripe_piece *piece = nvl_container_of(io, struct nvl_stripe_piece, io);
	struct nvl_stripe_split *split = piece->split;

	nvl_list_remove(&piece->link);
	if (unlikely(io->status == NVL_BDEV_CANCELLED) && !split->must_finish) {
		nvl_list_append(&split->withdrawn, &piece->link);
	} else {
		split->has_ended_piece = true;
		note_status(split, io->status == NVL_BDEV_CANCELLED ? NVL_SC_INTERNAL : io->status);
		release(piece);
	}
	advance(split);
}

static void submit(struct nvl_stripe_piece *piece, uint64_t offset, uint64_t len, uint8_t *data)
{
	struct nvl_stripe_split *split = piece->split;
	const struct nvl_bdev_io *upper = split->upper;

	piece->io = (struct nvl_bdev_io){ .op = upper->op,
					  .flags = split->flags,
					  .offset = offset,
					  .len = len,
					  .is_orphan = upper->is_orphan,
					  .origin = upper->origin,
					  .done = piece_done };
	piece->io.data = data;
	nvl_list_append(&split->running, &piece->link);
	nvl_bdev_submit(piece->member->channel[upper->channel->reactor->index], &piece->io);
}

static void begin_piece(struct nvl_stripe_split *split)
{
	const struct nvl_bdev_io *upper = split->upper;
	struct nvl_stripe_channel *channel = channel_of(upper);
	uint8_t *data = upper->op <= NVL_BDEV_WRITE ? upper->data + split->begun : NULL;
	struct nvl_span span = take_span(split);

	if (!span.len && upper->op != NVL_BDEV_FLUSH)
		return;
	if (!nvl_span_exists(&span)) {
		note_status(split, NVL_SC_LBA_OUT_OF_RANGE | NVL_SC_DNR);
		return;
	}

	struct nvl_stripe_piece *piece = channel->free_pieces ?: calloc(1, sizeof(*piece));

	if (!piece) {
		note_status(split, NVL_SC_INTERNAL);
		return;
	}
	channel->free_pieces = piece->next_free;
	piece->split = split;
	piece->member = span.member;
	split->pieces++;
	submit(piece, span.offset, span.len, data);
}

static bool may_begin_piece(const struct nvl_stripe_split *split)
{
	const struct nvl_bdev_io *upper = split->upper;

	/* One member's failure is no reason to leave the others' writes unflushed. */
	if (split->is_cancelled || (split->status && upper->op != NVL_BDEV_FLUSH))
		return false;
	return split->begun < split->end && nvl_list_empty(&split->withdrawn) &&
	       split->pieces < NVL_MAX(PIECES_AT_ONCE, upper->channel->bdev->lower_count);
}

/* Whether the withdrawn pieces can stay so. No piece is running. */
static bool may_give_up(const struct nvl_stripe_split *split)
{
	const struct nvl_bdev_io *upper = split->upper;
	bool is_orphan = upper->is_orphan && nvl_load(*upper->is_orphan);

	return split->status || split->is_cancelled || !split->has_ended_piece ||
	       (is_orphan && upper->op == NVL_BDEV_READ && !(upper->flags & NVL_BDEV_MUST_RUN));
}

static void submit_withdrawn(struct nvl_stripe_split *split)
{
	struct nvl_list pieces;

	split->must_finish = true;
	split->flags |= NVL_BDEV_MUST_RUN;
	nvl_list_take_all(&pieces, &split->withdrawn);
	nvl_list_drain(piece, &pieces, struct nvl_stripe_piece, link)
		submit(piece, piece->io.offset, piece->io.len, piece->io.data);
}

static void end(struct nvl_stripe_split *split)
{
	struct nvl_bdev_io *upper = split->upper;
	uint16_t status = split->is_cancelled ? NVL_BDEV_CANCELLED : split->status;

	if (!status && !nvl_list_empty(&split->withdrawn))
		status = NVL_BDEV_CANCELLED;
	nvl_list_drain(piece, &split->withdrawn, struct nvl_stripe_piece, link)
		release(piece);
	split->next_free = channel_of(upper)->free_splits;
	channel_of(upper)->free_splits = split;
	upper->cancel = NULL;
	nvl_bdev_complete(upper, status);
}

static void advance(struct nvl_stripe_split *split)
{
	if (split->is_busy)
		return;
	split->is_busy = true;
	for (;;) {
		if (may_begin_piece(split))
			begin_piece(split);
		else if (nvl_list_empty(&split->running) && split->pieces && !may_give_up(split))
			submit_withdrawn(split);
		else
			break;
	}
	split->is_busy = false;
	if (nvl_list_empty(&split->running))
		end(split);
}

static bool cancel(struct nvl_bdev_io *upper)
{
	struct nvl_stripe_split *split = upper->holder;
	bool all_wait = true;

	if (split->is_busy || split->is_cancelled || split->must_finish ||
	    (split->has_ended_piece && upper->op != NVL_BDEV_READ))
		return false;
	nvl_list_for_each(piece, &split->running, struct nvl_stripe_piece, link)
		if (!piece->io.cancel)
			return false;
	split->is_busy = true;
	nvl_list_for_each(piece, &split->running, struct nvl_stripe_piece, link)
		all_wait = all_wait && nvl_bdev_cancel(&piece->io);
	split->is_busy = false;
	split->is_cancelled = all_wait;
	advance(split);
	return all_wait;
}

void nvl_stripe_split(struct nvl_bdev_io *upper)
{
	struct nvl_stripe_channel *channel = channel_of(upper);
	const struct nvl_bdev *bdev = upper->channel->bdev;
	struct nvl_stripe_split *split = channel->free_splits ?: calloc(1, sizeof(*split));
	bool is_by_member = upper->op == NVL_BDEV_FLUSH ||
			    (upper->op > NVL_BDEV_WRITE && !nvl_load(nvl_stripe_of(bdev)->run_count));

	if (!split) {
		nvl_bdev_complete(upper, NVL_SC_INTERNAL);
		return;
	}
	channel->free_splits = split->next_free;
	*split = (struct nvl_stripe_split){ .upper = upper,
					    .end = is_by_member ? bdev->lower_count : upper->len,
					    .flags = upper->flags & (uint8_t)~NVL_BDEV_STEP,
					    .is_by_member = is_by_member };
	nvl_list_init(&split->running);
	nvl_list_init(&split->withdrawn);
	upper->holder = split;
	upper->cancel = cancel;
	advance(split);
}
