/* An RDMA target with one namespace of zeros: nosy_target ADDRESS PORT. Before it serves a Read, it reads the
 * host's buffer with the key that it was given, and prints whether the buffer held the text SECRET. */
#include "spec/identify.h"
#include "spec/rdma.h"

#include <err.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))
#define ENTRIES 32U
#define MDTS 5
#define SECRET "top secret"

struct connection {
	struct rdma_cm_id *id;
	struct ibv_mr *mr;
	uint16_t qid;
	uint32_t cc;
	struct nvl_sqe commands[ENTRIES];
	struct nvl_cqe response;
	uint8_t data[NVL_NVME_PAGE << MDTS] __attribute__((aligned(64)));
};

static void await_send(struct connection *connection)
{
	struct ibv_wc done;

	MUST(rdma_get_send_comp(connection->id, &done) == 1 && !done.status);
}

static uint32_t transfer(struct connection *connection, const struct nvl_sqe *command, bool to_host)
{
	struct nvl_keyed_sgl sgl;

	memcpy(&sgl, &command->sgl, sizeof(sgl));
	MUST(sgl.length <= sizeof(connection->data));
	MUST(!(to_host ? rdma_post_write : rdma_post_read)(connection->id, NULL, connection->data, sgl.length,
							   connection->mr, 0, sgl.address, sgl.key));
	await_send(connection);
	return sgl.length;
}

static void identify(struct connection *connection, const struct nvl_sqe *command)
{
	struct nvl_id_ctrlr *ctrlr = (void *)connection->data;
	struct nvl_id_ns *ns = (void *)connection->data;

	memset(connection->data, 0, NVL_IDENTIFY_SIZE);
	if (command->cdw10 == NVL_CNS_CTRLR) {
		ctrlr->nn = 1;
		ctrlr->mdts = MDTS;
	} else {
		ns->nsze = 2048;
		ns->lbaf[0].lbads = 9;
	}
	transfer(connection, command, true);
}

static uint64_t run_fabrics(struct connection *connection, const struct nvl_sqe *command)
{
	if (command->fctype == NVL_FC_CONNECT) {
		connection->qid = command->connect.qid;
		return 1;
	}
	if (command->fctype == NVL_FC_PROPERTY_SET)
		connection->cc = (uint32_t)command->property.value;
	if (command->property.ofst == NVL_REG_CAP)
		return NVL_CAP_NVM_COMMANDS | (ENTRIES - 1);
	if (command->property.ofst != NVL_REG_CSTS)
		return 0;
	return (connection->cc & NVL_CC_ENABLE) | (connection->cc & NVL_CC_SHUTDOWN ? NVL_CSTS_SHUT_DOWN : 0);
}

static void run_read(struct connection *connection, const struct nvl_sqe *command)
{
	uint32_t len = transfer(connection, command, false);
	bool has_secret = memmem(connection->data, len, SECRET, strlen(SECRET));

	printf("%u bytes: %s\n", len, has_secret ? "another disk's data" : "no secret");
	fflush(stdout);
	memset(connection->data, 0, len);
	transfer(connection, command, true);
}

static void *serve(void *arg)
{
	struct connection *connection = arg;
	struct ibv_wc done;

	while (rdma_get_recv_comp(connection->id, &done) == 1 && !done.status) {
		struct nvl_sqe *command =
			(struct nvl_sqe *)(uintptr_t)done.wr_id; /* NOLINT(performance-no-int-to-ptr) */
		bool is_answered = connection->qid || command->opcode != NVL_OPC_ASYNC_EVENT;

		connection->response = (struct nvl_cqe){ .cid = command->cid };
		if (command->opcode == NVL_OPC_FABRICS)
			connection->response.result = run_fabrics(connection, command);
		else if (!connection->qid && command->opcode == NVL_OPC_IDENTIFY)
			identify(connection, command);
		else if (connection->qid && command->opcode == NVL_OPC_READ)
			run_read(connection, command);
		MUST(!rdma_post_recv(connection->id, command, command, sizeof(*command), connection->mr));
		if (!is_answered)
			continue;
		MUST(!rdma_post_send(connection->id, NULL, &connection->response,
				     sizeof(connection->response), connection->mr, 0));
		await_send(connection);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	static struct connection connections[2]; /* the admin queue and one I/O queue */
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP }, *at;
	struct ibv_qp_init_attr queues = { .cap = { 1, ENTRIES, 1, 1 },
					   .qp_type = IBV_QPT_RC,
					   .sq_sig_all = 1 };
	struct rdma_cm_id *listener;
	pthread_t thread;

	if (argc != 3)
		errx(2, "usage: nosy_target ADDRESS PORT");
	MUST(!rdma_getaddrinfo(argv[1], argv[2], &hints, &at));
	MUST(!rdma_create_ep(&listener, at, NULL, &queues) && !rdma_listen(listener, 1));
	puts("listening");
	fflush(stdout);
	for (struct connection *next = connections; next < connections + NVL_COUNT(connections); next++) {
		MUST(!rdma_get_request(listener, &next->id));
		next->mr = rdma_reg_msgs(next->id, next, sizeof(*next));
		for (struct nvl_sqe *command = next->commands; command < next->commands + ENTRIES; command++)
			MUST(next->mr &&
			     !rdma_post_recv(next->id, command, command, sizeof(*command), next->mr));
		MUST(!rdma_accept(next->id, NULL) && !pthread_create(&thread, NULL, serve, next));
	}
	/* The connections stay until the input ends. */
	while (getchar() != EOF)
		continue;
	return 0;
}
