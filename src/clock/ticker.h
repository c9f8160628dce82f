/*
 * ticker.h
 *	  A timer that interrupts this process at random intervals, to see what it is doing.
 */
#ifndef TSC_TICKER_H
#define TSC_TICKER_H

#include <stdbool.h>
#include <stdint.h>

/* What the ticks are for, which sets their rate. */
typedef enum TickPurpose
{
	TICK_FOR_WAITS,	  /* no tick in the first few intervals, which most statements never outlast */
	TICK_FOR_TIMES,	  /* one an interval, and fewer with age */
	TICK_FOR_EXPLAIN, /* more at first, because someone waits for this one plan */
} TickPurpose;

/* Runs in the signal handler. The tick stands for the last "weight_ns" before "now_ns". */
typedef void (*TickFunction)(int64_t now_ns, int64_t weight_ns);

extern int64_t MeanTickPeriod(TickPurpose purpose, int64_t interval_ns, int64_t age_ns);

extern const char *PrepareTicker(void);
extern const char *GetTickerProblem(void);
extern bool TickMayCome(void);

extern bool StartTicker(TickFunction function, int64_t interval_ns, int64_t began_ns);
extern void SetTickPurpose(TickPurpose purpose);
extern int64_t EndQuietSpell(void);
extern void RestTicker(void);
extern void StopTicker(void);

/* These need a ticker that PrepareTicker has accepted. */
extern int64_t GetTickPeriod(TickPurpose purpose, int64_t interval_ns, int64_t age_ns);
extern int64_t MeasureTickCost(void);

#endif
