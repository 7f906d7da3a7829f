/* What the files that save and restore lib/nvmf's state share. docs/handover-format.md lists the members. */
#pragma once

#include "nvmf/ctrlr.h"
#include "nvmf/handover.h"

/* Instants have this limit, so that adding a timeout to one cannot overflow. */
#define NVL_INSTANT_MAX ((uint64_t)INT64_MAX)

/* Pauses every queue pair, including those that come later, and waits for no command. */
void nvl_nvmf_stop_commands(struct nvl_nvmf *nvmf, uint64_t since);

/* The caller of these four holds the nvmf lock. Restoring returns false without memory. */
void nvl_ctrlrs_save(struct nvl_subsystem *subsystem, struct nvl_writer *writer);
bool nvl_ctrlrs_restore(struct nvl_subsystem *subsystem, struct nvl_reader saved);
void nvl_namespaces_save(struct nvl_subsystem *subsystem, struct nvl_writer *writer);
/* It also tells the controllers what has changed. */
bool nvl_namespaces_restore(struct nvl_subsystem *subsystem, struct nvl_reader saved);

/* Returns a controller that has been restored, or NULL. */
struct nvl_ctrlr *nvl_ctrlr_find_carried(const struct nvl_subsystem *subsystem, uint16_t cntlid);
/* Ends the restored controllers that have no admin queue, and has the others report their events. */
void nvl_ctrlrs_end_restoring(struct nvl_nvmf *nvmf);

void nvl_auth_save(const struct nvl_auth *auth, struct nvl_writer *writer);
/* Returns NULL without memory. */
struct nvl_auth *nvl_auth_restore(struct nvl_reader saved);

void nvl_commands_save(const struct nvl_qpair *qp, struct nvl_writer *writer);
/* Without memory, it rejects `queue`. */
void nvl_commands_restore(struct nvl_qpair *qp, struct nvl_reader queue);

/* Most members are 0 most of the time, and an absent one reads as that. */
static inline void nvl_save_nonzero(struct nvl_writer *writer, const char *name, uint64_t number)
{
	if (number)
		nvl_save_uint(writer, name, number);
}

/* Reads a number that must fit its place. */
#define NVL_RESTORE(place, reader, name)                                                                     \
	((place) = (__typeof__(place))nvl_saved_uint((reader), (name), (__typeof__(place))UINT64_MAX))

static inline uint64_t nvl_saved_instant(struct nvl_reader reader, const char *name)
{
	return nvl_saved_uint(reader, name, NVL_INSTANT_MAX);
}

/* Reads an NQN, which may go into the log. */
const char *nvl_saved_name(struct nvl_reader reader, const char *name);
/* Returns the index of a text in `choices`, which ends with NULL. It rejects any other text, and returns 0.
 */
unsigned nvl_saved_choice(struct nvl_reader reader, const char *name, const char *const *choices);
