/* Has an nvlane target end this controller's earlier connections; see spec/extensions.h. */
#include "nvme/fabric.h"

#include "spec/extensions.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct {
	uint64_t process;
	struct nvl_uuid daemon; /* the same after a restart */
	uint32_t controllers;
} self;

static uint64_t first_half(const struct nvl_uuid *uuid)
{
	uint64_t half;

	memcpy(&half, uuid->bytes, sizeof(half));
	return half;
}

/* Two daemons of one machine differ in their RPC sockets, and so in their command lines or directories. If
 * they do not, the later one makes the earlier one reconnect once. */
static void name_self(void)
{
	char machine[HOST_NAME_MAX + 1] = "", directory[PATH_MAX], *word = NULL;
	FILE *words = fopen("/proc/self/cmdline", "re");
	struct nvl_uuid process;

	nvl_uuid_random(&process);
	self.process = first_half(&process);
	gethostname(machine, sizeof(machine) - 1);
	nvl_uuid_derive(&self.daemon, "%s %.256s", machine, getcwd(directory, sizeof(directory)) ?: "");
	for (size_t room = 0; words && getdelim(&word, &room, '\0', words) > 0;)
		nvl_uuid_derive(&self.daemon, "%" PRIx64 " %s", first_half(&self.daemon), word);
	free(word);
	if (words)
		fclose(words);
}

/* Any number of benchmarks may run with one command line, so they have no role. */
static uint64_t role_of(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_uuid role;

	nvl_uuid_derive(&role, "%" PRIx64 " %s", first_half(&self.daemon), ctrlr->address);
	return ctrlr->opts.serves_no_hosts ? 0 : first_half(&role);
}

int nvl_nvme_end_predecessors(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	static pthread_once_t named = PTHREAD_ONCE_INIT;

	if (!ctrlr->id.has_extensions)
		return 0;
	pthread_once(&named, name_self);

	uint32_t first = ctrlr->link.number ? 0 : NVL_SUCCESSION_IS_FIRST;
	uint64_t role = role_of(ctrlr);

	while (!ctrlr->link.number)
		ctrlr->link.number = nvl_atomic_add(self.controllers, 1) & ~NVL_SUCCESSION_IS_FIRST;

	struct nvl_sqe sqe = { .opcode = NVL_OPC_SET_FEATURES,
			       .cdw10 = NVL_FEAT_SUCCESSION,
			       .cdw11 = (uint32_t)self.process,
			       .cdw12 = (uint32_t)(self.process >> 32),
			       .cdw13 = (uint32_t)role,
			       .cdw14 = (uint32_t)(role >> 32),
			       .cdw15 = ctrlr->link.number | first };

	return nvl_nvme_admin(ctrlr, "the request to end earlier connections", sqe, 0, NULL, err);
}
