#include "unit.h"

#include "bdev/stripes.h"

#define STRIPE (UINT64_C(1) << NVL_STRIPE_SHIFT)
#define CLAIMS 12

static struct nvl_stripes stripes;

struct claim {
	uint64_t offset, len;
	bool write, granted, finished;
	unsigned held;
};

static bool conflict(const struct claim *a, const struct claim *b)
{
	return (a->write || b->write) && a->offset < b->offset + b->len && b->offset < a->offset + a->len;
}

/* Ranges crowd round the table's end, where they wrap. */
TEST(overlapping_ranges_exclude_each_other_and_never_deadlock)
{
	for (unsigned round = 0; round < 500; round++) {
		struct claim claims[CLAIMS];
		unsigned finished = 0;

		for (unsigned i = 0; i < CLAIMS; i++)
			claims[i] = (struct claim){ .offset = (NVL_STRIPES - 4) * STRIPE +
							      random_below(8 * STRIPE),
						    .len = 1 + random_below(4 * STRIPE),
						    .write = random_below(2) };
		for (unsigned step = 0; step < 10000 && finished < CLAIMS; step++) {
			struct claim *one = &claims[random_below(CLAIMS)];

			if (one->granted) {
				nvl_stripes_unlock(&stripes, one->offset, one->len, one->write, &one->held);
				one->granted = false;
				one->finished = true;
				finished++;
			} else if (!one->finished) {
				one->granted = nvl_stripes_lock(&stripes, one->offset, one->len, one->write,
								&one->held);
			}
			for (const struct claim *other = claims; one->granted && other < claims + CLAIMS;
			     other++)
				REQUIRE(other == one || !other->granted || !conflict(one, other));
		}
		REQUIRE(finished == CLAIMS && nvl_all_zero(&stripes, sizeof(stripes)));
	}
}
