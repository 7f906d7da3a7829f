#include "crash.h"

#include "trace.h"

#define DISKS_MAX 8
#define PARTS_MAX 4

static struct sim_volatile_disk *disks[DISKS_MAX];
static struct sim_media images[DISKS_MAX];
static struct part {
	void *state;
	size_t at, size;
} parts[PARTS_MAX];
static uint8_t copies[MIB];
static unsigned disk_count, part_count;
static bool has_crashed, was_power_cut;

void sim_crash_reset(void)
{
	disk_count = part_count = 0;
	has_crashed = false;
}

void sim_crash_keep_disk(struct sim_volatile_disk *disk)
{
	sim_require(disk_count < DISKS_MAX, "too many disks");
	disks[disk_count++] = disk;
}

void sim_crash_keep(void *state, size_t size)
{
	size_t at = part_count ? parts[part_count - 1].at + parts[part_count - 1].size : 0;

	sim_require(part_count < PARTS_MAX && at + size <= sizeof(copies), "the model is too large");
	parts[part_count++] = (struct part){ state, at, size };
}

void sim_crash(bool cuts_power)
{
	if (has_crashed)
		return;
	has_crashed = true;
	was_power_cut = cuts_power;
	for (unsigned i = 0; i < disk_count; i++)
		sim_volatile_crash_image(disks[i], cuts_power, &images[i]);
	for (unsigned i = 0; i < part_count; i++)
		memcpy(copies + parts[i].at, parts[i].state, parts[i].size);
}

bool sim_has_crashed(void)
{
	return has_crashed;
}

bool sim_crash_turn_back(void)
{
	sim_note(SIM_BACK_TO_THE_CRASH, was_power_cut, 0);
	for (unsigned i = 0; i < disk_count; i++)
		sim_media_copy(&disks[i]->media, &images[i]);
	for (unsigned i = 0; i < part_count; i++)
		memcpy(parts[i].state, copies + parts[i].at, parts[i].size);
	has_crashed = false;
	return was_power_cut;
}
