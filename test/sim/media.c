#include "media.h"

#include "random.h"
#include "scheduler.h"
#include "trace.h"

#define IS_REFERENCE (UINT64_C(1) << 63)

enum loss {
	LOSES_ALL,
	LOSES_NONE,
	LOSES_SOME_WRITES,
	LOSES_SOME_BLOCKS,
	KEEPS_ONE_WRITE,
	LOSES_ONE_WRITE,
	LOSSES
};

static uint8_t referenced[64 * MIB];
static size_t referenced_len;

void sim_values_reset(void)
{
	referenced_len = 0;
}

uint64_t sim_value_of(const uint8_t *block, uint32_t size)
{
	uint64_t word;

	memcpy(&word, block, sizeof(word));
	if (!(word & IS_REFERENCE) && !memcmp(block, block + sizeof(word), size - sizeof(word)))
		return word;
	sim_require(referenced_len + size <= sizeof(referenced), "metadata is written without end");
	memcpy(referenced + referenced_len, block, size);
	referenced_len += size;
	return IS_REFERENCE | (referenced_len - size);
}

void sim_value_fill(uint64_t value, uint8_t *block, uint32_t size)
{
	const uint64_t words[8] = { value, value, value, value, value, value, value, value };

	if (value & IS_REFERENCE)
		memcpy(block, referenced + (value & ~IS_REFERENCE), size);
	else if (!value)
		memset(block, 0, size);
	else
		for (uint32_t at = 0; at < size; at += sizeof(words))
			memcpy(block + at, words, sizeof(words));
}

void sim_media_grow(struct sim_media *media, uint32_t blocks, uint64_t value)
{
	sim_require(blocks <= SIM_MEDIA_BLOCKS, "the simulated disk cannot have %u blocks", blocks);
	for (; media->blocks < blocks; media->blocks++)
		media->cached[media->blocks] = media->durable[media->blocks] = value;
}

void sim_media_copy(struct sim_media *to, const struct sim_media *from)
{
	memcpy(to, from, offsetof(struct sim_media, cached));
	memcpy(to->cached, from->cached, from->blocks * sizeof(from->cached[0]));
	memcpy(to->durable, from->durable, from->blocks * sizeof(from->durable[0]));
	memcpy(to->unflushed, from->unflushed, from->unflushed_count * sizeof(from->unflushed[0]));
}

void sim_media_read(const struct sim_media *media, uint64_t offset, void *to, size_t len)
{
	sim_require(offset + len <= (uint64_t)media->blocks * media->block_size,
		    "bytes beyond the disk's end are read");
	for (size_t done = 0, part; done < len; done += part) {
		uint64_t value = media->cached[(offset + done) / media->block_size];
		size_t skipped = (offset + done) % media->block_size;
		uint8_t *bytes = (uint8_t *)to + done;

		part = NVL_MIN(len - done, media->block_size - skipped);
		if (value & IS_REFERENCE)
			memcpy(bytes, referenced + (value & ~IS_REFERENCE) + skipped, part);
		else
			for (size_t i = 0; i < part; i++)
				bytes[i] = (uint8_t)(value >> (skipped + i) % 8 * 8);
	}
}

void sim_media_flip(struct sim_media *media, uint64_t offset, uint8_t bits)
{
	uint8_t bytes[SIM_MEDIA_BLOCK_SIZE_MAX];
	uint64_t block = offset / media->block_size;

	sim_value_fill(media->cached[block], bytes, media->block_size);
	bytes[offset % media->block_size] ^= bits;
	media->cached[block] = media->durable[block] = sim_value_of(bytes, media->block_size);
}

void sim_media_write(struct sim_media *media, uint32_t block, uint64_t value, uint32_t write)
{
	/* A full cache writes everything back. */
	if (media->unflushed_count == SIM_UNFLUSHED_MAX) {
		memcpy(media->durable, media->cached, media->blocks * sizeof(media->cached[0]));
		media->unflushed_count = 0;
	}
	media->cached[block] = value;
	media->unflushed[media->unflushed_count++] =
		(struct sim_unflushed){ value, block, write, SIM_ONGOING };
}

void sim_media_end_write(struct sim_media *media, uint32_t write)
{
	uint32_t now = sim_moment();

	for (uint32_t i = 0; i < media->unflushed_count; i++)
		if (media->unflushed[i].write == write)
			media->unflushed[i].ended_at = now;
}

void sim_media_persist(struct sim_media *media, uint32_t write, uint32_t ended_before)
{
	/* For each block, 1 + the place of its newest value that becomes durable. Older ones can never
	 * return. */
	static uint16_t newest[SIM_MEDIA_BLOCKS];
	uint32_t kept = 0;

	for (uint32_t i = 0; i < media->unflushed_count; i++)
		if (media->unflushed[i].write == write || media->unflushed[i].ended_at < ended_before)
			newest[media->unflushed[i].block] = (uint16_t)(i + 1);
	for (uint32_t i = 0; i < media->unflushed_count; i++) {
		struct sim_unflushed one = media->unflushed[i];

		if (!newest[one.block]) {
			media->unflushed[kept++] = one;
		} else if (newest[one.block] == i + 1) {
			media->durable[one.block] = one.value;
			newest[one.block] = 0;
		}
	}
	media->unflushed_count = kept;
}

static uint64_t garble(const struct sim_media *media, const struct sim_unflushed *one)
{
	uint8_t bytes[SIM_MEDIA_BLOCK_SIZE_MAX];
	uint64_t whole = sim_skewed(media->block_size - 1);

	sim_note(SIM_BLOCK_GARBLED, one->block, whole);
	sim_value_fill(one->value, bytes, media->block_size);
	memset(bytes + whole, (int)SIM_PICK(0, 0xff), media->block_size - whole);
	return sim_value_of(bytes, media->block_size);
}

static bool survives(const struct sim_unflushed *one, enum loss loss, uint32_t chosen_write)
{
	switch (loss) {
	case LOSES_SOME_WRITES:
		return sim_scramble(sim_scramble(chosen_write + sim_now) + one->write) % 2;
	case LOSES_SOME_BLOCKS:
		return sim_one_in(2);
	case KEEPS_ONE_WRITE:
		return one->write == chosen_write;
	case LOSES_ONE_WRITE:
		return one->write != chosen_write;
	default:
		return loss == LOSES_NONE;
	}
}

void sim_media_lose_cache(struct sim_media *media)
{
	if (!media->unflushed_count)
		return;

	enum loss loss = (enum loss)sim_below(LOSSES);
	uint32_t chosen = media->unflushed[media->unflushed_count - sim_skewed(media->unflushed_count)].write;
	uint32_t lost_write = 0;
	bool is_torn = false, is_reordered = false;

	for (uint32_t i = 0; i < media->unflushed_count; i++) {
		const struct sim_unflushed *one = &media->unflushed[i];
		bool may_garble = one->block >= media->garbles_from && one->value & IS_REFERENCE;

		if (!survives(one, loss, chosen)) {
			lost_write = one->write;
			continue;
		}
		is_torn |= lost_write == one->write;
		is_reordered |= lost_write && lost_write != one->write;
		media->durable[one->block] = may_garble && sim_one_in(8) ? garble(media, one) : one->value;
	}
	if (lost_write)
		sim_note(SIM_WRITE_LOST, loss, chosen);
	if (is_torn)
		sim_note(SIM_WRITE_TORN, 0, 0);
	if (is_reordered)
		sim_note(SIM_WRITES_REORDERED, 0, 0);
	for (uint32_t i = 0; i < media->unflushed_count; i++)
		media->cached[media->unflushed[i].block] = media->durable[media->unflushed[i].block];
	media->unflushed_count = 0;
}
