/*
 * chiefs.c
 *	  Finds the costliest rows, and words them.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "history/chiefs.h"
#include "report/text.h"

uint32 *
FindChiefs(const Window *window)
{
	uint32 count = window->sums.census->used.names;
	uint32 *chiefs = palloc(count * sizeof(uint32));

	for (uint32 name = 0; name < count; name++)
		chiefs[name] = name;
	for (uint32 name = count; name-- > 0;)
	{
		uint32 parent = window->sums.names[name].parent;

		if (parent != NO_NAME && window->totals[chiefs[name]].self_us > window->totals[chiefs[parent]].self_us)
			chiefs[parent] = chiefs[name];
	}
	return chiefs;
}

/* Returns NULL if the row ran for longer than it had any one wait. */
static const WaitTotal *
FindChiefWait(const Window *window, uint32 name)
{
	const WaitTotal *chief = NULL;
	int64 running_us = window->totals[name].self_us;

	for (uint32 at = window->totals[name].waits; at != NO_WAITS; at = window->waits[at].next)
	{
		running_us -= window->waits[at].us;
		if (chief == NULL || window->waits[at].us > chief->us)
			chief = &window->waits[at];
	}
	return chief && chief->us > running_us ? chief : NULL;
}

const char *
DescribeChief(const Window *window, uint32 above, uint32 chief, int columns)
{
	const NameEntry *name = &window->sums.names[chief];
	const WaitTotal *wait = HidesWaits(window, chief) ? NULL : FindChiefWait(window, chief);
	StringInfoData text;

	if (window->totals[above].total_us == 0 || above == HIDDEN_NAME)
		return NULL;
	initStringInfo(&text);
	if (chief == above)
		appendStringInfoString(&text, wait ? "" : "running");
	else
		AppendLabel(&text, ImportLabel(window, chief), name->kind, columns, MAX_MULTIBYTE_CHAR_LEN * columns);
	if (wait)
		appendStringInfo(&text, "%s%s", chief == above ? "" : ": ", window->sums.waits[wait->wait].text);
	appendStringInfo(&text, " %.0f%%",
		100.0 * (double) (wait ? wait->us : window->totals[chief].self_us) / (double) window->totals[above].total_us);
	return text.data;
}
