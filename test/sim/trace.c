#include "trace.h"

#include "random.h"
#include "scheduler.h"
#include "util/assert.h"
#include "util/log.h"

#include <ctype.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

/* Of real time. Only code that loops without end takes this long. */
#define RUN_SECONDS_MAX 60

#define EVENT_NAME(name) #name,
static const char *const event_names[] = { SIM_EVENTS(EVENT_NAME) };

static uint64_t run_seed, hash;
static bool printing;
static char crash_line[64];
static uint64_t in_this_run[SIM_EVENT_KINDS], in_all_runs[SIM_EVENT_KINDS], runs_with[SIM_EVENT_KINDS];

/* NULL without a sanitizer. */
void on_sanitizer_death(void (*callback)(void)) __asm__("__sanitizer_set_death_callback")
	__attribute__((weak));

static void print_name(enum sim_event event)
{
	int width = 26;

	for (const char *at = event_names[event]; *at; at++, width--)
		putchar(*at == '_' ? ' ' : tolower(*at));
	printf("%*s", width, "");
}

static double seconds(void)
{
	return (double)(sim_now - SIM_START) / SEC;
}

static void print_log_line(NVL_UNUSED void *context, NVL_UNUSED enum nvl_log_level level, const char *line)
{
	printf("%10.6f log: %s\n", seconds(), line);
}

void sim_trace_begin(uint64_t seed, bool print)
{
	run_seed = seed;
	hash = 0;
	printing = print;
	nvl_log_set_handler(print ? print_log_line : NULL, NULL);
	snprintf(crash_line, sizeof(crash_line), "seed %" PRIu64 " failed: it crashed or spun\n", seed);
	alarm(RUN_SECONDS_MAX);
}

uint64_t sim_trace_end(void)
{
	for (unsigned event = 0; event < SIM_EVENT_KINDS; event++) {
		in_all_runs[event] += in_this_run[event];
		runs_with[event] += in_this_run[event] > 0;
		in_this_run[event] = 0;
	}
	crash_line[0] = '\0';
	return hash;
}

void sim_note(enum sim_event event, uint64_t subject, uint64_t detail)
{
	in_this_run[event]++;
	hash = sim_scramble(hash + (sim_now << 8 | event));
	hash = sim_scramble(hash + subject);
	hash = sim_scramble(hash + detail);
	if (likely(!printing))
		return;
	printf("%10.6f ", seconds());
	print_name(event);
	printf("%" PRIu64 " %#" PRIx64 "\n", subject, detail);
}

unsigned sim_print_counters(enum sim_event first, enum sim_event end)
{
	unsigned missing = 0;

	printf("%-26s%12s %8s\n", "event", "times", "runs");
	for (unsigned event = first; event < end; event++) {
		print_name(event);
		printf("%12" PRIu64 " %8" PRIu64 "%s\n", in_all_runs[event], runs_with[event],
		       runs_with[event] ? "" : "  never");
		missing += !runs_with[event];
	}
	return missing;
}

static void name_seed(void)
{
	if (write(STDERR_FILENO, crash_line, strlen(crash_line)) < 0)
		_exit(1);
}

static void die_of_signal(NVL_UNUSED int number)
{
	name_seed();
	_exit(1);
}

void sim_report_crashes(void)
{
	signal(SIGALRM, die_of_signal);
	signal(SIGABRT, die_of_signal);
	if (on_sanitizer_death)
		on_sanitizer_death(name_seed);
	else
		signal(SIGSEGV, die_of_signal);
}

/* Replaces the library's function, so that the line names the seed. */
void nvl_assert_failed(const char *condition, const char *file, int line, const char *function)
{
	sim_fail("%s:%d: %s: assertion failed: %s", file, line, function, condition);
}

void sim_fail(const char *format, ...)
{
	char reason[1200];
	va_list args;

	va_start(args, format);
	vsnprintf(reason, sizeof(reason), format, args);
	va_end(args);
	fflush(stdout);
	fprintf(stderr, "seed %" PRIu64 " failed at %.6f s: %s\n", run_seed, seconds(), reason);
	_exit(1);
}
