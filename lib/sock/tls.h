/* One TLS 1.3 connection with a pre-shared key, on a descriptor that does not block. It belongs to one thread
 * at a time. */
#pragma once

#include "sock/options.h"
#include "sock/psk.h"

#include <sys/uio.h>

/* The least room that nvl_tls_send can work in: one record. */
#define NVL_TLS_WIRE_MIN (17 * KIB)

struct nvl_tls;

/* Gives the key of the host and subsystem that a client names, or the reason why there is none. */
typedef const char *nvl_tls_find_key(void *arg, const struct nvl_psk_name *name, struct nvl_secret *psk);

/* These leave the descriptor to the caller. NULL without memory. */
struct nvl_tls *nvl_tls_new_server(int fd, const struct nvl_sock_opts *opts, nvl_tls_find_key *find,
				   void *arg);
struct nvl_tls *nvl_tls_new_client(int fd, const struct nvl_sock_opts *opts, const struct nvl_tls_key *key);
/* Also takes NULL. Call it before the descriptor is closed. */
void nvl_tls_free(struct nvl_tls *tls);

/* Takes the handshake as far as it can go; never on a reactor. Returns 0 when it is done, the poll() events
 * to wait for, or a negative errno value: -EACCES for a refusal by either side. */
int nvl_tls_handshake(struct nvl_tls *tls, struct nvl_error *err);

/* A server's: who the client says it is, which a finished handshake proves, and with which key. */
const struct nvl_psk_name *nvl_tls_peer(const struct nvl_tls *tls);
const struct nvl_secret *nvl_tls_peer_key(const struct nvl_tls *tls);

/* Like sendmsg. What it has taken is encrypted, and no longer needed; records that the kernel had no room for
 * are kept as a backlog. `wire` is space to work in. */
ssize_t nvl_tls_send(struct nvl_tls *tls, const struct iovec *parts, size_t count, uint8_t *wire,
		     size_t wire_size);
bool nvl_tls_has_backlog(const struct nvl_tls *tls);
/* Returns 0 once there is no backlog, or -1 with errno. */
int nvl_tls_flush(struct nvl_tls *tls);
/* Tells the peer that nothing follows, if that needs no waiting. */
void nvl_tls_finish(struct nvl_tls *tls);

/* Lends it bytes from the descriptor. Read until that fails: then it holds nothing that could be read, and so
 * the descriptor alone tells when there is more. */
void nvl_tls_feed(struct nvl_tls *tls, const uint8_t *bytes, size_t len);
/* Like readv. A record that is damaged, or an alert, gives EBADMSG. */
ssize_t nvl_tls_read(struct nvl_tls *tls, const struct iovec *parts, size_t count);
