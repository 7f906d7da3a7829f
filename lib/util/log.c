#include "util/log.h"

#include "util/clock.h"
#include "util/error.h"
#include "util/text.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#define LINE_MAX_BYTES 1400

const char *const nvl_log_flag_names[] = { "bdev", "nvme", "nvmf", "nvmf_tcp", "rpc", "sock", NULL };
const char *const nvl_log_level_names[] = { "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG", NULL };

static nvl_log_handler *log_handler;
static void *log_context;
static enum nvl_log_level log_level = NVL_LOG_NOTICE;
static unsigned log_flags;
static pthread_mutex_t limits_lock = PTHREAD_MUTEX_INITIALIZER;

void nvl_log_set_handler(nvl_log_handler *handler, void *context)
{
	log_handler = handler;
	log_context = context;
}

void nvl_log_set_level(enum nvl_log_level level)
{
	nvl_store(log_level, level);
}

enum nvl_log_level nvl_log_get_level(void)
{
	return nvl_load(log_level);
}

const char *nvl_log_level_name(enum nvl_log_level level)
{
	return nvl_log_level_names[NVL_MIN(level, NVL_LOG_DEBUG)];
}

unsigned nvl_log_flag_bits(const char *name, struct nvl_error *err)
{
	unsigned bits = 0;
	char names[128];

	for (unsigned i = 0; nvl_log_flag_names[i]; i++)
		if (!strcasecmp(name, "all") || !strcasecmp(name, nvl_log_flag_names[i]))
			bits |= 1U << i;
	if (!bits)
		nvl_error_set(err, EINVAL, "log flag '%s' is unknown; use all, %s", name,
			      nvl_text_join(names, sizeof(names), nvl_log_flag_names));
	return bits;
}

int nvl_log_set_flag(const char *name, bool on, struct nvl_error *err)
{
	unsigned bits = nvl_log_flag_bits(name, err);

	if (!bits)
		return -EINVAL;
	nvl_store(log_flags, on ? log_flags | bits : log_flags & ~bits);
	return 0;
}

bool nvl_log_flag_is_set(enum nvl_log_flag flag)
{
	return nvl_load(log_flags) & 1U << flag;
}

__attribute__((format(printf, 3, 0))) static void emit(enum nvl_log_level level, unsigned dropped,
						       const char *format, va_list args)
{
	char raw[LINE_MAX_BYTES], line[LINE_MAX_BYTES];
	int saved_errno = errno;

	if (!log_handler)
		return;

	size_t len = (size_t)vsnprintf(raw, sizeof(raw), format, args);

	if (dropped && len < sizeof(raw))
		snprintf(raw + len, sizeof(raw) - len, " (%u similar lines were dropped)", dropped);
	nvl_text_escape(line, sizeof(line), raw);
	log_handler(log_context, level, line);
	errno = saved_errno;
}

void nvl_log(enum nvl_log_level level, const char *format, ...)
{
	va_list args;

	if (level > nvl_log_get_level())
		return;
	va_start(args, format);
	emit(level, 0, format, args);
	va_end(args);
}

void nvl_debug(enum nvl_log_flag flag, const char *format, ...)
{
	va_list args;

	if (!nvl_log_flag_is_set(flag))
		return;
	va_start(args, format);
	emit(NVL_LOG_DEBUG, 0, format, args);
	va_end(args);
}

void nvl_log_within(struct nvl_log_limit *limit, enum nvl_log_level level, const char *format, ...)
{
	uint64_t now = nvl_clock_now();
	va_list args;

	if (level > nvl_log_get_level())
		return;
	pthread_mutex_lock(&limits_lock);
	if (now >= limit->window_end) {
		limit->window_end = now + NVL_LOG_WINDOW;
		limit->lines = 0;
	}

	bool allowed = limit->lines < NVL_LOG_BURST;
	unsigned dropped = limit->dropped;

	limit->lines += allowed;
	limit->dropped = allowed ? 0 : dropped + 1;
	pthread_mutex_unlock(&limits_lock);
	if (!allowed)
		return;
	va_start(args, format);
	emit(level, dropped, format, args);
	va_end(args);
}
