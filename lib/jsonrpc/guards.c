/* Some methods pass over keys that they do not know, as SPDK's do. That must not happen to a key that was
 * meant to keep hosts out, however it is spelt and wherever it stands. */
#include "jsonrpc/params.h"

#include <ctype.h>
#include <strings.h>

#define KEY_SIZE 64
/* A word of up to this many letters is matched with one typing error only, since two would match unrelated
 * words. */
#define LONG_WORD 6

static const struct guard {
	const char *word; /* in lower case, and with letters only */
	bool is_stem;	  /* it counts inside a longer key too */
	const char *open; /* the value that keeps nobody out, if that is not an empty one */
} guards[] = {
	{ "readonly", true },
	{ "writeprotect", true },
	{ "noautovisible", true },
	{ "visible", true, "true" },
	{ "allowanyhost", true, "true" },
	{ "allowedhosts" },
	{ "host" },
	{ "hostnqn" },
	{ "psk", true },
	{ "dhchap", true },
	{ "dhchapkey" },
	{ "dhchapctrlrkey" },
	{ "secure", true },
	{ "securechannel" },
	{ "tls", true },
	{ "anastate", false, "optimized" },
};

static bool is_empty(struct json_object *value)
{
	if (json_object_is_type(value, json_type_array))
		return !json_object_array_length(value);
	return !json_object_is_type(value, json_type_object) && !json_object_get_boolean(value);
}

static bool is_meant(const struct guard *guard, const char *word)
{
	unsigned slips = strlen(guard->word) > LONG_WORD ? NVL_TYPO_MAX : 1;

	return (guard->is_stem && strstr(word, guard->word)) || nvl_edit_distance(word, guard->word) <= slips;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the parser allows */
bool nvl_key_restricts_access(const char *key, struct json_object *value)
{
	char word[KEY_SIZE];
	size_t len = 0;

	for (const char *at = key; *at && len < sizeof(word) - 1; at++)
		if (isalpha((unsigned char)*at))
			word[len++] = (char)tolower((unsigned char)*at);
	word[len] = '\0';
	for (const struct guard *guard = guards; value && guard < guards + NVL_COUNT(guards); guard++)
		if (is_meant(guard, word))
			return guard->open ? strcasecmp(json_object_get_string(value), guard->open) != 0
					   : !is_empty(value);
	if (!json_object_is_type(value, json_type_object))
		return false;
	json_object_object_foreach(value, inner_key, inner)
		if (nvl_key_restricts_access(inner_key, inner))
			return true;
	return false;
}
