/* What the target must refuse. */
#include "cases.h"

#include <string.h>

enum { LENGTH = 4096, DESCRIPTOR = sizeof(struct nvl_keyed_sgl) };

/* The start of the disk holds this, and no refused write may change it. */
static uint8_t original[LENGTH];

static void expect_rejection(const char *what, struct offer offer, unsigned expected)
{
	struct link link;
	unsigned status = link_open(&link, &offer, 0);

	CHECK(status == expected, "%s is rejected with status %u, not %u", what, status, expected);
	link_close(&link);
}

#define EXPECT_REJECTION(qid, field, value, status)                                                          \
	({                                                                                                   \
		struct offer offer = good_offer(qid, 0);                                                     \
		offer.field = (value);                                                                       \
		expect_rejection(#field " = " #value " for queue " #qid, offer, NVL_REJECT_##status);        \
	})

void rejections(void)
{
	EXPECT_REJECTION(0, request.recfmt, 1, FORMAT);
	EXPECT_REJECTION(1, request.qid, 128, QID);
	EXPECT_REJECTION(1, request.qid, 65535, QID);
	EXPECT_REJECTION(0, request.hsqsize, 0, HSQSIZE);
	EXPECT_REJECTION(1, request.hsqsize, 0, HSQSIZE);
	EXPECT_REJECTION(1, request.hsqsize, 65535, HSQSIZE);
	EXPECT_REJECTION(0, request.hrqsize, 0, HRQSIZE);
	EXPECT_REJECTION(1, request.hrqsize, 0, HRQSIZE);
	EXPECT_REJECTION(1, responder_resources, 0, IRD);
	/* RoCE pads private data with zeros. */
	EXPECT_REJECTION(0, length, 0, HSQSIZE);
}

static void begin(struct session *session)
{
	session_open(session);
	session_add_io_queue(session, 16, QUEUE_SIZE);
	fill_randomly(original, LENGTH);
	write_disk(&session->io, 0, original, LENGTH);
}

static void end(struct session *session)
{
	expect_on_disk(&session->io, 0, original, LENGTH);
	link_close(&session->io);
	session_close(session);
}

static struct capsule *prepare_mistake(struct link *io, uint8_t opcode)
{
	struct capsule *capsule = prepare_io(io, 0, opcode, 0, LENGTH);

	fill_randomly(io->memory->data, LENGTH);
	fill_randomly(capsule->data, LENGTH);
	return capsule;
}

static void expect_status(struct link *io, const char *what, size_t capsule_data, int expected)
{
	int status = execute(io, capsule_data);

	CHECK(status == expected, "%s with opcode %u got status %#x, not %#x", what,
	      io->memory->capsule->sqe.opcode, (unsigned)status, (unsigned)expected);
}

static void try_plain_descriptors(struct link *io, uint8_t opcode)
{
	static const uint8_t bad_types[] = { 0x00, 0x10, 0x20, 0x21, 0x30, 0x41, 0x5a, 0xff };
	struct capsule *capsule = prepare_mistake(io, opcode);

	for (size_t i = 0; i < sizeof(bad_types); i++) {
		capsule->sqe.sgl.type = bad_types[i];
		expect_status(io, "a bad type", 0, NVL_SC_SGL_TYPE);
	}
	set_keyed(capsule, link_keyed(io, 0, LENGTH - 1));
	expect_status(io, "a short descriptor", 0, NVL_SC_SGL_LENGTH);
	set_keyed(capsule, link_keyed(io, 0, 0));
	expect_status(io, "an empty descriptor", 0, NVL_SC_SGL_LENGTH);
	set_keyed(capsule, link_keyed(io, 0, NVL_KEYED_LENGTH_MAX));
	expect_status(io, "a descriptor beyond max_io_size", 0, NVL_SC_INVALID_FIELD);
}

static void try_in_capsule(struct link *io)
{
	struct nvl_sgl *sgl = &prepare_mistake(io, NVL_OPC_WRITE)->sqe.sgl;

	*sgl = (struct nvl_sgl){ 0, LENGTH, .type = NVL_SGL_IN_CAPSULE };
	expect_status(io, "data that is not all in the capsule", LENGTH - 1, NVL_SC_SGL_LENGTH);
	sgl->address = 16;
	expect_status(io, "data that ends beyond the capsule", LENGTH, NVL_SC_SGL_LENGTH);
	sgl->address = LENGTH + 16;
	expect_status(io, "data that starts beyond the capsule", LENGTH, NVL_SC_SGL_OFFSET);
	sgl->address = -(uint64_t)LENGTH;
	expect_status(io, "an offset that wraps", LENGTH, NVL_SC_SGL_OFFSET);
	sgl = &prepare_mistake(io, NVL_OPC_READ)->sqe.sgl;
	*sgl = (struct nvl_sgl){ 0, LENGTH, .type = NVL_SGL_IN_CAPSULE };
	expect_status(io, "a read into the capsule", LENGTH, NVL_SC_SGL_TYPE);
}

static struct capsule *prepare_list(struct link *io, uint8_t opcode, unsigned count)
{
	struct capsule *capsule = prepare_mistake(io, opcode);

	capsule->sqe.sgl = (struct nvl_sgl){ 0, count * DESCRIPTOR, .type = NVL_SGL_LAST_SEGMENT };
	for (size_t i = 0, share = count ? LENGTH / count : 0; i < count; i++) {
		struct nvl_keyed_sgl sgl =
			link_keyed(io, i * share, i + 1 < count ? share : LENGTH - i * share);

		memcpy(capsule->data + i * DESCRIPTOR, &sgl, DESCRIPTOR);
	}
	return capsule;
}

static void try_lists(struct link *io, uint8_t opcode)
{
	const size_t two = 2 * (size_t)DESCRIPTOR;

	prepare_list(io, opcode, 17);
	expect_status(io, "17 descriptors", 17 * (size_t)DESCRIPTOR, NVL_SC_SGL_COUNT);
	prepare_list(io, opcode, 0);
	expect_status(io, "no descriptors", two, NVL_SC_SGL_SEGMENT);
	prepare_list(io, opcode, 2)->sqe.sgl.length--;
	expect_status(io, "a part of a descriptor", two, NVL_SC_SGL_SEGMENT);
	prepare_list(io, opcode, 2);
	expect_status(io, "a list that ends beyond the capsule", DESCRIPTOR, NVL_SC_SGL_LENGTH);
	prepare_list(io, opcode, 2)->sqe.sgl.address = -(uint64_t)two;
	expect_status(io, "a list whose offset wraps", two, NVL_SC_SGL_OFFSET);
	prepare_list(io, opcode, 2)->data[two - 1] = NVL_SGL_LAST_SEGMENT;
	expect_status(io, "a list in a list", two, NVL_SC_SGL_TYPE);
	prepare_list(io, opcode, 2)->sqe.sgl.length = DESCRIPTOR;
	expect_status(io, "a list of half the data", two, NVL_SC_SGL_LENGTH);
}

void bad_descriptors(void)
{
	struct session session;

	begin(&session);
	for (unsigned opcode = NVL_OPC_WRITE; opcode <= NVL_OPC_READ; opcode++) {
		try_plain_descriptors(&session.io, (uint8_t)opcode);
		try_lists(&session.io, (uint8_t)opcode);
	}
	try_in_capsule(&session.io);
	end(&session);
}

/* The target must disconnect, and the controller must then take another queue. */
static void expect_end(struct session *session, const char *what)
{
	CHECK(link_receive(&session->io) == LINK_ENDED, "%s got a response", what);
	link_await_end(&session->io);
	link_close(&session->io);
	session_add_io_queue(session, 16, QUEUE_SIZE);
}

void wrong_keys(void)
{
	struct session session;
	struct link *io = &session.io;

	begin(&session);
	for (unsigned opcode = NVL_OPC_WRITE; opcode <= NVL_OPC_READ; opcode++) {
		struct nvl_keyed_sgl sgl = link_keyed(io, 0, LENGTH);

		sgl.key ^= 1;
		set_keyed(prepare_mistake(io, (uint8_t)opcode), sgl);
		link_send(io, 0, sizeof(struct nvl_sqe));
		expect_end(&session, "a wrong key");

		set_keyed(prepare_mistake(io, (uint8_t)opcode), link_keyed(io, DATA_SIZE - BLOCK, LENGTH));
		link_send(io, 0, sizeof(struct nvl_sqe));
		expect_end(&session, "a length beyond the key's memory");

		/* The first half of the data can be moved. */
		prepare_list(io, (uint8_t)opcode, 2)->data[DESCRIPTOR + 11] ^= 1;
		link_send(io, 0, sizeof(struct nvl_sqe) + 2 * (size_t)DESCRIPTOR);
		expect_end(&session, "a wrong key in a list");
	}
	end(&session);
}

void bad_capsules(void)
{
	static const size_t sizes[] = { 0, sizeof(struct nvl_sqe) - 1, sizeof(struct capsule) };
	struct session session;

	begin(&session);
	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		prepare_mistake(&session.io, NVL_OPC_WRITE);
		link_send(&session.io, 0, sizes[i]);
		expect_end(&session, "a capsule of a wrong size");
	}
	end(&session);
}

static void send_reads(struct link *io, uint32_t nsid, unsigned count)
{
	for (unsigned slot = 0; slot < QUEUE_SIZE; slot++)
		prepare_io(io, slot, NVL_OPC_READ, 0, 4 * (size_t)LENGTH)->sqe.nsid = nsid;
	for (unsigned i = 0; i < count; i++)
		link_send(io, i % QUEUE_SIZE, sizeof(struct nvl_sqe));
}

void overrun(void)
{
	struct session session;

	begin(&session);
	/* The target forgives up to max_queue_depth. */
	send_reads(&session.io, SLOWEST_NSID, SLOTS);
	expect_end(&session, "a command of too many");
	end(&session);
}

void no_connect(void)
{
	struct offer offer = good_offer(0, 0);
	struct link link;

	CHECK(!link_open(&link, &offer, QUEUE_SIZE), "a good request is rejected");
	link_await_end(&link);
	link_close(&link);
}

void no_receives(void)
{
	struct session session;

	begin(&session);
	link_close(&session.io);
	session_add_io_queue(&session, 16, 0);
	send_reads(&session.io, 1, QUEUE_SIZE - 1);
	expect_end(&session, "a host without receives");
	end(&session);
}
