/*
 * history_arguments.c
 *	  What the SQL functions that read the history share: their checks, their arguments and their common columns.
 *
 * Each reads a Window, a private copy of the history between two times, to which the user's rights have been applied.
 * Time is counted in buckets of 10 seconds, and some functions cut the window into periods, whose length is their
 * argument "step". functions.h documents the functions.
 */
#include "postgres.h"

#include <math.h>

#include "utils/timestamp.h"

#include "functions/functions.h"
#include "profile/profile.h"

#define MAX_PERIODS 100000
#define LONGEST_STEP_DAYS 366

void
RequireHistory(void)
{
	MarkStatementAsReader();
	if (GetHistoryState() == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("this server keeps no history"),
			SharedElementCount() == 0 ? errhint("Add pg_tsc_instr to shared_preload_libraries, and restart the server.")
									  : errhint("Set " HISTORY_MEMORY_SETTING " above 0, and restart the server."));
}

void
AskWorkerOrWarn(void)
{
	(void) BeginStoreRead();
	AskWorker();
	if (LOAD(GetHistoryState()->latch) == NULL)
		ereport(WARNING, errmsg(WORKER_IS_ABSENT ", so nothing is added to the history"),
			errhint("It restarts by itself. If it does not, see the server's log."));
}

void
BeginReadingHistory(void)
{
	RequireHistory();
	AskWorkerOrWarn();
}

void
GetWindowArguments(FunctionCallInfo fcinfo, int first, TimestampTz *since, TimestampTz *until)
{
	*since = PG_ARGISNULL(first) ? DT_NOBEGIN : PG_GETARG_TIMESTAMPTZ(first);
	*until = PG_ARGISNULL(first + 1) ? DT_NOEND : PG_GETARG_TIMESTAMPTZ(first + 1);
	if (*since > *until)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("\"since\" is later than \"until\""),
			errhint("Give the earlier time first, or NULL for an open end."));
}

const Window *
ReadWindowOfArguments(FunctionCallInfo fcinfo, int first, uint32 options)
{
	TimestampTz since;
	TimestampTz until;

	GetWindowArguments(fcinfo, first, &since, &until);
	BeginReadingHistory();
	return ReadWindow(since, until, options);
}

/* Returns the argument "step" in buckets, or 0 if it is NULL. */
static int64
GetStepArgument(FunctionCallInfo fcinfo)
{
	const Interval *step = PG_ARGISNULL(2) ? NULL : PG_GETARG_INTERVAL_P(2);
	double days = step ? (double) step->month * DAYS_PER_MONTH + step->day : 0;
	double us = step ? days * USECS_PER_DAY + (double) step->time : 0;

	if (step && (us < BUCKET_US || us > LONGEST_STEP_DAYS * (double) USECS_PER_DAY || fmod(us, BUCKET_US) != 0))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("the history has no such step"),
			errhint("Give a multiple of 10 seconds up to a year, or leave the step out."));
	return (int64) us / BUCKET_US;
}

/* Raises an error if periods of this many buckets would give too many rows. */
static void
CheckRowCount(TimestampTz since, TimestampTz until, int64 buckets)
{
	double rows = ((double) until - (double) since) / (double) (buckets * BUCKET_US);

	if (rows > MAX_PERIODS)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("this step would give %.0f rows", rows),
			errdetail("The limit is %d.", MAX_PERIODS),
			errhint("Give a longer step or a shorter window, or leave the step out."));
}

/* If "since" is given, the number of periods is checked before the window is read too, to save making the copy. */
Periods
ReadPeriodsOfArguments(FunctionCallInfo fcinfo, uint32 options)
{
	Periods periods = {.buckets = GetStepArgument(fcinfo)};
	const Window *window;

	GetWindowArguments(fcinfo, 0, &periods.since, &periods.until);
	if (periods.buckets > 0 && !TIMESTAMP_NOT_FINITE(periods.since))
		CheckRowCount(periods.since, TIMESTAMP_NOT_FINITE(periods.until) ? GetCurrentTimestamp() : periods.until,
			periods.buckets);
	BeginReadingHistory();
	window = periods.window = ReadWindow(periods.since, periods.until, options);
	if (periods.buckets > 0 && window->first < window->last)
		CheckRowCount(Max(TimeOfBucket(window->first), periods.since), Min(TimeOfBucket(window->last), periods.until),
			periods.buckets);
	return periods;
}

void
MentionLongSteps(const Periods *periods, const char *effect)
{
	int32 longest = FindLongestStep(periods->window);

	if (periods->buckets > 0 && longest > 0 && periods->buckets % longest != 0)
		ereport(NOTICE,
			errmsg("parts of this window have only steps of up to %d seconds, %s",
				(int) (longest * BUCKET_US / USECS_PER_SEC), effect));
}

void
AddPeriodsStart(Rows *rows, const Periods *periods, int64 bucket)
{
	AddValue(rows, TimestampTzGetDatum(periods->buckets > 0 ? bucket * BUCKET_US : StartOfWindow(periods->window)));
}

void
AddStatementIds(Rows *rows, const Window *window, uint32 statement)
{
	const StackNode *node = &window->store.nodes[statement];

	AddValueIf(rows, node->id != 0, Int64GetDatum(node->id));
	AddValueIf(rows, node->query_id != 0, Int64GetDatum(node->query_id));
}

void
AddSeconds(Rows *rows, double us)
{
	AddValue(rows, Float8GetDatum(rint(us) / USECS_PER_SEC));
}
