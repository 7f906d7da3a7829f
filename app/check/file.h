/* A file or a block device, opened only for reading. */
#pragma once

#include "check.h"

struct check_file {
	struct check_disk disk;
	int fd;
	/* The bytes that were read last. A log is read in many small steps, which this makes cheap. */
	uint64_t window_start;
	size_t window_len;
	uint8_t window[256 * 1024];
};

bool check_file_open(struct check_file *file, const char *path, struct check_result *result);
void check_file_close(struct check_file *file);
