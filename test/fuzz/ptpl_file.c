#include "ptpl_file.h"

#include "fuzz.h"

/* seeds.py has this too. */
#define DISK_UUID "01234567-89ab-4def-8123-456789abcdef"

KEEP_REAL(nvl_reservation_file_open);

static struct nvl_reservation_store *open_store(const char *path, struct nvl_error *err)
{
	struct nvl_reservation_store *store;
	struct nvl_uuid disk;

	nvl_uuid_parse(DISK_UUID, &disk);
	return real_nvl_reservation_file_open(path, &disk, &store, err) ? NULL : store;
}

static void check_state(const struct nvl_reservation *state)
{
	bool is_held = false;

	REQUIRE(state->persists && state->count <= NVL_REGISTRANTS_MAX &&
			state->type <= NVL_EXCLUSIVE_ACCESS_ALL_REGISTRANTS,
		"a ptpl_file gives type %u and %u registrants", state->type, state->count);
	for (const struct nvl_registrant *one = state->registrants; one < state->registrants + state->count;
	     one++) {
		REQUIRE(one->key && !nvl_uuid_is_null(&one->host) &&
				nvl_reservation_find(state, &one->host) == one,
			"a ptpl_file gives a registrant that no command could make");
		is_held |= nvl_reservation_is_held_by(state, &one->host);
	}
	REQUIRE(is_held == !!state->type, "a ptpl_file gives a reservation that nobody holds");
}

static bool are_equal(const struct nvl_reservation *one, const struct nvl_reservation *other)
{
	return one->type == other->type && one->count == other->count &&
	       nvl_uuid_equal(&one->holder, &other->holder) &&
	       !memcmp(one->registrants, other->registrants, one->count * sizeof(*one->registrants));
}

void ptpl_file_try(const char *path)
{
	struct nvl_error err;
	struct nvl_reservation_store *store = open_store(path, &err);

	REQUIRE(store || strstr(err.message, path), "an error does not name its file: %s", err.message);
	if (store && store->loaded) {
		struct nvl_reservation first = *store->loaded;

		check_state(&first);
		REQUIRE(!store->save(store, &first, &err), "a ptpl_file cannot be saved: %s", err.message);
		store->close(store);
		store = open_store(path, &err);
		REQUIRE(store && store->loaded && are_equal(&first, store->loaded),
			"a ptpl_file that was saved does not load the same");
	}
	if (store)
		store->close(store);
}
