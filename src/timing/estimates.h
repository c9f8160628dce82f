/*
 * estimates.h
 *	  When calls turn hot, and how samples give them their time.
 *
 * Nothing here allocates or fails.
 */
#ifndef TSC_ESTIMATES_H
#define TSC_ESTIMATES_H

#include "sampler/request.h"
#include "timing/running.h"

/* Standard deviations in the half-width of a 95% interval. */
#define Z_95 1.96

/* It lasts for the outermost frame that reads a clock. */
typedef struct Sampling
{
	bool is_requested;
	bool is_wanted; /* for times, and not only for waits */
	bool is_on;		/* a sample has come since it was wanted, so calls may be hot */
	const char *problem;
	Tally *estimated; /* the newest first */
	int64 samples;
} Sampling;

extern Sampling sampling __attribute__((visibility("hidden")));

extern void BeginSampling(void);
extern void EndSampling(void);
extern bool RequestSamples(Purpose purpose);
extern void ApplySamples(const Collection *collection);

extern int64 CallsBeforeHot(TimingMode mode, TimingMode clock);
extern bool WeighBusyCall(Tally *tally);
extern void CloseHotCall(void);
extern void SettleEstimates(const Tally *until);
extern double VarianceSoFar(const Tally *tally);

/* Says whether the call that is about to begin is hot. */
static inline bool
DecideHotCall(Tally *tally)
{
	return tally->calls >= running.hot_calls &&
		((tally->is_hot && running.owner->is_estimated) || WeighBusyCall(tally));
}

#endif
