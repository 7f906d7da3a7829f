/* The running target that hosts meet: one subsystem with four kinds of disk, on two ports. */
#pragma once

#include "fuzz.h"

#define SCENE_NQN "nqn.2026-01.org.example:disks"
#define SCENE_CLOSED_NQN "nqn.2026-01.org.example:closed"
#define SCENE_HOST "nqn.2026-01.org.example:host"
#define SCENE_OTHER_HOST "nqn.2026-01.org.example:other"

/* Each bit of `options` moves a setting from its default to where its limit is easy to reach. */
void scene_open(uint8_t options);

/* Something that an admin or a disk does. */
void scene_disturb(uint8_t what, uint8_t detail);

/* The null group and ffdhe2048. The larger ones differ only in being slow. */
#define SCENE_GROUPS 3

/* SCENE_HOST must authenticate. Bit 0: it is removed first. Bit 1: it has no controller key. Bit 2: its own
 * key's file is missing. */
void scene_give_keys(unsigned how);

/* Lets every disk finish what it has. */
void scene_drain_disks(void);

/* The hosts leave first, or else the target stops under them. Checks that everything has come back. */
void scene_close(bool hosts_leave);
