#include "plan.h"

#include <ctype.h>

/* A controller whose namespace a job names. */
struct need {
	struct need *next;
	char controller[];
};

static struct {
	uint8_t reactor;
	bool unfinished;
} jobs[REAL_MAX_JOBS];

static struct {
	struct need *needs;
	bool needs_all;
} reactors[NVL_MAX_REACTORS];

/* The length of "Nvme0" in "Nvme0n1", or 0 for a name of another form. */
static size_t controller_name_length(const char *bdev)
{
	size_t len = strlen(bdev), digits_at = len;

	while (digits_at && isdigit((unsigned char)bdev[digits_at - 1]))
		digits_at--;
	return digits_at && digits_at < len && bdev[digits_at - 1] == 'n' ? digits_at - 1 : 0;
}

/* "*", a UUID and a stacked disk may lead to any controller. */
static void note_need(unsigned reactor, const char *bdev)
{
	size_t len = strncmp(bdev, "EE_", 3) ? controller_name_length(bdev) : 0;
	struct need *need = len ? calloc(1, sizeof(*need) + len + 1) : NULL;

	if (!need) {
		reactors[reactor].needs_all = true;
		return;
	}
	memcpy(need->controller, bdev, len);
	need->next = reactors[reactor].needs;
	reactors[reactor].needs = need;
}

bool plan_uses_controller(const char *name, unsigned reactor)
{
	for (const struct need *need = reactors[reactor].needs; need; need = need->next)
		if (!strcmp(need->controller, name))
			return true;
	return reactors[reactor].needs_all;
}

static void add_cpus_of(struct thread_data *td, cpu_set_t *cpus)
{
	os_cpu_mask_t own = td->o.cpumask;

	if (!fio_option_is_set(&td->o, cpumask) || !CPU_COUNT(&own))
		sched_getaffinity(getpid(), sizeof(own), &own);
	else if (td->o.cpus_allowed_policy == FIO_CPUS_SPLIT)
		fio_cpus_split(&own, td->thread_number - 1);
	CPU_OR(cpus, cpus, &own);
}

static void place(struct thread_data *td, unsigned reactor, struct nvl_cores *cores)
{
	if (reactor == cores->count)
		cores->core[cores->count++] = (struct nvl_core){ .id = reactor };
	add_cpus_of(td, &cores->core[reactor].cpus);
	jobs[td->thread_number - 1].reactor = (uint8_t)reactor;
	jobs[td->thread_number - 1].unfinished = true;
	if (td->o.read_iolog_file)
		reactors[reactor].needs_all = true;
	else
		for (unsigned i = 0; i < td->files_index; i++)
			note_need(reactor, td->files[i]->file_name);
}

/* fio lets later jobs overtake one that waits for a time or for another job, even across a stonewall. */
static bool stonewalls_hold(void)
{
	for (unsigned i = 0; i < thread_number; i++)
		if (tnumber_to_td(i)->o.start_delay || tnumber_to_td(i)->o.wait_for)
			return false;
	return true;
}

int plan_make(struct nvl_cores *cores, const struct engine_options **options, struct nvl_error *err)
{
	bool reuse = stonewalls_hold();
	unsigned next = 0;

	cores->count = 0;
	*options = NULL;
	for (unsigned i = 0; i < thread_number; i++) {
		struct thread_data *td = tnumber_to_td(i);

		if (td->o.stonewall && reuse)
			next = 0;
		if (td->io_ops != &ioengine || options_check(td, NULL))
			continue;
		if (next == NVL_MAX_REACTORS)
			return nvl_fail(err, EINVAL, "at most %u jobs can run at once", NVL_MAX_REACTORS);
		place(td, next++, cores);
		if (!*options && options_config_path(td->eo))
			*options = td->eo;
	}
	if (!*options)
		return nvl_fail(err, EINVAL, "set spdk_json_conf to the JSON file that creates the bdevs");
	return 0;
}

unsigned plan_reactor_of(const struct thread_data *td)
{
	return jobs[td->thread_number - 1].reactor;
}

/* The engine hears nothing of a job whose set-up failed, or that was cancelled before its start. */
static bool was_dropped(const struct thread_data *td)
{
	return td->runstate == TD_REAPED || (td->runstate == TD_NOT_CREATED && td->terminate);
}

bool plan_end_job(const struct thread_data *td)
{
	jobs[td->thread_number - 1].unfinished = false;
	for (unsigned i = 0; i < thread_number; i++)
		if (jobs[i].unfinished && !was_dropped(tnumber_to_td(i)))
			return false;
	return true;
}
