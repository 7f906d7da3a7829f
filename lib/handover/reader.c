/* Reading a record. Its structure is checked once, so the look-ups can trust every length. */
#include "handover/format.h"
#include "handover/record.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Linux's largest fs.nr_open. */
#define FD_LIMIT (1U << 30)

struct nvl_record {
	const uint8_t *bytes;
	size_t size;
	bool is_damaged;
	bool *owns; /* by descriptor: the record names it, and nobody has taken it */
	size_t owns_count;
};

void nvl_saved_reject(struct nvl_reader reader)
{
	if (reader.is_damaged)
		nvl_store(*reader.is_damaged, true);
}

static bool has_members(const uint8_t *member)
{
	return member[0] == NVL_MEMBER_OBJECT || member[0] == NVL_MEMBER_LIST;
}

static const uint8_t *find(struct nvl_reader reader, const char *name)
{
	if (!name || !reader.member)
		return reader.member;
	if (reader.member[0] != NVL_MEMBER_OBJECT) {
		nvl_saved_reject(reader);
		return NULL;
	}

	const uint8_t *end = nvl_member_end(reader.member);
	size_t len = strlen(name);

	for (const uint8_t *at = nvl_member_body(reader.member); at < end; at = nvl_member_end(at))
		if (at[1] == len && !memcmp(at + NVL_MEMBER_NAME_AT, name, len))
			return at;
	return NULL;
}

/* `max` limits the member's number, which is its value or its length. */
static const uint8_t *find_valid(struct nvl_reader reader, const char *name, enum nvl_member_type type,
				 uint64_t max)
{
	const uint8_t *member = find(reader, name);

	if (!member || (member[0] == type && nvl_member_number(member) <= max))
		return member;
	nvl_saved_reject(reader);
	return NULL;
}

struct nvl_reader nvl_saved(struct nvl_reader reader, const char *name)
{
	reader.member = find(reader, name);
	if (reader.member && !has_members(reader.member)) {
		nvl_saved_reject(reader);
		reader.member = NULL;
	}
	return reader;
}

bool nvl_saved_has(struct nvl_reader reader, const char *name)
{
	return find(reader, name);
}

uint64_t nvl_saved_uint(struct nvl_reader reader, const char *name, uint64_t max)
{
	const uint8_t *member = find_valid(reader, name, NVL_MEMBER_UINT, max);

	return member ? nvl_member_number(member) : 0;
}

bool nvl_saved_bool(struct nvl_reader reader, const char *name)
{
	return nvl_saved_uint(reader, name, 1);
}

const char *nvl_saved_text(struct nvl_reader reader, const char *name, size_t size)
{
	const uint8_t *member = find_valid(reader, name, NVL_MEMBER_TEXT, size);

	return member ? (const char *)nvl_member_body(member) : "";
}

const void *nvl_saved_bytes(struct nvl_reader reader, const char *name, size_t max, size_t *len)
{
	const uint8_t *member = find_valid(reader, name, NVL_MEMBER_BYTES, max);

	*len = member ? nvl_member_number(member) : 0;
	return member ? nvl_member_body(member) : (const uint8_t *)"";
}

bool nvl_saved_copy(struct nvl_reader reader, const char *name, void *to, size_t size)
{
	const uint8_t *member = find_valid(reader, name, NVL_MEMBER_BYTES, size);

	if (member && nvl_member_number(member) == size) {
		memcpy(to, nvl_member_body(member), size);
		return true;
	}
	if (member)
		nvl_saved_reject(reader);
	memset(to, 0, size);
	return false;
}

int nvl_saved_fd(struct nvl_reader reader, const char *name)
{
	const uint8_t *member = find_valid(reader, name, NVL_MEMBER_FD, FD_LIMIT);

	if (!member)
		return -1;

	size_t fd = nvl_member_number(member);

	if (fd >= reader.record->owns_count ||
	    !__atomic_exchange_n(&reader.record->owns[fd], false, __ATOMIC_ACQ_REL))
		return -1;
	return (int)fd;
}

static struct nvl_reader item_at(struct nvl_reader list, const uint8_t *member)
{
	list.member = member < nvl_member_end(list.member) ? member : NULL;
	return list;
}

struct nvl_reader nvl_saved_first(struct nvl_reader list)
{
	list = nvl_saved(list, NULL);
	return list.member ? item_at(list, nvl_member_body(list.member)) : list;
}

struct nvl_reader nvl_saved_next(struct nvl_reader list, struct nvl_reader item)
{
	return item_at(list, nvl_member_end(item.member));
}

size_t nvl_saved_count(struct nvl_reader list)
{
	size_t count = 0;

	for (struct nvl_reader item = nvl_saved_first(list); item.member; item = nvl_saved_next(list, item))
		count++;
	return count;
}

/* A descriptor that is not open is left out, so it reads as absent. */
static bool own(struct nvl_record *record, uint64_t fd)
{
	if (fd >= FD_LIMIT || fcntl((int)fd, F_SETFD, FD_CLOEXEC))
		return true;
	if (fd >= record->owns_count) {
		size_t count = 2 * fd + 64;
		bool *larger = realloc(record->owns, count);

		if (!larger)
			return false;
		memset(larger + record->owns_count, 0, count - record->owns_count);
		record->owns = larger;
		record->owns_count = count;
	}
	record->owns[fd] = true;
	return true;
}

/* Checks that the bytes from `at` to `end` are a series of whole members. */
/* NOLINTNEXTLINE(misc-no-recursion): no deeper than NVL_RECORD_DEPTH_MAX */
static bool check_members(struct nvl_record *record, const uint8_t *at, const uint8_t *end, unsigned depth)
{
	for (; at < end; at = nvl_member_end(at)) {
		size_t room = (size_t)(end - at);

		if (room < NVL_MEMBER_NAME_AT || room - NVL_MEMBER_NAME_AT < at[1])
			return false;

		const uint8_t *body = nvl_member_body(at);
		uint64_t number = nvl_member_number(at);

		if (at[0] & NVL_MEMBER_HAS_BODY && number > (size_t)(end - body))
			return false;
		if (at[0] == NVL_MEMBER_TEXT && (!number || body[number - 1]))
			return false;
		if (at[0] == NVL_MEMBER_FD && !own(record, number))
			return false;
		if (has_members(at) &&
		    (depth == NVL_RECORD_DEPTH_MAX || !check_members(record, body, body + number, depth + 1)))
			return false;
	}
	return true;
}

static int map(struct nvl_record *record, int fd, struct nvl_error *err)
{
	struct stat about;

	if (fstat(fd, &about))
		return nvl_fail(err, errno, "cannot read the handover record: %m");
	if (about.st_size < (off_t)(sizeof(struct nvl_record_header) + NVL_MEMBER_NAME_AT))
		return nvl_fail(err, EBADMSG, "the handover record is cut short");

	void *bytes = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);

	if (bytes == MAP_FAILED)
		return nvl_fail(err, errno, "cannot map the handover record: %m");
	record->bytes = bytes;
	record->size = (size_t)about.st_size;
	madvise(bytes, record->size, MADV_DONTDUMP); /* it holds secrets */
	return 0;
}

static int check(struct nvl_record *record, struct nvl_error *err)
{
	const struct nvl_record_header *header = (const void *)record->bytes;
	const uint8_t *root = record->bytes + sizeof(*header);
	uint32_t version = le32toh(header->version);

	if (memcmp(header->magic, NVL_RECORD_MAGIC, sizeof(header->magic)) != 0)
		return nvl_fail(err, EBADMSG, "that is no handover record");
	if (version < NVL_HANDOVER_OLDEST_VERSION || version > NVL_HANDOVER_VERSION)
		return nvl_fail(err, ENOTSUP,
				"the handover record has version %u, and nvlane " NVL_VERSION
				" reads %u to %u",
				version, NVL_HANDOVER_OLDEST_VERSION, NVL_HANDOVER_VERSION);
	if (root[0] != NVL_MEMBER_OBJECT || !check_members(record, root, record->bytes + record->size, 0))
		return nvl_fail(err, EBADMSG, "the handover record is damaged");
	return 0;
}

int nvl_handover_open(int fd, struct nvl_record **out, struct nvl_error *err)
{
	struct nvl_record *record = calloc(1, sizeof(*record));
	int rc = record ? map(record, fd, err) : nvl_fail_no_memory(err);

	close(fd);
	if (record && record->bytes)
		rc = check(record, err);
	if (rc)
		nvl_handover_close(record);
	else
		*out = record;
	return rc;
}

struct nvl_reader nvl_handover_root(struct nvl_record *record)
{
	return (struct nvl_reader){ record->bytes + sizeof(struct nvl_record_header), record,
				    &record->is_damaged };
}

bool nvl_handover_is_damaged(const struct nvl_record *record)
{
	return nvl_load(record->is_damaged);
}

void nvl_handover_close(struct nvl_record *record)
{
	if (!record)
		return;
	for (size_t fd = 0; fd < record->owns_count; fd++)
		if (record->owns[fd])
			close((int)fd);
	if (record->bytes)
		munmap((void *)record->bytes, record->size);
	free(record->owns);
	free(record);
}
