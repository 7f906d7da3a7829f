/* The reason for a failure travels to whoever asked. */
#pragma once

#include "util/base.h"

#include <nvlane/error.h>

void nvl_error_set(struct nvl_error *err, int code, const char *format, ...) NVL_PRINTF(3);

/* Fills in `err`, which may be NULL, and gives -code. The format may use %m for the text of `code`. */
#define nvl_fail(err, errno_value, ...)                                                                      \
	({                                                                                                   \
		int nvl_fail_code = (errno_value);                                                           \
		nvl_error_set((err), nvl_fail_code, __VA_ARGS__);                                            \
		nvl_fail_code > 0 ? -nvl_fail_code : -EIO;                                                   \
	})

#define nvl_fail_no_memory(err) nvl_fail((err), ENOMEM, "out of memory")

/* Puts context in front of the message. */
void nvl_error_prefix(struct nvl_error *err, const char *format, ...) NVL_PRINTF(2);
