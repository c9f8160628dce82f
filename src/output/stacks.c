/*
 * stacks.c
 *	  Writes a profile as folded stacks, the input format of flame graph tools.
 *
 * A stack is the labels from the top line down to some line, separated by semicolons, and then a number of
 * microseconds. Each wait of a line is one more frame, and the rest of the line's self time goes to the line itself:
 *
 *	SELECT * FROM orders;Seq Scan on orders;IO:DataFileRead 1500
 *	SELECT * FROM orders;Seq Scan on orders 4200
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "output/output.h"

#define MAX_FRAME_BYTES 200

/*
 * Appends a label as one frame. Semicolons separate frames, so those in the label become commas, or are dropped at its
 * end. An empty label becomes "?".
 */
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

	/*
	 * Flame graph tools read a stack that ends in two numbers as the input of a differential graph. So a label that
	 * ends in a number, such as "LIMIT 10", becomes "LIMIT_10".
	 */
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

/* Appends the time to the stack and passes it to the receiver, unless there is no time. */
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
	int *lengths = palloc(view->count * sizeof(int)); /* of each line's stack, which its children extend */
	MemoryContext caller;
	StringInfoData stack;

	initStringInfo(&stack);
	caller = MemoryContextSwitchTo(scratch);
	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];

		CHECK_FOR_INTERRUPTS();
		Assert(line->parent < i);
		TruncateStack(&stack, line->parent == NO_LINE ? 0 : lengths[line->parent]);
		AppendFrame(&stack, line->label);
		lengths[i] = stack.len;

		for (int w = 0; w < line->wait_count; w++)
		{
			AppendFrame(&stack, WaitName(line->waits[w].event));
			SendStack(&stack, line->waits[w].us, receive, argument);
			TruncateStack(&stack, lengths[i]);
		}
		SendStack(&stack, RunningUs(line), receive, argument);
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}
