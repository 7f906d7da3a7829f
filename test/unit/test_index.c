#include "unit.h"

#include "util/index.h"

#define ITEMS 3000U
#define HASHES 700U

struct item {
	unsigned number;
	struct nvl_index_link link;
};

static uint32_t hash_of(unsigned number)
{
	return number % HASHES * 2654435761U;
}

/* Whether each hash gives exactly the items whose number is a multiple of `step`, in rising order. */
static bool holds_every(const struct nvl_index *index, unsigned step)
{
	unsigned seen = 0;

	for (unsigned first = 0; first < HASHES; first++) {
		unsigned at_least = 0;

		nvl_index_for_each(item, index, hash_of(first), struct item, link) {
			if (item->number % HASHES != first || item->number % step || item->number < at_least)
				return false;
			at_least = item->number + 1;
			seen++;
		}
	}
	return seen == ITEMS / step;
}

TEST(an_index_keeps_its_items_in_order_as_it_grows_and_frees_itself)
{
	static struct item items[ITEMS];
	struct nvl_index index = { 0 };

	CHECK(!nvl_index_find(&index, 0, struct item, link));
	for (unsigned n = 0; n < ITEMS; n++) {
		items[n].number = n;
		nvl_index_add(&index, &items[n].link, hash_of(n));
	}
	CHECK(holds_every(&index, 1) && index.mask >= ITEMS / 4);
	for (unsigned n = 0; n < ITEMS; n++)
		if (n % 3)
			nvl_index_remove(&index, &items[n].link);
	CHECK(holds_every(&index, 3));
	for (unsigned n = 0; n < ITEMS; n += 3)
		nvl_index_remove(&index, &items[n].link);
	CHECK(!index.chains && !nvl_index_find(&index, 0, struct item, link));
}
