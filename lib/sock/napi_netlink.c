#include "sock/napi_netlink.h"

#include <linux/genetlink.h>
#include <sys/socket.h>
#include <unistd.h>

/* From Linux's netdev.h, which Debian 12's headers lack. The three settings are in the order of `enum
 * nvl_napi_setting`. */
enum { CMD_NAPI_GET = 11, CMD_NAPI_SET = 14 };
enum { A_NAPI_ID = 2, A_NAPI_PID = 4, A_NAPI_FIRST_SETTING = 5, A_NAPI_THREADED = 8 };

struct message {
	struct nlmsghdr header;
	struct genlmsghdr generic;
	uint8_t attributes[4096];
};
#define EMPTY_LENGTH offsetof(struct message, attributes)

static void begin(struct message *message, uint16_t family, uint8_t command)
{
	*message = (struct message){
		.header = { .nlmsg_len = EMPTY_LENGTH, .nlmsg_type = family, .nlmsg_flags = NLM_F_REQUEST },
		.generic = { .cmd = command, .version = 1 }
	};
}

static void put(struct message *message, uint16_t type, const void *value, size_t size)
{
	struct nlattr attribute = { .nla_len = (uint16_t)(sizeof(attribute) + size), .nla_type = type };
	uint8_t *at = message->attributes + (message->header.nlmsg_len - EMPTY_LENGTH);

	memcpy(at, &attribute, sizeof(attribute));
	memcpy(at + sizeof(attribute), value, size);
	message->header.nlmsg_len += NLMSG_ALIGN(attribute.nla_len);
}

/* Finds an attribute that is a number of any width. Leaves `number` alone if there is none. */
static bool find(const struct message *message, unsigned type, uint64_t *number)
{
	size_t length = message->header.nlmsg_len - EMPTY_LENGTH;
	struct nlattr attribute;

	for (size_t at = 0; at + sizeof(attribute) <= length; at += NLMSG_ALIGN(attribute.nla_len)) {
		memcpy(&attribute, message->attributes + at, sizeof(attribute));
		if (attribute.nla_len < sizeof(attribute) || attribute.nla_len > length - at)
			return false;
		if (attribute.nla_type != type)
			continue;
		*number = 0;
		memcpy(number, message->attributes + at + sizeof(attribute),
		       NVL_MIN(attribute.nla_len - sizeof(attribute), sizeof(*number)));
		return true;
	}
	return false;
}

/* Replaces the request with the reply. The kernel has queued that by the time that `send` returns. */
static int exchange(int fd, struct message *message)
{
	if (send(fd, message, message->header.nlmsg_len, 0) < 0)
		return -errno;

	ssize_t length = recv(fd, message, sizeof(*message), MSG_DONTWAIT);
	int error;

	if (length < 0)
		return -errno;
	if (message->header.nlmsg_len < EMPTY_LENGTH || message->header.nlmsg_len > (size_t)length)
		return -EPROTO;
	if (message->header.nlmsg_type != NLMSG_ERROR)
		return 0;
	memcpy(&error, &message->generic, sizeof(error));
	return error;
}

/* Sends a request to the netdev family, whose number it looks up first. */
static int ask(struct message *request)
{
	int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_GENERIC);
	struct message lookup;
	uint64_t family = 0;

	if (fd < 0)
		return -errno;
	begin(&lookup, GENL_ID_CTRL, CTRL_CMD_GETFAMILY);
	put(&lookup, CTRL_ATTR_FAMILY_NAME, "netdev", sizeof("netdev"));

	int rc = exchange(fd, &lookup);

	if (rc == -ENOENT || (!rc && !find(&lookup, CTRL_ATTR_FAMILY_ID, &family)))
		rc = -EOPNOTSUPP;
	request->header.nlmsg_type = (uint16_t)family;
	if (!rc)
		rc = exchange(fd, request);
	close(fd);
	return rc;
}

int nvl_napi_get(uint32_t napi_id, struct nvl_napi_values *values, bool *is_threaded)
{
	struct message message;
	uint64_t threaded = 0;

	begin(&message, 0, CMD_NAPI_GET);
	put(&message, A_NAPI_ID, &napi_id, sizeof(napi_id));

	int rc = ask(&message);

	if (rc)
		return rc;
	for (unsigned i = 0; i < NVL_NAPI_SETTINGS; i++)
		if (!find(&message, A_NAPI_FIRST_SETTING + i, &values->of[i]))
			return -EOPNOTSUPP;
	/* Older kernels tell only whether the queue has a thread. */
	*is_threaded = find(&message, A_NAPI_THREADED, &threaded) ? threaded != 0
								  : find(&message, A_NAPI_PID, &threaded);
	return 0;
}

int nvl_napi_set(uint32_t napi_id, const struct nvl_napi_values *values)
{
	struct message message;

	begin(&message, 0, CMD_NAPI_SET);
	message.header.nlmsg_flags |= NLM_F_ACK;
	put(&message, A_NAPI_ID, &napi_id, sizeof(napi_id));
	for (unsigned i = 0; i < NVL_NAPI_SETTINGS; i++)
		put(&message, (uint16_t)(A_NAPI_FIRST_SETTING + i), &values->of[i],
		    i == NVL_NAPI_DEFER_HARD_IRQS ? sizeof(uint32_t) : sizeof(uint64_t));
	return ask(&message);
}
