/* What a path reads from its controller, and a controller with one path does not need: the ANA state of each
 * namespace, and the Keep Alive timeout. */
#include "nvme/head.h"

#include "nvme/availability.h"
#include "util/clock.h"

#include <stdlib.h>

/* A target need not send notices. So while a namespace is inaccessible, the log is also read this often. */
#define ANA_PERIOD (5 * SEC)
#define STATE_MASK 0xf

struct member {
	uint32_t nsid;
	uint8_t state;
};

void nvl_nvme_note_path_traits(struct nvl_nvme_link *link, const struct nvl_id_ctrlr *id)
{
	uint64_t log_size = sizeof(struct nvl_ana_header) +
			    (uint64_t)id->nanagrpid * sizeof(struct nvl_ana_group) +
			    (uint64_t)(id->mnan ?: id->nn) * sizeof(uint32_t);

	link->ana_log_size =
		id->cmic & NVL_CMIC_ANA ? (uint32_t)NVL_MIN(log_size, (uint64_t)NVL_NVME_MAX_TRANSFER) : 0;
	link->has_siblings = id->cmic & NVL_CMIC_MANY_CTRLRS;
	link->kas = id->kas;
	link->cqt = id->cqt;
}

/* The log says when an inaccessible namespace is back, so it is not probed until then. */
static void set_state(struct nvl_nvme_ns *ns, uint8_t state)
{
	if (state >= NVL_ANA_INACCESSIBLE)
		ns->care.next_check = NVL_NVME_NEVER;
	else if (ns->care.next_check == NVL_NVME_NEVER)
		ns->care.next_check = 0;
	nvl_store(ns->care.ana_state, state);
}

static int by_nsid(const void *one, const void *other)
{
	const struct member *a = one, *b = other;

	return (a->nsid > b->nsid) - (a->nsid < b->nsid);
}

/* `members` is sorted. The counts in the log are not trusted, and it may have been cut short. */
static void parse_log(const uint8_t *log, size_t size, struct member *members, size_t count)
{
	size_t at = sizeof(struct nvl_ana_header);
	struct nvl_ana_group group;

	for (unsigned left = ((const struct nvl_ana_header *)log)->ngrps; left && at + sizeof(group) <= size;
	     left--) {
		memcpy(&group, log + at, sizeof(group));
		at += sizeof(group);
		for (uint32_t i = 0; i < group.nnsids && at < size; i++, at += sizeof(uint32_t)) {
			struct member wanted = { .nsid = *(const uint32_t *)(log + at) };
			struct member *member = bsearch(&wanted, members, count, sizeof(wanted), by_nsid);

			if (member && group.state & STATE_MASK)
				member->state = group.state & STATE_MASK;
		}
	}
}

/* A namespace that the log leaves out may be used, but after any that is known to be optimized. */
static void take_states(struct nvl_nvme_ctrlr *path, const uint8_t *log, size_t size)
{
	struct member members[NVL_NVME_MAX_NAMESPACES];
	size_t count = 0;

	nvl_nvme_for_each_ns(ns, path)
		if (!ns->gone)
			members[count++] = (struct member){ ns->nsid, NVL_ANA_NON_OPTIMIZED };
	qsort(members, count, sizeof(*members), by_nsid);
	parse_log(log, size, members, count);
	nvl_nvme_for_each_ns(ns, path) {
		const struct member *member = bsearch(&(struct member){ .nsid = ns->nsid }, members, count,
						      sizeof(*members), by_nsid);

		if (member && !ns->gone)
			set_state(ns, member->state);
	}
}

/* The log is read in one command, because Linux's target ignores the offset for this page. */
static bool read_log(struct nvl_nvme_ctrlr *path)
{
	uint32_t size = NVL_MIN(path->link.ana_log_size, path->id.max_transfer);

	/* The buffer stays until the controller is freed, since a command that gets no answer still has it.
	 */
	if (size > NVL_IDENTIFY_SIZE && !path->link.large_data)
		path->link.large_data = malloc((size_t)NVL_NVME_MAX_TRANSFER);

	struct nvl_nvme_command command = {
		.what = "Get Log Page",
		.sqe = { .opcode = NVL_OPC_GET_LOG,
			 .nsid = NVL_NSID_ALL,
			 .log = { .lid = NVL_PAGE_ANA, .numdl = (uint16_t)(size / 4 - 1) } },
		.data = size > NVL_IDENTIFY_SIZE ? path->link.large_data : path->admin_data,
		.len = size,
	};

	if (!command.data)
		return false;
	memset(command.data, 0, size);

	int rc = nvl_nvme_execute(path->admin, &command, NULL);

	if (!rc)
		take_states(path, command.data, size);
	return !rc;
}

void nvl_nvme_read_ana(struct nvl_nvme_ctrlr *path)
{
	bool is_read = path->link.ana_log_size ? read_log(path) : false;
	bool reads_again = path->link.ana_log_size && !is_read;

	nvl_nvme_for_each_ns(ns, path) {
		if (!is_read) /* then only I/O and probes tell */
			set_state(ns, 0);
		reads_again |= !ns->gone && ns->care.ana_state >= NVL_ANA_INACCESSIBLE;
	}
	path->link.next_ana = reads_again ? nvl_clock_now() + ANA_PERIOD : NVL_NVME_NEVER;
}

void nvl_nvme_survey_path(struct nvl_nvme_ctrlr *path)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_GET_FEATURES, .cdw10 = NVL_FEAT_KEEP_ALIVE };
	uint32_t granted = 0;

	nvl_nvme_admin(path, "Get Features", sqe, 0, &granted, NULL);
	path->link.granted_keep_alive_ms = granted;
	path->link.is_surveyed = true;
	nvl_nvme_read_ana(path);
}
