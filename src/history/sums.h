/*
 * sums.h
 *	  The history itself: a tree of names, and for each step of time the cells that say what each name took.
 *
 * It is five arrays that only grow, until a compaction rewrites them. They are the
 * same in shared memory, in a reader's copy and in the file, so changing a struct
 * or a number here changes the file's format.
 */
#ifndef TSC_SUMS_H
#define TSC_SUMS_H

#include "position/trail.h"
#include "profile/record.h"

/* Steps begin and end at multiples of this, counted in "beats" from PostgreSQL's epoch. */
#define BEAT_US (10 * USECS_PER_SEC)
#define BEATS_PER_HOUR 360

#define NO_NAME PG_UINT32_MAX

/* Every history begins with these. The first takes what is folded at the top; the second is for readers. */
#define OTHER_NAME 0
#define HIDDEN_NAME 1
#define FIXED_NAMES 2

/* A cell's wait is one of these, or a later entry of the waits. */
#define RUNNING 0
#define OTHER_WAIT 1
#define FIXED_WAITS 2
#define CALL_COUNT PG_UINT32_MAX

/* Begins the label of a row for a lock's holder. */
#define BLOCKED_BY "Blocked by "

#define MAX_WAITS 512
#define MAX_STEPS 5120

typedef struct NameEntry
{
	uint64 key;	   /* a hash of its path from the top */
	int64 id;	   /* a statement's query id, or a plan's id; else 0 */
	uint32 parent; /* an earlier name, or NO_NAME */
	uint32 label;  /* an offset into the text. A remark follows it */
	Oid database;  /* whose encoding the label has */
	Oid role;	   /* what it ran as, if it is a statement, a function or a blocker */
	uint32 rank;   /* orders it among its siblings */

	/* Counts of its calls may be missing in these beats. There are none unless from < until. */
	int32 uncounted_from;
	int32 uncounted_until;
	uint16 kind; /* a RowKind */
	uint16 has_folded;
} NameEntry;

typedef struct Cell
{
	uint32 name;
	uint32 wait;
	int64 value; /* microseconds, or calls */
} Cell;

/* Steps are in the order in which they were made, which is not that of their times if the clock was set back. */
typedef struct Step
{
	int32 start;
	uint16 beats;
	uint16 lost_counts; /* a bit for each ClassOfCount */
	uint32 first_cell;
	uint32 period_us; /* the longest mean time between looks */
	int64 watched_us; /* how much of it the looks stand for */
} Step;

typedef struct WaitLabel
{
	char text[2 * NAMEDATALEN];
} WaitLabel;

typedef struct Counts
{
	uint32 cells;
	uint32 steps;
	uint32 names;
	uint32 waits;
	uint32 text;
} Counts;

typedef struct Census
{
	TimestampTz reset_at;
	int64 samples;
	int64 folds;
	Counts used;
	int32 forgotten_until; /* a name that is new now may have had calls before this beat */
} Census;

typedef struct Sums
{
	Census *census;
	Cell *cells;
	Step *steps;
	NameEntry *names;
	WaitLabel *waits;
	char *text;

	/* Only sums that are written have these. */
	Counts room;
	uint32 *name_index; /* twice as many entries as there is room for names */
	uint32 *cell_index; /* of one step's cells; an entry outside those is free */
	uint32 cell_index_size;
} Sums;

/* A block is a census, and then the arrays. */
extern Size SizeOfBlock(Counts counts);
extern Sums LayOutBlock(char *block, Counts counts);

/* Sums that are written have their indexes after the block. */
extern Counts FindRoom(Size bytes);
extern Size SizeWithIndexes(Counts room);
extern Sums LayOutWithIndexes(char *block, Counts room);

/* Returns NO_NAME if there is none. A reader may call this one too. */
extern uint32 FindName(const Sums *sums, uint64 key);

extern void ClearSums(Sums *sums, TimestampTz now);
extern void IndexNames(Sums *sums);

/* Without room, returns the parent, or OTHER_NAME. */
extern uint32 AddName(Sums *sums, NameEntry name, const char *label, const char *remark);
extern uint32 EnsureWait(Sums *sums, const char *label);

/* These need room. A cell goes to the last step. */
extern void AppendStep(Sums *sums, Step step);
extern void AddCell(Sums *sums, Cell cell);

static inline const char *
LabelOfName(const Sums *sums, uint32 name)
{
	return sums->text + sums->names[name].label;
}

static inline const char *
RemarkOfName(const Sums *sums, uint32 name)
{
	return LabelOfName(sums, name) + strlen(LabelOfName(sums, name)) + 1;
}

static inline uint32
FindTop(const Sums *sums, uint32 name)
{
	while (sums->names[name].parent != NO_NAME)
		name = sums->names[name].parent;
	return name;
}

static inline uint32
EndOfStep(const Sums *sums, uint32 step)
{
	return step + 1 < sums->census->used.steps ? sums->steps[step + 1].first_cell : sums->census->used.cells;
}

static inline int64
FloorToMultiple(int64 value, int64 unit)
{
	return value - (value % unit + unit) % unit;
}

static inline TimestampTz
TimeOfBeat(int32 beat)
{
	return (int64) beat * BEAT_US;
}

#endif
