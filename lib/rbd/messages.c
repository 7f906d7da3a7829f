/* A request is the sender's name, its ticket and the four words of its host set. The numbers are in
 * hexadecimal, and spaces separate all six. A reply is a sign, the member's name and REPLY_SUFFIX. A later
 * release may append more to either. */
#include "rbd/messages.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define REPLY_SUFFIX " token"
#define NAME_LEN (NVL_UUID_TEXT_SIZE - 1)

int nvl_rbd_format_request(const struct nvl_rbd_request *request, char text[NVL_RBD_MESSAGE_SIZE])
{
	const uint64_t *words = request->hosts.words;

	return snprintf(text, NVL_RBD_MESSAGE_SIZE,
			"%s %" PRIx64 " %" PRIx64 " %" PRIx64 " %" PRIx64 " %" PRIx64, request->name,
			request->ticket, words[0], words[1], words[2], words[3]);
}

int nvl_rbd_format_reply(enum nvl_rbd_reply reply, const char *name, char text[NVL_RBD_MESSAGE_SIZE])
{
	return snprintf(text, NVL_RBD_MESSAGE_SIZE, "%c%s" REPLY_SUFFIX, reply, name);
}

static bool take_number(char **rest, uint64_t *number)
{
	char *start = *rest;

	*number = strtoull(start, rest, 16);
	return *start == ' ' && *rest != start;
}

bool nvl_rbd_parse_request(const void *data, size_t len, struct nvl_rbd_request *request)
{
	char text[NVL_RBD_MESSAGE_SIZE] = "", *rest = text + NAME_LEN;

	if (len <= NAME_LEN)
		return false;
	memcpy(text, data, NVL_MIN(len, sizeof(text) - 1));
	memcpy(request->name, text, NAME_LEN);
	request->name[NAME_LEN] = '\0';

	bool is_valid = take_number(&rest, &request->ticket);

	for (size_t i = 0; is_valid && i < NVL_COUNT(request->hosts.words); i++)
		is_valid = take_number(&rest, &request->hosts.words[i]);
	return is_valid;
}

static const char *find_name(const struct nvl_rbd_replies *replies, const char *name)
{
	return replies->len ? memmem(replies->data + 1, replies->len - 1, name, NAME_LEN) : NULL;
}

enum nvl_rbd_reply nvl_rbd_reply_of(const struct nvl_rbd_replies *replies, const char *name)
{
	const char *found = find_name(replies, name);

	if (!found)
		return NVL_REPLY_NONE;
	if (found[-1] == NVL_REPLY_YES)
		return NVL_REPLY_YES;
	return found[-1] == NVL_REPLY_NOT_YET ? NVL_REPLY_NOT_YET : NVL_REPLY_SUSPECT;
}

bool nvl_rbd_has_legacy_reply(const struct nvl_rbd_replies *replies, const char *name)
{
	const char *found = find_name(replies, name);

	if (!found)
		return false;

	const char *suffix = found + NAME_LEN;
	size_t left = (size_t)(replies->data + replies->len - suffix);

	return left < strlen(REPLY_SUFFIX) || memcmp(suffix, REPLY_SUFFIX, strlen(REPLY_SUFFIX)) != 0;
}
