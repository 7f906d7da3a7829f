/* nvme_perf: a load generator for NVMe-oF targets and local drives. */
#include "console.h"
#include "describe.h"
#include "guard.h"
#include "report.h"
#include "summary.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define EXIT_USAGE 2

/* Gives the exit status. */
static int conclude(int rc, struct nvl_error *err)
{
	if ((fflush(stdout) || ferror(stdout)) && !rc)
		rc = nvl_fail(err, errno, "cannot write to stdout: %m");
	if (rc)
		console_log(NULL, NVL_LOG_ERROR, err->message);
	return rc ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int judge(const struct run *run, struct nvl_error *err)
{
	struct totals totals = add_up(run, NULL);

	if (totals.mismatches)
		return nvl_fail(err, EILSEQ, "verification failed for %" PRIu64 " of the reads",
				totals.mismatches);
	if (totals.unfinished)
		return nvl_fail(err, ETIMEDOUT, "gave up waiting for %" PRIu64 " of the I/Os",
				totals.unfinished);
	if (totals.errors && !run->options->log_every_nth_error)
		return nvl_fail(err, EIO, "an I/O error ended the run; -Q 1 goes on after errors");
	return 0;
}

static int measure(struct host *host, struct disks *disks, struct run *run, struct nvl_error *err)
{
	const struct options *options = host->options;
	int rc = disks_attach(disks, host, err);

	if (!rc)
		rc = run_plan(run, disks, err);
	if (!rc && options_write(options) && !options->force)
		rc = guard_disks(disks, err);
	if (!rc)
		rc = run_execute(run, err);
	if (rc)
		return rc;
	if (options->json)
		report_as_json(run);
	else
		report_as_text(run);
	return judge(run, err);
}

static int run_workload(struct host *host, struct nvl_error *err)
{
	static struct disks disks;
	static struct run run;
	int status = conclude(measure(host, &disks, &run, err), err);

	/* Nothing that a drive may still write to can be freed. The kernel takes the drives away first. */
	if (disks_have_io_in_flight(&disks))
		_exit(EXIT_FAILURE);
	run_release(&run);
	disks_detach(&disks);
	return status;
}

int main(int argc, char **argv)
{
	static struct options options;
	static struct host host;
	struct nvl_error err;
	int status;

	nvl_log_set_handler(console_log, NULL);
	signal(SIGPIPE, SIG_IGN);
	if (parse_options(argc, argv, &options, &err)) {
		console_log(NULL, NVL_LOG_ERROR, err.message);
		return EXIT_USAGE;
	}
	if (options.help)
		print_help();
	else if (options.version)
		puts("nvme_perf of nvlane " NVL_VERSION);
	if (options.help || options.version)
		return conclude(0, &err);
	if (open_dhchap_keys(&options, &err) || host_start(&host, &options, &err))
		return conclude(-err.code, &err);
	if (options.discover)
		status = conclude(show_subsystems(&host, &err), &err);
	else if (options.identify)
		status = conclude(show_identify_data(&host, &err), &err);
	else
		status = run_workload(&host, &err);
	host_stop(&host);
	nvl_key_drop(options.dhchap.host);
	nvl_key_drop(options.dhchap.ctrlr);
	return status;
}
