/* A secret from a file, in one of the two forms that nvme-cli writes. */
#pragma once

#include "util/error.h"
#include "util/index.h"
#include "util/list.h"

#define NVL_KEY_NAME_SIZE 256
#define NVL_KEY_PATH_SIZE 4096
#define NVL_SECRET_MAX 64

enum nvl_key_kind {
	NVL_KEY_UNREAD, /* its file is missing, so it lets nobody in */
	NVL_KEY_DHCHAP, /* DHHC-1:HH:BASE64: */
	NVL_KEY_TLS,	/* NVMeTLSkey-1:HH:BASE64: */
};

/* Whoever has a copy wipes it. */
struct nvl_secret {
	uint8_t hash; /* the HH of its text: 0 for none, then SHA-256, SHA-384 and SHA-512 */
	uint8_t len;
	uint8_t bytes[NVL_SECRET_MAX];
};

struct nvl_key {
	struct nvl_list link; /* in its keyring */
	struct nvl_index_link by_name;
	unsigned references;
	enum nvl_key_kind kind; /* it changes at most once, from NVL_KEY_UNREAD */
	struct nvl_secret secret;
	char name[NVL_KEY_NAME_SIZE];
	char path[];
};

/* An unread key with one reference. NULL without memory. */
struct nvl_key *nvl_key_new(const char *name, const char *path);

/* Gives an unread key the secret in its file. It blocks. No error quotes the file's contents. */
int nvl_key_read(struct nvl_key *key, struct nvl_error *err);

/* Both of those, for a program without a keyring. `parameter` is for the error. */
int nvl_key_open(const char *parameter, const char *path, enum nvl_key_kind kind, struct nvl_key **out,
		 struct nvl_error *err);

/* Refuses a name or a path that is a key's text, which errors and saved files would repeat. */
int nvl_key_check_not_secret(const char *parameter, const char *text, struct nvl_error *err);

/* An unread key passes. */
int nvl_key_check_kind(const struct nvl_key *key, const char *parameter, enum nvl_key_kind kind,
		       struct nvl_error *err);

/* The rest are for any thread, and take NULL. The last reference wipes the key. */
struct nvl_key *nvl_key_hold(struct nvl_key *key);
void nvl_key_drop(struct nvl_key *key);

/* NULL unless it has been read and is of this kind. A handshake copies it, so that it keeps no key in use. */
const struct nvl_secret *nvl_key_secret(const struct nvl_key *key, enum nvl_key_kind kind);

static inline void nvl_wipe(void *data, size_t len)
{
	explicit_bzero(data, len);
}
