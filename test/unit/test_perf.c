/* The arithmetic of nvme_perf. */
#include "unit.h"

#include "../../app/nvme_perf/dice.h"
#include "../../app/nvme_perf/histogram.h"
#include "../../app/nvme_perf/stamp.h"

#include <math.h>
#include <stdlib.h>

TEST(histogram_buckets_adjoin_and_are_narrow)
{
	for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS - 1; bucket++) {
		uint64_t bottom = histogram_bucket_bottom(bucket),
			 top = histogram_bucket_bottom(bucket + 1) - 1;

		REQUIRE(histogram_bucket_of(bottom) == bucket && histogram_bucket_of(top) == bucket);
		REQUIRE(top - bottom <= bottom / 128);
	}
	CHECK(histogram_bucket_of(UINT64_MAX) == HISTOGRAM_BUCKETS - 1);
}

static int compare_values(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

TEST(merged_percentiles_are_never_low_and_hardly_high)
{
	static struct histogram halves[2], all;
	static uint64_t values[10000];

	CHECK(histogram_percentile(&all, MILLION / 2) == 0);
	for (unsigned i = 0; i < NVL_COUNT(values); i++) {
		values[i] = (uint64_t)(1 + random_below(MILLION)) << random_below(20);
		histogram_add(&halves[i % 2], values[i]);
	}
	histogram_merge(&all, &halves[0]);
	histogram_merge(&all, &halves[1]);
	qsort(values, NVL_COUNT(values), sizeof(values[0]), compare_values);
	for (unsigned rank = 50; rank <= NVL_COUNT(values); rank += 50) {
		uint64_t exact = values[rank - 1], told = histogram_percentile(&all, rank * 100);

		REQUIRE(told >= exact && told - exact <= exact / 128);
	}
	CHECK(all.min == values[0] && all.max == values[NVL_COUNT(values) - 1]);
	CHECK(histogram_percentile(&all, 999990) == all.max);
	histogram_add(&all, 3600 * SEC);
	CHECK(histogram_percentile(&all, 999990) == 3600 * SEC);
}

TEST(zipf_draws_follow_the_law)
{
	enum { RANKS = 10, DRAWS = 50000 };
	static const double thetas[] = { 0.2, 1, 1.2, 10 };
	struct dice dice = { 1 };

	for (const double *theta = thetas; theta < thetas + NVL_COUNT(thetas); theta++) {
		unsigned hits[RANKS] = { 0 };
		double weights = 0;
		struct zipf zipf;

		zipf_init(&zipf, RANKS, *theta);
		for (unsigned i = 0; i < DRAWS; i++)
			hits[zipf_draw(&zipf, &dice)]++;
		for (unsigned rank = 1; rank <= RANKS; rank++)
			weights += pow(rank, -*theta);
		for (unsigned rank = 1; rank <= RANKS; rank++)
			CHECK(fabs((double)hits[rank - 1] / DRAWS - pow(rank, -*theta) / weights) < 0.006);
	}
}

static uint8_t sectors[1024] NVL_OWN_LINE;

static bool is_refused_as(struct stamp expected, const char *text)
{
	struct nvl_error err;

	return stamp_check(sectors, sizeof(sectors), expected, &err) && strstr(err.message, text);
}

TEST(stamps_tell_wrong_stale_and_misplaced_data_apart)
{
	const struct stamp written = { 4096, 7, 2 }, anyones = { 4096 };

	stamp_write(sectors, sizeof(sectors), written);
	CHECK(!stamp_check(sectors, sizeof(sectors), written, NULL));
	CHECK(!stamp_check(sectors, sizeof(sectors), anyones, NULL));
	CHECK(is_refused_as((struct stamp){ 4096, 7, 3 }, "from write 2 to that place, not 3"));
	CHECK(is_refused_as((struct stamp){ 4096, 9, 2 }, "from another run"));
	CHECK(is_refused_as((struct stamp){ 8192, 7, 2 }, "belongs at byte 4096"));
	for (size_t at = 0; at < sizeof(sectors); at++) {
		sectors[at] ^= 1;
		REQUIRE(is_refused_as(written, "wrong data") && is_refused_as(anyones, "at byte"));
		sectors[at] ^= 1;
	}
	stamp_erase(sectors, sizeof(sectors));
	CHECK(is_refused_as(written, "wrong data"));
}
