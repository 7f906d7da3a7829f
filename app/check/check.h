/* What the checkers of all formats share. They are written from the formats' pages in docs/, and use no code
 * of lib/, so that a fault there cannot hide itself here. They only read, and keep no global state. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

#define CHECK_UUID_SIZE 16
#define CHECK_UUID_TEXT_SIZE 37
#define CHECK_NAME_SIZE 64
#define CHECK_NAME_TEXT_SIZE (4 * CHECK_NAME_SIZE)

/* These are the program's exit statuses too. */
enum check_verdict { CHECK_WHOLE, CHECK_DAMAGED, CHECK_FAILED, CHECK_ABSENT, CHECK_TOO_NEW };

struct check_disk {
	uint64_t size;
	/* Returns 0 or an errno value. The bytes are within `size`, and have no alignment. */
	int (*read)(void *context, uint64_t offset, void *to, size_t len);
	void *context;
};

struct check_result {
	enum check_verdict verdict;
	char finding[1024]; /* why it is not whole */
};

struct check_request {
	FILE *listing;	    /* for a description of what the disk holds; may be NULL */
	const char *volume; /* NULL, or the name or UUID of a volume to copy to `copy` */
	FILE *copy;
};

/* A format's entry point. It leaves CHECK_ABSENT if the disk holds something else. */
typedef void check_format_fn(const struct check_disk *disk, const struct check_request *request,
			     struct check_result *result);

/* These three return false if they have set a verdict, so that a caller can pass that on. */
bool check_conclude(struct check_result *result, enum check_verdict verdict, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
bool check_out_of_memory(struct check_result *result);
bool check_read(const struct check_disk *disk, uint64_t offset, void *to, size_t len,
		struct check_result *result);

/* Puts the place of some damage in front of its finding. Returns false. */
bool check_locate(struct check_result *result, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* True if the rule holds. Otherwise the disk is damaged, and the other arguments say how. */
#define check_rule(result, holds, ...)                                                                       \
	((holds) || (check_conclude(result, CHECK_DAMAGED, __VA_ARGS__), false))

/* These are rules for a field, which the finding names. */
bool check_within(struct check_result *result, const char *field, uint64_t value, uint64_t least,
		  uint64_t most);
bool check_power_of_2(struct check_result *result, const char *field, uint64_t value, uint64_t least,
		      uint64_t most);

/* CRC-32C. `crc` is that of the bytes before these, or 0. */
uint32_t check_crc(uint32_t crc, const uint8_t *bytes, size_t len);

bool check_is_zero(const uint8_t *bytes, size_t len);
const char *check_uuid_text(const uint8_t *uuid, char text[CHECK_UUID_TEXT_SIZE]);

/* Escapes control characters, so that a name cannot forge a line or command a terminal. */
const char *check_name_text(const char *name, char text[CHECK_NAME_TEXT_SIZE]);

static inline uint16_t check_le16(const uint8_t *at)
{
	return (uint16_t)(at[0] | at[1] << 8);
}

static inline uint32_t check_le32(const uint8_t *at)
{
	return check_le16(at) | (uint32_t)check_le16(at + 2) << 16;
}

static inline uint64_t check_le64(const uint8_t *at)
{
	return check_le32(at) | (uint64_t)check_le32(at + 4) << 32;
}

static inline uint64_t check_min(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t check_round_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) / unit * unit;
}
