/*
 * pace.h
 *	  Whether sampling pays. A pure function of measured costs.
 */
#ifndef TSC_PACE_H
#define TSC_PACE_H

#include <stdbool.h>

typedef struct Pace
{
	double calls;		 /* of the run's hot nodes, so far */
	double calls_per_ms; /* of the same, of late */
	double read_ns;		 /* the cost of reading the clock; a call takes two */
	double tick_ns;		 /* the cost of a tick */
	double period_ns;	 /* between ticks, if the run were sampled now */
} Pace;

extern bool ShouldSample(const Pace *pace, bool is_sampling);

#endif
