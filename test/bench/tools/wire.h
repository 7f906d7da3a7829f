/* What the benchmarks' programs share. They take only the specification's structures from lib/, and none of
 * its code, so that a change to nvlane does not move what it is measured with. */
#pragma once

#include "spec/tcp.h"

#include <err.h>
#include <isa-l/crc.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

#define die(...) errx(EXIT_FAILURE, __VA_ARGS__)
#define BOTH_DIGESTS (NVL_PDU_HDGST | NVL_PDU_DDGST)

static inline uint64_t clock_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (uint64_t)time.tv_sec * SEC + (uint64_t)time.tv_nsec;
}

static inline uint32_t crc32c(const void *data, size_t len)
{
	return ~crc32_iscsi((uint8_t *)data, (int)len, ~0U);
}

/* Completes a header that has its type and hlen, for `len` bytes of data. */
static inline void seal_header(struct nvl_pdu_header *header, bool digests, uint32_t len)
{
	uint32_t digest_size = digests ? NVL_DIGEST_SIZE : 0, head = header->hlen + digest_size;

	if (digests)
		header->flags |= len ? BOTH_DIGESTS : NVL_PDU_HDGST;
	header->pdo = len ? (uint8_t)head : 0;
	header->plen = len ? head + len + digest_size : head;
}

/* Adds bytes to a vector of `count` parts, as more of the last one if they follow it. Returns the new count.
 */
static inline size_t append_part(struct iovec *parts, size_t count, const void *data, size_t len)
{
	if (count && (uint8_t *)parts[count - 1].iov_base + parts[count - 1].iov_len == data) {
		parts[count - 1].iov_len += len;
		return count;
	}
	parts[count] = (struct iovec){ (void *)data, len };
	return count + 1;
}

static inline void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

static inline unsigned parse_number(const char *text)
{
	char *end;
	unsigned long number = strtoul(text, &end, 10);

	if (end == text || *end || number > INT32_MAX)
		die("'%s' is not a number from 0 to %d", text, INT32_MAX);
	return (unsigned)number;
}
