/* The files beside the state file in which namespaces without a ptpl_file keep their reservations. */
#pragma once

#include "config/kinds.h"

#define NVL_RESERVATIONS_PATH_SIZE (PATH_MAX + 64)

/* For a namespace that is about to be made on the disk with that UUID. Gives its file, or an empty text if it
 * has none, and makes sure that the file holds nothing of an earlier namespace. */
int nvl_reservations_prepare(const struct nvl_object *namespace, const struct nvl_uuid *disk,
			     char path[NVL_RESERVATIONS_PATH_SIZE], struct nvl_error *err);

/* Notes that a namespace's file is no longer needed. The sweep removes such files, once the state file says
 * so too. */
void nvl_reservations_retire(const struct nvl_object *namespace);
void nvl_reservations_sweep(struct nvl_config *config);
/* Drops the notes, and leaves the files. */
void nvl_reservations_forget(struct nvl_config *config);
