/*
 * compare.c
 *	  pg_tsc_compare: how much does each way of timing slow a query down?
 *
 * A variant is one way to run the query: without instrumentation ("plain"), with row counts only, or timed in one of
 * the modes. Each round runs every variant once, in shuffled order. A variant's slowdown is the median of its ratios
 * to the plain run of the same round, which cancels most noise.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "utils/builtins.h"

#include "clock/clock.h"
#include "functions/functions.h"
#include "sampler/sampler.h"

/* The time between notices of progress. */
#define PROGRESS_NS (5 * ONE_SECOND)

/* generate_series is in the target list, where it streams its rows. In FROM it would store them all first. */
#define DEFAULT_QUERY "SELECT pg_catalog.count(*) FROM (SELECT pg_catalog.generate_series(1, 1000000)) AS generated"

SQL_FUNCTION(pg_tsc_compare);

typedef struct Variant
{
	const char *name;
	TimingMode mode;
	int instrument_options;
} Variant;

/* The indexes of the variants that the code refers to. STOCK is timed by PostgreSQL itself. */
enum
{
	PLAIN = 0,
	UNTIMED = 1,
	STOCK = 2,
	AUTO = 7,
};

static const Variant variants[] = {
	[PLAIN] = {"plain", MODE_OFF, 0},
	[UNTIMED] = {"timing_off", MODE_OFF, INSTRUMENT_ROWS},
	[STOCK] = {"off", MODE_OFF, INSTRUMENT_TIMER},
	{"system", MODE_SYSTEM, INSTRUMENT_TIMER},
	{"tsc_ordered", MODE_TSC_ORDERED, INSTRUMENT_TIMER},
	{"tsc", MODE_TSC, INSTRUMENT_TIMER},
	{"sampled", MODE_SAMPLED, INSTRUMENT_TIMER},
	[AUTO] = {"auto", MODE_AUTO, INSTRUMENT_TIMER},
};

#define VARIANTS ((int) lengthof(variants))

typedef struct Comparison
{
	int runs;
	RunTime *times[VARIANTS]; /* one for each round; NULL if the variant is not available */
	Slowdown slowdowns[VARIANTS];
	bool starved;		/* in some variant, too many runs had to wait for a CPU */
	bool contradictory; /* in some variant, the figures cannot all be true */
} Comparison;

/* Can the variant run as named? A mode that would fall back to another mode is not available. */
static bool
IsAvailable(const Variant *variant)
{
	if (variant->mode == MODE_SAMPLED)
		return WhyNoSampler() == NULL;
	return variant->mode == MODE_AUTO || ChooseClock(variant->mode).no_counter == NULL;
}

/* Fills "order" with a random permutation of the variants. */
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

/* Runs all rounds, and stores the times in the Comparison "arg". WithTrial calls this once the query is planned. */
static void
RunRounds(Trial *trial, void *arg)
{
	const Comparison *comparison = arg;
	int total = comparison->runs * VARIANTS;
	int64 reported_at = ReadSystemClock();
	double spent_ns = 0;
	int order[VARIANTS];

	/* Warm the caches. This run asks for no instrumentation, so RunTrial fails at once if another module adds some. */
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
		if (comparison->times[which])
		{
			comparison->times[which][round] = RunTrial(trial, variants[which].mode, variants[which].instrument_options);
			spent_ns += comparison->times[which][round].ns;
		}
	}
}

/* Computes each variant's slowdown, and whether the figures can be trusted. */
static void
JudgeVariants(Comparison *comparison)
{
	for (int i = 0; i < VARIANTS; i++)
	{
		/* Check availability again, because the cycle counter or the sampler may have failed during the runs. */
		if (comparison->times[i] == NULL || !IsAvailable(&variants[i]))
		{
			comparison->times[i] = NULL;
			continue;
		}
		comparison->slowdowns[i] = JudgeRounds(comparison->times[i], comparison->times[PLAIN], comparison->runs);
		comparison->starved |= comparison->slowdowns[i].starved;
		comparison->contradictory |= comparison->slowdowns[i].contradictory;
	}
}

/* Adds a row for each variant. Where no slowdown can be given, the reason takes the place of the bar. */
static void
AddResults(Rows *rows, const Comparison *comparison, double node_calls)
{
	double worst = 1;

	for (int i = 0; i < VARIANTS; i++)
		worst = Max(worst, comparison->slowdowns[i].ratio);

	for (int i = 0; i < VARIANTS; i++)
	{
		const Slowdown *slowdown = &comparison->slowdowns[i];

		AddText(rows, variants[i].name);
		AddNumeric(rows, comparison->times[i] ? slowdown->median_ns / ONE_MILLISECOND : NAN, 3);
		if (comparison->times[i] && !comparison->starved && !comparison->contradictory)
		{
			AddNumeric(rows, slowdown->ratio, 2);
			AddNumeric(rows, 100 * slowdown->noise, 1);
			AddNumeric(rows, slowdown->added_ns / node_calls, 1);
			AddBar(rows, slowdown->ratio / worst);
		}
		else
		{
			AddNulls(rows, 3);
			if (comparison->times[i] == NULL)
				AddText(rows, "not available: see pg_tsc_status()");
			else
				AddText(rows, comparison->starved ? "too busy to tell" : "too unsteady to tell");
		}
		EndRow(rows);
	}
}

/* Returns a cost such as "12% (3.1 ms)". */
static char *
DescribeCost(const Slowdown *slowdown)
{
	bool in_ms = slowdown->added_ns >= ONE_MILLISECOND;

	return psprintf("%.0f%% (%.1f %s)", 100 * Max(slowdown->ratio - 1, 0),
		slowdown->added_ns / (double) (in_ms ? ONE_MILLISECOND : ONE_MICROSECOND), in_ms ? "ms" : "us");
}

/* Sends a notice that answers the question that most callers have: can I turn timing on? */
static void
ReportConclusion(const Comparison *comparison)
{
	const Slowdown *slowdowns = comparison->slowdowns;

	if (comparison->starved)
		ereport(NOTICE, errmsg("the machine is too busy to tell what timing would cost this query"),
			errdetail("Too many runs had to wait for a CPU."),
			errhint("Try again when it is quieter. A parallel plan needs a free core for each of its processes."));
	else if (comparison->contradictory)
		ereport(NOTICE, errmsg("the runs are too unsteady to tell what timing would cost this query"),
			errdetail(
				"Their times contradict each other. The machine may be too busy, or the query's own time may vary."),
			errhint("Try more runs, a longer query, or a quieter moment."));
	else
		ereport(NOTICE,
			errmsg("auto_explain.log_timing would add %s to this query with pg_tsc_instr, %s without",
				DescribeCost(&slowdowns[AUTO]), DescribeCost(&slowdowns[STOCK])),
			errdetail("Both include auto_explain.log_analyze, which alone adds %s without pg_tsc_instr.",
				DescribeCost(&slowdowns[UNTIMED])));
}

Datum
pg_tsc_compare(PG_FUNCTION_ARGS)
{
	Trial trial = {.text = PG_ARGISNULL(0) ? DEFAULT_QUERY : text_to_cstring(PG_GETARG_TEXT_PP(0))};
	Comparison comparison = {.runs = GetCountArg(fcinfo, 1, "runs", MAX_ROUNDS)};
	Rows rows = BeginRows(fcinfo);

	if (PG_ARGISNULL(2))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("invalid allow_writes: NULL"),
			errhint("Give true or false."));
	trial.allow_writes = PG_GETARG_BOOL(2);

	for (int i = 0; i < VARIANTS; i++)
		if (IsAvailable(&variants[i]))
			comparison.times[i] = palloc(comparison.runs * sizeof(RunTime));
	WithTrial(&trial, RunRounds, &comparison);
	JudgeVariants(&comparison);
	AddResults(&rows, &comparison, trial.node_calls);
	ReportConclusion(&comparison);
	return (Datum) 0;
}
