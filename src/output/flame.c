/*
 * flame.c
 *	  Draws a flame graph as SVG, for pg_tsc_flamegraph() and the HTML report.
 *
 * A frame is one box of the graph. Each is a nested <svg> element, because such an element clips a label that is too
 * long for it. Widths are percentages, so the graph fits any screen without a script.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "output/report.h"

#define ROW_PIXELS 22
#define TOOLTIP_COLUMNS 2048

/* Frames are drawn widest first, and drawing stops once the output exceeds this size. */
#define MAX_BYTES 600000

/* A frame with a smaller share of the width shows its label only as a tooltip. */
#define MIN_LABELLED_SHARE 0.01

/* A generous guess at how many characters fit across the graph. A label is cut to about its share of them. */
#define COLUMNS_ACROSS 300

/* Frames that spend most of their time in callees have the class "via" and stay grey, so colour marks self time. */
static const char style[] =
	"<style>" TYPE_STYLE ".flame{font:12px system-ui,sans-serif;--paper:#fff;background:var(--paper)}"
	".flame rect{fill:var(--type,#dde1e6);stroke:var(--paper)}"
	".flame text{fill:#14181c;pointer-events:none}.flame svg:hover rect{stroke:#777;stroke-width:4}"
	"@media(prefers-color-scheme:dark){.flame{--paper:#15181c}"
	".flame .via rect{fill:#39414a}.flame .via text{fill:#e4e7ea}}</style>";

/*
 * Sorts frames by descending width, and then by depth. A parent is at least as wide as its child, so every parent
 * sorts before its children, as DrawFrame requires.
 */
static int
CompareWidths(const ListCell *a, const ListCell *b)
{
	const FlameFrame *first = lfirst(a);
	const FlameFrame *second = lfirst(b);

	if (first->total_us != second->total_us)
		return first->total_us > second->total_us ? -1 : 1;
	return first->depth != second->depth ? first->depth - second->depth : strcmp(first->label, second->label);
}

/* Sets every frame's depth, and returns the frames that are wide enough to draw, widest first. */
static List *
ListWideFrames(const List *frames, double all_us)
{
	List *wide = NIL;
	const ListCell *lc;

	foreach (lc, frames)
	{
		FlameFrame *frame = lfirst(lc);

		frame->depth = frame->parent ? frame->parent->depth + 1 : 0;
		if (frame->total_us > 0 && frame->total_us >= MIN_FLAME_SHARE * all_us)
			wide = lappend(wide, frame);
	}
	list_sort(wide, CompareWidths);
	return wide;
}

/* Draws a frame to the right of the siblings that were drawn before it. Its parent must have been drawn already. */
static void
DrawFrame(StringInfo out, FlameFrame *frame, double all_us)
{
	double share = frame->total_us / all_us;
	WaitType type = FindWaitType(frame->label);
	bool has_colour = frame->self_us >= frame->total_us / 2;

	frame->next_us = frame->parent ? frame->parent->next_us : 0;
	if (frame->parent)
		frame->parent->next_us += frame->total_us;

	appendStringInfo(out, "<svg x=\"%.3f%%\" y=\"%d\" width=\"%.3f%%\" height=\"%d\" class=\"%s\">",
		100 * frame->next_us / all_us, frame->depth * ROW_PIXELS, 100 * share, ROW_PIXELS,
		has_colour ? psprintf("t%d", type) : "via");
	appendStringInfo(out, "<title>%s&#10;%s, %.1f%%</title><rect width=\"100%%\" height=\"100%%\"/>",
		Escape(frame->label, TOOLTIP_COLUMNS), FormatDuration(frame->total_us), 100 * share);
	if (share >= MIN_LABELLED_SHARE)
		appendStringInfo(
			out, "<text x=\"4\" y=\"15\">%s</text>", Escape(frame->label, 10 + (int) (COLUMNS_ACROSS * share)));
	appendStringInfoString(out, "</svg>\n");
}

void
DrawFlames(StringInfo out, const List *frames)
{
	double all_us = frames ? ((const FlameFrame *) linitial(frames))->total_us : 0;
	const List *wide = ListWideFrames(frames, all_us);
	StringInfoData body;
	int deepest = 0;
	const ListCell *lc;

	initStringInfo(&body);
	foreach (lc, wide)
	{
		FlameFrame *frame = lfirst(lc);

		CHECK_FOR_INTERRUPTS();
		if (body.len > MAX_BYTES)
			break;
		DrawFrame(&body, frame, all_us);
		deepest = Max(deepest, frame->depth);
	}
	if (wide == NIL)
		appendStringInfoString(&body, "<g class=\"via\"><text x=\"4\" y=\"15\">No time was recorded.</text></g>");
	appendStringInfo(out,
		"<svg xmlns=\"http://www.w3.org/2000/svg\" class=\"flame\" width=\"100%%\" height=\"%d\">%s\n%s</svg>",
		(deepest + 1) * ROW_PIXELS, style, body.data);
}
