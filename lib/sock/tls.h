/* One TLS 1.3 connection with a pre-shared key, on a descriptor that does not block. It belongs to one thread
 * at a time. */
#pragma once

#include "sock/options.h"
#include "sock/psk.h"

#include <sys/uio.h>

/* The smallest work area that nvl_tls_send accepts, which holds one record. */
#define NVL_TLS_WIRE_MIN (17 * KIB)

struct nvl_tls;

/* Copies the key of the host and subsystem that a client names to `psk`. Returns NULL, or the reason why
 * there is no key. */
typedef const char *nvl_tls_find_key(void *arg, const struct nvl_psk_name *name, struct nvl_secret *psk);

/* The caller still owns the descriptor. Both return NULL if there is no memory. */
struct nvl_tls *nvl_tls_new_server(int fd, const struct nvl_sock_opts *opts, nvl_tls_find_key *find,
				   void *arg);
struct nvl_tls *nvl_tls_new_client(int fd, const struct nvl_sock_opts *opts, const struct nvl_tls_key *key);
/* Call this before the descriptor is closed. `tls` may be NULL. */
void nvl_tls_free(struct nvl_tls *tls);

/* Advances the handshake as far as it can without waiting. Never call it on a reactor. Returns 0 when the
 * handshake is done, the poll() events to wait for, or a negative errno value. -EACCES means that one side
 * has refused the other. */
int nvl_tls_handshake(struct nvl_tls *tls, struct nvl_error *err);

/* Whether the handshake has taken any bytes from the descriptor. */
bool nvl_tls_has_begun(const struct nvl_tls *tls);

/* For a server: the identity that the client has offered, and its key. The identity is proven only once the
 * handshake has finished. */
const struct nvl_psk_name *nvl_tls_peer(const struct nvl_tls *tls);
const struct nvl_secret *nvl_tls_peer_key(const struct nvl_tls *tls);

/* Like sendmsg. The bytes that it accepts are encrypted at once, so the caller may reuse them. Records that
 * the kernel has no room for are kept in a backlog. `wire` is a work area. */
ssize_t nvl_tls_send(struct nvl_tls *tls, const struct iovec *parts, size_t count, uint8_t *wire,
		     size_t wire_size);
bool nvl_tls_has_backlog(const struct nvl_tls *tls);
size_t nvl_tls_backlog_size(const struct nvl_tls *tls);
/* Sends the backlog. Returns 0 once it is empty, or -1 with errno set. */
int nvl_tls_flush(struct nvl_tls *tls);
/* Sends close_notify, unless that would have to wait for a backlog. */
void nvl_tls_finish(struct nvl_tls *tls);

/* Supplies bytes that were received from the descriptor, without copying them. Call nvl_tls_read until it
 * fails. No readable data is then left inside, so polling the descriptor is enough to learn of more. */
void nvl_tls_feed(struct nvl_tls *tls, const uint8_t *bytes, size_t len);
/* Like readv. A record that is damaged, or an alert, gives EBADMSG. */
ssize_t nvl_tls_read(struct nvl_tls *tls, const struct iovec *parts, size_t count);
