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

/* Code that copies a secret must wipe its copy. */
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

/* Returns an unread key with one reference, or NULL if there is no memory. */
struct nvl_key *nvl_key_new(const char *name, const char *path);

/* Reads an unread key's secret from its file. It blocks. Error messages never quote the file's contents. */
int nvl_key_read(struct nvl_key *key, struct nvl_error *err);

/* Creates a key and reads it, for a program that has no keyring. Error messages name `parameter`. */
int nvl_key_open(const char *parameter, const char *path, enum nvl_key_kind kind, struct nvl_key **out,
		 struct nvl_error *err);

/* Fails if a name or a path is really the text of a key, because error messages and saved configurations
 * would then reveal the secret. */
int nvl_key_check_not_secret(const char *parameter, const char *text, struct nvl_error *err);

/* Fails if the key is of another kind. An unread key passes, since its kind is not known yet. */
int nvl_key_check_kind(const struct nvl_key *key, const char *parameter, enum nvl_key_kind kind,
		       struct nvl_error *err);

/* Any thread may call the functions below, and `key` may be NULL. Dropping the last reference wipes the
 * key. */
struct nvl_key *nvl_key_hold(struct nvl_key *key);
void nvl_key_drop(struct nvl_key *key);

/* Returns the secret, or NULL if the key is unread or of another kind. A handshake copies the secret, so that
 * it holds no reference that would prevent the key's removal. */
const struct nvl_secret *nvl_key_secret(const struct nvl_key *key, enum nvl_key_kind kind);

static inline void nvl_wipe(void *data, size_t len)
{
	explicit_bzero(data, len);
}
