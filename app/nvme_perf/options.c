/* Reading the command line by the table of flags, and checking it as a whole. */
#include "flags.h"

#include "util/log.h"

#include <getopt.h>
#include <stdio.h>

#define FIRST_LONG_CODE 256
#define LABEL_SIZE 64

static const char *label(const struct flag *flag, char text[LABEL_SIZE])
{
	if (flag->letter)
		snprintf(text, LABEL_SIZE, "-%c (--%s)", flag->letter, flag->name);
	else
		snprintf(text, LABEL_SIZE, "--%s", flag->name);
	return text;
}

void print_help(void)
{
	puts("Usage: nvme_perf -q DEPTH -o SIZE -w PATTERN -t SECONDS [-r TRANSPORT]... [FLAG]...\n"
	     "       nvme_perf --discover|--identify [-r TRANSPORT]... [--json]\n\n"
	     "TRANSPORT is 'trtype:TCP|RDMA traddr:HOST trsvcid:PORT subnqn:NQN' or 'trtype:PCIe "
	     "traddr:ADDRESS'.\n"
	     "Its other keys are ns, adrfam, hostnqn, hostaddr and priority. With no subnqn, every "
	     "subsystem\n"
	     "that discovery lists is used; with no -r, every local drive that is bound to vfio-pci.");
	for (const struct flag *flag = flags; flag < flags + flag_count; flag++) {
		char letter[] = { '-', flag->letter, ',', '\0' }, usage[LABEL_SIZE];

		if (flag->kind == FLAG_HEADING) {
			printf("\n%s:\n", flag->help);
			continue;
		}
		snprintf(usage, sizeof(usage), "--%s %s", flag->name, flag->value ? flag->value : "");
		printf("  %3s %-35s %s", flag->letter ? letter : "", usage, flag->help);
		if (flag->max > 0)
			printf(" (%.10g to %.10g)", flag->min, flag->max);
		putchar('\n');
	}
}

static int take(const struct flag *flag, const char *text, struct options *options, struct nvl_error *err)
{
	void *field = (char *)options + flag->offset;
	char name[LABEL_SIZE];

	switch (flag->kind) {
	case FLAG_SWITCH:
		*(bool *)field = true;
		return 0;
	case FLAG_COUNT:
		return parse_count(text, (uint64_t)flag->min, (uint64_t)flag->max, field, err);
	case FLAG_REAL:
		return parse_real(text, flag->min, flag->max, field, err);
	case FLAG_TEXT:
		*(const char **)field = text;
		return 0;
	case FLAG_CUSTOM:
		return flag->take(text, options, err);
	case FLAG_IGNORED:
		nvl_notice("%s has no effect: %s", label(flag, name), flag->help);
		return 0;
	default:
		return nvl_fail(err, ENOTSUP, "%s", flag->help);
	}
}

static int code_of(const struct flag *flag)
{
	return flag->letter ? flag->letter : FIRST_LONG_CODE + (int)(flag - flags);
}

static const struct flag *flag_with_code(int code)
{
	for (const struct flag *flag = flags; flag < flags + flag_count; flag++)
		if (flag->name && code_of(flag) == code)
			return flag;
	return NULL;
}

static void describe_to_getopt(char *letters, struct option *names)
{
	*letters++ = ':';
	for (const struct flag *flag = flags; flag < flags + flag_count; flag++) {
		if (flag->name)
			*names++ = (struct option){ flag->name, flag->value ? required_argument : no_argument,
						    NULL, code_of(flag) };
		if (flag->letter)
			*letters++ = flag->letter;
		if (flag->letter && flag->value)
			*letters++ = ':';
	}
}

static int explain_misuse(const char *word, struct nvl_error *err)
{
	const struct flag *flag = flag_with_code(optopt);
	char name[LABEL_SIZE];

	if (flag)
		return nvl_fail(err, EINVAL, "%s %s", label(flag, name),
				flag->value ? "needs a value" : "takes no value");
	if (optopt)
		return nvl_fail(err, EINVAL, "the flag -%c is unknown; see --help", optopt);
	return nvl_fail(err, EINVAL, "the flag %s is unknown or ambiguous; see --help", word);
}

static int take_all(int argc, char **argv, struct options *options, bool *given, struct nvl_error *err)
{
	struct option names[FLAGS_MAX + 1] = { 0 };
	char letters[2 * FLAGS_MAX + 2] = "", name[LABEL_SIZE];

	describe_to_getopt(letters, names);
	for (int code; (code = getopt_long(argc, argv, letters, names, NULL)) != -1;) {
		const struct flag *flag = flag_with_code(code);

		if (!flag)
			return explain_misuse(argv[optind - 1], err);
		given[flag - flags] = true;
		if (take(flag, optarg, options, err)) {
			nvl_error_prefix(err, "%s: ", label(flag, name));
			return -EINVAL;
		}
	}
	if (optind < argc)
		return nvl_fail(err, EINVAL,
				"'%s' is no flag; name drives with -r '...' in quotes, and use fio for the "
				"kernel's block devices",
				argv[optind]);
	return 0;
}

static int settle_pattern(struct options *options, struct nvl_error *err)
{
	options->random = !strncmp(options->pattern, "rand", strlen("rand"));

	const char *direction = options->pattern + (options->random ? strlen("rand") : 0);

	if (options->zipf_theta > 0 && !options->random)
		nvl_notice("-F (--zipf) has no effect: -w %s is sequential", options->pattern);
	if (!strcmp(direction, "rw"))
		return options->read_percent == NOT_GIVEN
			       ? nvl_fail(err, EINVAL, "-w %s needs -M (--rwmixread)", options->pattern)
			       : 0;
	if (strcmp(direction, "read") != 0 && strcmp(direction, "write") != 0)
		return nvl_fail(
			err, EINVAL,
			"-w (--io-pattern): '%s' is none of read, write, rw, randread, randwrite, randrw",
			options->pattern);
	if (options->read_percent != NOT_GIVEN)
		nvl_notice("-M (--rwmixread) has no effect: -w %s is no mix", options->pattern);
	options->read_percent = strcmp(direction, "read") ? 0 : 100;
	return 0;
}

static int settle_workload(struct options *options, struct nvl_error *err)
{
	bool counted = options->io_count || options->io_count_percent;

	if (!options->depth)
		return nvl_fail(err, EINVAL, "-q (--io-depth) is missing; see --help");
	if (!options->io_size)
		return nvl_fail(err, EINVAL, "-o (--io-size) is missing; see --help");
	if (!options->pattern)
		return nvl_fail(err, EINVAL, "-w (--io-pattern) is missing; see --help");
	if (options->seconds <= 0 && !counted)
		return nvl_fail(err, EINVAL, "-t (--time) is missing; see --help");
	if (options->seconds <= 0)
		options->seconds = SECONDS_MAX;
	if (counted && options->warm_up_seconds > 0)
		return nvl_fail(err, EINVAL, "-d (--number-ios) and -a (--warmup-time) exclude each other");
	if (!nvl_is_power_of_2(options->buffer_alignment))
		return nvl_fail(err, EINVAL, "-A (--buffer-alignment): %" PRIu64 " is not a power of 2",
				options->buffer_alignment);
	return settle_pattern(options, err);
}

static void settle_transports(struct options *options, const bool *given)
{
	bool uses_tcp = false, uses_rdma = false;
	char name[LABEL_SIZE];

	options->id_count = NVL_MAX(options->id_count, 1); /* an empty one stands for the local drives */
	for (struct transport_id *id = options->ids; id < options->ids + options->id_count; id++) {
		uses_rdma |= id->at.is_rdma;
		if (!is_tcp(id))
			continue;
		uses_tcp = true;
		id->at.hdgst = options->header_digest;
		id->at.tls_key = options->psk;
		id->at.ddgst = options->data_digest;
		if (!id->at.priority[0])
			snprintf(id->at.priority, sizeof(id->at.priority), "%" PRIu64,
				 options->sock_priority);
	}
	for (unsigned i = 0; i < flag_count; i++) {
		if (given[i] && flags[i].only_tcp && uses_rdma)
			nvl_notice("%s has no effect over RDMA", label(&flags[i], name));
		else if (given[i] && (flags[i].only_tcp || flags[i].only_remote) && !uses_tcp && !uses_rdma)
			nvl_notice("%s has no effect on PCIe drives", label(&flags[i], name));
	}

	bool polls = options->busy_poll_usecs && options->busy_poll_usecs != NOT_GIVEN;

	if (options->placement == NOT_GIVEN)
		options->placement = polls ? NVL_PLACE_BY_NAPI : NVL_PLACE_BY_LOAD;
	if (polls && options->placement != NVL_PLACE_BY_NAPI && options->placement != NVL_PLACE_BY_MARK)
		nvl_notice("--busy-poll has no effect without --placement 1 or 3");
}

int parse_options(int argc, char **argv, struct options *options, struct nvl_error *err)
{
	bool given[FLAGS_MAX] = { false };

	options->read_percent = options->placement = options->busy_poll_usecs = NOT_GIVEN;
	options->sock_kind = options->keep_alive_ms = NOT_GIVEN;
	options->queues_per_core = 1;
	options->bulk_depth = 32;
	options->buffer_alignment = 512;

	int rc = take_all(argc, argv, options, given, err);

	if (rc || options->help || options->version)
		return rc;
	if (options->discover && options->identify)
		return nvl_fail(err, EINVAL, "--discover and --identify exclude each other");
	if (options->core_mask && options->core_map)
		return nvl_fail(err, EINVAL, "-c (--core-mask) and --lcores exclude each other");
	if (options->sock_kind == NVL_SOCK_SSL && !options->psk)
		return nvl_fail(err, EINVAL, "-S (--default-sock-impl) ssl needs --psk-path");
	for (unsigned i = 0; options->psk && i < options->id_count; i++)
		if (options->ids[i].at.is_rdma)
			return nvl_fail(err, EINVAL,
					"--psk-path concerns only TCP; RDMA would not be encrypted");
	settle_transports(options, given);
	if (!options->discover && !options->identify)
		return settle_workload(options, err);
	if (options->pattern || options->verify || options->bulk_size)
		nvl_notice("the workload has no effect with --discover or --identify");
	return 0;
}

int open_dhchap_keys(struct options *options, struct nvl_error *err)
{
	struct nvl_dhchap_keys *keys = &options->dhchap;

	if (options->dhchap_ctrlr_key && !options->dhchap_key)
		return nvl_fail(err, EINVAL, "--dhchap-ctrlr-key needs --dhchap-key");
	if (options->dhchap_key &&
	    nvl_key_open("--dhchap-key", options->dhchap_key, NVL_KEY_DHCHAP, &keys->host, err))
		return -EINVAL;
	if (options->dhchap_ctrlr_key &&
	    nvl_key_open("--dhchap-ctrlr-key", options->dhchap_ctrlr_key, NVL_KEY_DHCHAP, &keys->ctrlr, err))
		return -EINVAL;
	for (unsigned i = 0; i < options->id_count; i++)
		options->ids[i].at.dhchap = *keys;
	return 0;
}
