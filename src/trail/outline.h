/*
 * outline.h
 *	  What the worker is told of a statement, its plan or a function. It holds no constant and no pointer.
 */
#ifndef TSC_OUTLINE_H
#define TSC_OUTLINE_H

#include "nodes/plannodes.h"

#include "position/trail.h"
#include "profile/source.h"

#define MAX_OUTLINE_BYTES (OUTLINE_RING_BYTES / 4)

/* So much of a statement is read, and so much of that is kept. */
#define MAX_READ_TEXT (16 * 1024)
#define MAX_KEPT_TEXT 2048

/* Neither is a row's number. */
#define PLAN_ROW 254
#define BEYOND_ROW 255

typedef enum OutlineKind
{
	OUTLINE_STATEMENT,
	OUTLINE_FUNCTION,
	OUTLINE_LEADERS, /* in a parallel worker: what its leader runs */
} OutlineKind;

/* All the nodes of a plan that are shown as one. */
typedef struct OutlineRow
{
	uint64 key;	  /* is the same in all plans of this shape */
	uint16 label; /* an offset into the outline. A remark follows it */
	uint8 parent;
} OutlineRow;

typedef struct Outline
{
	uint32 size;
	OutlineKind kind;
	uint64 key;
	int64 query_id; /* 0 if it is known by its text */
	int64 plan_id;	/* 0 if it has no plan */
	Oid database;
	Oid role;
	int32 leader;	  /* a process's number */
	uint32 tag;		  /* of a parallel plan, the same in its leader and its workers; else 0 */
	uint16 text;	  /* an offset, as is the next. An empty remark follows it */
	uint16 node_rows; /* a byte for each plan_node_id */
	uint16 node_count;
	OutlineRow rows[FLEXIBLE_ARRAY_MEMBER];
} Outline;

/* What is called, as far as a hook knows without any work. */
typedef struct Callee
{
	OutlineKind kind;
	int64 id;			/* a query id or 0, or a function's oid */
	const char *source; /* a statement's text as core has it, or a function's signature */
	int location;
	int length;
	const PlannedStmt *plan; /* or NULL */
	Oid role;				 /* InvalidOid for the current user */
} Callee;

/* Is cheap, and differs wherever the outlines would, but for the role. */
extern uint64 HashCallee(const Callee *callee);

/* The outline lasts until the next call. */
extern const Outline *MakeOutline(const Callee *callee);

/* Returns what the history keeps of a text. */
extern char *KeepableText(StatementText text);
extern uint64 HashText(const char *text);

static inline const char *
OutlineText(const Outline *outline, uint16 offset)
{
	return (const char *) outline + offset;
}

#endif
