#include "util/error.h"

#include "util/text.h"

#include <stdarg.h>
#include <stdio.h>

void nvl_error_set(struct nvl_error *err, int code, const char *format, ...)
{
	char raw[sizeof(err->message)];
	va_list args;

	if (!err)
		return;
	errno = code;
	va_start(args, format);
	vsnprintf(raw, sizeof(raw), format, args);
	va_end(args);
	err->code = code;
	nvl_text_escape(err->message, sizeof(err->message), raw);
}

void nvl_error_prefix(struct nvl_error *err, const char *format, ...)
{
	char prefix[sizeof(err->message)];
	va_list args;

	if (!err)
		return;
	va_start(args, format);
	vsnprintf(prefix, sizeof(prefix), format, args);
	va_end(args);
	nvl_error_set(err, err->code, "%s%s", prefix, err->message);
}
