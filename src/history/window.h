/*
 * window.h
 *	  The history between two times, as one reader may see it: a total for each name.
 */
#ifndef TSC_WINDOW_H
#define TSC_WINDOW_H

#include "history/sums.h"

/* The end of a list of waits. */
#define NO_WAITS 0

typedef struct WaitTotal
{
	uint32 wait;
	uint32 next;
	int64 us;
} WaitTotal;

typedef struct Total
{
	int64 self_us;
	int64 total_us;
	int64 calls;
	float variance; /* of self_us */
	uint32 waits;
	uint32 shown_as; /* itself, or the hidden name that stands for it */
	uint32 top;

	/* In beats, for it and all below it. There is nothing of it in the window unless first < last. */
	int32 first;
	int32 last;
} Total;

typedef struct Window
{
	Sums sums; /* a private copy of the steps that overlap the window */
	Total *totals;
	WaitTotal *waits;
	int64 total_us;
	TimestampTz now;
	int32 first; /* in beats, as is the next */
	int32 last;
	int lost_counts;
} Window;

/* Takes DT_NOBEGIN and DT_NOEND for open ends. Says so if the history's steps are coarser than these times. */
extern Window *ReadWindow(TimestampTz since, TimestampTz until);

/* Returns NO_COUNT if there is no count, or it may be incomplete. */
extern int64 CountCalls(const Window *window, uint32 name);

/* These return text in the reader's encoding. */
extern const char *ImportFrom(const char *text, Oid database);
extern const char *ImportLabel(const Window *window, uint32 name);
extern const char *ImportRemark(const Window *window, uint32 name);

static inline bool
IsInWindow(const Window *window, uint32 name)
{
	return window->totals[name].first < window->totals[name].last;
}

/* It stands for what ran as roles whose statements the reader may not see. */
static inline bool
IsHiddenName(const Window *window, uint32 name)
{
	return window->sums.names[name].label == window->sums.names[HIDDEN_NAME].label;
}

/* A hidden blocker's waits are the reader's own. */
static inline bool
HidesWaits(const Window *window, uint32 name)
{
	return IsHiddenName(window, name) && (name == HIDDEN_NAME || window->sums.names[name].kind != ROW_OTHER);
}

static inline TimestampTz
FirstSeen(const Window *window, uint32 name)
{
	return Max(TimeOfBeat(window->totals[name].first),
		Min(window->sums.census->reset_at, TimeOfBeat(window->totals[name].last)));
}

static inline TimestampTz
LastSeen(const Window *window, uint32 name)
{
	return Min(TimeOfBeat(window->totals[name].last), Max(window->now, FirstSeen(window, name)));
}

#endif
