/* Killing the process, or cutting the power, at any instant.
 *
 * No code is really interrupted. A crash only puts aside the disks and the model as they are at that instant.
 * The process goes on and is shut down in good order, which checks it for leaks. Then the disks and the model
 * are turned back to the crash, and a new process starts on them. */
#pragma once

#include "volatile_disk.h"

/* Forgets what was registered. */
void sim_crash_reset(void);
void sim_crash_keep_disk(struct sim_volatile_disk *disk);

/* For a part of the model. It must be consistent whenever a disk takes a step. */
void sim_crash_keep(void *state, size_t size);

/* Only the first call in a process's life counts. */
void sim_crash(bool cuts_power);
bool sim_has_crashed(void);

/* Call it when the disks are closed. Returns whether the power was cut. */
bool sim_crash_turn_back(void);
