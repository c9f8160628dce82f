/*
 * stacks.c
 *	  Writes one stack for each line's self time, and one for each of its waits.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "output/output.h"

#define MAX_FRAME_BYTES 200

static void
AppendFrame(StringInfo stack, const char *label)
{
	int start;
	char *last_space;

	if (stack->len > 0)
		appendStringInfoChar(stack, ';');
	start = stack->len;
	AppendOneLine(stack, label, MAX_FRAME_BYTES, MAX_FRAME_BYTES);

	while (stack->len > start && strchr("; ", stack->data[stack->len - 1]))
		stack->data[--stack->len] = '\0';
	if (stack->len == start)
		appendStringInfoChar(stack, '?');
	for (int i = start; i < stack->len; i++)
		if (stack->data[i] == ';')
			stack->data[i] = ',';

	/* The tools would take the end of "LIMIT 10" for the first count of a differential graph. */
	last_space = strrchr(stack->data + start, ' ');
	if (last_space && last_space[1 + strspn(last_space + 1, "0123456789.")] == '\0')
		*last_space = '_';
}

static void
TruncateStack(StringInfo stack, int length)
{
	stack->len = length;
	stack->data[length] = '\0';
}

static void
SendStack(StringInfo stack, int64 us, StackReceiver receive, void *argument)
{
	if (us > 0)
	{
		appendStringInfo(stack, " " INT64_FORMAT, us);
		receive(stack->data, argument);
	}
}

void
FoldStacks(const View *view, StackReceiver receive, void *argument)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr stack", ALLOCSET_DEFAULT_SIZES);
	int *lengths = palloc(view->count * sizeof(int));
	MemoryContext caller;
	StringInfoData stack;

	initStringInfo(&stack);
	caller = MemoryContextSwitchTo(scratch);
	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];
		int64 rest_us = line->self_us;

		CHECK_FOR_INTERRUPTS();
		TruncateStack(&stack, line->parent == NO_LINE ? 0 : lengths[line->parent]);
		AppendFrame(&stack, line->label);
		lengths[i] = stack.len;

		for (int w = 0; w < line->wait_count; w++)
		{
			AppendFrame(&stack, WaitName(line->waits[w].event));
			SendStack(&stack, line->waits[w].us, receive, argument);
			TruncateStack(&stack, lengths[i]);
			rest_us -= line->waits[w].us;
		}
		SendStack(&stack, rest_us, receive, argument);
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}
