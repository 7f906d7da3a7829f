#include "nvmf/counters.h"

const char *const nvl_io_class_names[] = { "read", "write", "other", NULL };

void nvl_counters_add(struct nvl_counters *sum, const struct nvl_counters *more)
{
	for (unsigned kind = 0; kind < NVL_IO_CLASSES; kind++) {
		const struct nvl_class_counters *from = &more->of[kind];
		struct nvl_class_counters *to = &sum->of[kind];
		uint64_t ops = nvl_load(from->ops);

		if (!ops)
			continue;
		to->ops += ops;
		to->time += nvl_load(from->time);
		to->bytes += nvl_load(from->bytes);
		to->errors += nvl_load(from->errors);
		for (unsigned i = 0; i < NVL_LATENCY_BUCKETS; i++)
			to->buckets[i] += nvl_load(from->buckets[i]);
	}
}
