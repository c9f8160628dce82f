/*
 * languages.c
 *	  Profiles the calls of functions in procedural languages other than PL/pgSQL, such as PL/Python.
 *
 * When core looks a function up, it asks needs_fmgr_hook whether to call fmgr_hook around each call of the function.
 * We say yes only while a statement is being profiled, that is, while open_record is set. Each call then gets a frame
 * (a level in our stack of things being timed), and its time goes to the function's row in the profile.
 *
 * We never say yes for a function in SQL, because the planner would then not inline the function. PL/pgSQL has a
 * plugin interface that tells us more; see plpgsql.c.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "commands/proclang.h"
#include "pgstat.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "hooks/hooks.h"

static needs_fmgr_hook_type next_needs_fmgr;
static fmgr_hook_type next_fmgr;

/* Is the function written in a procedural language other than PL/pgSQL? */
static bool
IsInOtherLanguage(Oid function)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Oid language = tuple ? ((Form_pg_proc) GETSTRUCT(tuple))->prolang : INTERNALlanguageId;

	if (tuple)
		ReleaseSysCache(tuple);
	return language != INTERNALlanguageId && language != ClanguageId && language != SQLlanguageId &&
		language != get_language_oid("plpgsql", true);
}

/* Our needs_fmgr_hook. Looking up a function may also be the first sign that a commit is running deferred triggers. */
static bool
tsc_needs_fmgr(Oid function)
{
	if (next_needs_fmgr && next_needs_fmgr(function))
		return true;
	ClientMayCommit();
	return open_record && IsInOtherLanguage(function);
}

/*
 * Enters a frame for a call of the function, unless the function gets no row. EnsureRowOfRole without a name only
 * finds an existing row, so the catalog is not read again once the function has its row.
 */
static pg_noinline void
BeginCall(const FmgrInfo *info)
{
	RowPlace place = {open_record, FindCallerRow(), NULL};
	uint64 key = MixKey(T_FuncExpr, info->fn_oid);
	Row *row = place.caller ? EnsureRowOfRole(open_record, place.caller, key, ROW_FUNCTION, GetUserId(), NULL) : NULL;
	Frame *frame;

	if (place.caller && row == NULL && IsInOtherLanguage(info->fn_oid))
		row = EnsureRowOfRole(open_record, place.caller, key, ROW_FUNCTION, GetUserId(), get_func_name(info->fn_oid));
	if (row == NULL || row == open_record->overflow)
		return;
	frame = EnterCountedCall(&place, row);
	frame->function = &row->stats;
	frame->activation = info;
}

/*
 * Our fmgr_hook. Core also calls it for every function that is SECURITY DEFINER or has a SET clause, in any language.
 * Only functions in procedural languages have fn_stats set to TRACK_FUNC_OFF, so that test cheaply skips the others.
 *
 * FHET_ABORT is ignored, because the frames that an error leaves open are closed by whatever catches the error.
 */
static void
tsc_fmgr(FmgrHookEventType event, FmgrInfo *info, Datum *private)
{
	if (event == FHET_END && running.frame && running.frame->activation == info)
		LeaveFrame(running.frame);
	if (next_fmgr)
		next_fmgr(event, info, private);
	if (event == FHET_START && open_record && info->fn_stats == TRACK_FUNC_OFF)
		BeginCall(info);
}

void
FollowOtherLanguages(void)
{
	static bool is_installed;

	if (likely(is_installed))
		return;
	next_needs_fmgr = needs_fmgr_hook;
	needs_fmgr_hook = tsc_needs_fmgr;
	next_fmgr = fmgr_hook;
	fmgr_hook = tsc_fmgr;
	is_installed = true;
}
