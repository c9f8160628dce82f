/*
 * pg_tsc_instr.c
 *	  The library's settings, and its start-up.
 *
 * pg_tsc_instr times plan nodes cheaply, profiles single statements, and keeps a history
 * of where the server's time went. docs/internals.md is the map of the source. To follow
 * a statement through the code, begin at hooks/hooks.h.
 */
#include "postgres.h"

#include "compat.h"

#include "tcop/pquery.h"

#include "functions/functions.h"
#include "history/file.h"
#include "history/worker.h"
#include "hooks/hooks.h"
#include "profile/slot.h"

PG_MODULE_MAGIC;

static const struct config_enum_entry profile_options[] = {
	{"explain", PROFILE_EXPLAIN, false},
	{"all", PROFILE_ALL, false},
	{"off", PROFILE_OFF, false},
	{NULL, 0, false},
};

static const struct config_enum_entry log_format_options[] = {
	{"text", LOG_AS_TEXT, false},
	{"json", LOG_AS_JSON, false},
	{NULL, 0, false},
};

/*
 * The check hook of pg_tsc_instr.mode. Refuses a SET statement that asks for a mode which this CPU cannot support.
 * Stored settings, SET clauses of functions and parallel workers fall back to another clock instead, so that a
 * database still works after it has moved to another machine.
 */
static bool
CheckMode(int *newval, void **extra, GucSource source)
{
	const char *obstacle;

	if (source != PGC_S_SESSION || ActivePortal == NULL || ActivePortal->commandTag != CMDTAG_SET ||
		(*newval != MODE_TSC && *newval != MODE_TSC_ORDERED))
		return true;

	obstacle = WhyCpuCannotCount(GetCpuFacts(), *newval == MODE_TSC_ORDERED);
	if (obstacle)
	{
		GUC_check_errdetail("This mode is not available, because %s.", obstacle);
		GUC_check_errhint("Use \"auto\" or \"sampled\", which work on any CPU.");
	}
	return obstacle == NULL;
}

/*
 * The assign hook of pg_tsc_instr.profile. A change forgets the last lock wait, which the next profile might otherwise
 * count although the wait came before the change. With "all", it sets is_following, without which our hooks would pass
 * statements straight on to core.
 */
static void
AssignProfileScope(int scope, void *extra)
{
	if (scope != profile_scope)
		ForgetLockWait();
	is_following |= scope == PROFILE_ALL;
}

/* The assign hook of pg_tsc_instr.history. While the history is on, the hooks must follow every statement. */
static void
AssignHistory(bool is_on, void *extra)
{
	SetHistoryFollowing(is_on);
	is_following |= history_is_following;
}

/* The assign hook of the hidden setting by which a leader has its parallel workers profile their part of its plan. */
static void
AssignFunctionSegment(int handle, void *extra)
{
	is_following |= handle != 0;
}

static void
DefineSettings(void)
{
	DefineCustomEnumVariable(MODE_SETTING, "Selects how plan nodes are timed.", NULL, &timing_mode, MODE_AUTO,
		timing_mode_options, PGC_USERSET, GUC_EXPLAIN, CheckMode, NULL, NULL);

	DefineCustomRealVariable("pg_tsc_instr.sample_interval", "Sets the mean time between samples.",
		"The time grows with each second that a query runs, up to tenfold.", &sample_interval_ms, 1, 0.1, 100,
		PGC_SUSET, GUC_UNIT_MS | GUC_EXPLAIN, NULL, NULL, NULL);

	DefineCustomEnumVariable(PROFILE_SETTING, "Selects the statements that are profiled.", NULL, &profile_scope,
		PROFILE_EXPLAIN, profile_options, PGC_USERSET, 0, NULL, AssignProfileScope, NULL);

	DefineCustomIntVariable("pg_tsc_instr.log_min_duration",
		"Sets the time from which a profiled statement's profile is logged, whether it ended or failed.",
		"-1 logs none, and 0 all.", &log_min_duration_ms, -1, -1, INT_MAX, PGC_SUSET, GUC_UNIT_MS, NULL, NULL, NULL);

	DefineCustomEnumVariable("pg_tsc_instr.log_format", "Selects the form of a logged profile.", NULL, &log_format,
		LOG_AS_TEXT, log_format_options, PGC_SUSET, 0, NULL, NULL, NULL);

	DefineCustomBoolVariable("pg_tsc_instr.history", "Follows a session's statements, for the history.", NULL,
		&history_is_on, true, PGC_SUSET, 0, NULL, AssignHistory, NULL);

	DefineCustomIntVariable("pg_tsc_instr.history_interval", "Sets the mean time between the history's samples.",
		"It is lengthened where sampling would take more than 5% of a core.", &history_interval_ms, 10, 1, 1000,
		PGC_SIGHUP, GUC_UNIT_MS, NULL, NULL, NULL);

	DefineCustomStringVariable(HISTORY_TAGS_SETTING,
		"Lists the keys of the tags in statements' comments that the history keeps.", NULL, &history_tags,
		"controller, action, job", PGC_SUSET, GUC_LIST_INPUT, CheckHistoryTags, AssignHistoryTags, NULL);

	DefineLeaderSettings();
	DefineFunctionSegmentSetting(AssignFunctionSegment);
}

/* Does the history's work in the background worker's main loop. Returns the milliseconds until more is due. */
static long
RunHistoryTask(void)
{
	return RunHistoryWorker(history_is_on);
}

/*
 * Defines the settings, requests shared memory if the library is being preloaded, and installs the hooks. No clock is
 * measured or calibrated here: every connection and parallel worker may load the library, and most time nothing.
 */
void
_PG_init(void)
{
	bool has_history = false;

	LearnCoreWrappers();
	DefineSettings();
	if (process_shared_preload_libraries_in_progress)
	{
		RequestPositions();
		RequestProfileSlots();
		has_history = RequestHistoryState();
		ChooseHistoryPlace(has_history);
		RegisterSamplerWorker(has_history ? RunHistoryTask : NULL);
	}
	NoteHowLoaded();
	MarkGUCPrefixReserved("pg_tsc_instr");
	if (has_history)
	{
		RequestHistorySlots();
		EnableQueryId();
		AssignHistory(history_is_on, NULL);
	}
	InitClient(has_history);
	InstallHooks();
}
