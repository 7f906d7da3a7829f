/* --discover and --identify. Both print on stdout, and only if they succeed. */
#pragma once

#include "host.h"

int show_subsystems(struct host *host, struct nvl_error *err);
int show_identify_data(struct host *host, struct nvl_error *err);
