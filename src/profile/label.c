/*
 * label.c
 *	  Makes labels.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/memutils.h"

#include "profile/label.h"

#define CONSTANT_LABEL(text, key) \
	{ \
		text, sizeof(text) - 1, 1, key \
	}

Label parsing_label = CONSTANT_LABEL("Parsing and locks", 1);
Label planning_label = CONSTANT_LABEL("Planning", 2);
Label start_up_label = CONSTANT_LABEL("Start-up", 3);
Label jit_label = CONSTANT_LABEL("JIT", 4);
Label sending_label = CONSTANT_LABEL("Sending rows", 5);
Label storing_label = CONSTANT_LABEL("Storing rows", 6);
Label overflow_label = CONSTANT_LABEL("Beyond the profile's limits", 7);
Label no_text_label = CONSTANT_LABEL("(a statement without text)", 8);
Label commit_label = CONSTANT_LABEL("Commit", 9);
Label commit_text_label = CONSTANT_LABEL("COMMIT", 10);
Label prepare_text_label = CONSTANT_LABEL("PREPARE TRANSACTION", 11);
Label untracked_label = CONSTANT_LABEL("(track_activities is off)", 12);

Label *
MakeLabel(MemoryContext context, const char *text, int length)
{
	static MemoryContext lasting;
	Label *label;
	char *copy;

	if (lasting == NULL)
		lasting = AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr labels", ALLOCSET_SMALL_SIZES);
	if (length > MAX_LABEL_BYTES)
	{
		length = pg_mbcliplen(text, length, MAX_LABEL_BYTES);

		/* The characters are the client's, and only an ASCII byte is sure to begin one. */
		while (GetDatabaseEncoding() == PG_SQL_ASCII && length > 0 && IS_HIGHBIT_SET(text[length - 1]))
			length--;
	}
	label = MemoryContextAlloc(context ? context : lasting, sizeof(Label) + length + 1);
	copy = memcpy(label + 1, text, length);
	copy[length] = '\0';
	*label = (Label){copy, length, 0, 0};
	return label;
}
