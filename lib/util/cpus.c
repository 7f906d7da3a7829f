#include "util/cpus.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

/* If the next character other than a space is `c`, skips it and the spaces around it, and returns true. */
static bool take(const char **at, char c)
{
	const char *next = *at + strspn(*at, " ");

	if (*next != c)
		return false;
	*at = next + 1 + strspn(next + 1, " ");
	return true;
}

static bool take_number(const char **at, unsigned long *number)
{
	char *end;

	if (!isdigit((uint8_t) * *at))
		return false;
	*number = strtoul(*at, &end, 10);
	*at = end;
	return *number < CPU_SETSIZE;
}

static bool take_range(const char **at, cpu_set_t *set)
{
	unsigned long first, last;

	if (!take_number(at, &first))
		return false;
	last = first;
	if (take(at, '-') && (!take_number(at, &last) || last < first))
		return false;
	for (; first <= last; first++)
		CPU_SET(first, set);
	return true;
}

static bool take_ranges(const char **at, cpu_set_t *set, char closing)
{
	do {
		if (!take_range(at, set))
			return false;
	} while (take(at, ','));
	return take(at, closing);
}

static bool parse_mask(const char *text, cpu_set_t *set)
{
	size_t bit = 0;

	if (text[0] == '0' && (text[1] | 0x20) == 'x')
		text += 2;
	for (size_t i = strlen(text); i--;) {
		if (text[i] == ',') /* as in the kernel's own masks */
			continue;
		if (!isxdigit((uint8_t)text[i]))
			return false;

		unsigned long digit = strtoul((char[]){ text[i], '\0' }, NULL, 16);

		if (digit && bit >= CPU_SETSIZE)
			return false;
		for (unsigned b = 0; b < 4; b++, bit++)
			if (digit >> b & 1)
				CPU_SET(bit, set);
	}
	return bit > 0;
}

int nvl_cpus_parse(const char *text, cpu_set_t *set, struct nvl_error *err)
{
	const char *at = text;

	CPU_ZERO(set);
	if (!(take(&at, '[') ? take_ranges(&at, set, ']') && !*at : parse_mask(text, set)))
		return nvl_fail(err, EINVAL,
				"'%s' is neither a hexadecimal mask such as 0x3 nor a list such as [0,2-3] "
				"of cores below %d",
				text, CPU_SETSIZE);
	if (!CPU_COUNT(set))
		return nvl_fail(err, EINVAL, "'%s' names no core", text);
	return 0;
}

/* Adds a core for each id. With no `cpus`, each runs on the CPU of its own number. */
static int add_cores(struct nvl_cores *cores, const cpu_set_t *ids, const cpu_set_t *cpus, const char *text,
		     struct nvl_error *err)
{
	for (unsigned id = 0; id < CPU_SETSIZE; id++) {
		if (!CPU_ISSET(id, ids))
			continue;
		if (cores->count == NVL_MAX_REACTORS)
			return nvl_fail(err, EINVAL, "'%s' names more than %d cores", text, NVL_MAX_REACTORS);

		struct nvl_core *core = &cores->core[cores->count++];

		for (; core > cores->core && core[-1].id >= id; core--) {
			if (core[-1].id == id)
				return nvl_fail(err, EINVAL, "'%s' names core %u twice", text, id);
			core[0] = core[-1];
		}
		core->id = id;
		CPU_ZERO(&core->cpus);
		CPU_SET(id, &core->cpus);
		if (cpus)
			core->cpus = *cpus;
	}
	return 0;
}

int nvl_cores_from_mask(const char *text, struct nvl_cores *cores, struct nvl_error *err)
{
	cpu_set_t ids;
	int rc = nvl_cpus_parse(text, &ids, err);

	cores->count = 0;
	return rc ? rc : add_cores(cores, &ids, NULL, text, err);
}

static bool take_group(const char **at, cpu_set_t *set)
{
	CPU_ZERO(set);
	return take(at, '(') ? take_ranges(at, set, ')') : take_range(at, set);
}

int nvl_cores_from_map(const char *text, struct nvl_cores *cores, struct nvl_error *err)
{
	const char *at = text;
	bool valid;

	cores->count = 0;
	do {
		cpu_set_t ids, cpus;
		bool share_cpus = *at == '(';

		valid = take_group(&at, &ids);
		cpus = ids;
		if (valid && take(&at, '@')) {
			valid = take_group(&at, &cpus);
			share_cpus = true;
		}
		if (valid && add_cores(cores, &ids, share_cpus ? &cpus : NULL, text, err))
			return -EINVAL;
	} while (valid && take(&at, ','));
	if (!valid || *at)
		return nvl_fail(err, EINVAL, "'%s' is not a core map such as 0@2,1@3 or (0-3)@(4,5)", text);
	return 0;
}

const char *nvl_cpus_format(const cpu_set_t *set, char *text, size_t size)
{
	size_t used = 0;

	text[0] = '\0';
	for (int first = 0; first < CPU_SETSIZE && used < size; first++) {
		int last = first;

		if (!CPU_ISSET(first, set))
			continue;
		while (last + 1 < CPU_SETSIZE && CPU_ISSET(last + 1, set))
			last++;
		used += (size_t)snprintf(text + used, size - used, "%s%d", used ? "," : "", first);
		if (last > first && used < size)
			used += (size_t)snprintf(text + used, size - used, "-%d", last);
		first = last;
	}
	return text;
}

int nvl_cpus_first(const cpu_set_t *set)
{
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, set))
			return cpu;
	return -1;
}
