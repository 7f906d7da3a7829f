/* Watching over the jobs. They keep their own time, so this thread wakes only once a second. */
#include "run.h"

#include "console.h"
#include "util/clock.h"
#include "util/wait.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#define PATIENCE_AFTER_SIGNAL (5 * SEC)

struct progress {
	uint64_t at, ios, bulk_ios;
	bool all_done, any_failed;
};

struct order {
	const struct run *run;
	void (*apply)(struct job *job);
};

static void apply_to_own_jobs(struct nvl_reactor *reactor, void *arg)
{
	const struct order *order = arg;

	for (unsigned i = 0; i < order->run->job_count; i++)
		if (order->run->jobs[i]->plan.reactor == reactor)
			order->apply(order->run->jobs[i]);
}

static void tell_jobs(const struct run *run, void (*apply)(struct job *job))
{
	nvl_reactors_call(&run->disks->host->reactors, apply_to_own_jobs, &(struct order){ run, apply });
}

static struct progress look(const struct run *run)
{
	struct progress progress = { .at = nvl_clock_now(), .all_done = true };

	for (unsigned i = 0; i < run->job_count; i++) {
		const struct job *job = run->jobs[i];

		*(job->plan.is_bulk ? &progress.bulk_ios : &progress.ios) += nvl_load(job->completions);
		progress.all_done &= nvl_load(job->done);
		progress.any_failed |= nvl_load(job->failed);
	}
	return progress;
}

static void show(const struct run *run, double elapsed, const struct progress *from,
		 const struct progress *to)
{
	const struct options *options = run->options;
	double iops = (double)(to->ios - from->ios) * (double)SEC / (double)(to->at - from->at);
	double measured = elapsed - options->warm_up_seconds;
	const char *phase = measured <= 0 ? "warming up" : "measuring";

	if (run->interrupted || measured > options->seconds)
		phase = options->verify && !run->interrupted ? "reading back" : "draining";
	console_status("%6.0f s  %-12s %10.0f IOPS %10.2f MiB/s", elapsed, phase, iops,
		       iops * (double)options->io_size / MIB);
}

/* Returns whether a signal came. */
static bool wait_for_news(const struct run *run, int signal_fd, uint64_t until)
{
	struct pollfd fds[] = { { signal_fd, POLLIN }, { run->wake_fd, POLLIN } };
	uint64_t now = nvl_clock_now();
	struct signalfd_siginfo signal;

	nvl_wait(fds, NVL_COUNT(fds), until - NVL_MIN(until, now));
	eventfd_read(run->wake_fd, &(eventfd_t){ 0 });
	return read(signal_fd, &signal, sizeof(signal)) > 0;
}

static void watch(struct run *run, int signal_fd)
{
	struct progress shown = look(run), latest = shown;
	uint64_t began = shown.at, last_completion = began, first_signal = 0;
	bool cancelled = false;

	while (!latest.all_done) {
		bool signalled = wait_for_news(run, signal_fd, shown.at + SEC);
		struct progress now = look(run);

		/* timeout(1) and sudo can deliver one request twice. */
		if (signalled && first_signal && now.at > first_signal + 100 * MSEC)
			return;
		if (signalled && !first_signal)
			first_signal = now.at;
		run->interrupted |= signalled;
		if (!cancelled && (signalled || now.any_failed)) {
			tell_jobs(run, job_cancel);
			cancelled = true;
		}
		if (signalled || now.ios + now.bulk_ios != latest.ios + latest.bulk_ios)
			last_completion = now.at;
		if (now.at - last_completion > (run->interrupted ? PATIENCE_AFTER_SIGNAL : PATIENCE))
			return;
		if (now.at >= shown.at + SEC) {
			show(run, (double)(now.at - began) / (double)SEC, &shown, &now);
			shown = now;
		}
		latest = now;
	}
}

int run_execute(struct run *run, struct nvl_error *err)
{
	sigset_t stop;

	sigemptyset(&stop);
	sigaddset(&stop, SIGINT);
	sigaddset(&stop, SIGTERM);

	int signal_fd = signalfd(-1, &stop, SFD_CLOEXEC | SFD_NONBLOCK);

	if (signal_fd < 0)
		return nvl_fail(err, errno, "cannot watch for signals: %m");
	pthread_sigmask(SIG_BLOCK, &stop, NULL);
	tell_jobs(run, job_start);
	watch(run, signal_fd);
	tell_jobs(run, job_close);
	close(signal_fd);
	console_clear_status();
	for (unsigned i = 0; i < run->job_count; i++) {
		const struct job *job = run->jobs[i];
		uint64_t span = job->measure_until - NVL_MIN(job->measure_from, job->measure_until);

		if (!job->plan.is_bulk)
			run->seconds = NVL_MAX(run->seconds, (double)span / (double)SEC);
	}
	return 0;
}
