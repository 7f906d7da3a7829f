#include "strict_json.h"

static bool take(const char **at, const char *word)
{
	size_t len = strlen(word);

	if (strncmp(*at, word, len) != 0)
		return false;
	*at += len;
	return true;
}

static bool take_one_of(const char **at, const char *set)
{
	if (!**at || !strchr(set, **at))
		return false;
	++*at;
	return true;
}

static bool take_digits(const char **at)
{
	size_t count = strspn(*at, "0123456789");

	*at += count;
	return count;
}

static bool take_number(const char **at)
{
	take(at, "-");
	if ((!take(at, "0") && !take_digits(at)) || (take(at, ".") && !take_digits(at)))
		return false;
	if (!take_one_of(at, "eE"))
		return true;
	take_one_of(at, "+-");
	return take_digits(at);
}

static bool take_escape(const char **at)
{
	if (!take(at, "u"))
		return take_one_of(at, "\"\\/bfnrt");
	for (unsigned i = 0; i < 4; i++)
		if (!take_one_of(at, "0123456789abcdefABCDEF"))
			return false;
	return true;
}

/* The second byte's range rules out overlong forms, surrogates and all beyond U+10FFFF. */
static bool take_multibyte(const char **at)
{
	uint8_t lead = (uint8_t) * (*at)++;
	uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
	uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;

	if (lead < 0xc2 || lead > 0xf4)
		return false;
	for (int left = 1 + (lead >= 0xe0) + (lead >= 0xf0); left; left--, ++*at, low = 0x80, high = 0xbf)
		if ((uint8_t) * *at < low || (uint8_t) * *at > high)
			return false;
	return true;
}

static bool take_string(const char **at)
{
	if (!take(at, "\""))
		return false;
	for (uint8_t next; (next = (uint8_t) * *at) != '"';) {
		*at += next >= ' ' && next < 0x80;
		if (next < ' ' || (next == '\\' && !take_escape(at)) || (next >= 0x80 && !take_multibyte(at)))
			return false;
	}
	return take(at, "\"");
}

/* The target writes no white space inside a value. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static bool take_value(const char **at)
{
	bool is_object = **at == '{';
	const char *closing = is_object ? "}" : "]";

	if (**at == '"')
		return take_string(at);
	if (!take_one_of(at, "{["))
		return take(at, "true") || take(at, "false") || take(at, "null") || take_number(at);
	if (take(at, closing))
		return true;
	do {
		if ((is_object && !(take_string(at) && take(at, ":"))) || !take_value(at))
			return false;
	} while (take(at, ","));
	return take(at, closing);
}

bool is_strict_json(const char *text)
{
	return take_value(&text) && !*text;
}
