/* A mirror under reactors that have a thread each, so that TSan sees what they share. */
#include "bdev/blocking.h"
#include "raid_rig.h"

#define DEPTH 6U
#define PIECE_BLOCKS_MAX 24U
#define BLOCKS 256U
#define ROUNDS 6U
#define IOS_PER_STEP 150U

struct job {
	struct nvl_bdev_io io;
	bool is_running;
	uint8_t data[PIECE_BLOCKS_MAX * RIG_BLOCK];
};

static struct worker {
	pthread_t thread;
	struct nvl_reactor *reactor;
	struct nvl_task refill;
	uint64_t random;
	struct job jobs[DEPTH];
} workers[RIG_REACTORS];

static bool is_loaded, must_end;
static unsigned ended, failed;

static uint32_t draw(struct worker *worker, uint32_t limit)
{
	worker->random = worker->random * 6364136223846793005ULL + 1442695040888963407ULL;
	return (uint32_t)(worker->random >> 32) % limit;
}

static void job_done(struct nvl_bdev_io *io)
{
	nvl_container_of(io, struct job, io)->is_running = false;
	/* These order nothing, or they would hide races. */
	__atomic_add_fetch(&ended, 1, __ATOMIC_RELAXED);
	__atomic_add_fetch(&failed, io->status != 0, __ATOMIC_RELAXED);
}

static void refill(struct nvl_task *task)
{
	static const uint8_t ops[] = { NVL_BDEV_WRITE, NVL_BDEV_WRITE, NVL_BDEV_WRITE, NVL_BDEV_READ,
				       NVL_BDEV_READ,  NVL_BDEV_UNMAP, NVL_BDEV_FLUSH };
	struct worker *worker = nvl_container_of(task, struct worker, refill);

	for (struct job *job = worker->jobs; job < worker->jobs + DEPTH && nvl_load(is_loaded); job++) {
		if (job->is_running)
			continue;
		job->is_running = true;
		job->io = (struct nvl_bdev_io){ .op = ops[draw(worker, NVL_COUNT(ops))], .done = job_done };
		if (job->io.op != NVL_BDEV_FLUSH) {
			job->io.offset = (uint64_t)draw(worker, BLOCKS - PIECE_BLOCKS_MAX) * RIG_BLOCK;
			job->io.len = (uint64_t)(1 + draw(worker, PIECE_BLOCKS_MAX)) * RIG_BLOCK;
		}
		if (job->io.op <= NVL_BDEV_WRITE)
			job->io.data = memset(job->data, (int)draw(worker, 256), job->io.len);
		nvl_bdev_submit(array->channel[worker->reactor->index], &job->io);
	}
}

static void *take_turns(void *arg)
{
	struct worker *worker = arg;

	while (!nvl_load(must_end)) {
		nvl_defer(worker->reactor, &worker->refill);
		nvl_reactor_turn(worker->reactor);
		nvl_clock_sleep(20 * USEC);
	}
	return NULL;
}

static bool has_run_for_a_while(void)
{
	unsigned before = nvl_load(ended);

	return nvl_wait_until(nvl_load(ended) - before >= IOS_PER_STEP, RAID_PATIENCE);
}

static bool end_load(void)
{
	nvl_store(is_loaded, false);
	nvl_reactors_sync(&rig.reactors);
	return nvl_wait_until(!nvl_bdev_in_flight(array) && raid_is_whole(), RAID_PATIENCE);
}

/* The members leave in turn, or lose their writes. What they then hold is compared at once, before another
 * rebuild could hide a difference. */
static void change_members_under_load(struct nvl_bdev *const *disks)
{
	static uint8_t bytes[2][BLOCKS * RIG_BLOCK];

	for (unsigned round = 0; round < ROUNDS; round++) {
		unsigned slot = round % 2;

		nvl_store(is_loaded, true);
		REQUIRE(has_run_for_a_while());
		if (round % 3) {
			REQUIRE(!nvl_raid_remove(array, slot, NVL_RAID_LOST, NULL) && has_run_for_a_while());
			EVENTUALLY(!nvl_bdev_in_flight(disks[slot]));
			REQUIRE(!nvl_raid_add(array, disks[slot], slot, NVL_RAID_RETURNING, NULL));
		} else {
			nvl_bdev_report_lost_writes(disks[slot]);
			EVENTUALLY(raid_state(slot) == NVL_RAID_FAILED);
			REQUIRE(!nvl_raid_add(array, disks[slot], slot, NVL_RAID_RETURNING, NULL));
		}
		EVENTUALLY(raid_is_whole());
		REQUIRE(has_run_for_a_while() && end_load());
		for (unsigned i = 0; i < 2; i++)
			CHECK(!nvl_bdev_read(disks[i], MIB, bytes[i], sizeof(bytes[i]), RAID_PATIENCE, NULL));
		CHECK(!memcmp(bytes[0], bytes[1], sizeof(bytes[0])) && !nvl_load(failed));
	}
}

/* The second member lies under a delay disk, so that it gets copies of the data, and answers later. */
static void run_mirror(void)
{
	struct nvl_bdev_opts opts = { .name = "ram",
				      .num_blocks = MIB / RIG_BLOCK + BLOCKS,
				      .block_size = RIG_BLOCK };
	struct nvl_bdev_opts delayed = { .name = "delayed", .latency_us[NVL_AVG_WRITE] = 1 };
	struct nvl_bdev *disks[2], *below;

	REQUIRE(!nvl_bdev_create(&nvl_malloc_driver, &opts, NULL, &rig.reactors, &disks[0], NULL));
	REQUIRE(!nvl_bdev_create(&nvl_malloc_driver, &opts, NULL, &rig.reactors, &below, NULL));
	disks[1] = nvl_bdev_new(&nvl_delay_driver, &delayed, &rig.reactors);
	REQUIRE(!nvl_bdev_add_lower(disks[1], below, false, NULL) && !nvl_bdev_open(disks[1], NULL));
	raid_opts = (struct nvl_raid_opts){ .name = "array",
					    .has_superblock = true,
					    .level = NVL_RAID1,
					    .region_size = RAID_REGION,
					    .timeout = 10 * RAID_PATIENCE,
					    .sweep_period = 100 * USEC };
	REQUIRE(!nvl_raid_create(&raid_opts, disks, 2, &array, NULL));
	change_members_under_load(disks);
	nvl_store(is_loaded, false);
	nvl_reactors_sync(&rig.reactors);
	raid_close();
	nvl_bdev_destroy(disks[1]);
	nvl_bdev_destroy(disks[0]);
	nvl_bdev_destroy(below);
}

TEST(members_stay_equal_under_overlapping_writes_from_several_threads)
{
	REQUIRE(rig_open(true, 0));
	for (unsigned i = 0; i < RIG_REACTORS; i++) {
		workers[i] =
			(struct worker){ .reactor = rig.reactors.at[i], .refill.run = refill, .random = i };
		pthread_create(&workers[i].thread, NULL, take_turns, &workers[i]);
	}
	run_mirror();
	nvl_store(must_end, true);
	for (unsigned i = 0; i < RIG_REACTORS; i++)
		pthread_join(workers[i].thread, NULL);
	rig_close();
}
