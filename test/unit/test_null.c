#include "unit.h"

#include "bdev/bdev.h"

#include <sys/mman.h>

#define PAGE 4096U

TEST(a_null_disk_lends_only_pages_that_are_present)
{
	static struct nvl_bdev disk = { .opts = { .num_blocks = 1, .block_size = PAGE } };
	struct nvl_region *region;
	unsigned char states[NVL_BUF_MAX / PAGE];

	REQUIRE(!nvl_null_driver.open(&disk, NULL));
	REQUIRE(!mincore((void *)nvl_null_driver.lend(&disk, 0, PAGE, &region), NVL_BUF_MAX, states));
	for (size_t i = 0; i < sizeof(states); i++)
		REQUIRE(states[i] & 1);
}
