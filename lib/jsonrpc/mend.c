/* Getting past the slips that people make in JSON, so that a check can find those after them. */
#include "jsonrpc/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define WORD_ENDS "{}[]:,\" \t\r\n"

static bool splice(char **text, size_t *len, size_t at, size_t removed, const char *added)
{
	size_t new_len = *len - removed + strlen(added);
	char *mended = malloc(new_len + 1);

	if (!mended)
		return false;
	memcpy(stpcpy(mempcpy(mended, *text, at), added), *text + at + removed, *len - at - removed + 1);
	free(*text);
	*text = mended;
	*len = new_len;
	return true;
}

/* On the whole line, which is one mistake. */
static bool straighten_quotes(char *text, size_t *len, size_t at)
{
	const char *start = memrchr(text, '\n', at);
	size_t from = start ? (size_t)(start - text) : 0, to = from, end = at + strcspn(text + at, "\n");

	while (from < end) {
		const uint8_t *c = (const uint8_t *)text + from;
		bool curly = c[0] == 0xe2 && c[1] == 0x80 && c[2] >= 0x98 && c[2] <= 0x9f;

		text[to++] = (char)(curly ? '"' : *c);
		from += curly ? 3 : 1;
	}
	memmove(text + to, text + from, *len - from + 1);
	*len -= from - to;
	return from > to;
}

/* True, 'text' or text. */
static bool mend_word(char **text, size_t *len, size_t at)
{
	const char *word = *text + at;
	size_t size = strcspn(word, *word == '\'' ? "\"\r\n" : WORD_ENDS);
	const char *closing = *word == '\'' && size ? memchr(word + 1, '\'', size - 1) : NULL;
	char quoted[256];

	if (closing) {
		(*text)[at] = (*text)[closing - *text] = '"';
		return true;
	}
	if ((size == 4 && !strncasecmp(word, "true", 4)) || (size == 5 && !strncasecmp(word, "false", 5)))
		return splice(text, len, at, size, size == 4 ? "true" : "false");
	if (!size || size + 3 > sizeof(quoted) || !((*word | 0x20) >= 'a' && (*word | 0x20) <= 'z'))
		return false;
	snprintf(quoted, sizeof(quoted), "\"%.*s\"", (int)size, word);
	return splice(text, len, at, size, quoted);
}

bool nvl_json_mend(char **text, size_t *len, size_t at, const struct nvl_error *fault, const char *marker)
{
	const char *cause = fault->message;
	char prefix[64];

	snprintf(prefix, sizeof(prefix), "%s%zu", marker, at);
	if (strstr(cause, "duplicate key") == cause)
		return splice(text, len, at + 1, 0, prefix);
	if (strstr(cause, "a comma before") == cause)
		return splice(text, len, at, 1, " ");
	if (strstr(cause, "curly quotes") == cause)
		return straighten_quotes(*text, len, at);
	if (strstr(cause, "a no-break space") == cause)
		return splice(text, len, at, 2, " ");
	if (strstr(cause, "not valid JSON") == cause && strstr(cause, "',' expected"))
		return !strchr("]}:", (*text)[at]) && splice(text, len, at, 0, ",");
	if (strstr(cause, "not valid JSON") == cause && strstr(cause, "':' expected"))
		return !strchr("]},", (*text)[at]) && splice(text, len, at, 0, ":");
	return strstr(cause, "text needs straight double quotes") && mend_word(text, len, at);
}
