/* Writing a record. */
#include "handover/format.h"
#include "handover/record.h"
#include "util/assert.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define BUFFER_SIZE ((size_t)256 * KIB)

/* The file is filled with write() and not through a mapping, so that a lack of memory is an error and not a
 * signal. */
struct nvl_writer {
	int fd;
	struct nvl_error failure;
	uint64_t flushed; /* the offset in the file at which `buffer` begins */
	size_t used;
	unsigned depth;
	/* The objects and lists that have not ended, and behind them the latest member. */
	struct {
		uint64_t at, body_at;
	} open[NVL_RECORD_DEPTH_MAX + 1];
	int *kept;
	size_t kept_count, kept_room;
	uint8_t buffer[BUFFER_SIZE];
};

void nvl_save_fail(struct nvl_writer *writer, int code, const char *format, ...)
{
	va_list args;

	if (writer->failure.code)
		return;
	writer->failure.code = errno = code;
	va_start(args, format);
	vsnprintf(writer->failure.message, sizeof(writer->failure.message), format, args);
	va_end(args);
}

static void write_at(struct nvl_writer *writer, uint64_t offset, const uint8_t *data, size_t len)
{
	while (len && !writer->failure.code) {
		ssize_t written = TEMP_FAILURE_RETRY(pwrite(writer->fd, data, len, (off_t)offset));

		if (written <= 0) {
			nvl_save_fail(writer, written ? errno : ENOSPC,
				      "cannot write the handover record: %m");
			return;
		}
		data += written;
		offset += (size_t)written;
		len -= (size_t)written;
	}
}

static void flush(struct nvl_writer *writer)
{
	write_at(writer, writer->flushed, writer->buffer, writer->used);
	writer->flushed += writer->used;
	writer->used = 0;
}

/* What one call appends is either all in the buffer or all in the file. */
static void append(struct nvl_writer *writer, const void *data, size_t len)
{
	if (len > BUFFER_SIZE - writer->used)
		flush(writer);
	if (len > BUFFER_SIZE) {
		write_at(writer, writer->flushed, data, len);
		writer->flushed += len;
	} else if (len) {
		memcpy(writer->buffer + writer->used, data, len);
		writer->used += len;
	}
}

static void begin(struct nvl_writer *writer, enum nvl_member_type type, const char *name, uint64_t number)
{
	size_t name_len = name ? strlen(name) : 0;
	uint8_t head[NVL_MEMBER_NAME_AT] = { (uint8_t)type, (uint8_t)name_len };

	nvl_assert(name_len <= UINT8_MAX);
	nvl_member_set_number(head, number);
	writer->open[writer->depth].at = writer->flushed + writer->used;
	append(writer, head, sizeof(head));
	append(writer, name, name_len);
	writer->open[writer->depth].body_at = writer->flushed + writer->used;
}

/* Makes the body of the member at the current depth reach to the end of the record. */
static void set_length(struct nvl_writer *writer)
{
	uint64_t at = writer->open[writer->depth].at + NVL_MEMBER_NUMBER_AT;
	uint64_t length = htole64(writer->flushed + writer->used - writer->open[writer->depth].body_at);

	if (at >= writer->flushed)
		memcpy(writer->buffer + (at - writer->flushed), &length, sizeof(length));
	else
		write_at(writer, at, (const uint8_t *)&length, sizeof(length));
}

static void descend(struct nvl_writer *writer, enum nvl_member_type type, const char *name)
{
	begin(writer, type, name, 0);
	if (writer->depth < NVL_RECORD_DEPTH_MAX)
		writer->depth++;
	else
		nvl_save_fail(writer, EINVAL, "the handover record is nested too deeply");
}

void nvl_save_object(struct nvl_writer *writer, const char *name)
{
	descend(writer, NVL_MEMBER_OBJECT, name);
}

void nvl_save_list(struct nvl_writer *writer, const char *name)
{
	descend(writer, NVL_MEMBER_LIST, name);
}

void nvl_save_end(struct nvl_writer *writer)
{
	if (!writer->depth)
		return;
	writer->depth--;
	set_length(writer);
}

void nvl_save_uint(struct nvl_writer *writer, const char *name, uint64_t number)
{
	begin(writer, NVL_MEMBER_UINT, name, number);
}

void nvl_save_bool(struct nvl_writer *writer, const char *name, bool truth)
{
	nvl_save_uint(writer, name, truth);
}

void nvl_save_text(struct nvl_writer *writer, const char *name, const char *text)
{
	size_t size = strlen(text) + 1;

	begin(writer, NVL_MEMBER_TEXT, name, size);
	append(writer, text, size);
}

void nvl_save_bytes(struct nvl_writer *writer, const char *name, const void *data, size_t len)
{
	begin(writer, NVL_MEMBER_BYTES, name, len);
	append(writer, data, len);
}

void nvl_save_more_bytes(struct nvl_writer *writer, const void *data, size_t len)
{
	append(writer, data, len);
	set_length(writer);
}

void nvl_save_fd(struct nvl_writer *writer, const char *name, int fd)
{
	if (fd < 0)
		return;
	if (writer->kept_count == writer->kept_room) {
		size_t room = 2 * writer->kept_room + 64;
		int *larger = reallocarray(writer->kept, room, sizeof(*larger));

		if (!larger) {
			nvl_save_fail(writer, ENOMEM, "out of memory");
			return;
		}
		writer->kept = larger;
		writer->kept_room = room;
	}
	writer->kept[writer->kept_count++] = fd;
	begin(writer, NVL_MEMBER_FD, name, (uint64_t)fd);
}

int nvl_writer_new(struct nvl_writer **out, struct nvl_error *err)
{
	struct nvl_record_header header = { .version = htole32(NVL_HANDOVER_VERSION) };
	struct nvl_writer *writer = calloc(1, sizeof(*writer));

	if (!writer)
		return nvl_fail_no_memory(err);
	writer->fd = memfd_create("nvl-handover", MFD_CLOEXEC);
	if (writer->fd < 0) {
		int rc = nvl_fail(err, errno, "cannot create the handover record: %m");

		free(writer);
		return rc;
	}
	memcpy(header.magic, NVL_RECORD_MAGIC, sizeof(header.magic));
	append(writer, &header, sizeof(header));
	nvl_save_object(writer, NULL);
	*out = writer;
	return 0;
}

int nvl_writer_finish(struct nvl_writer *writer, struct nvl_error *err)
{
	if (writer->depth != 1)
		nvl_save_fail(writer, EINVAL, "the objects and lists of the handover record do not pair up");
	nvl_save_end(writer);
	flush(writer);
	if (writer->failure.code)
		return nvl_fail(err, writer->failure.code, "%s", writer->failure.message);
	return writer->fd;
}

void nvl_writer_bequeath(struct nvl_writer *writer, bool stay_open)
{
	int flags = stay_open ? 0 : FD_CLOEXEC;

	fcntl(writer->fd, F_SETFD, flags);
	for (size_t i = 0; i < writer->kept_count; i++)
		fcntl(writer->kept[i], F_SETFD, flags);
}

void nvl_writer_free(struct nvl_writer *writer)
{
	if (!writer)
		return;
	close(writer->fd);
	explicit_bzero(writer->buffer, sizeof(writer->buffer));
	free(writer->kept);
	free(writer);
}
