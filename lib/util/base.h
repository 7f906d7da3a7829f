/* Small things that every file needs. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define NVL_VERSION_MAJOR 0
#define NVL_VERSION_MINOR 1
#define NVL_VERSION_PATCH 0
#define NVL_VERSION "0.1.0"

#define KIB 1024U
#define MIB 1048576U

/* Time is in nanoseconds. */
#define USEC UINT64_C(1000)
#define MSEC UINT64_C(1000000)
#define SEC UINT64_C(1000000000)

#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define NVL_COLD __attribute__((cold, noinline))
#define NVL_UNUSED __attribute__((unused))
#define NVL_PRINTF(format_at) __attribute__((format(printf, (format_at), (format_at) + 1)))
#define NVL_CACHE_LINE 64
#define NVL_OWN_LINE __attribute__((aligned(NVL_CACHE_LINE)))

#define NVL_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define NVL_MIN(a, b) ((a) < (b) ? (a) : (b))
#define NVL_MAX(a, b) ((a) > (b) ? (a) : (b))
#define NVL_ROUND_UP(n, unit) (((n) + (unit)-1) / (unit) * (unit))
#define nvl_container_of(ptr, type, member) ((type *)(void *)((char *)(ptr)-offsetof(type, member)))

/* For data with one writer and readers on other threads. On x86-64 these are plain moves. */
#define nvl_load(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define nvl_store(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELEASE)
#define nvl_count(place, n) nvl_store(place, __atomic_load_n(&(place), __ATOMIC_RELAXED) + (n))

/* For counters with several writers. Returns the new value. */
#define nvl_atomic_add(place, n) __atomic_add_fetch(&(place), (n), __ATOMIC_ACQ_REL)

/* The largest power of 2 that divides `value`, or 0 for 0. */
static inline uint64_t nvl_lowest_bit(uint64_t value)
{
	return value & -value;
}

static inline bool nvl_is_power_of_2(uint64_t n)
{
	return n && !(n & (n - 1));
}

static inline unsigned nvl_log2(uint64_t n)
{
	return 63U - (unsigned)__builtin_clzll(n);
}

static inline bool nvl_all_zero(const void *data, size_t len)
{
	const uint8_t *bytes = data;

	return !len || (!bytes[0] && !memcmp(bytes, bytes + 1, len - 1));
}

/* Zeroed memory that shares no cache line with anything else. Release it with free(). */
void *nvl_alloc_lines(size_t size);

/* Like free(), but first returns the pages among the first `used` bytes to the system, if they are many.
 * glibc returns only the end of its heap. */
void nvl_free_pages(void *memory, size_t used);
