/*
 * plpgsql.c
 *	  PL/pgSQL's plugin. A call has one frame, whose root moves from line to line.
 *
 * An error skips the callbacks at the ends, and after a load in mid-function those come
 * alone. So each callback acts only if the innermost frame is that of its own call.
 * plugin_info stays with the slot's earlier owner, to which every callback is passed on.
 */
#include "postgres.h"

#include <dlfcn.h>

#include "access/htup_details.h"
#include "catalog/pg_language.h"
#include "commands/proclang.h"
#include "plpgsql.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "hooks/hooks.h"
#include "profile/slot.h"

typedef struct LineSlot
{
	CallStats *stats;
	CallStats *outer; /* the line that it returns to */
} LineSlot;

typedef struct LineSlots
{
	ItemPointerData definition; /* the function may be replaced between calls */
	unsigned int count;
	LineSlot by_id[FLEXIBLE_ARRAY_MEMBER];
} LineSlots;

/* In a slot until its line has run. It is never hot, so it needs no test on the fast path. */
static CallStats no_line;

static PLpgSQL_plugin plugin;
static PLpgSQL_plugin *earlier;
static PLpgSQL_plugin **plugin_slot;
static bool was_called;

/* Returns the SQL that a statement chiefly runs, if that stands in the function's source. */
static const PLpgSQL_expr *
FindStaticQuery(const PLpgSQL_stmt *stmt)
{
	switch (stmt->cmd_type)
	{
		case PLPGSQL_STMT_EXECSQL:
			return ((const PLpgSQL_stmt_execsql *) stmt)->sqlstmt;
		case PLPGSQL_STMT_PERFORM:
			return ((const PLpgSQL_stmt_perform *) stmt)->expr;
		case PLPGSQL_STMT_ASSIGN:
			return ((const PLpgSQL_stmt_assign *) stmt)->expr;
		case PLPGSQL_STMT_IF:
			return ((const PLpgSQL_stmt_if *) stmt)->cond;
		case PLPGSQL_STMT_WHILE:
			return ((const PLpgSQL_stmt_while *) stmt)->cond;
		case PLPGSQL_STMT_FORS:
			return ((const PLpgSQL_stmt_fors *) stmt)->query;
		case PLPGSQL_STMT_OPEN:
			return ((const PLpgSQL_stmt_open *) stmt)->query;
		case PLPGSQL_STMT_RETURN:
			return ((const PLpgSQL_stmt_return *) stmt)->expr;
		case PLPGSQL_STMT_RETURN_QUERY:
			return ((const PLpgSQL_stmt_return_query *) stmt)->query;
		default:
			return NULL;
	}
}

/* A DO block may itself have been put together from a secret, so nothing in it counts as static. */
static CallStats *
AddLineRow(const Frame *frame, const PLpgSQL_function *function, PLpgSQL_stmt *stmt)
{
	const PLpgSQL_expr *query = OidIsValid(function->fn_oid) ? FindStaticQuery(stmt) : NULL;
	uint64 key = (uint64) stmt->lineno << LINE_NUMBER_SHIFT | (uint32) (stmt->stmtid << 8) | stmt->cmd_type;
	char *label = LabelLine(stmt);
	Row *row = EnsureRowOfRole(open_record, (const Row *) frame->function, key, ROW_LINE, InvalidOid, label);

	pfree(label);
	if (row == open_record->overflow)
		return frame->function;
	row->stats.caller = frame->function;
	row->static_key = query ? HashStatement(CutStatement(query->query, 0, 0)) : 0;
	return &row->stats;
}

/* The outermost block, and what the compiler has added, are the function's own. */
static inline bool
IsLine(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	return stmt->lineno > 0 && stmt != (const PLpgSQL_stmt *) estate->func->action;
}

static pg_noinline void
BeginColdLine(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt, Frame *frame, LineSlot *slot)
{
	if (!IsLine(estate, stmt))
		return;
	if (slot->stats == &no_line)
		slot->stats = AddLineRow(frame, estate->func, stmt);
	if (slot->stats == frame->function)
	{
		slot->stats = slot->outer = &no_line;
		return;
	}
	ShowRow(open_record, (Row *) slot->stats);
	slot->outer = frame->root;
	SwitchLine(frame, slot->stats);
	slot->stats->loops++;
}

static pg_noinline void
BeginAnyLine(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	Frame *frame = running.frame;
	LineSlot *slot;
	CallStats *outer;

	if (frame == NULL || frame->activation != estate)
		return;
	slot = &frame->lines[stmt->stmtid];
	outer = frame->root;
	if (likely(TryHotLine(frame, slot->stats)))
	{
		frame->root->loops++;
		slot->outer = outer;
	}
	else
		BeginColdLine(estate, stmt, frame, slot);
}

static pg_noinline void
EndAnyLine(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	Frame *frame = running.frame;
	CallStats *outer;

	if (frame == NULL || frame->activation != estate)
		return;
	outer = frame->lines[stmt->stmtid].outer;
	if (unlikely(!TryHotLine(frame, outer)) && outer != &no_line)
		SwitchLine(frame, outer);
}

/* These two run for every statement. After changing them, read the disassembly. */
static void
BeginLine(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	Frame *frame = running.frame;

	HistoryEnterLine(estate, stmt);
	if (likely(LOAD(my_position->hot_key) == (uintptr_t) estate))
	{
		LineSlot *slot = &frame->lines[stmt->stmtid];
		CallStats *line = slot->stats;

		if (likely(line->is_hot))
		{
			slot->outer = frame->root;
			line->loops++;
			SwitchToHotLine(frame, line);
			return;
		}
	}
	BeginAnyLine(estate, stmt);
}

static void
EndLine(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	Frame *frame = running.frame;

	HistoryLeaveLine(estate, stmt);
	if (likely(LOAD(my_position->hot_key) == (uintptr_t) estate) && likely(frame->lines[stmt->stmtid].outer->is_hot))
		SwitchToHotLine(frame, frame->lines[stmt->stmtid].outer);
	else
		EndAnyLine(estate, stmt);
}

/* The same two, outside any profile. */
static void
BeginLineForHistory(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	HistoryEnterLine(estate, stmt);
}

static void
EndLineForHistory(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	HistoryLeaveLine(estate, stmt);
}

/* Slots that are replaced stay allocated, and count toward the record's limit. */
static pg_noinline void
ResetLineSlots(Row *row, const PLpgSQL_function *function)
{
	unsigned int count = function->nstatements + 1;
	Size size = offsetof(LineSlots, by_id) + count * sizeof(LineSlot);

	if (row->lines == NULL || row->lines->count != count)
	{
		row->lines = MemoryContextAlloc(open_record->context, size);
		open_record->text_bytes += (int64) size;
	}
	row->lines->definition = *CompiledFrom(function);
	row->lines->count = count;
	for (unsigned int id = 0; id < count; id++)
		row->lines->by_id[id] = (LineSlot){&no_line, &no_line};
}

static Row *
EnsureFunctionRow(const Row *caller, const PLpgSQL_function *function)
{
	uint64 key = MixKey(T_FuncExpr, (uint64) function->nstatements << 32 | function->fn_oid);
	Row *row = EnsureRowOfRole(open_record, caller, key, ROW_FUNCTION, GetUserId(), NULL);
	const char *name = row ? NULL : get_func_name(function->fn_oid);

	if (row == NULL)
		row =
			EnsureRowOfRole(open_record, caller, key, ROW_FUNCTION, GetUserId(), name ? name : function->fn_signature);
	if (row != open_record->overflow &&
		(!row->lines || row->lines->count != function->nstatements + 1 ||
			memcmp(&row->lines->definition, CompiledFrom(function), sizeof(ItemPointerData)) != 0))
		ResetLineSlots(row, function);
	return row;
}

static void BeginFunction(PLpgSQL_execstate *estate, PLpgSQL_function *function);
static void EndFunction(PLpgSQL_execstate *estate, PLpgSQL_function *function);

/* Leaves only the callbacks that the history needs. */
static void
RestPlugin(void)
{
	bool is_needed = HasHistorySlots();

	plugin.func_beg = is_needed ? BeginFunction : NULL;
	plugin.func_end = is_needed ? EndFunction : NULL;
	plugin.stmt_beg = is_needed ? BeginLineForHistory : NULL;
	plugin.stmt_end = is_needed ? EndLineForHistory : NULL;
}

static void
BeginFunction(PLpgSQL_execstate *estate, PLpgSQL_function *function)
{
	RowPlace place;
	Row *row;
	Frame *frame;

	was_called = true;
	if (is_following && unlikely(!client.is_in_hook))
		ClientWorksBetweenHooks();
	HistoryEnterFunction(estate, function);

	/* C code can catch an error without a subtransaction, and leave the frame of an earlier call at this address. */
	if (running.frame && running.frame->activation == estate)
		AbandonFrames(running.frame->depth);
	if (!MayMatterToProfile() && earlier == NULL)
		RestPlugin();

	place = (RowPlace){open_record, FindCallerRow(), NULL};
	if (place.caller == NULL || (row = EnsureFunctionRow(place.caller, function)) == open_record->overflow)
		return;
	frame = EnterRow(&place, row, NULL, running.frame->mode);
	row->stats.loops++;
	frame->lines = row->lines->by_id;
	frame->function = &row->stats;
	frame->owner_of_hot_lines = running.owner;
	frame->activation = estate;
}

static void
EndFunction(PLpgSQL_execstate *estate, PLpgSQL_function *function)
{
	Frame *frame = running.frame;

	if (frame && frame->activation == estate)
	{
		if (frame->root != frame->function)
			SwitchLine(frame, frame->function);
		LeaveFrame(frame);
	}
	HistoryLeaveFunction(estate);
}

#define PASS_ON(callback, subject) (earlier->callback ? earlier->callback(estate, subject) : (void) 0)

/* PL/pgSQL has just put the addresses of its helpers into our struct. */
static void
PassOnSetUp(PLpgSQL_execstate *estate, PLpgSQL_function *function)
{
	size_t helpers = offsetof(PLpgSQL_plugin, error_callback);

	memcpy((char *) earlier + helpers, (char *) &plugin + helpers, sizeof(plugin) - helpers);
	PASS_ON(func_setup, function);
}

static void
BeginFunctionAndPassOn(PLpgSQL_execstate *estate, PLpgSQL_function *function)
{
	BeginFunction(estate, function);
	PASS_ON(func_beg, function);
}

static void
PassOnAndEndFunction(PLpgSQL_execstate *estate, PLpgSQL_function *function)
{
	PASS_ON(func_end, function);
	EndFunction(estate, function);
}

static void
BeginLineAndPassOn(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	BeginLine(estate, stmt);
	PASS_ON(stmt_beg, stmt);
}

static void
PassOnAndEndLine(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt)
{
	PASS_ON(stmt_end, stmt);
	EndLine(estate, stmt);
}

void
TakePluginSlot(void)
{
	plugin_slot = (PLpgSQL_plugin **) find_rendezvous_variable("PLpgSQL_plugin");
	earlier = *plugin_slot;
	if (earlier)
		plugin = (PLpgSQL_plugin){
			PassOnSetUp, BeginFunctionAndPassOn, PassOnAndEndFunction, BeginLineAndPassOn, PassOnAndEndLine};
	else
		RestPlugin();
	*plugin_slot = &plugin;
}

void
FollowLines(void)
{
	if (likely(plugin.stmt_beg == BeginLine || earlier))
		return;
	plugin.func_beg = BeginFunction;
	plugin.func_end = EndFunction;
	plugin.stmt_beg = BeginLine;
	plugin.stmt_end = EndLine;
}

static bool
IsPassedOnToUs(void)
{
	HeapTuple language = SearchSysCache1(LANGOID, ObjectIdGetDatum(get_language_oid("plpgsql", true)));
	InlineCodeBlock block = {.type = T_InlineCodeBlock, .source_text = "BEGIN END", .atomic = true};
	Oid handler = language ? ((Form_pg_language) GETSTRUCT(language))->laninline : InvalidOid;

	if (language)
		ReleaseSysCache(language);
	was_called = false;
	FollowLines();
	if (OidIsValid(handler))
		OidFunctionCall1(handler, PointerGetDatum(&block));
	return was_called;
}

const char *
DescribeLines(void)
{
	Dl_info library;
	const char *owner;

	if (*plugin_slot == &plugin)
		return "yes";
	owner = *plugin_slot && dladdr(*plugin_slot, &library) ? last_dir_separator(library.dli_fname) : NULL;
	owner = owner ? pnstrdup(owner + 1, strcspn(owner + 1, ".")) : "another library";
	if (IsPassedOnToUs())
		return psprintf("yes: %s has PL/pgSQL's plugin slot, and passes its calls on", owner);
	return psprintf("no: %s has PL/pgSQL's plugin slot; load it before pg_tsc_instr", owner);
}
