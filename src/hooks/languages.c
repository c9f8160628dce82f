/*
 * languages.c
 *	  Asks core to report the calls of such a function, if it is looked up within a profile.
 *
 * Never for one in SQL, which the planner would then not inline.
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

static bool
tsc_needs_fmgr(Oid function)
{
	if (next_needs_fmgr && next_needs_fmgr(function))
		return true;
	ClientMayCommit();
	return open_record && IsInOtherLanguage(function);
}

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
	frame = EnterRow(&place, row, NULL, running.frame->mode);
	row->stats.loops++;
	frame->function = &row->stats;
	frame->activation = info;
}

/* Every SECURITY DEFINER function comes here too. Only procedural ones have that level of statistics. */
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
