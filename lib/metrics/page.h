/* A snapshot in Prometheus's text format, written a part at a time. */
#pragma once

#include "metrics/snapshot.h"

#define NVL_PAGE_TYPE "text/plain; version=0.0.4; charset=utf-8"
/* The most that one step writes: the histogram of one class of commands. */
#define NVL_PAGE_STEP_MAX ((size_t)(NVL_SCRAPE_BUCKETS + 2) * (NVL_LABELS_SIZE + 128))

/* Zero it and set `snapshot`. */
struct nvl_page {
	struct nvl_snapshot *snapshot;
	unsigned family, io_class;
	struct nvl_list *row; /* NULL before the family's heading */
};

/* `room` is at least NVL_PAGE_STEP_MAX. Returns how much it wrote, which is 0 only after the end. */
size_t nvl_page_write(struct nvl_page *page, char *to, size_t room);
