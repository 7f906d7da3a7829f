#include "check.h"

#include <isa-l/crc.h>
#include <stdarg.h>
#include <string.h>

bool check_conclude(struct check_result *result, enum check_verdict verdict, const char *format, ...)
{
	va_list args;

	result->verdict = verdict;
	va_start(args, format);
	vsnprintf(result->finding, sizeof(result->finding), format, args);
	va_end(args);
	return false;
}

bool check_out_of_memory(struct check_result *result)
{
	return check_conclude(result, CHECK_FAILED, "out of memory");
}

bool check_read(const struct check_disk *disk, uint64_t offset, void *to, size_t len,
		struct check_result *result)
{
	int error = disk->read(disk->context, offset, to, len);

	return !error || check_conclude(result, CHECK_FAILED, "cannot read %zu bytes at byte %" PRIu64 ": %s",
					len, offset, strerror(error));
}

bool check_locate(struct check_result *result, const char *format, ...)
{
	struct check_result inner = *result;
	char place[160];
	va_list args;

	if (result->verdict != CHECK_DAMAGED)
		return false;
	va_start(args, format);
	vsnprintf(place, sizeof(place), format, args);
	va_end(args);
	return check_conclude(result, CHECK_DAMAGED, "%s: %s", place, inner.finding);
}

bool check_within(struct check_result *result, const char *field, uint64_t value, uint64_t least,
		  uint64_t most)
{
	if (least == most)
		return check_rule(result, value == least, "%s is %" PRIu64 ", and must be %" PRIu64, field,
				  value, least);
	return check_rule(result, value >= least && value <= most,
			  "%s is %" PRIu64 ", and must be from %" PRIu64 " to %" PRIu64, field, value, least,
			  most);
}

bool check_power_of_2(struct check_result *result, const char *field, uint64_t value, uint64_t least,
		      uint64_t most)
{
	return check_within(result, field, value, least, most) &&
	       check_rule(result, !(value & (value - 1)), "%s is %" PRIu64 ", which is not a power of 2",
			  field, value);
}

uint32_t check_crc(uint32_t crc, const uint8_t *bytes, size_t len)
{
	return ~crc32_iscsi((uint8_t *)bytes, (int)len, ~crc);
}

bool check_is_zero(const uint8_t *bytes, size_t len)
{
	while (len && !bytes[len - 1])
		len--;
	return !len;
}

const char *check_uuid_text(const uint8_t *uuid, char text[CHECK_UUID_TEXT_SIZE])
{
	static const char layout[CHECK_UUID_TEXT_SIZE] = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";

	memcpy(text, layout, sizeof(layout));
	for (unsigned i = 0, digit = 0; layout[i]; i++) {
		if (layout[i] != 'x')
			continue;
		text[i] = "0123456789abcdef"[digit % 2 ? uuid[digit / 2] % 16 : uuid[digit / 2] / 16];
		digit++;
	}
	return text;
}

const char *check_name_text(const char *name, char text[CHECK_NAME_TEXT_SIZE])
{
	char *to = text;

	for (const char *at = name; *at; at++) {
		if ((uint8_t)*at < ' ' || *at == '\x7f' || *at == '\\')
			to += snprintf(to, 5, "\\x%02x", (uint8_t)*at);
		else
			*to++ = *at;
	}
	*to = '\0';
	return text;
}
