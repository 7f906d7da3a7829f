/* Writing a RAM disk's bytes. They are rarely in a cache, and should not push out what is. */
#pragma once

#include "util/base.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Stores past the cache, which also spares reading the old contents. `to` and `len` are whole cache lines. */
static inline void nvl_copy_past_cache(uint8_t *to, const uint8_t *from, size_t len)
{
#ifdef __SSE2__
	for (size_t line = 0; line < len; line += NVL_CACHE_LINE)
		for (size_t at = line; at < line + NVL_CACHE_LINE; at += sizeof(__m128i))
			_mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
	_mm_sfence(); /* such stores are not ordered with the unlock or the completion */
#else
	memcpy(to, from, len);
#endif
}
