/* The engine as fio sees it, whether loaded by path or through LD_PRELOAD. */
#include "files.h"
#include "host.h"
#include "job.h"
#include "options.h"
#include "plan.h"

static int report(struct thread_data *td, const struct nvl_error *err)
{
	log_err(ENGINE_NAME ": job '%s': %s\n", td->o.name, err->message);
	td_verror(td, err->code, ENGINE_NAME);
	return 1;
}

/* If it succeeds, host_close is due. */
static int open_bdevs(struct thread_data *td, struct nvl_target **target, struct nvl_error *err)
{
	int rc = options_check(td, err);

	if (!rc)
		rc = host_open(td, target, err);
	if (rc)
		return rc;
	rc = files_bind(td, *target, err);
	if (rc)
		host_close();
	return rc;
}

/* On fio's main thread, before any job starts; but with create_serialize=0 on the job's, after begin_job. */
static int set_up_job(struct thread_data *td)
{
	struct nvl_target *target;
	struct nvl_error err;

	/* fio would also call fsync(2), on a descriptor that a bdev does not have. */
	td->o.end_fsync |= td->o.fsync_on_close;
	td->o.fsync_on_close = 0;
	if (td->io_ops_data)
		return 0;
	if (open_bdevs(td, &target, &err))
		return report(td, &err);
	host_close();
	return 0;
}

/* Binds the files again, since an I/O log adds its own after the set-up. */
static int begin_job(struct thread_data *td)
{
	struct nvl_target *target;
	struct nvl_error err;

	if (open_bdevs(td, &target, &err))
		return report(td, &err);
	if (!job_begin(td, target->reactors.at[plan_reactor_of(td)], &err))
		return 0;
	host_close();
	return report(td, &err);
}

static void end_job(struct thread_data *td)
{
	struct nvl_error err;

	if (td->io_ops_data) {
		job_end(td);
		host_close();
	}
	/* A forked job has a copy of the target, but not its threads. */
	if (td->o.use_thread && host_end_job(td, &err))
		report(td, &err);
}

static int open_file(struct thread_data *td, struct fio_file *file)
{
	struct nvl_error err;

	if (file_bdev(file))
		return 0;
	nvl_error_set(&err, ENODEV,
		      "the I/O log adds '%s' after the job's start; add it at the top of the log",
		      file->file_name);
	return report(td, &err);
}

/* zonemode=zbd then emulates zones, and does not look for the bdev in sysfs. */
static int get_zoned_model(NVL_UNUSED struct thread_data *td, NVL_UNUSED struct fio_file *file,
			   enum zbd_zoned_model *model)
{
	*model = ZBD_NONE;
	return 0;
}

/* The only exported symbol. fio looks for this name. */
__attribute__((visibility("default"))) struct ioengine_ops ioengine = {
	.name = ENGINE_NAME,
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_RAWIO | FIO_MEMALIGN | FIO_DISKLESSIO | FIO_NOEXTEND | FIO_NODISKUTIL |
		 FIO_ASYNCIO_SETS_ISSUE_TIME,
	.options = engine_option_table,
	.option_struct_size = sizeof(struct engine_options),
	.setup = set_up_job,
	.init = begin_job,
	.cleanup = end_job,
	.open_file = open_file,
	.get_zoned_model = get_zoned_model,
	.iomem_alloc = job_alloc_buffers,
	.iomem_free = job_free_buffers,
	.queue = job_queue,
	.commit = job_commit,
	.getevents = job_get_events,
	.event = job_event,
};

__attribute__((constructor)) static void offer_by_name(void)
{
	if (register_ioengine)
		register_ioengine(&ioengine);
}
