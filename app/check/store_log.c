/* A store's log: where its commits are, and where it ends. Offsets count from the log's start, except in
 * findings. */
#include "store.h"

#include <string.h>

#define HEADER_SIZE 32
#define RECORD_HEADER_SIZE 8
#define RECORD_MAX 65536

struct header {
	bool has_magic;
	uint32_t crc, length;
	uint64_t log_id, sequence;
};

static uint64_t on_disk(const struct check_store *store, uint64_t offset)
{
	return check_log_offset(&store->super) + offset;
}

static bool read_log(const struct check_store *store, uint64_t offset, void *to, size_t len)
{
	return check_read(store->disk, on_disk(store, offset), to, len, store->result);
}

static bool read_header(const struct check_store *store, uint64_t offset, struct header *header)
{
	uint8_t bytes[HEADER_SIZE];

	if (!read_log(store, offset, bytes, sizeof(bytes)))
		return false;
	*header = (struct header){ !memcmp(bytes, "NVLVCOMT", 8), check_le32(bytes + 8),
				   check_le32(bytes + 12), check_le64(bytes + 16), check_le64(bytes + 24) };
	return true;
}

static const char *fault_of_header(const struct check_store *store, const struct header *header)
{
	if (!header->has_magic)
		return "no magic";
	if (header->log_id != store->super.log_id)
		return "another log's log_id";
	if (header->sequence != store->commits)
		return "a wrong sequence";
	if (header->length % 8 || header->length < HEADER_SIZE ||
	    header->length > store->super.log_size - store->log_end)
		return "a wrong length";
	return NULL;
}

/* Looks at the commit that should start at `log_end`. `*fault` is NULL if it is there. */
static bool examine_commit(const struct check_store *store, struct header *header, const char **fault)
{
	uint8_t bytes[RECORD_MAX];
	uint32_t crc = 0;

	if (!read_header(store, store->log_end, header))
		return false;
	*fault = fault_of_header(store, header);
	if (*fault)
		return true;
	for (uint64_t at = 12; at < header->length; at += sizeof(bytes)) {
		size_t len = check_min(header->length - at, sizeof(bytes));

		if (!read_log(store, store->log_end + at, bytes, len))
			return false;
		crc = check_crc(crc, bytes, len);
	}
	*fault = crc == header->crc ? NULL : "a wrong CRC";
	return true;
}

/* Applies the record at `*offset`, and advances that. */
static bool replay_record(struct check_store *store, uint64_t *offset, uint64_t commit_end)
{
	uint8_t record[RECORD_MAX];
	uint64_t start = *offset;

	if (!read_log(store, start, record, RECORD_HEADER_SIZE))
		return false;

	const char *name = check_record_name(check_le16(record));
	uint16_t length = check_le16(record + 2);

	*offset += length;
	if (check_rule(store->result, name, "type %u does not exist", check_le16(record)) &&
	    check_rule(
		    store->result, length >= RECORD_HEADER_SIZE && length % 8 == 0 && *offset <= commit_end,
		    "length is %u, with %" PRIu64 " bytes left in the commit", length, commit_end - start) &&
	    read_log(store, start, record, length) && check_store_apply(store, record))
		return true;
	return check_locate(store->result, "commit %" PRIu64 ", %s record at byte %" PRIu64 ", layer %u",
			    store->commits, name ?: "unknown", on_disk(store, start), check_le32(record + 4));
}

/* A power cut can only harm the last commit. So a fault in the checkpoint is damage, and so is one that a
 * later commit follows. */
static bool judge_end(const struct check_store *store, const char *fault)
{
	const struct check_superblock *super = &store->super;
	struct header later;

	if (!check_rule(store->result, store->log_end >= super->checkpoint_size,
			"commit %" PRIu64 " at byte %" PRIu64 " has %s, and is part of the checkpoint",
			store->commits, on_disk(store, store->log_end), fault))
		return false;
	for (uint64_t at = store->log_end + super->page_size; at < super->log_size; at += super->page_size) {
		if (!read_header(store, at, &later))
			return false;
		if (later.has_magic && later.log_id == super->log_id && later.sequence > store->commits)
			return check_conclude(store->result, CHECK_DAMAGED,
					      "commit %" PRIu64 " at byte %" PRIu64
					      " has %s, but commit %" PRIu64 " is at byte %" PRIu64,
					      store->commits, on_disk(store, store->log_end), fault,
					      later.sequence, on_disk(store, at));
	}
	return true;
}

bool check_store_replay(struct check_store *store)
{
	uint32_t page_size = store->super.page_size;

	while (store->log_end < store->super.log_size) {
		struct header header;
		const char *fault;

		if (!examine_commit(store, &header, &fault))
			return false;
		if (fault)
			return judge_end(store, fault);

		uint64_t end = store->log_end + header.length;

		for (uint64_t at = store->log_end + HEADER_SIZE; at < end;)
			if (!replay_record(store, &at, end))
				return false;
		store->is_sealed =
			header.length == HEADER_SIZE || store->log_end < store->super.checkpoint_size;
		store->log_end = (end + page_size - 1) / page_size * page_size;
		store->commits++;
	}
	return true;
}
