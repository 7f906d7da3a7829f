#include "files.h"

#include "host.h"

#define NAMES_SHOWN 16

static bool is_available(const struct nvl_bdev *bdev)
{
	const struct nvl_bdev_user *user = nvl_bdev_first_user(bdev);

	return !user || user->type == NVL_USER_JOB;
}

/* All jobs on a disk share one user, which keeps RPCs and namespace notices from deleting the disk. */
static int claim(struct nvl_bdev *bdev, struct nvl_error *err)
{
	if (nvl_bdev_first_user(bdev))
		return 0;

	struct nvl_bdev_user *user = malloc(sizeof(*user));

	if (!user)
		return nvl_fail_no_memory(err);
	*user = (struct nvl_bdev_user){ .type = NVL_USER_JOB, .name = "a job of fio" };
	return nvl_bdev_attach(bdev, user, err);
}

static int rename_file(struct fio_file *file, const char *name, struct nvl_error *err)
{
	char *copy = smalloc_strdup(name);

	if (!copy)
		return nvl_fail_no_memory(err);
	sfree(file->file_name);
	file->file_name = copy;
	return 0;
}

static void append_file(struct thread_data *td, const char *name)
{
	/* A job's copy of the global files has no spare room, whatever files_size says. */
	td->files_size = td->files_index;
	add_file(td, name, 0, 1);
	if (!fio_option_is_set(&td->o, open_files))
		td->o.open_files = td->o.nr_files;
}

static int expand_wildcard(struct thread_data *td, struct fio_file *wildcard, struct nvl_target *target,
			   struct nvl_error *err)
{
	const struct nvl_bdev *first = NULL;

	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link) {
		if (!is_available(bdev))
			continue;
		if (first)
			append_file(td, bdev->opts.name);
		else
			first = bdev;
	}
	if (!first)
		return nvl_fail(err, ENODEV, "filename=* finds nothing: the configuration has no free bdev");
	return rename_file(wildcard, first->opts.name, err);
}

static int fail_as_missing(const char *name, struct nvl_target *target, struct nvl_error *err)
{
	char names[NAMES_SHOWN * 32] = "";
	unsigned count = 0;

	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link) {
		size_t len = strlen(names);

		if (count++ < NAMES_SHOWN)
			snprintf(names + len, sizeof(names) - len, "%s%s", len ? ", " : "", bdev->opts.name);
	}
	return nvl_fail(err, ENODEV, "filename: there is no bdev '%s'; the configuration has %s%s", name,
			count ? names : "none", count > NAMES_SHOWN ? " and more" : "");
}

static int check_multiple(const char *option, uint64_t bytes, const struct nvl_bdev *bdev,
			  struct nvl_error *err)
{
	if (bytes % bdev->block_size)
		return nvl_fail(err, EINVAL,
				"%s %" PRIu64 " is not a multiple of %u, the block size of bdev '%s'", option,
				bytes, bdev->block_size, bdev->opts.name);
	return 0;
}

static int check_sizes(const struct thread_options *job, enum fio_ddir direction, const struct nvl_bdev *bdev,
		       struct nvl_error *err)
{
	int rc = check_multiple("bs", job->min_bs[direction], bdev, err);

	if (!rc)
		rc = check_multiple("bs", job->max_bs[direction], bdev, err);
	if (!rc)
		rc = check_multiple("blockalign", job->ba[direction], bdev, err);
	for (unsigned i = 0; !rc && i < job->bssplit_nr[direction]; i++)
		rc = check_multiple("bssplit", job->bssplit[direction][i].bs, bdev, err);
	return rc;
}

/* Each I/O is checked too. This refuses the usual mistakes before anything is written. */
static int check_workload(const struct thread_data *td, const struct nvl_bdev *bdev, struct nvl_error *err)
{
	const bool used[DDIR_RWDIR_CNT] = {
		[DDIR_READ] = td_read(td), [DDIR_WRITE] = td_write(td), [DDIR_TRIM] = td_trim(td)
	};

	if (td->o.read_iolog_file)
		return 0;
	if (bdev->read_only && (used[DDIR_WRITE] || used[DDIR_TRIM]) && !td->o.verify_only)
		return nvl_fail(err, EROFS, "bdev '%s' is read-only", bdev->opts.name);

	int rc = check_multiple("offset", td->o.start_offset, bdev, err);

	for (enum fio_ddir direction = DDIR_READ; !rc && direction < DDIR_RWDIR_CNT; direction++)
		if (used[direction])
			rc = check_sizes(&td->o, direction, bdev, err);
	return rc;
}

static int bind_file(struct thread_data *td, struct fio_file *file, struct nvl_target *target,
		     struct nvl_error *err)
{
	int rc = strcmp(file->file_name, "*") ? 0 : expand_wildcard(td, file, target, err);

	if (rc)
		return rc;

	struct nvl_bdev *bdev = nvl_target_find_bdev(target, file->file_name, NULL);

	/* Also keeps unlink=1 from removing a real file of that name. */
	file->filetype = FIO_TYPE_BLOCK;
	if (!bdev)
		return fail_as_missing(file->file_name, target, err);
	if (!is_available(bdev))
		return nvl_bdev_check_unused(bdev, err);
	rc = check_workload(td, bdev, err);
	if (!rc)
		rc = claim(bdev, err);
	if (rc)
		return rc;
	file->engine_data = bdev;
	file->real_file_size = bdev->blocks * bdev->block_size;
	fio_file_set_size_known(file);
	return 0;
}

int files_bind(struct thread_data *td, struct nvl_target *target, struct nvl_error *err)
{
	int rc = 0;

	nvl_target_begin(target);
	for (unsigned i = 0; !rc && i < td->files_index; i++)
		if (!file_bdev(td->files[i]))
			rc = bind_file(td, td->files[i], target, err);
	nvl_target_end(target);
	return rc;
}
