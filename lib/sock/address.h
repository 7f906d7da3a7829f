/* IPv4 and IPv6 endpoints. */
#pragma once

#include "util/error.h"

#include <netinet/in.h>

#define NVL_HOST_TEXT_SIZE 64
#define NVL_ENDPOINT_TEXT_SIZE 80

union nvl_endpoint {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* `host` is an address, in brackets or not, or a name. `family` may be AF_UNSPEC. This can block. */
int nvl_endpoint_resolve(union nvl_endpoint *at, int family, const char *host, const char *port,
			 struct nvl_error *err);

socklen_t nvl_endpoint_size(const union nvl_endpoint *at);
uint16_t nvl_endpoint_port(const union nvl_endpoint *at);
bool nvl_endpoint_is_name(const char *host);
bool nvl_endpoint_is_wildcard(const union nvl_endpoint *at);
bool nvl_endpoint_is_loopback(const union nvl_endpoint *at);
const char *nvl_endpoint_host(const union nvl_endpoint *at, char text[NVL_HOST_TEXT_SIZE]);

/* "192.0.2.1:4420" or "[::1]:4420". */
const char *nvl_endpoint_format(const union nvl_endpoint *at, char text[NVL_ENDPOINT_TEXT_SIZE]);

/* The NUMA node of the NIC that has this local address, or -1. This can block. */
int nvl_endpoint_node(const union nvl_endpoint *at);
