/* A run on a store: several lives of a process, most of which end in a crash. */
#include "store.h"

#include "../scenario.h"
#include "util/clock.h"

#define LIVES_MAX 4
#define CHANGES_MAX 14
#define CREDIT_MAX 24
/* About what a tiny store needs besides its clusters. */
#define METADATA_BYTES (408 * KIB)
#define METADATA_PAGES 8

struct model model;
struct shape shape;
struct sim_volatile_disk base_disk, external_disk, copy_disk;

static void draw_shape(void)
{
	bool has_large_clusters = sim_one_in(40);

	shape.block_size = has_large_clusters ? 4096 : (uint32_t)SIM_PICK(512, 512, 4096);
	shape.page_size = has_large_clusters || !sim_one_in(6) ? 4096 : 8192;
	/* More than 64 pieces need a second word in their bitmap. */
	shape.cluster_size = shape.page_size * (has_large_clusters ? 66 : (uint32_t)SIM_PICK(1, 2, 2, 3, 4));
	shape.blocks_per_cluster = shape.cluster_size / shape.block_size;
	shape.clusters_max = (uint32_t)SIM_PICK(2, 3, 4, 6);
	shape.clusters_max = NVL_MIN(shape.clusters_max, SIM_CONTENT_BLOCKS / shape.blocks_per_cluster);
	shape.window = sim_one_in(8) ? (uint32_t)SIM_PICK(64, 256, 512, 1024) - 1 : 0;
	shape.external_clusters = (uint32_t)sim_between(1, shape.clusters_max);
	shape.journal_max = shape.page_size * SIM_PICK(0, 0, 2, 6);
}

static void make_disks(void)
{
	uint64_t clusters = shape.clusters_max * SIM_PICK(1, 2, 4, 8);
	uint64_t size = METADATA_BYTES + METADATA_PAGES * shape.page_size + clusters * shape.cluster_size;
	uint32_t external_blocks = shape.external_clusters * shape.blocks_per_cluster;
	uint16_t write = sim_write_begin(false);

	sim_volatile_init(&base_disk, 0, shape.block_size, (uint32_t)(size / shape.block_size),
			  SIM_OLD_BYTES);
	/* The format counts on the label's one block being written whole. */
	base_disk.media.garbles_from = 1;
	sim_crash_keep_disk(&base_disk);
	sim_volatile_init(&external_disk, 1, shape.block_size, 0, 0);
	for (uint32_t block = 0; block < external_blocks; block++)
		sim_media_grow(&external_disk.media, block + 1, sim_write_value(write, block));
	sim_write_end(write, true, true);
}

static void take_turn(unsigned trouble_odds)
{
	if (is_troubled() && sim_one_in(2))
		end_trouble();
	sim_load_grant((unsigned)sim_between(2, CREDIT_MAX));
	begin_activity(SIM_CRASH_IN_BACKGROUND);
	if (sim_one_in(trouble_odds))
		cause_trouble();
	if (sim_one_in(4)) {
		unsigned reactor = (unsigned)sim_below(process.reactors.count);

		sim_stall_reactor(reactor, sim_skewed(30) * base_disk.latency);
	}
	/* The long pause lets the store write a seal. */
	nvl_clock_sleep(sim_one_in(20) ? 2 * SEC : sim_below(6 * base_disk.latency));
	change_something();
	if (sim_one_in(12))
		come_to_rest();
}

/* A store can always delete, and then has all its space again. */
static void delete_everything(void)
{
	if (is_troubled())
		end_trouble();
	for (unsigned i = 0, first = (unsigned)sim_below(VOLUMES); i < VOLUMES; i++)
		if (model.now.volumes[(first + i) % VOLUMES].exists)
			delete_volume((first + i) % VOLUMES);
	come_to_rest();
	sim_note(SIM_STORE_EMPTIED, 0, 0);
}

static void use_store(bool is_last)
{
	unsigned trouble_odds = (unsigned)SIM_PICK(0, 0, 3, 8);

	open_store();
	if (process.store && sim_one_in(30))
		close_store(sim_one_in(2));
	if (!process.store)
		create_store();
	for (uint64_t left = is_last ? sim_below(4) : CHANGES_MAX; left && !sim_has_crashed(); left--)
		take_turn(trouble_odds);
	if (is_last && sim_one_in(3))
		delete_everything();
	else if (is_last)
		come_to_rest();
	if (is_last)
		end_trouble();
	close_store(false);
	if (is_last && sim_one_in(3))
		damage_metadata();
	/* After a clean stop, the power may go. */
	sim_crash(true);
}

static void live(bool is_last)
{
	plan_crash(is_last);
	start_process();
	if (setjmp(process.gives_up))
		abandon_store();
	else
		use_store(is_last);
	stop_process();

	bool was_power_cut = sim_crash_turn_back();

	sim_writes_interrupt();
	if (was_power_cut)
		sim_writes_lose_unflushed();
}

uint64_t sim_run_store(uint64_t seed, bool print_trace)
{
	sim_random_state = sim_scramble(seed + UINT64_C(0x2545f4914f6cdd1d));
	sim_scheduler_reset();
	sim_trace_begin(seed, print_trace);
	sim_memory = (struct sim_memory){ 0 };
	sim_values_reset();
	sim_crash_reset();
	sim_writes_reset();
	memset(&model, 0, offsetof(struct model, contents));
	sim_crash_keep(&model, sizeof(model));
	process.names = 0;
	draw_shape();
	make_disks();
	sim_load.window = size_of(0);
	sim_load.unit = shape.blocks_per_cluster;
	sim_load.judge_failure = judge_failure;
	for (uint64_t lives = sim_between(2, LIVES_MAX); lives; lives--)
		live(lives == 1);
	return sim_trace_end();
}
