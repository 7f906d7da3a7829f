#include "sock/address.h"

#include "util/assert.h"
#include "util/text.h"

#include <glob.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

static bool parse_port(const char *text, uint16_t *port)
{
	size_t digits = strspn(text, "0123456789");
	unsigned long value = strtoul(text, NULL, 10);

	*port = (uint16_t)value;
	return digits && digits <= 5 && !text[digits] && value && value <= UINT16_MAX;
}

/* Text that looks like a numeric address is never looked up as a name, so a mistyped address fails without
 * waiting for a name server. */
bool nvl_endpoint_is_name(const char *host)
{
	return !strchr(host, ':') && host[strspn(host, "0123456789.[]")];
}

int nvl_endpoint_resolve(union nvl_endpoint *at, int family, const char *host, const char *port,
			 struct nvl_error *err)
{
	struct addrinfo hints = { .ai_family = family, .ai_socktype = SOCK_STREAM }, *found;
	size_t len = strlen(host);
	bool brackets = len > 2 && host[0] == '[' && host[len - 1] == ']';
	char bare[NI_MAXHOST];
	uint16_t number;

	nvl_assert_may_block();
	if (!parse_port(port, &number))
		return nvl_fail(err, EINVAL, "trsvcid '%s' is not a port from 1 to 65535", port);
	snprintf(bare, sizeof(bare), "%.*s", (int)len - 2 * brackets, host + brackets);
	hints.ai_flags = nvl_endpoint_is_name(bare) ? 0 : AI_NUMERICHOST;

	int rc = getaddrinfo(bare, NULL, &hints, &found);

	if (rc == EAI_ADDRFAMILY)
		return nvl_fail(err, EINVAL,
				"traddr '%s' does not match adrfam %s; correct adrfam or leave it out", host,
				family == AF_INET ? "IPv4" : "IPv6");
	if (rc)
		return nvl_fail(err, EINVAL, "traddr '%s' is not an IP address or a known name", host);
	memset(at, 0, sizeof(*at));
	memcpy(at, found->ai_addr, NVL_MIN(found->ai_addrlen, sizeof(*at)));
	freeaddrinfo(found);
	at->v4.sin_port = htons(number); /* at the same place in both families */
	return 0;
}

socklen_t nvl_endpoint_size(const union nvl_endpoint *at)
{
	return at->any.sa_family == AF_INET6 ? sizeof(at->v6) : sizeof(at->v4);
}

uint16_t nvl_endpoint_port(const union nvl_endpoint *at)
{
	return ntohs(at->v4.sin_port);
}

bool nvl_endpoint_is_wildcard(const union nvl_endpoint *at)
{
	return at->any.sa_family == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&at->v6.sin6_addr)
					     : !at->v4.sin_addr.s_addr;
}

bool nvl_endpoint_is_loopback(const union nvl_endpoint *at)
{
	return at->any.sa_family == AF_INET6 ? IN6_IS_ADDR_LOOPBACK(&at->v6.sin6_addr)
					     : ntohl(at->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

const char *nvl_endpoint_host(const union nvl_endpoint *at, char text[NVL_HOST_TEXT_SIZE])
{
	if (getnameinfo(&at->any, nvl_endpoint_size(at), text, NVL_HOST_TEXT_SIZE, NULL, 0, NI_NUMERICHOST))
		nvl_text_copy(text, NVL_HOST_TEXT_SIZE, "unknown");
	return text;
}

const char *nvl_endpoint_format(const union nvl_endpoint *at, char text[NVL_ENDPOINT_TEXT_SIZE])
{
	char host[NVL_HOST_TEXT_SIZE];

	snprintf(text, NVL_ENDPOINT_TEXT_SIZE, at->any.sa_family == AF_INET6 ? "[%s]:%u" : "%s:%u",
		 nvl_endpoint_host(at, host), nvl_endpoint_port(at));
	return text;
}

static bool same_host(const union nvl_endpoint *a, const union nvl_endpoint *b)
{
	if (a->any.sa_family != b->any.sa_family)
		return false;
	return a->any.sa_family == AF_INET6 ? IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr)
					    : a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
}

/* A VLAN or a bond has no device of its own, so look at what lies below it too. */
static int node_of_interface(const char *name)
{
	char pattern[128], text[16];
	glob_t found;
	int node = -1;

	snprintf(pattern, sizeof(pattern), "/sys/class/net/%.*s/{.,lower_*,lower_*/lower_*}/device/numa_node",
		 (int)strcspn(name, ":"), name);
	if (!glob(pattern, GLOB_BRACE, NULL, &found) &&
	    nvl_text_read_file(text, sizeof(text), "%s", found.gl_pathv[0]))
		node = (int)strtol(text, NULL, 10);
	globfree(&found);
	return node;
}

int nvl_endpoint_node(const union nvl_endpoint *at)
{
	struct ifaddrs *all;
	int node = -1;

	nvl_assert_may_block();
	if (getifaddrs(&all))
		return -1;
	for (struct ifaddrs *one = all; one && node < 0; one = one->ifa_next)
		if (one->ifa_addr && same_host(at, (const union nvl_endpoint *)one->ifa_addr))
			node = node_of_interface(one->ifa_name);
	freeifaddrs(all);
	return node;
}
