#include "scenario.h"
#include "trace.h"

#include <getopt.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] = "Usage: sim [OPTION...] FIRST_SEED [COUNT]\n"
			    "  --store     run a store of volumes, instead of a target with hosts\n"
			    "  --array     run a mirror or a stripe instead\n"
			    "  --trace     print every event and the target's log\n"
			    "  --hashes    print the hash of each seed's trace\n"
			    "  --twice     run each seed twice; fail if the traces differ\n"
			    "  --counters  print how often each kind of event happened\n"
			    "  --coverage  the same; fail if one never did\n";

enum { TARGET, STORE, ARRAY };

static const struct {
	uint64_t (*run)(uint64_t seed, bool print_trace);
	enum sim_event first_event, end_of_events;
} kinds[] = { [TARGET] = { sim_run, 0, SIM_FIRST_STORE_EVENT },
	      [STORE] = { sim_run_store, SIM_FIRST_STORE_EVENT, SIM_FIRST_ARRAY_EVENT },
	      [ARRAY] = { sim_run_array, SIM_FIRST_CRASH_EVENT, SIM_EVENT_KINDS } };

static int kind, trace, hashes, twice, counters, coverage;

static const struct option options[] = {
	{ "trace", no_argument, &trace, true },	      { "hashes", no_argument, &hashes, true },
	{ "twice", no_argument, &twice, true },	      { "counters", no_argument, &counters, true },
	{ "coverage", no_argument, &coverage, true }, { "store", no_argument, &kind, STORE },
	{ "array", no_argument, &kind, ARRAY },	      { 0 },
};

static bool parse_number(const char *text, uint64_t *number)
{
	char *end;

	errno = 0;
	*number = strtoull(text, &end, 10);
	return *text >= '0' && *text <= '9' && !*end && !errno;
}

static bool parse_arguments(int argc, char **argv, uint64_t *first, uint64_t *count)
{
	for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;)
		if (option)
			return false;
	if (argc - optind < 1 || argc - optind > 2 || !parse_number(argv[optind], first))
		return false;
	return argc - optind == 1 || (parse_number(argv[optind + 1], count) && *count);
}

static void run_seed(uint64_t seed)
{
	uint64_t hash = kinds[kind].run(seed, trace);

	if (hashes)
		printf("%" PRIu64 " %016" PRIx64 "\n", seed, hash);
	if (twice)
		sim_require(kinds[kind].run(seed, trace) == hash, "a second run went differently");
}

static unsigned print_counters(void)
{
	return sim_print_counters(kinds[kind].first_event, kinds[kind].end_of_events);
}

int main(int argc, char **argv)
{
	uint64_t first, count = 1;

	if (!parse_arguments(argc, argv, &first, &count)) {
		fputs(usage, stderr);
		return 2;
	}
	/* Otherwise most of a run's time goes to faulting in the pages that the last one gave back. */
	mallopt(M_MMAP_THRESHOLD, 16 * MIB);
	mallopt(M_TRIM_THRESHOLD, 256 * MIB);
	if (trace)
		setlinebuf(stdout);
	sim_report_crashes();
	for (uint64_t i = 0; i < count; i++)
		run_seed(first + i);
	if ((counters || coverage) && print_counters() && coverage) {
		fputs("some kinds of event never happened\n", stderr);
		return 1;
	}
	printf("seeds %" PRIu64 " to %" PRIu64 " passed\n", first, first + count - 1);
	return 0;
}
