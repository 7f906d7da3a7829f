/* A program's own kinds of disk: their methods, and opening and closing. */
#include "api/vendor.h"

#include "bdev/stack.h"

#include <stdio.h>
#include <stdlib.h>

#define KIND_NAME_MAX 32U
#define ALIGNMENT_MAX 4096U

enum verb { CREATE, DELETE, RESCAN, VERBS };

struct vendor_kind {
	struct nvl_bdev_driver driver;
	struct nvl_kind kind;
	struct nvl_disk_kind spec;
	struct nvl_arg_table table;
	char method_names[VERBS][KIND_NAME_MAX + 16];
};

static struct nvl_vendor_disk *disk_of(struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct nvl_vendor_disk, base);
}

static bool writes_below(const struct nvl_bdev *bdev)
{
	for (unsigned i = 0; i < bdev->lower_count; i++)
		if (!bdev->lower[i]->user.only_reads && !nvl_bdev_lower(bdev, i)->read_only)
			return true;
	return false;
}

/* A disk with several below it is described by its kind alone, but must suit them all. */
static int take_opts(struct nvl_bdev *bdev, struct nvl_error *err)
{
	const struct vendor_kind *kind = nvl_container_of(bdev->driver, struct vendor_kind, driver);
	struct nvl_vendor_disk *disk = disk_of(bdev);

	disk->kind = &kind->spec;
	memcpy(disk->args, bdev->opts.whole ?: &bdev->opts, kind->table.size);
	*disk->args = bdev->opts;
	bdev->opts.whole = disk->args;

	int rc = kind->spec.stacks ? nvl_stack_open(bdev, err) : 0;

	for (unsigned i = 0; i < bdev->lower_count; i++)
		bdev->alignment = NVL_MAX(bdev->alignment, nvl_bdev_lower(bdev, i)->alignment);
	bdev->has_cache |= writes_below(bdev);
	return rc;
}

static int check_size(const struct nvl_vendor_disk *disk, uint64_t blocks, struct nvl_error *err)
{
	const struct nvl_disk_info *info = &disk->info;

	if (!info->block_size || info->block_size % 512 || info->physical_block_size % 512 ||
	    NVL_MAX(info->block_size, info->physical_block_size) > NVL_BDEV_BLOCK_MAX)
		return nvl_fail(err, EINVAL,
				"the %s disk has blocks of %u bytes, and physical ones of %u; each must be "
				"a multiple of 512, up to %u",
				disk->kind->name, info->block_size, info->physical_block_size,
				NVL_BDEV_BLOCK_MAX);
	if (!blocks || blocks > INT64_MAX / info->block_size)
		return nvl_fail(err, EINVAL,
				"the %s disk has %" PRIu64 " blocks; it needs one, and less than 8 EiB",
				disk->kind->name, blocks);
	if (info->alignment > ALIGNMENT_MAX || (info->alignment && !nvl_is_power_of_2(info->alignment)))
		return nvl_fail(err, EINVAL, "the %s disk's alignment %u is not a power of 2 up to %u",
				disk->kind->name, info->alignment, ALIGNMENT_MAX);
	return 0;
}

static int check_promises(const struct nvl_vendor_disk *disk, struct nvl_error *err)
{
	const struct nvl_disk_info *info = &disk->info;

	if (info->atomic_write_size && !nvl_is_power_of_2(info->atomic_write_size))
		return nvl_fail(err, EINVAL,
				"the %s disk's atomic_write_size %" PRIu64 " is not a power of 2",
				disk->kind->name, info->atomic_write_size);
	if (info->discard_granularity % info->block_size || info->discard_granularity > UINT32_MAX)
		return nvl_fail(err, EINVAL,
				"the %s disk's discard_granularity %" PRIu64
				" is not a multiple of its block size below 4 GiB",
				disk->kind->name, info->discard_granularity);
	if (info->has_cache && !disk->kind->stacks && !writes_below(&disk->base) && !disk->kind->close)
		return nvl_fail(err, EINVAL,
				"the %s disk has a cache, so its kind needs a close that empties it",
				disk->kind->name);
	if (info->follows_size &&
	    (info->blocks != disk->base.blocks || info->block_size != disk->base.block_size))
		return nvl_fail(
			err, EINVAL,
			"the %s disk sets follows_size, so it needs a disk below with the same blocks",
			disk->kind->name);
	return 0;
}

/* Hosts store the UUID, so the texts that it derives from must never change. */
static void derive_uuid(struct nvl_vendor_disk *disk)
{
	const struct nvl_bdev *lower = disk->base.lower_count ? nvl_bdev_lower(&disk->base, 0) : NULL;
	char text[NVL_UUID_TEXT_SIZE];

	if (lower)
		nvl_uuid_derive(&disk->base.uuid, "nvlane %s on %s named %.255s", disk->kind->name,
				nvl_uuid_format(&lower->uuid, text), disk->info.identity);
	else
		nvl_uuid_derive(&disk->base.uuid, "nvlane %s named %.255s", disk->kind->name,
				disk->info.identity);
}

static void take_info(struct nvl_vendor_disk *disk)
{
	const struct nvl_disk_info *info = &disk->info;
	struct nvl_bdev *bdev = &disk->base;

	bdev->keeps_size = !info->follows_size;
	bdev->is_volatile = !writes_below(bdev) && !*info->identity; /* as far as nvlane can tell */
	bdev->blocks = info->blocks;
	bdev->block_size = info->block_size;
	bdev->physical_block_size = info->physical_block_size;
	bdev->atomic_write_size = (uint32_t)NVL_MIN(info->atomic_write_size, NVL_BDEV_BLOCK_MAX);
	bdev->discard_granularity = (uint32_t)info->discard_granularity;
	bdev->alignment = NVL_MAX(bdev->alignment, info->alignment);
	bdev->read_only |= info->read_only;
	bdev->has_cache |= info->has_cache;
	bdev->lacks = nvl_vendor_lacks(disk);
	if (info->is_redundant)
		nvl_bdev_set_redundant(bdev);
	bdev->unmapped_reads_zero = info->can_unmap && info->unmapped_reads_zero;
	if (*info->identity && nvl_uuid_is_null(&bdev->opts.uuid))
		derive_uuid(disk);
	if (nvl_uuid_is_null(&bdev->uuid)) {
		nvl_uuid_random(&bdev->uuid);
		bdev->opts.uuid = bdev->uuid;
	}
}

int nvl_vendor_close(struct nvl_vendor_disk *disk)
{
	return disk->kind->close && nvl_with_calls_barred(disk->kind->close(disk->info.state)) ? -EIO : 0;
}

static int close_disk(struct nvl_bdev *bdev)
{
	return nvl_vendor_is_open(disk_of(bdev)) ? nvl_vendor_close(disk_of(bdev)) : 0;
}

static int call_open(struct nvl_vendor_disk *disk, struct nvl_disk_info *info, struct nvl_error *err)
{
	struct nvl_bdev *bdev = &disk->base;
	struct nvl_args args = { .table = bdev->driver->params, .values = disk->args, .bdev = bdev };
	const struct nvl_bdev *lower = disk->kind->stacks ? nvl_bdev_lower(bdev, 0) : NULL;

	*info = (struct nvl_disk_info){ .size = sizeof(*info),
					.reactors = bdev->reactors->count,
					.disk = (struct nvl_disk *)bdev };
	if (lower) {
		info->blocks = nvl_load(lower->blocks);
		info->block_size = lower->block_size;
		info->physical_block_size = lower->physical_block_size;
		info->read_only = lower->read_only;
	}
	*err->message = '\0';

	int rc = nvl_with_calls_barred(disk->kind->open(disk->kind->context, &args, info, err));

	info->identity[sizeof(info->identity) - 1] = '\0';
	return rc ? nvl_vendor_outcome(rc, "opening the disk", err) : 0;
}

int nvl_vendor_open_again(struct nvl_vendor_disk *disk, struct nvl_error *err)
{
	struct nvl_disk_info info;
	int rc = call_open(disk, &info, err);

	if (rc)
		return rc;
	disk->info.state = info.state;
	if (!strcmp(info.identity, disk->info.identity) && info.block_size == disk->info.block_size &&
	    info.blocks >= nvl_load(disk->base.blocks))
		return 0;
	nvl_vendor_close(disk);
	return nvl_fail(err, ESTALE, "it has another identity or block size, or has shrunk");
}

static int check_open(const struct nvl_vendor_disk *disk, struct nvl_error *err)
{
	if (nvl_vendor_is_open(disk))
		return 0;
	return nvl_fail(err, ENODEV, "No such device: bdev '%s' has been closed for an upgrade",
			disk->base.opts.name);
}

static int open_disk(struct nvl_bdev *bdev, struct nvl_error *err)
{
	struct nvl_vendor_disk *disk = disk_of(bdev);
	int rc = take_opts(bdev, err) ?: call_open(disk, &disk->info, err);

	if (rc)
		return rc;
	rc = check_size(disk, disk->info.blocks, err);
	if (!rc)
		rc = check_promises(disk, err);
	if (!rc && *disk->info.identity)
		rc = nvl_bdev_check_identity(&bdev->opts, bdev->opts.name, disk->info.identity, err);
	if (rc)
		close_disk(bdev);
	else
		take_info(disk);
	return rc;
}

static int rescan_disk(struct nvl_bdev *bdev, uint64_t *blocks, struct nvl_error *err)
{
	const struct nvl_vendor_disk *disk = disk_of(bdev);

	if (check_open(disk, err))
		return -ENODEV;
	*err->message = '\0';

	int rc = nvl_with_calls_barred(disk->kind->rescan(disk->info.state, blocks, err));

	return rc ? nvl_vendor_outcome(rc, "measuring the disk", err) : check_size(disk, *blocks, err);
}

void nvl_disk_set_available(struct nvl_disk *disk, bool is_available)
{
	nvl_bdev_set_availability((struct nvl_bdev *)disk, is_available ? NVL_BDEV_BACK : NVL_BDEV_GONE);
}

void nvl_disk_report_lost_writes(struct nvl_disk *disk)
{
	nvl_bdev_report_lost_writes((struct nvl_bdev *)disk);
}

static int make_table(struct vendor_kind *kind, struct nvl_error *err)
{
	static const struct nvl_param common[] = {
		NVL_BDEV_OPT(TEXT, name, .flags = NVL_REQUIRED, .help = "Name of the new disk"),
		NVL_BDEV_OPT(UUID, uuid, .flags = NVL_SAVE_IF_SET,
			     .help = "UUID; one that lasts if left out"),
		NVL_BDEV_OPT(TEXT, base_bdev_name, .flags = NVL_REQUIRED | NVL_NAMES_DISK,
			     .help = "The disk below it"),
	};

	for (const struct nvl_arg_spec *arg = kind->spec.args; arg && arg->name; arg++)
		if (!strcmp(arg->name, "base_name") || !strcmp(arg->name, "base_bdev_name"))
			return nvl_fail(err, EINVAL, "the parameter name '%s' is kept for the disk below",
					arg->name);
	memcpy(kind->table.rows, common, sizeof(common) - (kind->spec.stacks ? 0 : sizeof(*common)));
	kind->table.size = sizeof(struct nvl_bdev_opts);
	return nvl_arg_table_add(&kind->table, kind->spec.args, err);
}

static int add_methods(struct vendor_kind *kind, struct nvl_error *err)
{
	static const char *const verbs[] = { "create", "delete", "rescan" };
	static const struct nvl_param name_only[] = {
		NVL_BDEV_OPT(TEXT, name, .flags = NVL_REQUIRED, .help = "The disk"),
		NVL_PARAMS_END,
	};
	struct nvl_method rows[] = {
		[CREATE] = { .help = kind->spec.help,
			     .flags = NVL_GIVES_NAMES,
			     .params = kind->table.rows,
			     .edit = nvl_method_add },
		[DELETE] = { .help = "Close a disk of this kind",
			     .params = name_only,
			     .edit = nvl_method_delete_disk },
		[RESCAN] = { .help = "Take a disk's new size, and tell the hosts",
			     .params = name_only,
			     .check = nvl_method_check_disk,
			     .run = nvl_method_rescan_disk },
	};

	for (enum verb verb = CREATE; verb < VERBS; verb++) {
		snprintf(kind->method_names[verb], sizeof(*kind->method_names), "bdev_%s_%s", kind->spec.name,
			 verbs[verb]);
		rows[verb].name = kind->method_names[verb];
		rows[verb].flags |= NVL_AT_RUNTIME;
		rows[verb].size = kind->table.size;
		rows[verb].positional = "name";
		rows[verb].kind = &kind->kind;
	}
	kind->kind = (struct nvl_kind){ NVL_DISK_KIND(rows[CREATE].name, &kind->driver, kind->table.rows,
						      kind->table.size),
					.settle = nvl_disk_settle };
	return nvl_methods_add(rows, kind->spec.rescan ? VERBS : RESCAN, err);
}

static int add_kind(struct vendor_kind *kind, const struct nvl_disk_kind *theirs, struct nvl_error *err)
{
	const struct nvl_disk_kind *spec = &kind->spec;
	int rc = nvl_api_copy_opts(&kind->spec, sizeof(*spec), theirs, err);

	if (!rc)
		rc = nvl_vendor_check_name("kind of disk", spec->name, false, KIND_NAME_MAX, err);
	if (!rc && !strcmp(spec->name, "nvme"))
		rc = nvl_fail(err, EEXIST, "the kind of disk 'nvme' exists already");
	if (!rc)
		rc = nvl_vendor_check_help(spec->name, spec->help, err);
	if (!rc && (!spec->open || !spec->submit))
		rc = nvl_fail(err, EINVAL, "the kind of disk '%s' needs both open and submit", spec->name);
	if (!rc)
		rc = make_table(kind, err);
	if (rc)
		return rc;
	kind->driver = (struct nvl_bdev_driver){ .name = spec->name,
						 .product = spec->name,
						 .params = kind->table.rows,
						 .size = sizeof(struct nvl_vendor_disk) + kind->table.size,
						 .channel_size = sizeof(struct nvl_vendor_channel),
						 .handover = &nvl_vendor_handover,
						 .open = open_disk,
						 .open_channel = nvl_vendor_open_channel,
						 .close_channel = nvl_vendor_close_channel,
						 .close = close_disk,
						 .rescan = rescan_disk,
						 .submit = nvl_vendor_submit };
	return add_methods(kind, err);
}

int nvl_register_disk_kind(const struct nvl_disk_kind *theirs, struct nvl_error *err)
{
	struct vendor_kind *kind = calloc(1, sizeof(*kind));
	int rc = kind ? add_kind(kind, theirs, err) : nvl_fail_no_memory(err);

	if (rc)
		free(kind);
	return rc; /* NOLINT(clang-analyzer-unix.Malloc): the table of methods has it */
}

int nvl_arg_disk(const struct nvl_args *args, const char *name, const char *kind, void **state,
		 struct nvl_error *err)
{
	const char *disk_name = nvl_arg_text(args, name);

	if (!args->target || !disk_name || !kind)
		return nvl_fail(err, EINVAL, "nvl_arg_disk needs a kind, and a text parameter of a method");
	if (!args->has_lock)
		pthread_mutex_lock(&args->target->lock);

	struct nvl_bdev *bdev = nvl_target_find_bdev(args->target, disk_name, err);
	int rc = bdev ? 0 : -ENODEV;

	if (bdev && (bdev->driver->open != open_disk || strcmp(bdev->driver->name, kind) != 0))
		rc = nvl_fail(err, ENODEV, "No such device: bdev '%s' is of the kind %s, not %s", disk_name,
			      bdev->driver->name, kind);
	if (!rc)
		rc = check_open(disk_of(bdev), err);
	if (!rc)
		*state = disk_of(bdev)->info.state;
	if (!args->has_lock)
		pthread_mutex_unlock(&args->target->lock);
	return rc;
}

int nvl_arg_lower_disk(const struct nvl_args *args, const char *name, struct nvl_lower_disk *lower)
{
	unsigned index = 0;

	if (!lower || lower->size < sizeof(lower->size))
		return -EINVAL;
	for (const struct nvl_param *row = args->table; args->bdev && name && row->name; row++) {
		if (!nvl_param_disk(row, args->values))
			continue;
		if (strcmp(row->name, name) != 0) {
			index++;
			continue;
		}

		const struct nvl_bdev *bdev = nvl_bdev_lower(args->bdev, index);
		struct nvl_lower_disk about = { .size = lower->size,
						.index = index,
						.blocks = bdev->blocks,
						.block_size = bdev->block_size,
						.physical_block_size = bdev->physical_block_size,
						.read_only = bdev->read_only || row->flags & NVL_ONLY_READS,
						.atomic_write_size = bdev->atomic_write_size,
						.discard_granularity = bdev->discard_granularity };

		memcpy(lower, &about, NVL_MIN(lower->size, sizeof(about)));
		return 0;
	}
	return -ENOENT;
}
