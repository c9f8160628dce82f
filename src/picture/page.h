/*
 * page.h
 *	  The report: one page of HTML about a window, with no script and nothing to fetch.
 *
 * It reads only the window, which has hidden what the reader may not see.
 */
#ifndef TSC_PAGE_H
#define TSC_PAGE_H

#include "history/suspects.h"
#include "picture/markup.h"

typedef struct ReportPage
{
	StringInfo out;
	const Window *window;
	const Forest *forest;
	const uint32 *chiefs;
	Suspects blockers;
	Suspects changed;
} ReportPage;

extern void WriteReport(StringInfo out, const Window *window, TimestampTz since, TimestampTz until);

/* In findings.c: the few sentences that come first. */
extern void WriteFindings(const ReportPage *page);

/* In tables.c. Each writes a section, if it has anything to show. */
extern void WriteBlockers(const ReportPage *page);
extern void WriteChangedPlans(const ReportPage *page);
extern void WriteStatements(const ReportPage *page);

/* These return markup. */
extern char *QuoteName(const ReportPage *page, uint32 name);
extern char *QuoteChief(const ReportPage *page, uint32 name);
extern char *FormatTimePerCall(const ReportPage *page, uint32 name);

static inline double
PercentOfWindow(const ReportPage *page, int64 us)
{
	return page->window->total_us > 0 ? 100.0 * (double) us / (double) page->window->total_us : 0;
}

#endif
