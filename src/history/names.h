/*
 * names.h
 *	  From a trail's calls and items to the names of the sums. For the worker.
 *
 * A name's number holds until the next compaction. Where there is no room for one, its parent's is returned.
 */
#ifndef TSC_NAMES_H
#define TSC_NAMES_H

#include "history/sums.h"
#include "position/trail.h"

/* These return NO_NAME if the trail has moved on. */
extern uint32 NameItem(int number, uint32 call, int32 item);

/* For a call that is counted: its plan, or without one its statement. */
extern uint32 NameCall(int number, uint32 call);

/* What a leader's workers stand under: its parallel plan, or else where it is. */
extern uint32 NameLeadersWork(int leader);

/* Returns NO_NAME unless a statement with this id has a name already. */
extern uint32 FindTopStatement(int64 query_id, Oid database, Oid role);

extern uint32 NameText(uint32 parent, RowKind kind, const char *text, Oid database, Oid role);
extern uint32 NamePhase(uint32 statement, Phase phase);

#endif
