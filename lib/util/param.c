#include "util/param.h"

#include "util/text.h"

#include <stdio.h>

uint64_t nvl_param_get(const struct nvl_param *param, const void *owner)
{
	uint64_t value = 0;

	memcpy(&value, (const char *)owner + param->offset, param->size);
	return param->type == NVL_PARAM_INT ? (uint64_t)(int64_t)(int32_t)value : value;
}

void nvl_param_set(const struct nvl_param *param, void *owner, uint64_t value)
{
	if (param->size)
		memcpy((char *)owner + param->offset, &value, param->size);
}

uint64_t nvl_param_max(const struct nvl_param *param)
{
	if (param->max)
		return param->max;
	if (param->type == NVL_PARAM_INT)
		return INT32_MAX;
	return param->size && param->size < sizeof(uint64_t) ? (UINT64_C(1) << 8 * param->size) - 1
							     : INT64_MAX;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the tables */
void nvl_params_set_defaults(const struct nvl_param *table, void *owner)
{
	for (const struct nvl_param *param = table; param && param->name; param++) {
		if (!param->size)
			continue;

		char *field = (char *)owner + param->offset;

		memset(field, 0, param->size);
		if (param->members)
			nvl_params_set_defaults(param->members, field);
		else if (param->dflt_text)
			nvl_text_copy(field, param->size, param->dflt_text);
		else if (param->dflt)
			nvl_param_set(param, owner, (uint64_t)param->dflt);
	}
}

/* NOLINTNEXTLINE(misc-no-recursion) */
bool nvl_param_is_default(const struct nvl_param *param, const void *owner)
{
	const char *field = (const char *)owner + param->offset;

	switch (param->type) {
	case NVL_PARAM_TEXT:
	case NVL_PARAM_MAP:
		return !strcmp(field, param->dflt_text ? param->dflt_text : "");
	case NVL_PARAM_UUID:
	case NVL_PARAM_HEX:
		return nvl_all_zero(field, param->size);
	case NVL_PARAM_OBJECT:
		for (const struct nvl_param *member = param->members; member->name; member++)
			if (member->size && !nvl_param_is_default(member, field))
				return false;
		return true;
	default:
		return nvl_param_get(param, owner) == (uint64_t)param->dflt;
	}
}

bool nvl_map_take(char **rest, const char **key, const char **value)
{
	if (!**rest)
		return false;
	*key = strsep(rest, "=");
	*value = strsep(rest, "\n");
	return true;
}

bool nvl_map_add(char *map, size_t size, const char *key, const char *value)
{
	size_t used = strlen(map);
	bool fits = (size_t)snprintf(map + used, size - used, "%s=%s\n", key, value) < size - used;

	if (!fits)
		map[used] = '\0';
	return fits;
}
