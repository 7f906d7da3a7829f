/* Zipf's law by rejection-inversion, which needs no table and no sum over a whole disk. */
#include "dice.h"

#include <math.h>

#define NEARLY_0 1e-9

/* The integral of x^-theta from 1. */
static double area_up_to(const struct zipf *zipf, double x)
{
	double power = 1 - zipf->theta;

	return fabs(power) < NEARLY_0 ? log(x) : expm1(power * log(x)) / power;
}

static double end_of_area(const struct zipf *zipf, double area)
{
	double power = 1 - zipf->theta;

	return exp(fabs(power) < NEARLY_0 ? area : log1p(fmax(power * area, -1)) / power);
}

void zipf_init(struct zipf *zipf, uint64_t count, double theta)
{
	*zipf = (struct zipf){ .count = count, .theta = theta };
	zipf->lowest_area = area_up_to(zipf, 1.5) - 1;
	zipf->highest_area = area_up_to(zipf, (double)count + 0.5);
}

/* The curve's area around a rank is a little more than the rank's weight. A draw in the excess is repeated.
 */
uint64_t zipf_draw(const struct zipf *zipf, struct dice *dice)
{
	for (;;) {
		double share = (double)(dice_roll(dice) >> 11) * 0x1p-53;
		double area = zipf->lowest_area + share * (zipf->highest_area - zipf->lowest_area);
		double rank = fmin(fmax(round(end_of_area(zipf, area)), 1), (double)zipf->count);

		if (area >= area_up_to(zipf, rank + 0.5) - pow(rank, -zipf->theta))
			return NVL_MIN((uint64_t)rank, zipf->count) - 1;
	}
}
