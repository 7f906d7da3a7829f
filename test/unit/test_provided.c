#include "unit.h"

#include "sock/provided.h"

/* Plays the kernel's side of the ring. */
struct rig {
	struct nvl_pool pool;
	struct nvl_provided provided;
	uint16_t head;
	uint16_t held[NVL_PROVIDED_MAX];
	unsigned held_count, shortages;
};

static bool set_up(struct rig *rig)
{
	nvl_pool_init(&rig->pool, NULL, -1);
	return !nvl_provided_create(&rig->provided, &rig->pool);
}

static void tear_down(struct rig *rig)
{
	nvl_provided_destroy(&rig->provided, &rig->pool);
	CHECK(!nvl_pool_buffers_in_use(&rig->pool));
	nvl_pool_destroy(&rig->pool);
}

static unsigned on_offer(const struct rig *rig)
{
	return (uint16_t)(rig->provided.ring->tail - rig->head);
}

static bool is_held(const struct rig *rig, uint16_t id)
{
	for (unsigned i = 0; i < rig->held_count; i++)
		if (rig->held[i] == id)
			return true;
	return false;
}

static void take_until(struct rig *rig, unsigned count)
{
	while (rig->held_count < count) {
		if (!on_offer(rig)) {
			rig->shortages++;
			nvl_provided_note_shortage(&rig->provided);
		}
		REQUIRE(on_offer(rig) && on_offer(rig) + rig->held_count <= NVL_PROVIDED_MAX);

		struct io_uring_buf entry = rig->provided.ring->bufs[rig->head++ % NVL_PROVIDED_MAX];

		REQUIRE(entry.bid < NVL_PROVIDED_MAX && !is_held(rig, entry.bid));
		CHECK(entry.addr == (uintptr_t)rig->provided.slots[entry.bid].buf->data);
		rig->held[rig->held_count++] = entry.bid;
		nvl_provided_note_taken(&rig->provided);
	}
}

static void give_back_until(struct rig *rig, unsigned count)
{
	while (rig->held_count > count) {
		unsigned at = random_below(rig->held_count);

		nvl_provided_give_back(&rig->provided, rig->held[at]);
		rig->held[at] = rig->held[--rig->held_count];
	}
}

static void load_steadily(struct rig *rig, unsigned at_once)
{
	for (unsigned uses = 0; uses < 3 * NVL_PROVIDED_REVIEW_USES; uses += at_once) {
		take_until(rig, at_once);
		give_back_until(rig, 0);
	}
}

TEST(a_provided_buffer_is_never_offered_twice_or_lost)
{
	static struct rig rig;

	REQUIRE(set_up(&rig));
	for (unsigned phase = 0; phase < 200; phase++) {
		unsigned most = NVL_PROVIDED_MAX >> random_below(8);

		for (unsigned turn = random_below(8 * NVL_PROVIDED_REVIEW_USES / most); turn; turn--) {
			take_until(&rig, random_below(most + 1));
			give_back_until(&rig, random_below(most) / 2);
		}
	}
	take_until(&rig, NVL_PROVIDED_MAX);
	CHECK(rig.held_count == NVL_PROVIDED_MAX && !on_offer(&rig));
	tear_down(&rig);
}

TEST(the_buffers_in_circulation_follow_the_load)
{
	static struct rig rig;

	REQUIRE(set_up(&rig));
	CHECK(on_offer(&rig) == NVL_PROVIDED_MIN);
	load_steadily(&rig, 100);
	CHECK(on_offer(&rig) == 200 && rig.shortages == 5);
	load_steadily(&rig, 6);
	CHECK(on_offer(&rig) == 12);
	load_steadily(&rig, 1);
	CHECK(on_offer(&rig) == NVL_PROVIDED_MIN && rig.shortages == 5);
	tear_down(&rig);
}
