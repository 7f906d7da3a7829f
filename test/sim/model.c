#include "model.h"

#include "history.h"
#include "scheduler.h"
#include "trace.h"

#define WRITES_MAX 16384
#define INPUTS_MAX 65536
#define ONE_BLOCK_AWAY (1U << 16)
#define SECTOR_WORDS 64U
#define WORD_STEP UINT64_C(0x0101010101010101)

typedef uint64_t unaligned_word __attribute__((aligned(1), may_alias));

/* What one block of a fused Write expects, or where that of a Copy comes from. */
struct input {
	uint32_t number, lba, floor;
};

struct write {
	struct sim_extent extent;
	uint32_t began, ended, wire, host_id;
	uint32_t earlier; /* the zeroing or the copy before it on its volume */
	bool zeroes, copies, refused, seen;
	struct input *inputs;
};

struct sim_floors sim_floors;
static struct write writes[WRITES_MAX];
static struct input inputs[INPUTS_MAX];
static uint32_t write_count, input_count, last_zeroing[SIM_VOLUMES], last_copy[SIM_VOLUMES],
	latest[SIM_VOLUMES][SIM_BLOCKS];

void sim_model_reset(void)
{
	write_count = 1;
	input_count = 0;
	memset(last_copy, 0, sizeof(last_copy));
	memset(&sim_floors, 0, sizeof(sim_floors));
	memset(last_zeroing, 0, sizeof(last_zeroing));
	memset(latest, 0, sizeof(latest));
}

uint32_t sim_model_begin(struct sim_extent extent, bool zeroes, uint32_t wire, uint32_t host_id)
{
	sim_require(write_count < WRITES_MAX, "the model has room for only %d writes", WRITES_MAX);
	writes[write_count] =
		(struct write){ extent, sim_moment(), SIM_ONGOING, wire, host_id, last_zeroing[extent.volume],
				zeroes };
	if (zeroes)
		last_zeroing[extent.volume] = write_count;
	return write_count++;
}

static void take_inputs(struct write *write, const uint32_t *sources)
{
	unsigned volume = write->extent.volume;

	sim_require(input_count + write->extent.count <= INPUTS_MAX, "the model has no room for more inputs");
	write->inputs = &inputs[input_count];
	for (uint32_t i = 0; i < write->extent.count; i++) {
		uint32_t lba = write->extent.lba + i, source = sources ? sources[i] : lba,
			 number = latest[volume][source];

		inputs[input_count++] =
			(struct input){ number == SIM_ZEROS ? number
							    : number + (lba - source) * ONE_BLOCK_AWAY,
					source, sim_floors.of[volume][source] };
	}
}

void sim_model_make_conditional(uint32_t number)
{
	take_inputs(&writes[number], NULL);
}

void sim_model_make_copy(uint32_t number, const uint32_t *sources)
{
	struct write *write = &writes[number];

	take_inputs(write, sources);
	write->copies = true;
	write->earlier = last_copy[write->extent.volume];
	last_copy[write->extent.volume] = number;
}

void sim_model_end(uint32_t number, enum sim_outcome outcome)
{
	struct write *write = &writes[number];
	struct sim_extent extent = write->extent;

	if (write->ended == SIM_ONGOING)
		write->ended = sim_moment();
	write->refused = outcome == SIM_NOT_WRITTEN;
	sim_require(!write->refused || !write->seen, "write %u was refused, but has reached its disk",
		    number);
	for (uint32_t lba = extent.lba; outcome == SIM_WRITTEN && lba < extent.lba + extent.count; lba++) {
		uint32_t *floor = &sim_floors.of[extent.volume][lba];

		*floor = NVL_MAX(*floor, write->began);
		latest[extent.volume][lba] = write->copies   ? write->inputs[lba - extent.lba].number
					     : write->zeroes ? SIM_ZEROS
							     : number;
	}
}

void sim_model_fence(uint32_t wire)
{
	for (uint32_t number = 1; number < write_count; number++)
		if (writes[number].wire == wire && writes[number].ended == SIM_ONGOING)
			writes[number].ended = sim_moment();
}

uint32_t sim_model_latest(unsigned volume, uint32_t lba)
{
	return latest[volume][lba];
}

/* A block at some time. */
struct place {
	unsigned volume;
	uint32_t lba, floor;
	bool is_landing; /* so that reservations count */
};

static bool is_possible(const struct write *write, struct place at)
{
	return write->extent.volume == at.volume && at.lba - write->extent.lba < write->extent.count &&
	       !write->refused && write->ended > at.floor &&
	       (!at.is_landing || sim_history_lets_land(at.volume, write->host_id, write->began));
}

/* NOLINTNEXTLINE(misc-no-recursion): each step goes to a lower block */
static bool may_hold(struct place at, uint32_t number)
{
	if (number != SIM_ZEROS && number < ONE_BLOCK_AWAY) {
		if (number >= write_count || !is_possible(&writes[number], at))
			return false;
		writes[number].seen = true;
		return true;
	}
	for (uint32_t i = last_zeroing[at.volume]; i && number == SIM_ZEROS; i = writes[i].earlier)
		if (is_possible(&writes[i], at))
			return true;
	for (uint32_t i = last_copy[at.volume]; i; i = writes[i].earlier) {
		if (!is_possible(&writes[i], at))
			continue;

		const struct input *source = &writes[i].inputs[at.lba - writes[i].extent.lba];
		uint32_t distance = number == SIM_ZEROS ? 0 : (at.lba - source->lba) * ONE_BLOCK_AWAY;

		if (number >= distance &&
		    may_hold((struct place){ at.volume, source->lba, source->floor }, number - distance))
			return true;
	}
	return false;
}

void sim_model_check(const struct sim_floors *floors, unsigned volume, uint32_t lba, uint32_t number,
		     const char *place)
{
	if (may_hold((struct place){ volume, lba, floors->of[volume][lba] }, number))
		return;
	sim_require(number != SIM_ZEROS, "%s: block %u of volume %u has stale zeros", place, lba, volume);
	sim_require(number < ONE_BLOCK_AWAY,
		    "%s: block %u of volume %u has a stale or misplaced copy of block %u", place, lba, volume,
		    lba - number / ONE_BLOCK_AWAY);
	sim_require(number < write_count, "%s: block %u of volume %u has data that nobody wrote", place, lba,
		    volume);
	sim_fail("%s: block %u of volume %u has the %s write %u", place, lba, volume,
		 writes[number].refused ? "refused" : "stale", number);
}

void sim_model_land(unsigned volume, uint32_t lba, uint32_t number, uint32_t previous)
{
	if (!may_hold((struct place){ volume, lba, sim_floors.of[volume][lba], true }, number)) {
		sim_model_check(&sim_floors, volume, lba, number, "landing on the disk");
		sim_fail("a fenced host's write lands on block %u of volume %u", lba, volume);
	}
	if (number != SIM_ZEROS && number < write_count && writes[number].inputs)
		sim_require(writes[number].inputs[lba - writes[number].extent.lba].number == previous,
			    "the fused write %u lands on block %u of volume %u, which does not hold what it "
			    "compared",
			    number, lba, volume);
}

bool sim_model_allows_other(const struct sim_floors *floors, unsigned volume, uint32_t lba, uint32_t number)
{
	for (uint32_t other = 1; other < write_count; other++)
		if (is_possible(&writes[other], (struct place){ volume, lba, floors->of[volume][lba] }) &&
		    number != (writes[other].zeroes ? SIM_ZEROS : other))
			return true;
	return false;
}

static uint64_t first_word(struct sim_extent extent, uint32_t index, uint32_t number)
{
	uint32_t origin = extent.lba + index - number / ONE_BLOCK_AWAY;

	return number == SIM_ZEROS ? 0
				   : (uint64_t)(number % ONE_BLOCK_AWAY) << 32 | extent.volume << 16 | origin;
}

void sim_fill_block(struct sim_extent extent, uint8_t *data, uint32_t index, uint32_t number)
{
	unaligned_word *words = (unaligned_word *)(data + (size_t)index * extent.block_size);
	uint64_t word = first_word(extent, index, number), step = number == SIM_ZEROS ? 0 : WORD_STEP;

	/* An inner loop of fixed length is one that compilers vectorise. */
	for (uint32_t left = extent.block_size / 512; left; left--, words += SECTOR_WORDS)
		for (unsigned i = 0; i < SECTOR_WORDS; i++, word += step)
			words[i] = word;
}

uint32_t sim_identify_block(struct sim_extent extent, const uint8_t *data, uint32_t index)
{
	const unaligned_word *words = (const unaligned_word *)(data + (size_t)index * extent.block_size);
	uint32_t number = words[0] ? (uint16_t)(words[0] >> 32) +
					     (extent.lba + index - (uint16_t)words[0]) * ONE_BLOCK_AWAY
				   : SIM_ZEROS;
	uint64_t word = first_word(extent, index, number), step = number == SIM_ZEROS ? 0 : WORD_STEP;
	uint64_t difference = 0;

	for (uint32_t left = extent.block_size / 512; left; left--, words += SECTOR_WORDS)
		for (unsigned i = 0; i < SECTOR_WORDS; i++, word += step)
			difference |= words[i] ^ word;
	sim_require(!difference, "block %u of volume %u is torn, or is another block's data",
		    extent.lba + index, extent.volume);
	return number;
}
