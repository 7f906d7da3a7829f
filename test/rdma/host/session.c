#include "session.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define HOST_NQN "nqn.2016-06.io.nvlane:raw-host"

void set_keyed(struct capsule *capsule, struct nvl_keyed_sgl sgl)
{
	memcpy(&capsule->sqe.sgl, &sgl, sizeof(sgl));
}

static struct capsule *prepare(struct link *link, unsigned slot, uint8_t opcode, size_t length)
{
	struct capsule *capsule = &link->memory->capsule[slot];

	capsule->sqe = (struct nvl_sqe){ .opcode = opcode, .flags = NVL_SQE_USES_SGL, .cid = (uint16_t)slot };
	set_keyed(capsule, link_keyed(link, (size_t)slot * TRANSFER_MAX, length));
	return capsule;
}

struct capsule *prepare_io(struct link *link, unsigned slot, uint8_t opcode, size_t disk_offset,
			   size_t length)
{
	struct capsule *capsule = prepare(link, slot, opcode, length);

	capsule->sqe.nsid = 1;
	capsule->sqe.rw.slba = disk_offset / BLOCK;
	capsule->sqe.rw.nlb = (uint16_t)(length / BLOCK - 1);
	return capsule;
}

int execute(struct link *link, size_t capsule_data)
{
	link_send(link, 0, sizeof(struct nvl_sqe) + capsule_data);
	return link_receive(link);
}

static void succeed(struct link *link, const char *what)
{
	int status = execute(link, 0);

	CHECK(!status, "%s got status %#x", what, (unsigned)status);
}

static void connect_queue(struct link *link, const struct offer *offer, unsigned receives)
{
	unsigned rejection = link_open(link, offer, receives);
	uint16_t qid = offer->request.qid;
	struct nvl_connect_data data = { .hostid = { 1 },
					 .cntlid = qid ? offer->request.cntlid : NVL_CNTLID_ANY,
					 .hostnqn = HOST_NQN };

	CHECK(!rejection, "queue %u is rejected with status %u", qid, rejection);
	CHECK(!link->accepted.recfmt && link->accepted.crqsize >= QUEUE_SIZE, "crqsize is %u",
	      link->accepted.crqsize);
	snprintf(data.subnqn, sizeof(data.subnqn), "%s", destination.nqn);
	memcpy(link->memory->data, &data, sizeof(data));

	struct nvl_sqe *sqe = &prepare(link, 0, NVL_OPC_FABRICS, sizeof(data))->sqe;

	sqe->fctype = NVL_FC_CONNECT;
	sqe->connect.qid = qid;
	sqe->connect.sqsize = offer->request.hsqsize;
	succeed(link, "Connect");
}

void session_open(struct session *session)
{
	struct offer offer = good_offer(0, 0);

	connect_queue(&session->admin, &offer, QUEUE_SIZE);
	session->cntlid = (uint16_t)session->admin.last.result;

	struct nvl_sqe *sqe = &prepare(&session->admin, 0, NVL_OPC_FABRICS, 0)->sqe;

	sqe->fctype = NVL_FC_PROPERTY_SET;
	sqe->property.ofst = NVL_REG_CC;
	sqe->property.value = NVL_CC_ENABLE | NVL_CC_ENTRY_SIZES;
	succeed(&session->admin, "enabling");
}

void session_add_io_queue(struct session *session, uint8_t responder_resources, unsigned receives)
{
	/* The target may not have seen the end of the last one. */
	static uint16_t queues;
	struct offer offer = good_offer((uint16_t)(1 + queues++ % 64), session->cntlid);

	offer.responder_resources = responder_resources;
	connect_queue(&session->io, &offer, receives);
}

void session_close(struct session *session)
{
	prepare(&session->admin, 0, NVL_OPC_KEEP_ALIVE, 0);
	succeed(&session->admin, "Keep Alive");
	link_close(&session->admin);
}

void fill_randomly(void *data, size_t length)
{
	static uint64_t state;

	if (!state)
		state = (uint64_t)getpid();
	for (size_t at = 0; at < length; at += sizeof(state)) {
		state ^= state << 13;
		state ^= state >> 7;
		state ^= state << 17;
		memcpy((uint8_t *)data + at, &state, NVL_MIN(sizeof(state), length - at));
	}
}

void write_disk(struct link *link, size_t disk_offset, const void *data, size_t length)
{
	memcpy(link->memory->data, data, length);
	prepare_io(link, 0, NVL_OPC_WRITE, disk_offset, length);
	succeed(link, "a plain write");
}

void expect_on_disk(struct link *link, size_t disk_offset, const void *data, size_t length)
{
	memset(link->memory->data, 0, length);
	prepare_io(link, 0, NVL_OPC_READ, disk_offset, length);
	succeed(link, "a plain read");
	CHECK(!memcmp(link->memory->data, data, length), "the %zu bytes at %zu are wrong", length,
	      disk_offset);
}
