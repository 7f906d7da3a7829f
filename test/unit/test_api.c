#include "unit.h"

#include <nvlane/target.h>

static bool target_lives_and_ends(void)
{
	struct nvl_target_opts opts = { .size = sizeof(opts), .no_huge = true };
	struct nvl_target *target;

	return !nvl_target_create(&opts, &target, NULL) && !nvl_target_start(target, NULL) &&
	       !nvl_target_destroy(target, NULL);
}

TEST(a_second_target_follows_the_first_though_dpdk_starts_only_once)
{
	CHECK(target_lives_and_ends());
	CHECK(target_lives_and_ends());
}
