/* nvlane-check: says whether the metadata on a disk is whole, and what it describes. */
#include "file.h"
#include "store.h"

#include <errno.h>
#include <getopt.h>
#include <string.h>
#include <unistd.h>

#define ATTEMPTS 4

static const char usage[] =
	"Usage: nvlane-check [OPTION...] FILE...\n"
	"Checks the volume store on each file or block device, and lists its volumes. It only reads.\n"
	"\n"
	"  FILE                   a file or a block device\n"
	"  -q, --quiet            print nothing for a disk that is whole\n"
	"  -x, --extract VOLUME   copy the volume with this name or UUID to standard output\n"
	"  -h, --help             print this text\n";

static const struct option options[] = { { "quiet", no_argument, NULL, 'q' },
					 { "extract", required_argument, NULL, 'x' },
					 { "help", no_argument, NULL, 'h' },
					 { 0 } };

static check_format_fn *const formats[] = { check_store_format };

static const char *const verdict_names[] = { [CHECK_WHOLE] = "whole",
					     [CHECK_DAMAGED] = "damaged",
					     [CHECK_FAILED] = "failed",
					     [CHECK_ABSENT] = "nothing of nvlane's",
					     [CHECK_TOO_NEW] = "needs a newer nvlane-check" };

static struct check_result examine(const char *path, const struct check_request *request)
{
	static struct check_file file;
	struct check_result result = { CHECK_ABSENT };

	if (!check_file_open(&file, path, &result))
		return result;
	for (size_t i = 0; i < sizeof(formats) / sizeof(formats[0]) && result.verdict == CHECK_ABSENT; i++) {
		struct check_result found;

		formats[i](&file.disk, request, &found);
		/* One format's word about a remnant outlasts the silence of the others. */
		if (found.verdict != CHECK_ABSENT || found.finding[0])
			result = found;
	}
	check_file_close(&file);
	return result;
}

/* A disk that a target is writing can look damaged for a moment. Real damage is the same each time. */
static struct check_result examine_until_sure(const char *path, const struct check_request *request)
{
	struct check_result previous = { 0 };

	for (unsigned attempt = 0; attempt < ATTEMPTS; attempt++) {
		struct check_result result = examine(path, request);

		if (result.verdict != CHECK_DAMAGED || !strcmp(result.finding, previous.finding))
			return result;
		previous = result;
	}
	return (struct check_result){ CHECK_FAILED, "it keeps changing; stop the target that uses it" };
}

static enum check_verdict report(const char *path, const struct check_request *request)
{
	struct check_result result = examine_until_sure(path, request);

	if (fflush(stdout) && result.verdict == CHECK_WHOLE)
		check_conclude(&result, CHECK_FAILED, "cannot write the output: %s", strerror(errno));
	if (result.verdict != CHECK_WHOLE)
		fprintf(stderr, "%s: %s%s%s\n", path, verdict_names[result.verdict],
			result.finding[0] ? ": " : "", result.finding);
	else if (request->listing)
		printf("%s: %s\n", path, verdict_names[result.verdict]);
	return result.verdict;
}

static int refuse(const char *reason)
{
	if (reason)
		fprintf(stderr, "nvlane-check: %s\n", reason);
	fputs("Try 'nvlane-check --help'.\n", stderr);
	return CHECK_FAILED;
}

int main(int argc, char **argv)
{
	struct check_request request = { .listing = stdout, .copy = stdout };
	enum check_verdict status = CHECK_WHOLE;

	for (int option; (option = getopt_long(argc, argv, "qx:h", options, NULL)) != -1;) {
		if (option == 'h')
			return fputs(usage, stdout) < 0 ? CHECK_FAILED : 0;
		if (option == '?')
			return refuse(NULL);
		if (option == 'x')
			request.volume = optarg;
		request.listing = NULL;
	}
	if (optind == argc)
		return refuse("name a file or a block device");
	if (request.volume && argc - optind > 1)
		return refuse("--extract takes one file or block device");
	if (request.volume && isatty(STDOUT_FILENO))
		return refuse("--extract writes a disk's bytes, so send its output to a file or a pipe");
	for (int i = optind; i < argc; i++) {
		enum check_verdict verdict = report(argv[i], &request);

		if (verdict != CHECK_WHOLE && (status == CHECK_WHOLE || verdict < status))
			status = verdict;
	}
	return (int)status;
}
