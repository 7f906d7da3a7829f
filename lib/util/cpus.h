/* The notations for sets of cores. */
#pragma once

#include "util/error.h"

#include <sched.h>

#define NVL_MAX_REACTORS 128

/* A reactor's number, as RPCs show it, and the CPUs that it runs on. With -m, the number is that of its one
 * CPU. */
struct nvl_core {
	unsigned id;
	cpu_set_t cpus;
};

struct nvl_cores {
	unsigned count;
	struct nvl_core core[NVL_MAX_REACTORS]; /* by rising id */
};

/* A hexadecimal mask, or a list such as "[1,3-5]". */
int nvl_cpus_parse(const char *text, cpu_set_t *set, struct nvl_error *err);

int nvl_cores_from_mask(const char *text, struct nvl_cores *cores, struct nvl_error *err);

/* A map such as "0@2,(1,2)@(4-5),7": ids, each optionally with the CPUs it runs on. */
int nvl_cores_from_map(const char *text, struct nvl_cores *cores, struct nvl_error *err);

const char *nvl_cpus_format(const cpu_set_t *set, char *text, size_t size);

/* The lowest member, or -1. */
int nvl_cpus_first(const cpu_set_t *set);
