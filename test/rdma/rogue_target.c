/* An RDMA target that treats each connection to the next of its misdeeds: rogue_target ADDRESS PORT
 * MISDEED... */
#include "spec/rdma.h"

#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static struct {
	struct nvl_sqe command;
	struct nvl_cqe responses[2];
} capsules;

static void answer_connect(struct rdma_cm_id *id, struct ibv_mr *mr, const char *misdeed)
{
	size_t len = sizeof(struct nvl_cqe);
	struct nvl_cqe *response = capsules.responses;

	*response = (struct nvl_cqe){ .cid = capsules.command.cid };
	if (!strcmp(misdeed, "short"))
		len /= 2;
	else if (!strcmp(misdeed, "long"))
		len *= 2;
	else if (!strcmp(misdeed, "idle-id"))
		response->cid++;
	else if (!strcmp(misdeed, "huge-id"))
		response->cid = UINT16_MAX;
	else
		errx(2, "the misdeed '%s' is unknown", misdeed);
	MUST(!rdma_post_send(id, NULL, response, len, mr, 0));
}

static void accept_and(struct rdma_cm_id *id, const char *misdeed)
{
	struct ibv_mr *mr = rdma_reg_msgs(id, &capsules, sizeof(capsules));
	struct ibv_wc done;

	MUST(mr && !rdma_post_recv(id, NULL, &capsules.command, sizeof(capsules.command), mr));
	MUST(!rdma_accept(id, NULL));
	MUST(rdma_get_recv_comp(id, &done) == 1 && !done.status);
	if (!strcmp(misdeed, "hang-up"))
		MUST(!rdma_disconnect(id));
	else if (strcmp(misdeed, "silence") != 0)
		answer_connect(id, mr, misdeed);
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP }, *at;
	struct ibv_qp_init_attr queues = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct rdma_cm_id *listener, *id;

	if (argc < 4)
		errx(2, "usage: rogue_target ADDRESS PORT MISDEED...");
	MUST(!rdma_getaddrinfo(argv[1], argv[2], &hints, &at));
	MUST(!rdma_create_ep(&listener, at, NULL, &queues) && !rdma_listen(listener, 1));
	puts("listening");
	fflush(stdout);
	for (char **misdeed = argv + 3; *misdeed; misdeed++) {
		struct nvl_rdma_reject reject = { .sts = (uint16_t)strtoul(*misdeed, NULL, 10) };

		MUST(!rdma_get_request(listener, &id));
		if (reject.sts)
			MUST(!rdma_reject(id, &reject, sizeof(reject)));
		else
			accept_and(id, *misdeed);
	}
	/* The connections stay until the input ends. */
	while (getchar() != EOF)
		continue;
	return 0;
}
