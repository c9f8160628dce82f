/*
 * view.h
 *	  A record as lines in tree order, with totals that add up. Every way of showing a profile starts here.
 */
#ifndef TSC_VIEW_H
#define TSC_VIEW_H

#include "profile/record.h"

#define NO_LINE (-1)

/* A count that means nothing for its kind of line. */
#define NO_COUNT (-1)

#define HIDDEN_LABEL "<insufficient privilege>"

typedef struct LineWait
{
	uint32 event;
	int64 us;
} LineWait;

typedef struct Line
{
	int32 parent; /* an earlier line; NO_LINE for the top */
	uint64 key;	  /* its row's */
	int depth;
	RowKind kind;
	const char *label;
	const char *remark;
	Oid relation;
	Oid hidden_role; /* if valid, the line stands for all that ran here as this role */

	int64 self_us;
	int64 total_us;
	double share_us; /* of the elapsed time; the self time, but in a parallel plan */
	int64 error_us;
	int64 loops;
	int64 rows;
	int64 planned_rows;
	int32 processes;
	Causes causes;
	const char *table; /* of which it reads a partition, or NULL */
	bool was_cut;	   /* its caller may have stopped before its last row */
	bool cuts;		   /* and so may it, with its children */
	bool is_parallel;  /* its times include those of workers */
	bool is_active;
	bool is_pinned;

	bool has_waits;
	int wait_count;
	LineWait *waits; /* longest first; together at most self_us */
} Line;

typedef struct View
{
	Summary summary;
	Line *lines;
	int32 count;
	int32 innermost; /* of the active lines, or NO_LINE */
} View;

/* Says whether the reader may see what ran as a role. */
typedef bool (*RoleTest)(Oid role);
extern bool MaySeeRole(Oid role);

/* Changes nothing, and points into the record's labels. Without a test, nothing is hidden. */
extern View *BuildView(const Record *record, RoleTest may_see);

/* Returns each line's share of the elapsed time, with the lines below it. */
extern double *SumShares(const View *view);

/* Keeps the line's waits in order. */
extern void AddLineWait(Line *line, uint32 event, int64 us);

extern const char *KindName(RowKind kind);

static inline int64
ElapsedUs(const View *view)
{
	return view->lines[0].total_us;
}

static inline double
PercentOfAll(const View *view, const Line *line)
{
	return ElapsedUs(view) > 0 ? 100.0 * line->share_us / (double) ElapsedUs(view) : 0;
}

static inline double
Milliseconds(int64 us)
{
	return (double) us / 1000;
}

#endif
