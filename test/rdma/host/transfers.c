/* Commands that must succeed. */
#include "cases.h"

#include <stdio.h>
#include <string.h>

enum { DESCRIPTORS_MAX = 16, SCATTER = 2 * TRANSFER_MAX };

static uint8_t payload[DATA_SIZE];

/* The pieces lie backwards in memory, and have odd lengths. */
static size_t piece_place(unsigned piece)
{
	return (size_t)(DESCRIPTORS_MAX - 1 - piece) * SCATTER + piece;
}

static size_t piece_start(unsigned piece, unsigned pieces, size_t length)
{
	return piece == pieces ? length : length / pieces * piece + (size_t)piece * 3;
}

static void move_in_pieces(struct link *io, uint8_t opcode, unsigned pieces, size_t length,
			   size_t list_offset)
{
	struct capsule *capsule = prepare_io(io, 0, opcode, 0, length);
	size_t list_size = pieces * sizeof(struct nvl_keyed_sgl);

	memset(io->memory->data, 0, DATA_SIZE);
	capsule->sqe.sgl = (struct nvl_sgl){ list_offset, (uint32_t)list_size, .type = NVL_SGL_LAST_SEGMENT };
	for (unsigned i = 0; i < pieces; i++) {
		size_t start = piece_start(i, pieces, length),
		       size = piece_start(i + 1, pieces, length) - start;
		struct nvl_keyed_sgl sgl = link_keyed(io, piece_place(i), size);

		memcpy(capsule->data + list_offset + i * sizeof(sgl), &sgl, sizeof(sgl));
		if (opcode == NVL_OPC_WRITE)
			memcpy(io->memory->data + piece_place(i), payload + start, size);
	}

	int status = execute(io, list_offset + list_size);

	CHECK(!status, "opcode %u in %u pieces got status %#x", opcode, pieces, (unsigned)status);
	for (unsigned i = 0; i < pieces; i++) {
		size_t start = piece_start(i, pieces, length),
		       size = piece_start(i + 1, pieces, length) - start;
		const uint8_t *piece = io->memory->data + piece_place(i);

		CHECK(!memcmp(piece, payload + start, size) && !piece[size], "piece %u of %u is wrong", i,
		      pieces);
	}
}

static void move_every_count(uint8_t responder_resources, size_t length, size_t list_offset)
{
	struct session session;

	session_open(&session);
	session_add_io_queue(&session, responder_resources, QUEUE_SIZE);
	for (unsigned pieces = 1; pieces <= DESCRIPTORS_MAX; pieces++) {
		fill_randomly(payload, length);
		move_in_pieces(&session.io, NVL_OPC_WRITE, pieces, length, list_offset);
		expect_on_disk(&session.io, 0, payload, length);
		move_in_pieces(&session.io, NVL_OPC_READ, pieces, length, list_offset);
	}
	link_close(&session.io);
	session_close(&session);
}

void segments(void)
{
	move_every_count(16, TRANSFER_MAX, 0);
	move_every_count(1, 4096, 67); /* more descriptors than reads at a time, at an odd offset */
}

static void move_through_window(struct link *io, uint8_t opcode, size_t length)
{
	struct nvl_keyed_sgl sgl = link_keyed(io, 0, length);
	uint32_t key;
	struct ibv_mw *window = link_bind_window(io, &key);

	sgl.key = key;
	sgl.type = NVL_SGL_KEYED_INVALIDATE;
	set_keyed(prepare_io(io, 0, opcode, 0, length), sgl);
	CHECK(!execute(io, 0), "opcode %u through a window has failed", opcode);
	CHECK(io->invalidated == key, "the response invalidates %#x, not %#x", io->invalidated, key);
	ibv_dealloc_mw(window);
}

void invalidation(void)
{
	const size_t length = 16384;
	struct session session;
	struct link *io = &session.io;

	session_open(&session);
	session_add_io_queue(&session, 16, QUEUE_SIZE);
	fill_randomly(payload, length);
	memcpy(io->memory->data, payload, length);
	move_through_window(io, NVL_OPC_WRITE, length);
	memset(io->memory->data, 0, length);
	move_through_window(io, NVL_OPC_READ, length);
	CHECK(!memcmp(io->memory->data, payload, length), "the data through a window is wrong");
	/* Each slot is used again, and must have forgotten its key. */
	for (unsigned i = 0; i < 2 * QUEUE_SIZE; i++) {
		expect_on_disk(io, 0, payload, BLOCK);
		CHECK(!io->invalidated, "a response invalidates %#x unasked", io->invalidated);
	}
	link_close(io);
	session_close(&session);
}

/* Turns the command's descriptor into a list of equal ones, and returns its size. */
static size_t split(struct link *io, unsigned slot, unsigned pieces)
{
	struct capsule *capsule = &io->memory->capsule[slot];
	size_t size = TRANSFER_MAX / pieces;

	for (unsigned i = 0; i < pieces; i++) {
		struct nvl_keyed_sgl sgl = link_keyed(io, (size_t)slot * TRANSFER_MAX + i * size, size);

		memcpy(capsule->data + i * sizeof(sgl), &sgl, sizeof(sgl));
	}
	capsule->sqe.sgl =
		(struct nvl_sgl){ 0, pieces * sizeof(struct nvl_keyed_sgl), .type = NVL_SGL_LAST_SEGMENT };
	return capsule->sqe.sgl.length;
}

static void fill_queue(struct link *io, uint8_t opcode, unsigned pieces)
{
	uint64_t answered = 0;

	for (unsigned slot = 0; slot < QUEUE_SIZE - 1; slot++) {
		prepare_io(io, slot, opcode, (size_t)slot * TRANSFER_MAX, TRANSFER_MAX);
		link_send(io, slot, sizeof(struct nvl_sqe) + (pieces > 1 ? split(io, slot, pieces) : 0));
	}
	for (unsigned i = 0; i < QUEUE_SIZE - 1; i++) {
		CHECK(!link_receive(io), "command %u of a full queue has failed", i);
		answered |= UINT64_C(1) << io->last.cid % QUEUE_SIZE;
	}
	CHECK(answered == (UINT64_C(1) << (QUEUE_SIZE - 1)) - 1, "a command was answered twice");
}

static void move_full_queue(struct link *io, unsigned pieces)
{
	const size_t length = DATA_SIZE - TRANSFER_MAX;

	fill_randomly(payload, length);
	memcpy(io->memory->data, payload, length);
	fill_queue(io, NVL_OPC_WRITE, pieces);
	memset(io->memory->data, 0, length);
	fill_queue(io, NVL_OPC_READ, pieces);
	CHECK(!memcmp(io->memory->data, payload, length), "a full queue's data is wrong");
}

void one_read_at_a_time(void)
{
	struct session session;
	struct link *io = &session.io;
	struct ibv_qp_init_attr created;
	struct ibv_qp_attr attributes;

	session_open(&session);
	session_add_io_queue(&session, 1, QUEUE_SIZE);
	CHECK(!ibv_query_qp(io->id->qp, &attributes, IBV_QP_MAX_DEST_RD_ATOMIC, &created) &&
		      attributes.max_dest_rd_atomic == 1,
	      "the target has not agreed to one read at a time");
	move_full_queue(io, 1);
	move_full_queue(io, DESCRIPTORS_MAX); /* more work than the target's send queue holds */
	link_close(io);
	session_close(&session);
}

static void send_large(struct link *io, unsigned slot)
{
	prepare_io(io, slot, slot % 2 ? NVL_OPC_READ : NVL_OPC_WRITE, (size_t)slot * TRANSFER_MAX,
		   TRANSFER_MAX)
		->sqe.nsid = slot % 8 < 2 ? SLOW_NSID : 1;
	link_send(io, slot, sizeof(struct nvl_sqe));
}

/* Sends each answered command again. False if the queue has ended. */
static bool keep_going(struct link *io, unsigned commands)
{
	for (unsigned i = 0; i < commands; i++) {
		int status = link_receive(io);

		if (status == LINK_ENDED)
			return false;
		/* On a starved machine a write can be too old to run, and a host then sends it again. */
		CHECK(!status || status == NVL_SC_PATH_ERROR, "a command of the flood got status %#x",
		      (unsigned)status);
		send_large(io, io->last.cid % QUEUE_SIZE);
	}
	return true;
}

static void begin_load(struct session *session, unsigned depth)
{
	session_open(session);
	session_add_io_queue(session, 4, QUEUE_SIZE);
	for (unsigned slot = 0; slot < depth; slot++)
		send_large(&session->io, slot);
	CHECK(keep_going(&session->io, 1), "the queue has ended at once");
}

static void load(unsigned depth)
{
	struct session session;

	begin_load(&session, depth);
	puts("begun");
	while (keep_going(&session.io, QUEUE_SIZE))
		;
	link_close(&session.io);
	link_close(&session.admin);
}

void flood(void)
{
	load(QUEUE_SIZE - 1);
}

void trickle(void)
{
	load(1);
}

/* A failed queue pair drops every packet, as a host without power does. */
void silence(void)
{
	struct ibv_qp_attr failed = { .qp_state = IBV_QPS_ERR };
	struct session session;

	begin_load(&session, QUEUE_SIZE - 1);
	CHECK(!ibv_modify_qp(session.io.id->qp, &failed, IBV_QP_STATE), "cannot stop the queue pair");
	link_await_end(&session.io);
	link_close(&session.io);
	session_close(&session);
}
