/* What an array asks of its disks: whether it has a reason, and the crashes that fall there. */
#include "array.h"

#define STEP_CONSTANT(unused, name) STEP_##name,
enum step { SIM_ARRAY_STEPS(STEP_CONSTANT, 0) STEPS, ANY_STEP = STEPS };

static enum sim_event current_work;
static struct {
	enum step step;
	enum sim_event work; /* 0 for any */
	unsigned countdown;  /* of such steps; 0 for never */
	unsigned works_left; /* until the countdown starts; 0 if it has */
	unsigned trial_odds;
} plan;

bool aims_at_stop(void)
{
	return plan.work == SIM_CRASH_IN_STOP;
}

void plan_array_crash(bool is_last_life)
{
	bool aims_at_work = sim_one_in(3);

	plan.trial_odds = (unsigned)SIM_PICK(4, 12, 40);
	plan.work = aims_at_work ? (enum sim_event)sim_between(SIM_CRASH_IN_ASSEMBLY, SIM_CRASH_IN_STOP) : 0;
	plan.step = aims_at_work || sim_one_in(6) ? ANY_STEP : (enum step)sim_below(STEPS);
	/* Many lives copy little or nothing, so more of them aim there. */
	if (!aims_at_work && sim_one_in(3))
		plan.step = (enum step)SIM_PICK(STEP_RESYNC, STEP_RESYNC, STEP_CATCHING_UP, STEP_REBUILD);
	plan.countdown =
		is_last_life ? 0 : (unsigned)sim_skewed(plan.step == ANY_STEP && !aims_at_stop() ? 24 : 8);
	plan.works_left = aims_at_work || (plan.step >= STEP_RESYNC && plan.step != ANY_STEP) || sim_one_in(8)
				  ? 0
				  : (unsigned)sim_below(16);
}

void begin_work(enum sim_event work)
{
	current_work = work;
	plan.works_left -= plan.works_left > 0;
}

static bool is_data(const struct sim_volatile_disk *disk, const struct nvl_bdev_io *io)
{
	return place_of(disk) != SIDE && io->op != NVL_BDEV_FLUSH &&
	       io->offset >= (uint64_t)layout.data_offset * layout.block_size;
}

static uint32_t first_block(const struct nvl_bdev_io *io)
{
	return (uint32_t)(io->offset / layout.block_size) - layout.data_offset;
}

static enum step kind_of(const struct sim_volatile_disk *disk, const struct nvl_bdev_io *io)
{
	const struct group *group = group_of(disk);

	if (io->op == NVL_BDEV_READ || io->op == NVL_BDEV_FLUSH)
		return io->op == NVL_BDEV_READ ? STEP_MEMBER_READ : STEP_MEMBER_FLUSH;
	if (!is_data(disk, io))
		return io->offset < BITMAP_OFFSET ? STEP_HEADER : STEP_BITMAP;
	if (!layout.is_mirrored || is_being_written(group, first_block(io)))
		return STEP_MEMBER_WRITE;
	if (group->known->members[place_of(disk)].given != ALL_REGIONS)
		return STEP_REBUILD;
	return group->members[place_of(disk)].was_away ? STEP_CATCHING_UP : STEP_RESYNC;
}

/* A member's data is written only where hosts have written, or where it has never had any. */
static void require_reason_to_write(const struct sim_volatile_disk *disk, const struct nvl_bdev_io *io)
{
	struct group_knowledge *group = group_of(disk)->known;
	uint64_t last = first_block(io) + io->len / layout.block_size - 1;

	for (uint64_t region = first_block(io) / layout.region; region <= last / layout.region; region++) {
		if (group->is_touched[region] || region >= group->members[place_of(disk)].given)
			continue;
		sim_require(group->allowance,
			    "region %" PRIu64 " is copied to disk %u, though it is not dirty", region,
			    disk->number);
		group->allowance--;
		group->is_touched[region] = true;
	}
}

static void judge_step(const struct sim_volatile_disk *disk, const struct nvl_bdev_io *io)
{
	const struct sim_operation *operation = sim_operation_of((struct nvl_bdev_io *)io);

	sim_require(io->op > NVL_BDEV_WRITE || !sim_load_owns_buffer(io->data) ||
			    sim_load_still_lends(io->data, operation->submitted_at),
		    "disk %u uses a host's buffer after that host's I/O has completed", disk->number);
	life.changes += io->op != NVL_BDEV_READ && io->op != NVL_BDEV_FLUSH;
	group_of(disk)->known->allowance += operation->has_effect && io->status;
	if (!layout.is_mirrored || !is_data(disk, io))
		return;
	if (io->op != NVL_BDEV_READ && !operation->has_effect)
		require_reason_to_write(disk, io);
	if (io->op == NVL_BDEV_READ && operation->has_effect && io->status) {
		touch_blocks(group_of(disk), first_block(io), first_block(io) + io->len / layout.block_size);
		life.has_met_bad_block |= disk->bad_block && io->len == layout.block_size;
	}
}

static bool is_planned(enum step step)
{
	return !sim_has_crashed() && !plan.works_left && plan.countdown &&
	       (plan.step == ANY_STEP || plan.step == step) && (!plan.work || plan.work == current_work) &&
	       !--plan.countdown;
}

void watch_member(struct sim_volatile_disk *disk, const struct nvl_bdev_io *io)
{
	enum step step = kind_of(disk, io);
	unsigned rarity = step == STEP_HEADER ? 1 : step == STEP_MEMBER_READ ? 12 : 3;

	judge_step(disk, io);
	if (life.is_staged)
		return;
	/* A crash that only nvlane-check looks at is cheap, so a run has many. */
	if (group_of(disk)->known->exists && sim_one_in(plan.trial_odds * rarity * (layout.window ? 20 : 1)))
		view_after_crash(group_of(disk), !sim_one_in(4));
	if (!is_planned(step))
		return;

	bool cuts_power = sim_one_in(2);

	sim_note((cuts_power ? SIM_CUT_AT_MEMBER_READ : SIM_KILL_AT_MEMBER_READ) + step, disk->number,
		 io->offset);
	sim_note(current_work, 0, 0);
	sim_crash(cuts_power);
}
