#include "util/text.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

/* The length of the UTF-8 character at `at`, or 0. */
static size_t character_length(const uint8_t *at)
{
	static const uint32_t smallest[] = { [2] = 0x80, [3] = 0x800, [4] = 0x10000 };

	if (at[0] < 0x80)
		return 1;
	if (at[0] < 0xc0 || at[0] > 0xf4)
		return 0;

	size_t len = 2 + (at[0] >= 0xe0) + (at[0] >= 0xf0);
	uint32_t point = at[0] & (0x7fU >> len);

	for (size_t i = 1; i < len; i++) {
		if ((at[i] & 0xc0) != 0x80)
			return 0;
		point = point << 6 | (at[i] & 0x3f);
	}
	if (point < smallest[len] || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff))
		return 0;
	return len;
}

/* Like character_length, but also returns 0 for a control character. */
static size_t printable_length(const uint8_t *at)
{
	return at[0] < 0x20 || at[0] == 0x7f || (at[0] == 0xc2 && at[1] < 0xa0) ? 0 : character_length(at);
}

size_t nvl_text_utf8_span(const char *text)
{
	size_t span = 0;

	for (size_t len; text[span] && (len = character_length((const uint8_t *)text + span));)
		span += len;
	return span;
}

bool nvl_text_is_printable(const char *text)
{
	for (size_t len; *text; text += len) {
		len = printable_length((const uint8_t *)text);
		if (!len)
			return false;
	}
	return true;
}

void nvl_text_escape(char *to, size_t size, const char *text)
{
	size_t used = 0;

	while (*text) {
		size_t len = printable_length((const uint8_t *)text);

		if (used + (len ? len : 4) >= size)
			break;
		if (len) {
			memcpy(to + used, text, len);
			used += len;
			text += len;
		} else {
			used += (size_t)snprintf(to + used, size - used, "\\x%02x", (uint8_t)*text++);
		}
	}
	to[used] = '\0';
}

bool nvl_text_copy(char *to, size_t size, const char *text)
{
	size_t whole = strlen(text), len = NVL_MIN(whole, size - 1);

	memmove(to, text, len);
	to[len] = '\0';
	return len == whole;
}

void nvl_text_pad(char *field, size_t width, const char *text)
{
	memset(field, ' ', width);
	for (size_t i = 0; i < width && text[i]; i++)
		field[i] = text[i];
}

void nvl_text_unpad(char *to, const char *field, size_t width)
{
	size_t len = strnlen(field, width);

	while (len && field[len - 1] == ' ')
		len--;
	for (size_t i = 0; i < len; i++)
		to[i] = (char)(field[i] >= ' ' && field[i] <= '~' ? field[i] : '?');
	to[len] = '\0';
}

static unsigned hex_value(char digit)
{
	return (unsigned)(digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
}

bool nvl_hex_parse(const char *text, uint8_t *bytes, size_t count)
{
	for (size_t i = 0; i < count; i++, text += 2) {
		text += i && *text == '-';
		if (!isxdigit((uint8_t)text[0]) || !isxdigit((uint8_t)text[1]))
			return false;
		bytes[i] = (uint8_t)(hex_value(text[0]) << 4 | hex_value(text[1]));
	}
	return !*text;
}

void nvl_hex_format(char *to, const uint8_t *bytes, size_t count)
{
	for (size_t i = 0; i < count; i++)
		snprintf(to + 2 * i, 3, "%02X", bytes[i]);
}

const char *nvl_text_join(char *to, size_t size, const char *const *words)
{
	size_t used = 0;

	to[0] = '\0';
	for (; *words && used < size; words++)
		used += (size_t)snprintf(to + used, size - used, "%s%s", used ? ", " : "", *words);
	return to;
}

uint32_t nvl_text_hash(const char *text)
{
	uint32_t hash = 2166136261U; /* FNV-1a */

	while (*text)
		hash = (hash ^ (uint8_t)*text++) * 16777619U;
	return hash;
}

bool nvl_text_read_file(char *to, size_t size, const char *path_format, ...)
{
	char path[PATH_MAX];
	va_list args;

	va_start(args, path_format);
	vsnprintf(path, sizeof(path), path_format, args);
	va_end(args);

	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t len = 0;

	if (fd >= 0) {
		len = read(fd, to, size - 1);
		close(fd);
	}
	while (len > 0 && isspace((uint8_t)to[len - 1]))
		len--;
	to[NVL_MAX(len, 0)] = '\0';
	return len > 0;
}
