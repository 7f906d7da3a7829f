/* Listing a store, and copying a volume out of it. */
#include "store.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

#define PAGE_SIZE_MAX 65536

static const char *kind_of(const struct check_layer *volume)
{
	if (volume->flags & CHECK_SNAPSHOT)
		return "snapshot";
	if (volume->flags & CHECK_READ_ONLY)
		return "read-only";
	return volume->flags & CHECK_THICK ? "thick" : "thin";
}

static void list_volume(const struct check_store *store, const struct check_layer *volume, FILE *out)
{
	char uuid[CHECK_UUID_TEXT_SIZE], name[CHECK_NAME_TEXT_SIZE];
	const uint8_t *external;
	const struct check_layer *parent = check_store_parent(store, volume, &external);

	fprintf(out, "%s  %-9s %15" PRIu64 " %9u  %s", check_uuid_text(volume->uuid, uuid), kind_of(volume),
		(uint64_t)volume->size * store->super.cluster_size, volume->clusters,
		check_name_text(volume->name, name));
	if (parent)
		fprintf(out, " (clone of %s)", check_name_text(parent->name, name));
	else if (external)
		fprintf(out, " (clone of the disk %s)", check_uuid_text(external, uuid));
	fputc('\n', out);
}

/* None of this is damage. */
static void list_notes(const struct check_store *store, FILE *out)
{
	uint32_t clusters = 0;

	for (uint32_t number = 1; number <= store->highest_layer; number++) {
		const struct check_layer *layer = store->layers[number];

		if (layer && layer->flags & CHECK_HIDDEN)
			clusters += layer->clusters;
	}
	if (clusters)
		fprintf(out, "Note: deleted snapshots still hold %u of the clusters for their clones.\n",
			clusters);
	if (store->other_copy_fault)
		fprintf(out,
			"Note: superblock %u has %s. A power cut can leave it so; the next change mends "
			"it.\n",
			!store->copy, store->other_copy_fault);
	if (!store->is_sealed)
		fputs("Note: the log has no seal, so the store is in use or was not closed.\n", out);
	if (store->super.write_features)
		fprintf(out,
			"Note: with its write_features %#" PRIx64 ", only a newer release can change it.\n",
			store->super.write_features);
}

static void list_store(const struct check_store *store, FILE *out)
{
	const struct check_superblock *super = &store->super;
	char uuid[CHECK_UUID_TEXT_SIZE], name[CHECK_NAME_TEXT_SIZE];

	fprintf(out, "Store:    %s, %s\n", check_name_text(store->name, name),
		check_uuid_text(store->uuid, uuid));
	fprintf(out, "Space:    %u of %u clusters free; a cluster has %u bytes, and a block %u\n",
		super->cluster_count - store->used_clusters, super->cluster_count, super->cluster_size,
		super->block_size);
	fprintf(out,
		"Log:      generation %" PRIu64 ", %" PRIu64 " commits, %" PRIu64 " bytes at byte %" PRIu64
		"\n",
		super->generation, store->commits, store->log_end, check_log_offset(super));
	if (store->volume_count)
		fprintf(out, "%-36s  %-9s %15s %9s  %s\n", "UUID", "KIND", "BYTES", "CLUSTERS", "NAME");
	for (uint32_t i = 0; i < store->volume_count; i++)
		list_volume(store, store->volumes[i], out);
	list_notes(store, out);
}

/* A UUID comes first, since a name could look like another volume's UUID. */
static const struct check_layer *find_volume(const struct check_store *store, const char *wanted)
{
	const struct check_layer *named = NULL;
	char uuid[CHECK_UUID_TEXT_SIZE];

	for (uint32_t i = 0; i < store->volume_count; i++) {
		if (!strcasecmp(check_uuid_text(store->volumes[i]->uuid, uuid), wanted))
			return store->volumes[i];
		if (!strcmp(store->volumes[i]->name, wanted))
			named = store->volumes[i];
	}
	return named;
}

static bool copy_volume(const struct check_store *store, const char *name, FILE *out)
{
	const struct check_layer *volume = find_volume(store, name);
	uint32_t page_size = store->super.page_size;
	char uuid[CHECK_UUID_TEXT_SIZE];
	uint8_t piece[PAGE_SIZE_MAX];

	if (!volume)
		return check_conclude(store->result, CHECK_FAILED, "the store has no volume '%s'", name);
	for (uint64_t at = 0; at < (uint64_t)volume->size * store->super.cluster_size; at += page_size) {
		struct check_place place = check_store_find(store, volume, at);

		if (place.kind == CHECK_EXTERNAL)
			return check_conclude(store->result, CHECK_FAILED,
					      "byte %" PRIu64 " of '%s' is on the disk %s, outside the store",
					      at, name, check_uuid_text(place.external, uuid));
		if (place.kind == CHECK_ZEROS)
			memset(piece, 0, page_size);
		else if (!check_read(store->disk, place.offset, piece, page_size, store->result))
			return false;
		if (fwrite(piece, page_size, 1, out) != 1)
			return check_conclude(store->result, CHECK_FAILED, "cannot write the copy: %s",
					      strerror(errno));
	}
	return true;
}

void check_store_format(const struct check_disk *disk, const struct check_request *request,
			struct check_result *result)
{
	struct check_store store;

	if (check_store_load(&store, disk, result)) {
		if (request->listing)
			list_store(&store, request->listing);
		if (request->volume)
			copy_volume(&store, request->volume, request->copy);
	}
	check_store_free(&store);
}
