/* The parameters of a program's own methods and disks. */
#include "api/vendor.h"

#include "util/text.h"

#define ARG_NAME_MAX 48U

int nvl_vendor_check_name(const char *what, const char *name, bool underscores, size_t longest,
			  struct nvl_error *err)
{
	static const char allowed[] = "_abcdefghijklmnopqrstuvwxyz0123456789";

	if (!name)
		return nvl_fail(err, EINVAL, "the %s has no name", what);
	if (*name < 'a' || name[strspn(name, allowed + !underscores)] || strlen(name) > longest)
		return nvl_fail(err, EINVAL,
				"the %s '%.100s' needs a name of up to %zu bytes of a-z%s and 0-9, with a "
				"letter first",
				what, name, longest, underscores ? ", _" : "");
	return 0;
}

int nvl_vendor_check_help(const char *name, const char *help, struct nvl_error *err)
{
	if (!help || !*help || !nvl_text_is_printable(help))
		return nvl_fail(err, EINVAL, "'%s' needs a help text: one line of UTF-8", name);
	return 0;
}

static const struct nvl_param *find_row(const struct nvl_param *table, const char *name)
{
	for (const struct nvl_param *row = table; name && row->name; row++)
		if (!strcmp(row->name, name))
			return row;
	return NULL;
}

static int check_spec(const struct nvl_arg_table *table, const struct nvl_arg_spec *spec,
		      struct nvl_error *err)
{
	const char *text = spec->default_text ? spec->default_text : "";
	uint64_t max = spec->type == NVL_ARG_BOOL ? 1 : spec->max ? spec->max : INT64_MAX - 1;

	if (nvl_vendor_check_name("parameter", spec->name, true, ARG_NAME_MAX, err) ||
	    nvl_vendor_check_help(spec->name, spec->help, err))
		return -EINVAL;
	if (find_row(table->rows, spec->name) || !strcmp(spec->name, "help"))
		return nvl_fail(err, EINVAL, "the parameter name '%s' is taken", spec->name);
	if ((unsigned)spec->type > NVL_ARG_DISK_TO_READ)
		return nvl_fail(err, EINVAL, "the parameter '%s' has the unknown type %u", spec->name,
				spec->type);
	if (max >= INT64_MAX || spec->min > max)
		return nvl_fail(err, EINVAL, "the parameter '%s' needs min <= max < 2^63 - 1", spec->name);
	if (spec->default_number > max || (!spec->required && spec->default_number < spec->min) ||
	    strlen(text) > (spec->type == NVL_ARG_TEXT ? NVL_ARG_TEXT_MAX : NVL_BDEV_NAME_SIZE - 1) ||
	    !nvl_text_is_printable(text))
		return nvl_fail(err, EINVAL,
				"the default of the parameter '%s' is not a value that it may have",
				spec->name);
	return 0;
}

int nvl_arg_table_add(struct nvl_arg_table *table, const struct nvl_arg_spec *specs, struct nvl_error *err)
{
	static const enum nvl_param_type types[] = { [NVL_ARG_TEXT] = NVL_PARAM_TEXT,
						     [NVL_ARG_UINT] = NVL_PARAM_UINT,
						     [NVL_ARG_BOOL] = NVL_PARAM_BOOL,
						     [NVL_ARG_DISK] = NVL_PARAM_TEXT,
						     [NVL_ARG_DISK_TO_READ] = NVL_PARAM_TEXT };
	static const unsigned flags[] = {
		[NVL_ARG_DISK] = NVL_NAMES_DISK, [NVL_ARG_DISK_TO_READ] = NVL_NAMES_DISK | NVL_ONLY_READS
	};
	struct nvl_param *row = table->rows;

	while (row->name)
		row++;
	for (const struct nvl_arg_spec *spec = specs; spec && spec->name; spec++, row++) {
		if (spec - specs == NVL_ARGS_MAX)
			return nvl_fail(err, E2BIG, "there are more than %u parameters", NVL_ARGS_MAX);
		if (check_spec(table, spec, err))
			return -EINVAL;

		bool is_text = types[spec->type] == NVL_PARAM_TEXT;
		size_t text_size = flags[spec->type] ? NVL_BDEV_NAME_SIZE : NVL_ARG_TEXT_MAX + 1;

		*row = (struct nvl_param){ .name = spec->name,
					   .help = spec->help,
					   .type = types[spec->type],
					   .flags = flags[spec->type] | (spec->required ? NVL_REQUIRED : 0),
					   .offset = table->size,
					   .size = is_text ? text_size : sizeof(uint64_t),
					   .dflt = is_text ? 0 : (int64_t)spec->default_number,
					   .dflt_text = is_text ? spec->default_text : NULL,
					   .min = spec->min,
					   .max = spec->max };
		table->size += row->size;
	}
	return 0;
}

const char *nvl_arg_text(const struct nvl_args *args, const char *name)
{
	const struct nvl_param *row = find_row(args->table, name);

	return row && row->type == NVL_PARAM_TEXT ? (const char *)args->values + row->offset : NULL;
}

static uint64_t number_of(const struct nvl_args *args, const char *name, enum nvl_param_type type)
{
	const struct nvl_param *row = find_row(args->table, name);

	return row && row->type == type ? nvl_param_get(row, args->values) : 0;
}

uint64_t nvl_arg_uint(const struct nvl_args *args, const char *name)
{
	return number_of(args, name, NVL_PARAM_UINT);
}

bool nvl_arg_bool(const struct nvl_args *args, const char *name)
{
	return number_of(args, name, NVL_PARAM_BOOL);
}
