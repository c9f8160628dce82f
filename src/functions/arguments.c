/*
 * arguments.c
 *	  Checks arguments. Functions are not STRICT, so that NULL is refused too.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "lib/stringinfo.h"
#include "utils/builtins.h"
#include "utils/float.h"

#include "clock/system.h"
#include "timing/mode.h"
#include "functions/arguments.h"

#define MAX_DURATION_SECONDS 3600

/* Takes seconds and returns nanoseconds. */
int64
GetDurationArg(FunctionCallInfo fcinfo, int index)
{
	double seconds = PG_ARGISNULL(index) ? NAN : PG_GETARG_FLOAT8(index);

	if (!(seconds > 0 && seconds <= MAX_DURATION_SECONDS))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("invalid duration: %s", PG_ARGISNULL(index) ? "NULL" : float8out_internal(seconds)),
			errhint("Give a number of seconds above 0 and at most %d.", MAX_DURATION_SECONDS));
	return (int64) ceil(seconds * ONE_SECOND);
}

int
GetCountArg(FunctionCallInfo fcinfo, int index, const char *name, int limit)
{
	int count = PG_ARGISNULL(index) ? 0 : PG_GETARG_INT32(index);

	if (count < 1 || count > limit)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("invalid number of %s: %s", name, PG_ARGISNULL(index) ? "NULL" : psprintf("%d", count)),
			errhint("Give a number from 1 to %d.", limit));
	return count;
}

/* Returns the named clock that a mode comes to on this machine. For "off" that is core's. */
ClockKind
ClockOfMode(TimingMode mode)
{
	TimingMode clock = ChooseClock(mode == MODE_OFF && CoreUsesCounter() ? MODE_TSC : mode).clock;

	return clock == MODE_TSC ? KIND_tsc : clock == MODE_TSC_ORDERED ? KIND_tsc_ordered : KIND_system;
}

/* NULL means the clock that the current mode reads. */
ClockKind
GetClockArg(FunctionCallInfo fcinfo, int index)
{
	const char *name;
	StringInfoData valid;

	if (PG_ARGISNULL(index))
		return ClockOfMode(timing_mode);

	/* A clock has the aliases of the mode that is named after it. */
	name = text_to_cstring(PG_GETARG_TEXT_PP(index));
	for (const struct config_enum_entry *option = timing_mode_options; option->name; option++)
		if (option->hidden && pg_strcasecmp(name, option->name) == 0)
			name = ModeName(option->val);

	initStringInfo(&valid);
	for (ClockKind kind = 0; kind < CLOCK_KINDS; kind++)
	{
		if (pg_strcasecmp(name, ClockName(kind)) == 0)
			return kind;
		appendStringInfo(&valid, "%s%s", kind > 0 ? ", " : "", ClockName(kind));
	}
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("unknown clock \"%s\"", name),
		errhint("The clocks are: %s.", valid.data));
}
