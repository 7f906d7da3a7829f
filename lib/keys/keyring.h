/* Keys by name. The keyring has no lock, so its owner must serialise all calls. */
#pragma once

#include "keys/key.h"

#define NVL_KEYS_MAX 65536U

struct nvl_keyring {
	struct nvl_list keys;
	struct nvl_index by_name;
};

void nvl_keyring_init(struct nvl_keyring *ring);
void nvl_keyring_clear(struct nvl_keyring *ring);
struct nvl_key *nvl_keyring_find(const struct nvl_keyring *ring, const char *name);

/* The keyring takes over the caller's reference. */
void nvl_keyring_add(struct nvl_keyring *ring, struct nvl_key *key);
int nvl_keyring_remove(struct nvl_keyring *ring, const char *name, struct nvl_error *err);

/* Finds the key called `name`, without taking a reference. An empty name gives NULL. Error messages name
 * `parameter`. */
int nvl_keyring_look_up(const struct nvl_keyring *ring, const char *parameter, const char *name,
			enum nvl_key_kind kind, struct nvl_key **out, struct nvl_error *err);
int nvl_keyring_look_up_dhchap(const struct nvl_keyring *ring, const char *name, const char *ctrlr_name,
			       struct nvl_key **key, struct nvl_key **ctrlr_key, struct nvl_error *err);
