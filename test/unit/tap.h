/*
 * tap.h
 *	  Just enough of the Test Anything Protocol for prove.
 */
#ifndef TSC_TAP_H
#define TSC_TAP_H

#include <math.h>
#include <stdbool.h>
#include <stdio.h>

static int tests_run;
static int tests_failed;

static inline void
Report(bool passed, const char *subject, const char *condition)
{
	tests_failed += !passed;
	printf("%sok %d - %s: %s\n", passed ? "" : "not ", ++tests_run, subject, condition);
}

#define CHECK_FOR(subject, condition) Report(condition, subject, #condition)
#define CHECK(condition) Report(condition, __func__, #condition)

static inline bool
Near(double value, double expected, double tolerance)
{
	return fabs(value - expected) <= tolerance;
}

static inline int
DoneTesting(void)
{
	printf("1..%d\n", tests_run);
	return tests_failed > 0;
}

#endif
