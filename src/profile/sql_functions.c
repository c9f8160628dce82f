/*
 * sql_functions.c
 *	  Takes a SQL function's name from the line that it would add to an error's context.
 *
 * needs_fmgr_hook would tell too, but would keep the planner from inlining the function.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"

#include "profile/sql_functions.h"

#define MAX_OTHER_CALLBACKS 16

typedef void (*ContextFunction)(void *arg);

/* Those that have turned out not to be a SQL function's. SPI's copies its whole text, so none is asked twice. */
static ContextFunction other_callbacks[MAX_OTHER_CALLBACKS];

static char *
AskCallback(ErrorContextCallback *callback)
{
	ErrorContextCallback alone = {NULL, callback->callback, callback->arg};
	char *line;

	error_context_stack = &alone;
	line = GetErrorContextStack();
	error_context_stack = callback;
	return line;
}

/* Returns where the name begins, having ended the line after it; or NULL. The words are in the server's language. */
static const char *
CutOutName(char *line)
{
	const char *pattern = _("SQL function \"%s\"");
	const char *gap = strstr(pattern, "%s");
	char *name = gap && strncmp(line, pattern, gap - pattern) == 0 ? line + (gap - pattern) : NULL;

	for (char *end = name ? name + strlen(name) : NULL; end != name; end--)
	{
		if (strstr(end, gap + 2) == end)
		{
			*end = '\0';
			return name;
		}
	}
	return NULL;
}

static pg_noinline Row *
FindFunctionRow(Record *record, Row *caller, ContextFunction *verdict)
{
	char *line = AskCallback(error_context_stack);
	const char *name = line ? CutOutName(line) : NULL;
	Row *row = caller;

	if (name)
	{
		uint64 key = hash_bytes_extended((const unsigned char *) name, (int) strlen(name), 0);

		row = EnsureRowOfRole(record, caller, key, ROW_FUNCTION, GetUserId(), name);
		row->is_sql_function = row != record->overflow;
	}
	else
		*verdict = error_context_stack->callback;
	if (line)
		pfree(line);
	return row;
}

Row *
FindInnerParent(Record *record, Row *caller)
{
	for (int i = 0; error_context_stack && i < MAX_OTHER_CALLBACKS; i++)
	{
		if (other_callbacks[i] == error_context_stack->callback)
			break;
		if (other_callbacks[i] == NULL)
			return FindFunctionRow(record, caller, &other_callbacks[i]);
	}
	return caller;
}
