/* The handover record: what is written is read back, and no damage leads a reader astray. */
#include "unit.h"

#include "handover/record.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* More than the writer's buffer holds. */
#define LARGE ((size_t)600 * KIB)

static uint8_t large[LARGE];

/* Returns a descriptor of the record. */
static int write_example(size_t large_len, int kept_fd)
{
	struct nvl_writer *writer;

	if (nvl_writer_new(&writer, NULL))
		return -1;
	nvl_save_uint(writer, "number", UINT64_MAX);
	nvl_save_list(writer, "list");
	for (unsigned i = 0; i < 3; i++) {
		nvl_save_object(writer, NULL);
		nvl_save_text(writer, "text", "abc");
		nvl_save_bytes(writer, "bytes", large, i);
		nvl_save_more_bytes(writer, large + i, large_len - i);
		nvl_save_uint(writer, "index", i);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
	nvl_save_fd(writer, "fd", kept_fd);

	int fd = dup(nvl_writer_finish(writer, NULL));

	nvl_writer_free(writer);
	return fd;
}

TEST(a_record_is_read_as_it_was_written)
{
	int kept_fd = dup(STDIN_FILENO);
	struct nvl_record *record;
	unsigned count = 0;
	size_t len;

	for (size_t i = 0; i < LARGE; i++)
		large[i] = (uint8_t)random_below(256);
	REQUIRE(!nvl_handover_open(write_example(LARGE, kept_fd), &record, NULL));

	struct nvl_reader root = nvl_handover_root(record);

	CHECK(nvl_saved_uint(root, "number", UINT64_MAX) == UINT64_MAX);
	nvl_for_each_saved(item, root, "list") {
		const void *bytes = nvl_saved_bytes(item, "bytes", LARGE, &len);

		CHECK(len == LARGE && !memcmp(bytes, large, LARGE));
		CHECK(!strcmp(nvl_saved_text(item, "text", 4), "abc"));
		CHECK(nvl_saved_uint(item, "index", 2) == count++);
	}
	CHECK(count == 3 && nvl_saved_count(nvl_saved(root, "list")) == 3);
	CHECK(!nvl_saved_uint(nvl_saved(root, "absent"), "absent", 0) && !nvl_handover_is_damaged(record));
	CHECK(!nvl_saved_uint(root, "number", 5) && nvl_handover_is_damaged(record));
	nvl_handover_close(record);
	CHECK(fcntl(kept_fd, F_GETFD) < 0); /* nobody has taken it */
}

TEST(a_descriptor_is_taken_once)
{
	int kept_fd = dup(STDIN_FILENO);
	struct nvl_record *record;

	REQUIRE(!nvl_handover_open(write_example(8, kept_fd), &record, NULL));
	CHECK(nvl_saved_fd(nvl_handover_root(record), "fd") == kept_fd);
	CHECK(nvl_saved_fd(nvl_handover_root(record), "fd") == -1);
	nvl_handover_close(record);
	CHECK(fcntl(kept_fd, F_GETFD) == FD_CLOEXEC);
	close(kept_fd);
}

/* Checks that all that a reader gives lies within the record's `size` bytes. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static bool stays_within(struct nvl_reader reader, const uint8_t *end)
{
	size_t len;
	const uint8_t *bytes = nvl_saved_bytes(reader, NULL, SIZE_MAX, &len);
	const char *text = nvl_saved_text(reader, NULL, SIZE_MAX);
	bool is_within = reader.member < end && (!len || len <= (size_t)(end - bytes)) &&
			 (!*text || (const uint8_t *)text + strlen(text) < end);

	nvl_saved_has(reader, "absent");
	nvl_for_each_saved(item, reader, NULL)
		is_within &= stays_within(item, end);
	return is_within;
}

TEST(a_damaged_record_is_refused_or_read_within_its_bounds)
{
	uint8_t sound[1024], damaged[1024];
	int fd = write_example(8, -1);
	ssize_t size = pread(fd, sound, sizeof(sound), 0);
	unsigned refused = 0, accepted = 0;

	close(fd);
	REQUIRE(size > 100 && size < (ssize_t)sizeof(sound));
	for (unsigned round = 0; round < 5000; round++) {
		size_t len = random_below(8) ? (size_t)size : random_below((uint32_t)size);
		struct nvl_record *record;

		memcpy(damaged, sound, sizeof(damaged));
		/* Type 2 is left out, since the record would close one of this program's descriptors. */
		for (unsigned edits = random_below(3); edits--;)
			damaged[random_below((uint32_t)size)] = (uint8_t)(random_below(256) | 4);
		fd = memfd_create("damaged", MFD_CLOEXEC);
		REQUIRE(write(fd, damaged, len) == (ssize_t)len);
		if (nvl_handover_open(fd, &record, NULL)) {
			refused++;
			continue;
		}
		accepted++;
		CHECK(len == (size_t)size);
		CHECK(stays_within(nvl_handover_root(record), nvl_handover_root(record).member - 24 + len));
		nvl_handover_close(record);
	}
	CHECK(refused > 1000 && accepted > 1000);
}
