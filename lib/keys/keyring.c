#include "keys/keyring.h"

#include "util/text.h"

void nvl_keyring_init(struct nvl_keyring *ring)
{
	nvl_list_init(&ring->keys);
}

static void take_out(struct nvl_keyring *ring, struct nvl_key *key)
{
	nvl_list_remove(&key->link);
	nvl_index_remove(&ring->by_name, &key->by_name);
	nvl_key_drop(key);
}

void nvl_keyring_clear(struct nvl_keyring *ring)
{
	nvl_list_for_each(key, &ring->keys, struct nvl_key, link)
		take_out(ring, key);
}

struct nvl_key *nvl_keyring_find(const struct nvl_keyring *ring, const char *name)
{
	uint32_t hash = nvl_text_hash(name);

	nvl_index_for_each(key, &ring->by_name, hash, struct nvl_key, by_name)
		if (!strcmp(key->name, name))
			return key;
	return NULL;
}

void nvl_keyring_add(struct nvl_keyring *ring, struct nvl_key *key)
{
	nvl_list_append(&ring->keys, &key->link);
	nvl_index_add(&ring->by_name, &key->by_name, nvl_text_hash(key->name));
}

static int find_named(const struct nvl_keyring *ring, const char *parameter, const char *name,
		      struct nvl_key **out, struct nvl_error *err)
{
	*out = nvl_keyring_find(ring, name);
	if (*out)
		return 0;
	return nvl_fail(err, ENOKEY, "%s '%s' is not in the keyring; see keyring_file_add_key", parameter,
			name);
}

int nvl_keyring_remove(struct nvl_keyring *ring, const char *name, struct nvl_error *err)
{
	struct nvl_key *key;
	int rc = find_named(ring, "name", name, &key, err);

	if (rc)
		return rc;
	if (nvl_load(key->references) > 1)
		return nvl_fail(err, EBUSY,
				"the key with name '%s' is in use by a host or a controller; remove that "
				"first, or give it another key",
				name);
	take_out(ring, key);
	return 0;
}

int nvl_keyring_look_up(const struct nvl_keyring *ring, const char *parameter, const char *name,
			enum nvl_key_kind kind, struct nvl_key **out, struct nvl_error *err)
{
	*out = NULL;
	if (!*name)
		return 0;

	int rc = find_named(ring, parameter, name, out, err);

	return rc ? rc : nvl_key_check_kind(*out, parameter, kind, err);
}

int nvl_keyring_look_up_dhchap(const struct nvl_keyring *ring, const char *name, const char *ctrlr_name,
			       struct nvl_key **key, struct nvl_key **ctrlr_key, struct nvl_error *err)
{
	int rc = nvl_keyring_look_up(ring, "dhchap_key", name, NVL_KEY_DHCHAP, key, err);

	return rc ? rc
		  : nvl_keyring_look_up(ring, "dhchap_ctrlr_key", ctrlr_name, NVL_KEY_DHCHAP, ctrlr_key, err);
}
