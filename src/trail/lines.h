/*
 * lines.h
 *	  A line of PL/pgSQL as an item: its number and its type in one word, so that no outline need list it.
 */
#ifndef TSC_TRAIL_LINES_H
#define TSC_TRAIL_LINES_H

#include "plpgsql.h"

#include "trail/calls.h"

#define LINE_TYPES 64
#define LINE_ITEM_SHIFT 7

/* Some types have two names, and a flag at this offset to choose by. The rest have 0. */
extern const uint8 line_flag_offsets[LINE_TYPES] __attribute__((visibility("hidden")));

/* For each depth of call, the item that each line returns to, by stmtid. */
extern int32 *outer_items[MAX_OPEN_CALLS + 1] __attribute__((visibility("hidden")));

/* For a function that has just been entered, before it becomes the trail's owner. */
extern void MakeRoomForLines(const PLpgSQL_function *function);

extern char *NameLine(PLpgSQL_stmt *stmt);
extern char *NameLineItem(int32 item);

static inline void
BeginLineInTrail(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	Trail *trail = my_trail;
	uint32 flag;

	if (trail->owner != (uintptr_t) estate)
		return;
	flag = ((const uint8 *) stmt)[line_flag_offsets[stmt->cmd_type]] & 1;
	outer_items[call_stack.depth][stmt->stmtid] = trail->item;
	STORE(trail->item, (int32) (((uint32) stmt->lineno * 2 + flag) * LINE_TYPES + stmt->cmd_type));
}

static inline void
EndLineInTrail(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	if (my_trail->owner == (uintptr_t) estate)
		STORE(my_trail->item, outer_items[call_stack.depth][stmt->stmtid]);
}

#endif
