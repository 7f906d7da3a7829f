/* The bytes of a record, for its writer and its reader. Numbers are little-endian, and nothing is aligned.
 *
 * A member is its type and the length of its name, in one byte each; then a number of 8 bytes; then the name.
 * For a type with NVL_MEMBER_HAS_BODY the number is the length of a body, which follows the name. */
#pragma once

#include "util/base.h"

#include <endian.h>

#define NVL_RECORD_MAGIC "nvlane handover\n"

/* The root follows it. */
struct nvl_record_header {
	char magic[16];
	uint32_t version, reserved;
};

enum nvl_member_type {
	NVL_MEMBER_UINT = 0x01,
	NVL_MEMBER_FD = 0x02,
	NVL_MEMBER_HAS_BODY = 0x80,
	NVL_MEMBER_BYTES = 0x81,
	NVL_MEMBER_TEXT = 0x82, /* its body ends with a zero byte */
	NVL_MEMBER_OBJECT = 0x83,
	NVL_MEMBER_LIST = 0x84,
};

#define NVL_MEMBER_NUMBER_AT 2U
#define NVL_MEMBER_NAME_AT 10U

static inline uint64_t nvl_member_number(const uint8_t *member)
{
	uint64_t number;

	memcpy(&number, member + NVL_MEMBER_NUMBER_AT, sizeof(number));
	return le64toh(number);
}

static inline void nvl_member_set_number(uint8_t *member, uint64_t number)
{
	number = htole64(number);
	memcpy(member + NVL_MEMBER_NUMBER_AT, &number, sizeof(number));
}

static inline const uint8_t *nvl_member_body(const uint8_t *member)
{
	return member + NVL_MEMBER_NAME_AT + member[1];
}

static inline const uint8_t *nvl_member_end(const uint8_t *member)
{
	return nvl_member_body(member) + (member[0] & NVL_MEMBER_HAS_BODY ? nvl_member_number(member) : 0);
}
