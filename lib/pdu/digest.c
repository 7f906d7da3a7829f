#include "pdu/digest.h"

#include <isa-l/crc.h>

uint32_t nvl_digest(const void *data, size_t len)
{
	return ~crc32_iscsi((unsigned char *)data, (int)len, ~0U);
}
