/*
 * digits.c
 *	  Rounds a sampled time, and its error, to the digits that are known.
 *
 * The error keeps one digit, or two if the first is 1, and is rounded up. The time is rounded to the same place:
 *
 *	  time        error      shown as
 *	  11924.688   676.8      11900 +/-700
 *	     83.217     1.34      83.2 +/-1.4
 *	      0.871     0        0.871
 */
#include "postgres.h"

#include <math.h>

#include "output/output.h"

/* No time is shown more finely than to a microsecond. */
#define MAX_DECIMALS 3

/*
 * Returns the power of ten of the first digit of a number of milliseconds, but at least -MAX_DECIMALS. For an error,
 * the callers pass half of it, so that an error whose first digit is 1 gets a second digit.
 */
static int
FindFirstPlace(double ms)
{
	return ms > 0 ? Max((int) floor(log10(ms)), -MAX_DECIMALS) : -MAX_DECIMALS;
}

/* A time that is smaller than its error keeps its first digit, so that only a time of 0 is shown as 0. */
Figure
RoundEstimate(double ms, double error_ms)
{
	int place = ms > 0 ? Min(FindFirstPlace(error_ms / 2), FindFirstPlace(ms)) : FindFirstPlace(error_ms / 2);

	return (Figure){rint(ms / pow(10, place)) * pow(10, place), Max(-place, 0)};
}

/* The factor 1 - 1e-12 keeps ceil() from adding a unit when the quotient is whole but for floating-point error. */
Figure
RoundError(double error_ms)
{
	int place = FindFirstPlace(error_ms / 2);

	return (Figure){ceil(error_ms / pow(10, place) * (1 - 1e-12)) * pow(10, place), Max(-place, 0)};
}

char *
FormatFigure(Figure figure)
{
	return psprintf("%.*f", figure.decimals, figure.ms);
}
