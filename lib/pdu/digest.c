#include "pdu/digest.h"

#include <isa-l/crc.h>

#ifdef __x86_64__
#include <immintrin.h>

/* ISA-L 2.30 leaves the upper halves of the vector registers in use, which makes the next SSE instruction
 * stall on Intel CPUs. */
__attribute__((target("avx"))) static void clear_upper_halves(void)
{
	_mm256_zeroupper();
}
#endif

uint32_t nvl_digest_continue(uint32_t before, const void *data, size_t len)
{
	uint32_t digest = ~crc32_iscsi((unsigned char *)data, (int)len, ~before);

#ifdef __x86_64__
	if (__builtin_cpu_supports("avx"))
		clear_upper_halves();
#endif
	return digest;
}

uint32_t nvl_digest(const void *data, size_t len)
{
	return nvl_digest_continue(0, data, len);
}
