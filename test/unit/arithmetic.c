/*
 * arithmetic.c
 *	  Tick conversion, the histogram, and vector comparison.
 */
#include "clock/diagnose.h"
#include "clock/clock.h"
#include "timing/vector.h"
#include "tap.h"

#define YEAR_SECONDS (365.0 * 86400)

static void
TestConversion(void)
{
	static const double frequencies[] = {1e6, 14318180, 24e6, 1e9, 2596132871, 5.8e9};

	for (size_t i = 0; i < sizeof(frequencies) / sizeof(frequencies[0]); i++)
	{
		double hz = frequencies[i];
		TickScale scale = MakeScale(ONE_SECOND, hz);
		int64_t decades = (int64_t) (hz * 40 * YEAR_SECONDS);

		CHECK(Near((double) TicksToNs((int64_t) hz, scale), ONE_SECOND, 2));
		CHECK(Near((double) TicksToNs(decades, scale) / (40 * YEAR_SECONDS), ONE_SECOND, 2));
		CHECK(TicksToNs(-decades, scale) == -TicksToNs(decades, scale));
	}
	CHECK(TicksToNs(INT64_MAX, SCALE_NS) == INT64_MAX);
	CHECK(TicksToNs(INT64_MAX, MakeScale(ONE_SECOND, 24e6)) == INT64_MAX);
	CHECK(TicksToNs(INT64_MIN, MakeScale(ONE_SECOND, 24e6)) == -INT64_MAX);
	CHECK(TicksToNs(5, MakeScale(1, 3)) == 2);
}

static void
TestHistogram(void)
{
	static Histogram h = {.scale = SCALE_NS / 2};

	/* Nanoseconds 0 to 9999 once each, then one step back and one very far. */
	for (int64_t ns = 0; ns < 10000; ns++)
		AddStep(&h, 2 * ns);
	AddStep(&h, -1);
	AddStep(&h, INT64_MAX);
	FinishHistogram(&h);

	CHECK(h.count == 10002 && h.backward_steps == 1);
	CHECK(h.smallest_step_ns == 1 && h.max_ns == INT64_C(1) << 62);
	CHECK(CountBelow(&h, 0) == 0 && CountBelow(&h, 1) == 1 && CountBelow(&h, 1000) == 1000);
	CHECK(CountBelow(&h, 256) == 256 && CountBelow(&h, 8192) == 8192 && CountBelow(&h, 16384) == 10000);
	CHECK(PercentileNs(&h, 1) == 100);
	CHECK(Near((double) PercentileNs(&h, 50), 5000, 50) && Near((double) PercentileNs(&h, 99), 9900, 99));
}

/* Does a change to any one word show, and to no word beyond the size? */
#define DEFINE_SEES_EVERY_WORD(width, target) \
	static target bool SeesEveryWord##width(size_t words) \
	{ \
		bool right = true; \
\
		for (size_t changed = 0; changed <= words; changed++) \
		{ \
			uint64_t live[21], copy[21] = {0}; \
\
			memset(live, 7, sizeof(live)); \
			Copy##width(copy, live, words * 8); \
			right &= copy[words] == 0 && !Differs##width(copy, live, words * 8); \
			live[changed] ^= UINT64_C(1) << (changed * 3); \
			right &= Differs##width(copy, live, words * 8) == (changed < words); \
		} \
		return right; \
	}

DEFINE_SEES_EVERY_WORD(Narrow, )
DEFINE_SEES_EVERY_WORD(Wide, WIDE_TARGET)

int
main(void)
{
	TestConversion();
	TestHistogram();
	for (size_t words = 1; words <= 20; words++)
		CHECK(SeesEveryWordNarrow(words) && (!HasWideVectors() || SeesEveryWordWide(words)));
	return DoneTesting();
}
