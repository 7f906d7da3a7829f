/* What an upgrade carries of the table, beyond the text of nvl_record_all. For the control thread. */
#pragma once

#include "config/object.h"
#include "handover/record.h"

/* Returns an object that keeps an upgrade from beginning, since it is being made or removed; or NULL. */
const struct nvl_object *nvl_config_find_unsettled(const struct nvl_config *config);

void nvl_config_save(const struct nvl_config *config, struct nvl_writer *writer);
/* The objects are in the table, and nvl_config_start has not run. */
void nvl_config_restore(struct nvl_config *config, struct nvl_reader saved);
