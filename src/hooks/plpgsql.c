/*
 * plpgsql.c
 *	  A PL/pgSQL plugin, which tells the profile and the history which function and which line are running.
 *
 * A profile is the tree of one statement's times. The history is the server-wide record of load, which a background
 * worker samples.
 *
 * A "line" here is one PL/pgSQL statement. In a profile, a function has a "row" under its caller, and each of its
 * lines has a row under that. A call of the function enters one "frame", which is a level in our stack of things being
 * timed. Lines get no frames. Instead frame->root, the CallStats that the frame's time goes to, moves from line to
 * line. A line is timed exactly at first, by reading the clock. Once it has run often it may turn "hot": it then only
 * stores its row in my_position, where the sampler reads it.
 *
 * The callbacks do not always come in pairs. An error skips those for the ends of lines and functions. If the library
 * is loaded in the middle of a function, ends come without their beginnings. So a callback changes the innermost frame
 * only if frame->activation shows that the frame belongs to the same call.
 *
 * PL/pgSQL has one slot for a plugin. If another plugin had the slot before us, we pass every callback on to that
 * plugin. We never use estate->plugin_info, so the other plugin can.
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

/* What a function's row remembers about one of its lines. */
typedef struct LineSlot
{
	CallStats *stats; /* of the line's row, or &no_line */
	CallStats *outer; /* becomes frame->root when the line ends: the line around it, or the function */
} LineSlot;

/* The LineSlots of one function's row, indexed by stmtid. */
typedef struct LineSlots
{
	ItemPointerData definition; /* the TID in pg_proc, to notice when the function is replaced between calls */
	unsigned int count;
	LineSlot by_id[FLEXIBLE_ARRAY_MEMBER];
} LineSlots;

/*
 * Both fields of a LineSlot point here while the line has no row. This CallStats is never hot, so the fast paths test
 * only is_hot, and need no test for NULL.
 */
static CallStats no_line;

static PLpgSQL_plugin plugin;
static PLpgSQL_plugin *next_plugin;	 /* the plugin that had the slot before us, or NULL */
static PLpgSQL_plugin **plugin_slot; /* the rendezvous variable in which PL/pgSQL finds its plugin */
static bool was_called;				 /* set by BeginFunction, for IsPassedOnToUs */

/* Returns a statement's main query or expression, if that is written out in the function's source; otherwise NULL. */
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

/*
 * Finds or adds a line's row, and returns its CallStats. If the profile is full, returns frame->function instead.
 *
 * The row's static_key identifies the query that is written out on the line. That query may be shown with its
 * constants, whereas any other query under the line is normalized. The text of a DO block may itself have been built
 * from a secret, so its lines get no static_key.
 */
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

/*
 * Does the statement get a row? The outermost block does not, nor does a statement that the compiler has added, such
 * as a final RETURN. Their time stays with the function.
 */
static inline bool
IsLine(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	return stmt->lineno > 0 && stmt != (const PLpgSQL_stmt *) estate->func->action;
}

/* Begins a line that TryHotLine has refused. Adds the line's row when the line first runs. */
static pg_noinline void
BeginColdLine(PLpgSQL_execstate *estate, PLpgSQL_stmt *stmt, Frame *frame, LineSlot *slot)
{
	if (!IsLine(estate, stmt))
		return;
	if (slot->stats == &no_line)
		slot->stats = AddLineRow(frame, estate->func, stmt);

	/* If the profile has no room for the row, no_line in slot->outer makes the end of the line do nothing either. */
	if (slot->stats == frame->function)
	{
		slot->stats = slot->outer = &no_line;
		return;
	}
	PublishRow(open_record, (Row *) slot->stats);
	slot->outer = frame->root;
	SwitchLine(frame, slot->stats);
	slot->stats->loops++;
}

/* The slow path of BeginLine, which handles every case. */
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

/* The slow path of EndLine, which handles every case. */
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

/*
 * The stmt_beg and stmt_end callbacks while a profile may need them. BeginLine and EndLine run for every PL/pgSQL
 * statement, so read their disassembly after changing them.
 *
 * Each has a fast path from one hot line to another. TryHotLine sets hot_key to "estate", and hot_key is overwritten
 * when the innermost frame changes, a line is timed exactly, or a sample arrives. So one comparison shows that the
 * innermost frame belongs to this call, and that no clock has to be read.
 *
 * A sample must clear hot_key, because we give its time to whichever line is running when we collect it. So the slow
 * path has to collect it before the next line begins, and the fast path tests nothing else that could send us there.
 */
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

/* The stmt_beg and stmt_end callbacks while only the history needs them. */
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

/*
 * Gives a function's row empty LineSlots. An array of another length is replaced but not freed, because the frame of a
 * call that is still in progress may point to it through frame->lines. The old array is freed only with the profile's
 * memory context, so every array that is allocated counts toward the profile's limit on memory, MAX_TEXT_BYTES.
 */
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

/*
 * Returns the function's row under "caller", with LineSlots that fit the function's present definition. If the profile
 * is full, returns its overflow row, which takes the time of all that got no row of its own. The function's name is
 * looked up only when the row is new.
 */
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

/* Leaves only the callbacks that the history needs, or none if there is no history. FollowLines undoes this. */
static void
UseHistoryCallbacks(void)
{
	bool is_needed = HasHistorySlots();

	plugin.func_beg = is_needed ? BeginFunction : NULL;
	plugin.func_end = is_needed ? EndFunction : NULL;
	plugin.stmt_beg = is_needed ? BeginLineForHistory : NULL;
	plugin.stmt_end = is_needed ? EndLineForHistory : NULL;
}

/* The func_beg callback. Tells the history of the call, and enters a frame for it if the caller is being profiled. */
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

	/*
	 * C code can catch an error without a subtransaction, which leaves frames open. If the innermost frame has our
	 * "estate", it is left over from an earlier call whose estate was at the same address.
	 */
	if (running.frame && running.frame->activation == estate)
		AbandonFrames(running.frame->depth);
	if (!MayMatterToProfile() && next_plugin == NULL)
		UseHistoryCallbacks();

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

/* The func_end callback. Ends any line that is still running, and leaves the call's frame. */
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

/*
 * The callbacks for when there is a next_plugin. We begin a function or a line before calling that plugin, and end it
 * afterwards, so the plugin's time counts for the function or the line.
 */

#define PASS_ON(callback, subject) (next_plugin->callback ? next_plugin->callback(estate, subject) : (void) 0)

/*
 * The func_setup callback. PL/pgSQL has just stored the addresses of its helper functions in our struct, from
 * error_callback on. next_plugin expects to find them in its own struct, so they are copied there.
 */
static void
PassOnSetUp(PLpgSQL_execstate *estate, PLpgSQL_function *function)
{
	size_t helpers = offsetof(PLpgSQL_plugin, error_callback);

	memcpy((char *) next_plugin + helpers, (char *) &plugin + helpers, sizeof(plugin) - helpers);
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
	next_plugin = *plugin_slot;
	if (next_plugin)
		plugin = (PLpgSQL_plugin){
			PassOnSetUp, BeginFunctionAndPassOn, PassOnAndEndFunction, BeginLineAndPassOn, PassOnAndEndLine};
	else
		UseHistoryCallbacks();
	*plugin_slot = &plugin;
}

void
FollowLines(void)
{
	if (likely(plugin.stmt_beg == BeginLine || next_plugin))
		return;
	plugin.func_beg = BeginFunction;
	plugin.func_end = EndFunction;
	plugin.stmt_beg = BeginLine;
	plugin.stmt_end = EndLine;
}

/* Does the plugin that took the slot after us pass its callbacks on? Runs an empty DO block to find out. */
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
