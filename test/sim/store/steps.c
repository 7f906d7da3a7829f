/* The kinds of step that a store's disk takes, and the crashes that fall on them. */
#include "store.h"

#define SUPERBLOCK_0 (64 * KIB)
#define SUPERBLOCK_1 (128 * KIB)
#define SUPERBLOCKS_END (192 * KIB)
#define SUPERBLOCK_LOG_ID 104
#define COMMIT_HEADER_SIZE 32

#define STEP_CONSTANT(unused, name) STEP_##name,
enum step { SIM_STORE_STEPS(STEP_CONSTANT, 0) STEPS, ANY_STEP = STEPS };

static struct {
	enum step step;
	unsigned countdown;	  /* of such steps; 0 for never */
	unsigned activities_left; /* until the countdown starts; 0 if it has */
	unsigned trial_odds;
} plan;

static bool is_current_log(const uint8_t *log_id)
{
	uint8_t named[2][8];

	sim_media_read(&base_disk.media, SUPERBLOCK_0 + SUPERBLOCK_LOG_ID, named[0], 8);
	sim_media_read(&base_disk.media, SUPERBLOCK_1 + SUPERBLOCK_LOG_ID, named[1], 8);
	return !memcmp(log_id, named[0], 8) || !memcmp(log_id, named[1], 8);
}

static enum step kind_of(const struct nvl_bdev_io *io)
{
	if (io->op == NVL_BDEV_READ)
		return process.activity == SIM_CRASH_IN_OPEN ? STEP_LOADING : STEP_READ;
	if (io->op == NVL_BDEV_FLUSH)
		return STEP_FLUSH;
	if (io->offset < SUPERBLOCKS_END)
		return io->offset < SUPERBLOCK_0 ? STEP_LABEL : STEP_SUPERBLOCK;
	if (io->op != NVL_BDEV_WRITE)
		return STEP_CLEARING;
	if (memcmp(io->data, "NVLVCOMT", 8) != 0)
		return sim_load_owns_buffer(io->data) ? STEP_DATA : STEP_COPYING;
	if (!is_current_log(io->data + 16))
		return STEP_CHECKPOINT;
	return check_le32(io->data + 12) == COMMIT_HEADER_SIZE ? STEP_SEAL : STEP_COMMIT;
}

void plan_crash(bool is_last_life)
{
	plan.trial_odds = (unsigned)SIM_PICK(3, 10, 30);
	plan.step = sim_one_in(2) ? ANY_STEP : (enum step)sim_below(STEPS);
	plan.countdown = is_last_life ? 0 : (unsigned)sim_skewed(plan.step == ANY_STEP ? 40 : 8);
	plan.activities_left =
		plan.step == STEP_LOADING || plan.step == STEP_LABEL ? 0 : (unsigned)sim_below(12);
}

/* Few lives get to these, so a crash would hardly ever fall there by chance. */
static bool is_rare(enum sim_event activity)
{
	return activity == SIM_CRASH_IN_DESTROY || activity == SIM_CRASH_IN_DELETE_FORK ||
	       ((activity == SIM_CRASH_IN_GROUP_SNAPSHOT || activity == SIM_CRASH_IN_REVERT ||
		 activity == SIM_CRASH_IN_SET_PARENT) &&
		sim_one_in(4));
}

void begin_activity(enum sim_event activity)
{
	process.activity = activity;
	plan.activities_left -= plan.activities_left > 0;
	if (plan.countdown && is_rare(activity)) {
		plan.step = ANY_STEP;
		plan.countdown = (unsigned)sim_skewed(8);
		plan.activities_left = 0;
	}
}

/* A crash that only nvlane-check looks at. It is cheap, so a run has many. */
static void try_crash(bool cuts_power)
{
	static struct sim_media media;
	struct image image;

	sim_note(cuts_power ? SIM_TRIAL_POWER_CUT : SIM_TRIAL_KILL, 0, 0);
	sim_volatile_crash_image(&base_disk, cuts_power, &media);
	load_image(&image, &media);
	judge_image(&image, cuts_power, cuts_power ? "after a power cut" : "after a kill");
	check_store_free(&image.store);
}

void watch_step(NVL_UNUSED struct sim_volatile_disk *disk, const struct nvl_bdev_io *io)
{
	enum step step = kind_of(io);
	bool is_routine = step == STEP_READ || step == STEP_LOADING || step == STEP_DATA;

	sim_require(!process.must_not_write || io->op == NVL_BDEV_READ || io->op == NVL_BDEV_FLUSH,
		    "opening a store that it refuses, the engine writes to it");
	if (!process.must_not_write && sim_one_in(plan.trial_odds * (is_routine ? 4 : 1)))
		try_crash(!sim_one_in(5));
	if (sim_has_crashed() || plan.activities_left || !plan.countdown ||
	    (plan.step != ANY_STEP && plan.step != step) || --plan.countdown)
		return;

	bool cuts_power = sim_one_in(2);

	sim_note((cuts_power ? SIM_CUT_AT_LOADING : SIM_KILL_AT_LOADING) + step, 0, io->offset);
	sim_note(process.activity, 0, 0);
	sim_crash(cuts_power);
}
