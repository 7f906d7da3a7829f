#include "unit.h"

#include "sock/zerocopy.h"

TEST(a_report_may_span_the_counters_wrap)
{
	CHECK(nvl_zerocopy_in_range(5, 5, 5) && !nvl_zerocopy_in_range(4, 5, 7) &&
	      !nvl_zerocopy_in_range(8, 5, 7));
	CHECK(nvl_zerocopy_in_range(UINT32_MAX, UINT32_MAX - 1, 1) &&
	      nvl_zerocopy_in_range(0, UINT32_MAX - 1, 1));
	CHECK(!nvl_zerocopy_in_range(2, UINT32_MAX - 1, 1) &&
	      !nvl_zerocopy_in_range(UINT32_MAX - 2, UINT32_MAX - 1, 1));
}
