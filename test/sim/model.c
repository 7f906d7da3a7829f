#include "model.h"

#include "scheduler.h"
#include "trace.h"

#define WRITES_MAX 8192
#define SECTOR_WORDS 64U
#define WORD_STEP UINT64_C(0x0101010101010101)

typedef uint64_t unaligned_word __attribute__((aligned(1), may_alias));

struct write {
	struct sim_extent extent;
	uint32_t began, ended, wire;
	uint32_t earlier_zeroing; /* on its volume */
	bool zeroes, refused, seen;
};

struct sim_floors sim_floors;
static struct write writes[WRITES_MAX];
static uint32_t write_count, last_zeroing[SIM_VOLUMES], latest[SIM_VOLUMES][SIM_BLOCKS];

void sim_model_reset(void)
{
	write_count = 1;
	memset(&sim_floors, 0, sizeof(sim_floors));
	memset(last_zeroing, 0, sizeof(last_zeroing));
	memset(latest, 0, sizeof(latest));
}

uint32_t sim_model_begin(struct sim_extent extent, bool zeroes, uint32_t wire)
{
	sim_require(write_count < WRITES_MAX, "the model has room for only %d writes", WRITES_MAX);
	writes[write_count] = (struct write){
		extent, sim_moment(), SIM_ONGOING, wire, last_zeroing[extent.volume], zeroes
	};
	if (zeroes)
		last_zeroing[extent.volume] = write_count;
	return write_count++;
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
		latest[extent.volume][lba] = write->zeroes ? SIM_ZEROS : number;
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

static bool is_possible(const struct write *write, const struct sim_floors *floors, unsigned volume,
			uint32_t lba)
{
	return write->extent.volume == volume && lba - write->extent.lba < write->extent.count &&
	       !write->refused && write->ended > floors->of[volume][lba];
}

void sim_model_check(const struct sim_floors *floors, unsigned volume, uint32_t lba, uint32_t number,
		     const char *place)
{
	if (number == SIM_ZEROS) {
		for (number = last_zeroing[volume]; number; number = writes[number].earlier_zeroing)
			if (is_possible(&writes[number], floors, volume, lba))
				return;
		sim_fail("%s: block %u of volume %u has stale zeros", place, lba, volume);
	}
	sim_require(number < write_count, "%s: block %u of volume %u has data that nobody wrote", place, lba,
		    volume);
	sim_require(is_possible(&writes[number], floors, volume, lba),
		    "%s: block %u of volume %u has the %s write %u", place, lba, volume,
		    writes[number].refused ? "refused" : "stale", number);
	writes[number].seen = true;
}

bool sim_model_allows_other(const struct sim_floors *floors, unsigned volume, uint32_t lba, uint32_t number)
{
	for (uint32_t other = 1; other < write_count; other++)
		if (is_possible(&writes[other], floors, volume, lba) &&
		    number != (writes[other].zeroes ? SIM_ZEROS : other))
			return true;
	return false;
}

static uint64_t first_word(struct sim_extent extent, uint32_t index, uint32_t number)
{
	return number == SIM_ZEROS ? 0 : (uint64_t)number << 32 | extent.volume << 16 | (extent.lba + index);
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
	uint32_t number = (uint32_t)(words[0] >> 32);
	uint64_t word = first_word(extent, index, number), step = number == SIM_ZEROS ? 0 : WORD_STEP;
	uint64_t difference = 0;

	for (uint32_t left = extent.block_size / 512; left; left--, words += SECTOR_WORDS)
		for (unsigned i = 0; i < SECTOR_WORDS; i++, word += step)
			difference |= words[i] ^ word;
	sim_require(!difference, "block %u of volume %u is torn, or is another block's data",
		    extent.lba + index, extent.volume);
	return number;
}
