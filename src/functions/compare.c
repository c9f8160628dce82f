/*
 * compare.c
 *	  pg_tsc_compare: how much does each way of timing slow a query down?
 *
 * Each round runs every variant once, in shuffled order. A slowdown is the
 * median ratio to the plain run of the same round, which cancels most noise.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "utils/builtins.h"

#include "clock/ticker.h"
#include "clock/system.h"
#include "functions/arguments.h"
#include "functions/rows.h"
#include "functions/trial.h"

#define MAX_RUNS 1000
#define PROGRESS_NS (5 * ONE_SECOND)

/* In the target list the function streams its rows, where in FROM it would store them. */
#define DEFAULT_QUERY "SELECT pg_catalog.count(*) FROM (SELECT pg_catalog.generate_series(1, 1000000)) AS generated"

SQL_FUNCTION(pg_tsc_compare);

typedef struct Variant
{
	const char *name;
	TimingMode mode;
	int instrument_options;
} Variant;

static const Variant variants[] = {
	{"plain", MODE_OFF, 0},
	{"timing_off", MODE_OFF, INSTRUMENT_ROWS},
	{"off", MODE_OFF, INSTRUMENT_TIMER},
	{"system", MODE_SYSTEM, INSTRUMENT_TIMER},
	{"tsc_ordered", MODE_TSC_ORDERED, INSTRUMENT_TIMER},
	{"tsc", MODE_TSC, INSTRUMENT_TIMER},
	{"sampled", MODE_SAMPLED, INSTRUMENT_TIMER},
};

#define VARIANTS ((int) lengthof(variants))

typedef struct Comparison
{
	int runs;
	double *ns[VARIANTS]; /* one time a round; NULL if the variant is not available */
} Comparison;

typedef struct Summary
{
	double median;
	double noise; /* half of the median's 95% confidence interval, as a fraction of it */
} Summary;

/* A mode that would fall back to another is not available. */
static bool
IsAvailable(const Variant *variant)
{
	if (variant->mode == MODE_SAMPLED)
		return PrepareTicker() == NULL;
	return ChooseClock(variant->mode).no_counter == NULL;
}

static void
Shuffle(int *order)
{
	for (int i = 0; i < VARIANTS; i++)
	{
		int other = RandomBelow(i + 1);

		order[i] = i;
		order[i] = order[other];
		order[other] = i;
	}
}

static void
RunRounds(Trial *trial, void *arg)
{
	const Comparison *comparison = arg;
	int total = comparison->runs * VARIANTS;
	int64 reported_at = ReadSystemClock();
	double spent_ns = 0;
	int order[VARIANTS];

	/* Warms the caches, and is plain so that any other module's instrumentation shows. */
	RunTrial(trial, MODE_OFF, 0);

	for (int step = 0; step < total; step++)
	{
		int round = step / VARIANTS;
		int which;

		if (step > 0 && ReadSystemClock() - reported_at >= PROGRESS_NS)
		{
			ereport(NOTICE,
				errmsg("pg_tsc_compare: round %d of %d, about %.0f s left", round + 1, comparison->runs,
					ceil(spent_ns / step * (total - step) / ONE_SECOND)));
			reported_at = ReadSystemClock();
		}
		if (step % VARIANTS == 0)
			Shuffle(order);
		which = order[step % VARIANTS];
		if (comparison->ns[which])
		{
			comparison->ns[which][round] =
				(double) RunTrial(trial, variants[which].mode, variants[which].instrument_options);
			spent_ns += comparison->ns[which][round];
		}
	}
}

static int
CompareDoubles(const void *a, const void *b)
{
	return (*(const double *) a > *(const double *) b) - (*(const double *) a < *(const double *) b);
}

static double
Quantile(const double *sorted, int count, double fraction)
{
	double position = fraction * (count - 1);
	int below = (int) position;

	return sorted[below] + (position - below) * (sorted[Min(below + 1, count - 1)] - sorted[below]);
}

/* Summarizes values, each divided by its divisor if there are any. The noise is a box plot's notch. */
static Summary
Summarize(const double *values, const double *divisors, int count)
{
	double *sorted = palloc(count * sizeof(double));
	double median;
	double spread;

	for (int i = 0; i < count; i++)
		sorted[i] = divisors ? values[i] / Max(divisors[i], 1) : values[i];
	qsort(sorted, count, sizeof(double), CompareDoubles);
	median = Quantile(sorted, count, 0.5);
	spread = Quantile(sorted, count, 0.75) - Quantile(sorted, count, 0.25);
	return (Summary){median, count >= 3 ? 1.57 * spread / sqrt(count) / median : NAN};
}

static void
AddResults(Rows *rows, const Comparison *comparison, double node_calls)
{
	Summary plain = Summarize(comparison->ns[0], NULL, comparison->runs);
	Summary slowdowns[VARIANTS] = {{1, plain.noise}};
	double worst = 1;

	for (int i = 1; i < VARIANTS; i++)
	{
		if (comparison->ns[i])
			slowdowns[i] = Summarize(comparison->ns[i], comparison->ns[0], comparison->runs);
		worst = Max(worst, slowdowns[i].median);
	}

	for (int i = 0; i < VARIANTS; i++)
	{
		AddText(rows, variants[i].name);

		/* Asked again, because the counter or the timer may have failed since. */
		if (comparison->ns[i] && IsAvailable(&variants[i]))
		{
			AddNumeric(rows, Summarize(comparison->ns[i], NULL, comparison->runs).median / ONE_MILLISECOND, 3);
			AddNumeric(rows, slowdowns[i].median, 2);
			AddNumeric(rows, 100 * slowdowns[i].noise, 1);
			AddNumeric(rows, (slowdowns[i].median - 1) * plain.median / node_calls, 1);
			AddBar(rows, slowdowns[i].median / worst);
		}
		else
		{
			AddNulls(rows, 4);
			AddText(rows, "not available: see pg_tsc_status()");
		}
		EndRow(rows);
	}
}

Datum
pg_tsc_compare(PG_FUNCTION_ARGS)
{
	Trial trial = {.text = PG_ARGISNULL(0) ? DEFAULT_QUERY : text_to_cstring(PG_GETARG_TEXT_PP(0))};
	Comparison comparison = {.runs = GetCountArg(fcinfo, 1, "runs", MAX_RUNS)};
	Rows rows = BeginRows(fcinfo);

	if (PG_ARGISNULL(2))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("invalid allow_writes: NULL"),
			errhint("Give true or false."));
	trial.allow_writes = PG_GETARG_BOOL(2);

	for (int i = 0; i < VARIANTS; i++)
		if (IsAvailable(&variants[i]))
			comparison.ns[i] = palloc(comparison.runs * sizeof(double));
	WithTrial(&trial, RunRounds, &comparison);
	AddResults(&rows, &comparison, trial.node_calls);
	return (Datum) 0;
}
