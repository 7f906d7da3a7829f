/* What the TLS handshake and its records share. Private to lib/sock. */
#pragma once

#include "sock/tls.h"

#include <openssl/ssl.h>

struct nvl_tls {
	SSL *ssl;
	int fd;
	bool is_open, kernel_sends, is_finished;

	const uint8_t *input;
	size_t input_len;
	bool needs_input; /* OpenSSL has asked for more than there is */
	bool input_ended;
	int input_error; /* with which it ended */

	uint8_t *wire; /* where the send that is under way collects its records */
	size_t wire_len, wire_size;
	uint8_t *backlog;
	size_t backlog_start, backlog_end;

	/* For the handshake. */
	bool wants_kernel;
	struct nvl_tls_key key;
	nvl_tls_find_key *find;
	void *find_arg;
	const uint8_t *hello;
	size_t hello_len;
	const char *refusal;
	struct nvl_psk_name peer;
	struct nvl_secret peer_key;
};

/* Creates a BIO through which OpenSSL reads `input`, and writes to `wire` or the backlog. */
BIO *nvl_tls_new_bio(struct nvl_tls *tls);
