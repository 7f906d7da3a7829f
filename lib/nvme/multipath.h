/* Several paths to one remote subsystem.
 *
 * Each path is a remote controller of its own, with its own connections and monitor. Above them is the head:
 * a controller with no connection and no admin queue, whose transport passes each command to a path. The head
 * has the namespaces that bdevs use, and the journals of unflushed writes, so those cover all paths.
 *
 * A controller that has only ever had one path has no head. */
#pragma once

#include "nvme/nvme.h"

/* A head has room for twice as many, so that new paths can be added before the old ones go. */
#define NVL_PATHS_MAX 16U
#define NVL_HEAD_PATHS_MAX (2 * NVL_PATHS_MAX)

/* What a path is to one namespace. */
struct nvl_nvme_path_view {
	bool is_current, is_connected, is_accessible;
	const char *ana_state; /* NULL without ANA */
};

/* Reads what only a path needs to know: its ANA states, and the Keep Alive timeout that its target uses. The
 * caller holds the monitor's lock, or the monitor has not been started. */
void nvl_nvme_survey_path(struct nvl_nvme_ctrlr *path);

/* Fails unless `path`, whose monitor has not been started, reaches the same namespaces as `ctrlr` and can do
 * all that their users have been promised. `ctrlr` is a head or a remote controller, and the caller holds its
 * monitor's lock. */
int nvl_nvme_check_path(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ctrlr *path,
			bool is_failover, struct nvl_error *err);

/* Four steps put a head above a controller that is in use, without disturbing its connections. The first
 * gives a head with no namespaces, or NULL without memory. Start its monitor, and take the other steps with
 * the locks of both monitors. */
struct nvl_nvme_ctrlr *nvl_nvme_new_head(struct nvl_nvme_ctrlr *first);
void nvl_nvme_take_namespaces(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ctrlr *first);
/* Call it for each queue, on that queue's thread. From then on, submit I/O only to the head's queue. */
void nvl_nvme_take_queue(struct nvl_nvme_queue *queue, struct nvl_nvme_queue *of_first);
void nvl_nvme_finish_head(struct nvl_nvme_ctrlr *head, struct nvl_nvme_ctrlr *first);
/* Call this before a head is detached after only the first step. */
void nvl_nvme_discard_first_path(struct nvl_nvme_ctrlr *head);

/* Both need the lock of the head's monitor. Start the path's monitor between them. If that fails, call
 * nvl_nvme_drop_path. */
int nvl_nvme_add_path(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ctrlr *added, struct nvl_error *err);
void nvl_nvme_use_path(struct nvl_nvme_ctrlr *path);

/* After this the head's monitor leaves the path's alone, and the path gets no new I/O. */
void nvl_nvme_stop_using_path(struct nvl_nvme_ctrlr *path);
/* Also gives the path up to 2 s to finish its I/O and to flush its writes, and stops its monitor. */
void nvl_nvme_retire_path(struct nvl_nvme_ctrlr *ctrlr);
/* Takes a path whose monitor does not run from its head. It needs the lock of the head's monitor. */
void nvl_nvme_drop_path(struct nvl_nvme_ctrlr *ctrlr);

/* Of paths that are equally good, that with the lowest rank is used. */
void nvl_nvme_rank_path(struct nvl_nvme_ctrlr *path, unsigned rank);
/* In failover mode a namespace uses one path, and stays on it while it works. */
void nvl_nvme_set_failover(struct nvl_nvme_ctrlr *head, bool is_failover);
bool nvl_nvme_is_failover(const struct nvl_nvme_ctrlr *head);

/* These never block, and the paths must not come or go meanwhile. `ns` belongs to the head, or to `path` if
 * that has no head. They return false if the path does not have the namespace. */
bool nvl_nvme_view_path(const struct nvl_nvme_ctrlr *path, const struct nvl_nvme_ns *ns,
			struct nvl_nvme_path_view *view);
bool nvl_nvme_prefer_path(const struct nvl_nvme_ctrlr *path, struct nvl_nvme_ns *ns);
void nvl_nvme_steer(struct nvl_nvme_ns *ns, enum nvl_nvme_selector selector, uint32_t min_io);

/* For the user of a path: its `namespaces_changed` and its `expected_data`. */
bool nvl_nvme_follow_path(struct nvl_nvme_ctrlr *ctrlr);
const uint8_t *nvl_nvme_routed_expected_data(const struct nvl_nvme_io *io);
