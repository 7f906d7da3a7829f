/* What the gateways of an image say to each other, through notifications on their member list.
 *
 * Gateways of different releases share an image, so none of these formats may change. A legacy member is one
 * of release 0.1, which has no write token. Its requests are empty, and it does not read those of others. */
#pragma once

#include "util/uuid.h"

#define NVL_HOST_SET_BITS 256U
#define NVL_RBD_MESSAGE_SIZE 160

/* A Bloom filter of the hashes of hosts' NQNs. */
struct nvl_host_set {
	uint64_t words[NVL_HOST_SET_BITS / 64];
};

static inline bool nvl_host_set_is_empty(const struct nvl_host_set *set)
{
	return !memcmp(set, &(struct nvl_host_set){ 0 }, sizeof(*set));
}

struct nvl_rbd_request {
	char name[NVL_UUID_TEXT_SIZE]; /* of its sender */
	uint64_t ticket;	       /* 0 unless it asks for the write token; the lowest is served first */
	struct nvl_host_set hosts;     /* that cannot be asked, and for which the sender is about to write */
};

enum nvl_rbd_reply {
	NVL_REPLY_NONE = 0,
	NVL_REPLY_YES = '+',	 /* all is well, and a request for the token is granted */
	NVL_REPLY_NOT_YET = '=', /* all is well, but the token must be asked for again */
	NVL_REPLY_SUSPECT = '-', /* the member is to be fenced if it keeps saying this */
};

/* All replies to one request, as Ceph has packed them. */
struct nvl_rbd_replies {
	char *data;
	size_t len;
};

/* These two return the length of the text. */
int nvl_rbd_format_request(const struct nvl_rbd_request *request, char text[NVL_RBD_MESSAGE_SIZE]);
int nvl_rbd_format_reply(enum nvl_rbd_reply reply, const char *name, char text[NVL_RBD_MESSAGE_SIZE]);

/* Returns false for the request of a legacy member, and for anything else that it does not understand. */
bool nvl_rbd_parse_request(const void *data, size_t len, struct nvl_rbd_request *request);

enum nvl_rbd_reply nvl_rbd_reply_of(const struct nvl_rbd_replies *replies, const char *name);
bool nvl_rbd_has_legacy_reply(const struct nvl_rbd_replies *replies, const char *name);
