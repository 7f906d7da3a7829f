/* Strings that come from users and hosts. */
#pragma once

#include "util/base.h"

/* How many bytes at the start of `text` are UTF-8. */
size_t nvl_text_utf8_span(const char *text);

/* True if `text` is UTF-8 with no control characters. */
bool nvl_text_is_printable(const char *text);

/* Copies `text`, writing control characters and broken UTF-8 as \xNN. Cuts between characters. */
void nvl_text_escape(char *to, size_t size, const char *text);

/* Copies as much as fits and terminates it. False if it was cut. */
bool nvl_text_copy(char *to, size_t size, const char *text);
#define NVL_TEXT_COPY(array, text) nvl_text_copy((array), sizeof(array), (text))

/* Convert to and from NVMe's fixed-width, space-padded ASCII fields. For nvl_text_unpad, `to` must hold width
 * + 1 bytes. */
void nvl_text_pad(char *field, size_t width, const char *text);
void nvl_text_unpad(char *to, const char *field, size_t width);

/* Reads exactly `count` bytes of hex digits, with dashes anywhere between bytes. */
bool nvl_hex_parse(const char *text, uint8_t *bytes, size_t count);

/* `to` holds 2 * count + 1. */
void nvl_hex_format(char *to, const uint8_t *bytes, size_t count);

/* Joins a NULL-terminated array with ", ". */
const char *nvl_text_join(char *to, size_t size, const char *const *words);

uint32_t nvl_text_hash(const char *text);

/* Reads a small file such as a sysfs attribute, without trailing white space. False if absent or empty. */
bool nvl_text_read_file(char *to, size_t size, const char *path_format, ...) NVL_PRINTF(3);
