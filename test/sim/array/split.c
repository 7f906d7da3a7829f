/* Two halves of a mirror are written separately, as after a takeover or a forced start. */
#include "array.h"

/* The admin vouches for a member, so the model goes by whatever that holds. */
static void believe(struct group *group, unsigned slot)
{
	const struct sim_media *media = &group->disks[slot].media;

	forget_readings();
	for (uint32_t block = 0; block < group->known->blocks - layout.window; block++) {
		uint64_t value = media->cached[layout.data_offset + layout.window + block];

		sim_contents_settle(&known.contents, block, value);
		if (sim_is_old_bytes(value))
			known.contents.block[block].write[0] = known.old_bytes;
	}
}

static void serve(struct group *group)
{
	life.top = group->bdev;
	expose_top();
	read_everything();
}

static void write_and_stop(void)
{
	sim_load_run(0, NVL_BDEV_WRITE,
		     (struct sim_blocks){ (uint32_t)sim_below(sim_load.disks[0].blocks), 1 });
	sim_load_grant((unsigned)sim_below(12));
	nvl_clock_sleep(20 * groups[0].disks[0].latency);
	stop_arrays();
}

static void force(struct group *group, struct nvl_raid_opts opts, unsigned present, unsigned believed)
{
	opts.may_degrade = opts.force = true;
	believe(group, believed);
	must(assemble(group, &opts, present, &err));
	serve(group);
}

static void run_first_half(struct group *group, unsigned first, unsigned second)
{
	if (sim_one_in(2)) {
		must(nvl_raid_remove(group->bdev, second, NVL_RAID_LOST, &err));
	} else {
		stop_arrays();
		force(group, opts_of(group), sim_one_in(2) ? 1U << first : ALL_MEMBERS & ~(1U << second),
		      first);
	}
	write_and_stop();
}

/* On another machine, which has no witness, or on the same one. Returns whether the side disk knows of it. */
static bool run_second_half(struct group *group, unsigned second)
{
	struct nvl_raid_opts opts = opts_of(group);
	struct nvl_error err;

	if (layout.has_superblock && sim_one_in(2))
		opts.side = NULL;
	opts.may_degrade = true;
	sim_require(assemble(group, &opts, 1U << second, &err) == -ENODEV,
		    "a stale member that is alone does not wait to be forced");
	force(group, opts, 1U << second, second);
	write_and_stop();
	return opts.side;
}

static void overwrite_loser(struct group *group, unsigned loser, const struct sim_media *before)
{
	const struct sim_volatile_disk *disk = &group->disks[loser];
	struct nvl_error err;

	sim_load_grant(8);
	nvl_clock_sleep(sim_skewed(10) * MEMBER_TIMEOUT);
	sim_require(nvl_raid_add(group->bdev, disk->bdev, loser,
				 (enum nvl_raid_admission)sim_below(NVL_RAID_OVERWRITE), &err) == -EUCLEAN,
		    "a member that was written separately is taken back");
	sim_require(!memcmp(disk->media.cached + layout.data_offset, before->cached + layout.data_offset,
			    group->known->blocks * sizeof(before->cached[0])),
		    "a member that was written separately is overwritten unasked");
	for_each_slot(slot)
	{
		int rc = nvl_raid_add(group->bdev, group->disks[slot].bdev, slot, NVL_RAID_OVERWRITE, &err);

		sim_require(!rc || (rc == -EEXIST && slot != loser), "disk %u cannot be overwritten: %s",
			    slot, err.message);
	}
	sim_note(SIM_LOSER_OVERWRITTEN, loser, 0);
}

/* The mirror must be at rest. */
void split_brain(struct group *group)
{
	static struct sim_media losers_media;
	struct nvl_raid_opts opts = opts_of(group);
	unsigned first = group->keeper, second, winner;
	struct nvl_error err;

	pick_other_member(group, NULL, &second);
	life.is_staged = true;
	touch_blocks(group, 0, UINT32_MAX);
	run_first_half(group, first, second);

	/* If the side disk has seen the force, the admin has already chosen. */
	bool is_settled = run_second_half(group, second);

	winner = is_settled || sim_one_in(2) ? second : first;
	sim_media_copy(&losers_media, &group->disks[first + second - winner].media);
	opts.may_degrade = true;

	int rc = assemble(group, &opts, ALL_MEMBERS, &err);

	sim_require(rc == -EUCLEAN || (!rc && is_settled),
		    "halves that were written separately are not refused");
	if (rc) {
		sim_note(SIM_SPLIT_BRAIN_REFUSED, first, second);
		opts.winner = group->disks[winner].bdev;
		force(group, opts, ALL_MEMBERS, winner);
	} else {
		serve(group);
	}
	group->keeper = winner;
	overwrite_loser(group, first + second - winner, &losers_media);
	bring_to_rest();
	life.is_staged = false;
}
