/* A TLS 1.3 client with a pre-shared key and TLS_AES_128_GCM_SHA256, which must cost less than the target's
 * TLS. So OpenSSL does the handshake and the cipher, but the records are framed here: that saves SSL_read's
 * and SSL_write's copies, and makes one system call for a batch. */
#pragma once

#include "wire.h"

/* The room that tls_receive needs, at least. */
#define TLS_RECORD_MAX (17 * KIB)

struct tls;

/* Blocks. The key is the one that TLS itself uses, in hexadecimal. */
struct tls *tls_connect(int fd, const char *identity, const char *key);

/* Sends what is left of earlier records, and returns whether all is out. */
bool tls_flush(struct tls *tls);

/* Only after tls_flush has returned true. It does not block, and returns how many bytes it took. */
size_t tls_send(struct tls *tls, const struct iovec *parts, size_t count);

/* As recv. */
ssize_t tls_receive(struct tls *tls, uint8_t *data, size_t room, int flags);
