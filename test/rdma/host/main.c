/* Sends an NVMe/RDMA target what Linux's host never does.
 *
 * It overwrites namespaces 1 and 2, which need 4 MiB in blocks of 512 bytes. Namespace 2 must be slow, and
 * namespace 3 must take seconds. */
#include "cases.h"

#include <stdio.h>
#include <string.h>

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	{ "segments", segments },
	{ "invalidation", invalidation },
	{ "one-read-at-a-time", one_read_at_a_time },
	{ "rejections", rejections },
	{ "bad-descriptors", bad_descriptors },
	{ "wrong-keys", wrong_keys },
	{ "bad-capsules", bad_capsules },
	{ "overrun", overrun },
	{ "no-connect", no_connect },
	{ "no-receives", no_receives },
	{ "silence", silence },
	{ "isolation", isolation },
	{ "flood", flood },
	{ "trickle", trickle },
};

static void run(const char *name)
{
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		if (!strcmp(cases[i].name, name)) {
			printf("%s\n", name);
			cases[i].run();
			return;
		}
	}
	give_up("there is no case '%s'", name);
}

int main(int count, char **words)
{
	CHECK(count > 4, "usage: rdma_host ADDRESS PORT NQN CASE...");
	setvbuf(stdout, NULL, _IOLBF, 0);
	destination = (struct destination){ words[1], words[2], words[3] };
	for (int i = 4; i < count; i++)
		run(words[i]);
	return 0;
}
