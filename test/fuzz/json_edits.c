#include "json_edits.h"

#include "fuzz.h"

#define PIECE_MAX 1024U
#define CALL "{\"method\""
#define KEY_END "\":"

struct span {
	size_t start, end;
};

/* The second UUID is the first that the simulated machine makes up. */
static const char *const odd_values[] = {
	"null",
	"true",
	"false",
	"0",
	"1",
	"2",
	"3",
	"-1",
	"-0",
	"01",
	"1.",
	"2.0",
	"1e2",
	"1e999",
	"513",
	"4096",
	"65535",
	"65536",
	"4294967295",
	"4294967296",
	"9223372036854775807",
	"-9223372036854775809",
	"[]",
	"{}",
	"[null]",
	"[\"a\",\"b\"]",
	"\"\"",
	"\"a\"",
	"\"b\"",
	"\"c\"",
	"\"EE_a\"",
	"\"EE_c\"",
	"\"/c.img\"",
	"\"/late.img\"",
	"\"1\"",
	"\"a\\u0000\"",
	"\"\\ud800\"",
	"\"\xc0\x80\"",
	"\"\xc3\xa9\"",
	"\"::\"",
	"\"[::1]\"",
	"\"0.0.0.0\"",
	"\"posix\"",
	"\"uring\"",
	"\"nqn.2014-08.org.nvmexpress.discovery\"",
	"\"01234567-89ab-4def-8123-456789abcdef\"",
	"\"01000000-0000-4000-9a5a-5a5a5a5a5a5a\"",
};

/* A random one of the places where `mark` stands, or `len`. */
static size_t find_any(const uint8_t *text, size_t len, const char *mark, unsigned *seed)
{
	size_t chosen = len, seen = 0;

	for (const uint8_t *at = text; (at = memmem(at, len - (size_t)(at - text), mark, strlen(mark))); at++)
		if (!pick(seed, ++seen))
			chosen = (size_t)(at - text);
	return chosen;
}

/* It takes no account of escapes, which only makes for another kind of change. */
static struct span value_at(const uint8_t *text, size_t len, size_t start)
{
	size_t end = start, depth = 0;

	for (bool quoted = false; end < len; end++) {
		quoted ^= text[end] == '"';
		if (quoted)
			continue;
		if (!depth && strchr(",]}", text[end]))
			break;
		depth += text[end] == '{' || text[end] == '[';
		if ((text[end] == '}' || text[end] == ']') && !--depth)
			return (struct span){ start, end + 1 };
	}
	return (struct span){ start, end };
}

static struct span any_call(const uint8_t *text, size_t len, unsigned *seed)
{
	return value_at(text, len, find_any(text, len, CALL, seed));
}

static struct span any_value(const uint8_t *text, size_t len, unsigned *seed)
{
	size_t start = find_any(text, len, KEY_END, seed) + strlen(KEY_END);

	return value_at(text, len, NVL_MIN(start, len));
}

static struct span any_member(const uint8_t *text, size_t len, unsigned *seed)
{
	struct span value = any_value(text, len, seed);
	const uint8_t *key = memrchr(text, '"', value.start - NVL_MIN(value.start, strlen(KEY_END)));

	return (struct span){ key ? (size_t)(key - text) : value.start, value.end };
}

/* `with` may lie in the text. */
static size_t replace(uint8_t *text, size_t len, size_t room, struct span old, const void *with, size_t size)
{
	uint8_t piece[PIECE_MAX];
	size_t new_len = len - (old.end - old.start) + size;

	if (size > sizeof(piece) || new_len > room)
		return len;
	memcpy(piece, with, size);
	memmove(text + old.start + size, text + old.end, len - old.end);
	memcpy(text + old.start, piece, size);
	return new_len;
}

size_t json_graft(uint8_t *text, size_t len, size_t room, const uint8_t *other, size_t other_len,
		  unsigned *seed)
{
	bool is_call = pick(seed, 3);
	struct span scion = (is_call ? any_call : any_member)(other, other_len, seed);
	struct span sibling = (is_call ? any_call : any_member)(text, len, seed);
	bool needs_comma = !is_call || (sibling.start && strchr("[,", text[sibling.start - 1]));
	size_t at = pick(seed, 2) ? sibling.start : sibling.end, size = scion.end - scion.start;
	size_t grown = replace(text, len, room, (struct span){ at, at }, other + scion.start, size);
	size_t comma_at = at == sibling.start ? at + size : at;

	return grown > len && needs_comma
		       ? replace(text, grown, room, (struct span){ comma_at, comma_at }, ",", 1)
		       : grown;
}

static size_t prune(uint8_t *text, size_t len, struct span span)
{
	if (span.end < len && text[span.end] == ',')
		span.end++;
	else if (span.start && text[span.start - 1] == ',')
		span.start--;
	return replace(text, len, len, span, "", 0);
}

static size_t mutate_inside(uint8_t *text, size_t len, size_t room, struct span value)
{
	uint8_t piece[PIECE_MAX];

	if (value.end - value.start >= 2 && text[value.start] == '"')
		value = (struct span){ value.start + 1, value.end - 1 };

	size_t size = value.end - value.start;

	if (!size || size > sizeof(piece) / 2)
		return len;
	memcpy(piece, text + value.start, size);
	return replace(text, len, room, value, piece, LLVMFuzzerMutate(piece, size, 2 * size));
}

/* Limits of length and of depth are far from anything that small changes reach. */
static size_t inflate(uint8_t *text, size_t len, size_t room, struct span value, unsigned *seed)
{
	uint8_t piece[PIECE_MAX];
	size_t depth = 24 + pick(seed, 10), extra = 200 + pick(seed, 64);

	if (value.end > value.start && text[value.start] == '"' && pick(seed, 2))
		return replace(text, len, room, (struct span){ value.end - 1, value.end - 1 },
			       memset(piece, 'a', extra), extra);
	memset(piece, '[', depth);
	memset(piece + depth, ']', depth);
	return replace(text, len, room, value, piece, 2 * depth);
}

size_t json_mutate(uint8_t *text, size_t len, size_t room, unsigned *seed)
{
	struct span value = any_value(text, len, seed), other = any_value(text, len, seed);
	const char *odd = odd_values[pick(seed, NVL_COUNT(odd_values))];

	switch (pick(seed, 8)) {
	case 0:
		return prune(text, len, (pick(seed, 2) ? any_call : any_member)(text, len, seed));
	case 1:
		return json_graft(text, len, room, text, len, seed);
	case 2:
		return replace(text, len, room, value, text + other.start, other.end - other.start);
	case 3:
		return inflate(text, len, room, value, seed);
	case 4:
	case 5:
		return mutate_inside(text, len, room, value);
	default:
		return replace(text, len, room, value, odd, strlen(odd));
	}
}
