#include "contents.h"

#include "crash.h"

#include <stdio.h>

#define WRITES_MAX 2048
#define STAMP UINT64_C(0x5a00000000000000)
/* Added to a write's number in a block's list: it was there before all others, and is durable. Write 0 is
 * zeros. */
#define SETTLED 0x8000U

struct write {
	uint32_t begun, ended;
	bool is_zeros, allows_old_bytes, has_succeeded, is_durable, may_be_lost;
};

static struct {
	uint16_t count;
	struct write at[WRITES_MAX];
} writes;

static const struct write *write_of(uint16_t candidate)
{
	return &writes.at[candidate & SETTLED ? 0 : candidate];
}

void sim_writes_reset(void)
{
	writes.count = 1;
	writes.at[0] = (struct write){ .is_zeros = true, .has_succeeded = true, .is_durable = true };
	sim_crash_keep(&writes, sizeof(writes));
}

uint16_t sim_write_begin(bool is_zeros)
{
	if (writes.count == WRITES_MAX)
		return 0;
	writes.at[writes.count] = (struct write){ sim_moment(), SIM_ONGOING, is_zeros };
	return writes.count++;
}

void sim_write_end(uint16_t write, bool has_succeeded, bool is_durable)
{
	struct write *ended = &writes.at[write];

	ended->ended = sim_moment();
	ended->has_succeeded = has_succeeded && !ended->may_be_lost;
	ended->is_durable = ended->has_succeeded && is_durable;
}

void sim_write_allow_old_bytes(uint16_t write)
{
	writes.at[write].allows_old_bytes = true;
}

uint64_t sim_write_value(uint16_t write, uint32_t block)
{
	uint64_t number = write & ~SETTLED;

	return writes.at[number].is_zeros ? 0 : STAMP | number << 32 | block;
}

void sim_writes_interrupt(void)
{
	for (uint16_t write = 1; write < writes.count; write++)
		if (writes.at[write].ended == SIM_ONGOING)
			sim_write_end(write, false, false);
}

void sim_writes_lose_unflushed(void)
{
	for (struct write *write = writes.at; write < writes.at + writes.count; write++) {
		write->has_succeeded = write->is_durable;
		write->may_be_lost = true;
	}
}

void sim_contents_settle(struct sim_contents *contents, uint32_t block, uint64_t value)
{
	contents->block[block].count = 1;
	contents->block[block].write[0] = SETTLED | (uint16_t)(value >> 32);
}

void sim_contents_clear(struct sim_contents *contents, struct sim_blocks blocks)
{
	for (uint32_t i = 0; i < blocks.count; i++)
		sim_contents_settle(contents, blocks.first + i, 0);
}

uint64_t sim_contents_value(const struct sim_contents *contents, uint32_t block)
{
	nvl_assert(contents->block[block].count == 1);
	return sim_write_value(contents->block[block].write[0], block);
}

/* When the first write ended that rules this one out, or SIM_ONGOING. */
static uint32_t overwritten_at(const struct sim_candidates *list, uint16_t candidate, bool only_durably)
{
	uint32_t moment = SIM_ONGOING;

	for (unsigned i = 0; i < list->count; i++) {
		const struct write *other = write_of(list->write[i]);

		if (other->begun > write_of(candidate)->ended &&
		    (only_durably ? other->is_durable : other->has_succeeded))
			moment = NVL_MIN(moment, other->ended);
	}
	return moment;
}

bool sim_contents_make_room(struct sim_contents *contents, struct sim_blocks blocks, uint32_t oldest_read)
{
	for (uint32_t i = 0; i < blocks.count; i++) {
		struct sim_candidates *list = &contents->block[blocks.first + i];

		if (list->count < NVL_COUNT(list->write))
			continue;

		struct sim_candidates all = *list;

		list->count = 0;
		for (unsigned k = 0; k < all.count; k++)
			if (overwritten_at(&all, all.write[k], true) >= NVL_MIN(oldest_read, contents->as_of))
				list->write[list->count++] = all.write[k];
		if (list->count == all.count)
			return false;
	}
	return true;
}

void sim_contents_add(struct sim_contents *contents, struct sim_blocks blocks, uint16_t write)
{
	for (uint32_t i = 0; i < blocks.count; i++) {
		struct sim_candidates *list = &contents->block[blocks.first + i];

		list->write[list->count++] = write;
	}
}

void sim_contents_flushed(const struct sim_contents *contents, uint32_t begun)
{
	for (const struct sim_candidates *list = contents->block; list < contents->block + SIM_CONTENT_BLOCKS;
	     list++) {
		for (unsigned i = 0; i < list->count; i++) {
			struct write *write = (struct write *)write_of(list->write[i]);

			write->is_durable |= write->has_succeeded && write->ended < begun;
		}
	}
}

static const char *complain(const struct sim_candidates *list, uint32_t block, uint64_t value,
			    const char *fault)
{
	static char text[600];
	int len = snprintf(text, sizeof(text), "block %u holds %#" PRIx64 ", %s; its writes:", block, value,
			   fault);

	for (unsigned i = 0; i < list->count; i++) {
		const struct write *write = write_of(list->write[i]);
		const char *state = write->ended == SIM_ONGOING ? "running" : "failed or lost";

		if (write->has_succeeded)
			state = write->is_durable ? "durable" : "completed";
		len += snprintf(text + len, sizeof(text) - (size_t)len, " %#x (%s%s)",
				list->write[i] & ~SETTLED,
				sim_write_value(list->write[i], block) ? "" : "zeros, ", state);
	}
	return text;
}

const char *sim_contents_judge(const struct sim_contents *contents, uint32_t block, uint64_t value,
			       uint32_t since, bool after_power_cut)
{
	const struct sim_candidates *list = &contents->block[block];
	const char *fault = "which is stale or not its own";

	for (unsigned i = 0; i < list->count; i++) {
		if (sim_write_value(list->write[i], block) != value &&
		    !(write_of(list->write[i])->allows_old_bytes && sim_is_old_bytes(value)))
			continue;
		if (overwritten_at(list, list->write[i], after_power_cut) >= NVL_MIN(since, contents->as_of))
			return NULL;
		fault = "so a write is lost";
	}
	if (value && (value >> 56 != STAMP >> 56 || (uint32_t)value != block))
		fault = "which are foreign bytes";
	return complain(list, block, value, fault);
}

void sim_contents_narrow(const struct sim_contents *contents, uint32_t block, uint64_t value,
			 struct sim_instant *instant)
{
	const struct sim_candidates *list = &contents->block[block];
	struct sim_instant widest = { SIM_ONGOING, 0 };

	/* Zeros may come from any of several writes. */
	for (unsigned i = 0; i < list->count; i++) {
		if (sim_write_value(list->write[i], block) != value)
			continue;

		uint32_t overwritten = overwritten_at(list, list->write[i], false);

		widest.after = NVL_MIN(widest.after, write_of(list->write[i])->begun);
		widest.before = NVL_MAX(widest.before, overwritten);
	}
	instant->after = NVL_MAX(instant->after, widest.after);
	instant->before = NVL_MIN(instant->before, widest.before);
}
