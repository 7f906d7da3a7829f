#include "stamp.h"

#include "dice.h"

#define MAGIC UINT64_C(0x21667265706c766e) /* "nvlperf!" */
#define FILLER_WORDS 60

struct sector {
	uint64_t magic;
	struct stamp stamp;
	uint64_t filler[FILLER_WORDS];
};
_Static_assert(sizeof(struct sector) == 512, "the smallest block");

/* The filler follows from the stamp, so it also vouches for the stamp. */
static void fill(struct sector *sector, struct stamp stamp)
{
	struct dice dice = { scramble(stamp.offset ^ scramble(stamp.version ^ scramble(stamp.writer))) };

	sector->magic = MAGIC;
	sector->stamp = stamp;
	for (unsigned i = 0; i < FILLER_WORDS; i++)
		sector->filler[i] = dice_roll(&dice);
}

void stamp_write(uint8_t *data, size_t len, struct stamp stamp)
{
	for (size_t at = 0; at < len; at += sizeof(struct sector), stamp.offset += sizeof(struct sector))
		fill((struct sector *)(data + at), stamp);
}

void stamp_erase(uint8_t *data, size_t len)
{
	for (size_t at = 0; at < len; at += sizeof(struct sector))
		((struct sector *)(data + at))->magic = 0;
}

static int explain_damage(const struct sector *found, const struct sector *right, struct nvl_error *err)
{
	const uint8_t *is = (const uint8_t *)found, *was = (const uint8_t *)right;
	size_t first = 0, count = 0;

	for (size_t at = sizeof(*found); at--;) {
		if (is[at] != was[at]) {
			first = at;
			count++;
		}
	}
	return nvl_fail(err, EILSEQ,
			"wrong data at byte %" PRIu64 ": 0x%02x instead of 0x%02x (%zu of 512 bytes differ)",
			right->stamp.offset + first, is[first], was[first], count);
}

static NVL_COLD int explain(const struct sector *found, const struct sector *right, bool by_this_run,
			    struct nvl_error *err)
{
	uint64_t offset = right->stamp.offset;
	struct sector intact;

	fill(&intact, found->stamp);
	if (!by_this_run && found->magic != MAGIC)
		return nvl_fail(err, EILSEQ,
				"no stamp at byte %" PRIu64 ": it is damaged, or -w write --verify has not "
				"written there yet",
				offset);
	if (memcmp(found, &intact, sizeof(intact)) != 0)
		return explain_damage(found, right, err);
	if (found->stamp.offset != offset)
		return nvl_fail(err, EILSEQ,
				"misplaced data at byte %" PRIu64 ": it belongs at byte %" PRIu64, offset,
				found->stamp.offset);
	if (found->stamp.writer != right->stamp.writer)
		return nvl_fail(err, EILSEQ,
				"stale data at byte %" PRIu64 ": it is from another run or namespace",
				offset);
	return nvl_fail(err, EILSEQ,
			"stale data at byte %" PRIu64 ": it is from write %" PRIu64
			" to that place, not %" PRIu64,
			offset, found->stamp.version, right->stamp.version);
}

int stamp_check(const uint8_t *data, size_t len, struct stamp expected, struct nvl_error *err)
{
	for (size_t at = 0; at < len; at += sizeof(struct sector)) {
		const struct sector *found = (const struct sector *)(data + at);
		struct stamp stamp = expected.writer ? expected : found->stamp;
		struct sector right;

		stamp.offset = expected.offset + at;
		fill(&right, stamp);
		if (memcmp(found, &right, sizeof(right)) != 0)
			return explain(found, &right, expected.writer, err);
	}
	return 0;
}
