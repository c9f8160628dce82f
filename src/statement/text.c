/*
 * text.c
 *	  Makes labels.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "mb/pg_wchar.h"
#include "parser/scansup.h"
#include "utils/memutils.h"

#include "statement/statement.h"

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

/*
 * Finds statements in source texts, at a cost that does not grow with what comes before them.
 */

/* A statement is labelled for planning and again for starting, and others may be planned in between. */
#define RECENT_LABELS 4

typedef struct RecentText
{
	Label *whole;
	Label *normalized; /* NULL until it is asked for */
} RecentText;

static RecentText recent[RECENT_LABELS];

/* The statement that was parsed last, and the last of those that a client sent. Sources are only to compare with. */
static struct
{
	const char *source;
	int location;
	int length;
	TimestampTz message;
} parsed, parsed_for_client;

void
NoteParsed(const char *source, const Query *query, bool is_for_client)
{
	parsed.source = source;
	parsed.location = query->stmt_location;
	parsed.length = query->stmt_len;
	parsed.message = GetCurrentStatementStartTimestamp();
	if (is_for_client)
		parsed_for_client = parsed;
}

/* The parser's own locations fit their text. Other modules may pass a text that they do not. */
static bool
FitsSource(const char *source, int location)
{
	return source == debug_query_string || (source == parsed.source && location == parsed.location) ||
		strnlen(source, location) == location;
}

/* A rule's action has no location of its own. */
static inline void
LocateInClientText(const char *source, int *location, int *length)
{
	if (*location >= 0 || source != parsed_for_client.source ||
		parsed_for_client.message != GetCurrentStatementStartTimestamp())
		return;
	*location = parsed_for_client.location;
	*length = parsed_for_client.length;
}

/*
 * Takes a statement's location and length as core has them. A rule's action and a
 * worker's plan have none, and get no text rather than that of other statements,
 * which may hold a password.
 */
StatementText
CutStatement(const char *source, int location, int length)
{
	StatementText text = {source ? source : "", 0};
	bool is_located;

	LocateInClientText(source, &location, &length);
	is_located = source && location >= 0 && FitsSource(source, location);
	text.start += is_located ? location : 0;
	text.length = (int) (is_located && length > 0 ? strnlen(text.start, length) : strlen(text.start));

	while (text.length > 0 && scanner_isspace(text.start[0]))
		text.start++, text.length--;
	while (text.length > 0 && (scanner_isspace(text.start[text.length - 1]) || text.start[text.length - 1] == ';'))
		text.length--;
	if (!is_located && memchr(text.start, ';', text.length))
		text.length = 0;
	return text;
}

/* A semicolon in a leading comment makes it seem a later one, which loses a row but shows no wrong one. */
bool
IsFirstStatement(const char *source, int location)
{
	if (location < 0 && source == parsed_for_client.source)
		location = parsed_for_client.location;
	return location <= 0 || memchr(source, ';', strnlen(source, location)) == NULL;
}

/* Does only a comment follow, if anything? The location and length must be the parser's. */
bool
IsLastStatement(const char *source, int location, int length)
{
	const char *rest;

	LocateInClientText(source, &location, &length);
	rest = location < 0 || length <= 0 ? "" : source + location + length;
	for (;;)
	{
		rest += strspn(rest, "; \t\r\n");
		if (strncmp(rest, "--", 2) == 0)
			rest += strcspn(rest, "\r\n");
		else if (strncmp(rest, "/*", 2) == 0 && strstr(rest, "*/"))
			rest = strstr(rest, "*/") + 2;
		else
			return *rest == '\0';
	}
}

uint64
HashStatement(StatementText text)
{
	return hash_bytes_extended((const unsigned char *) text.start, text.length, 0);
}

static Label *
MakeTextLabel(StatementText text)
{
	Label *label = RetainLabel(MakeLabel(NULL, text.start, text.length));

	label->key = HashStatement(text);
	return label;
}

static void
ForgetText(RecentText *text)
{
	ReleaseLabel(text->whole);
	ReleaseLabel(text->normalized);
	*text = (RecentText){NULL, NULL};
}

static RecentText *
RememberText(StatementText text)
{
	static unsigned int newest;

	for (RecentText *known = recent; known < recent + RECENT_LABELS; known++)
		if (known->whole && known->whole->length == text.length &&
			memcmp(known->whole->text, text.start, text.length) == 0)
			return known;

	newest = (newest + 1) % RECENT_LABELS;
	ForgetText(&recent[newest]);
	recent[newest].whole = MakeTextLabel(text);
	return &recent[newest];
}

Label *
LabelStatement(StatementText text)
{
	return text.length == 0 ? &no_text_label : RememberText(text)->whole;
}

/* The memory of a statement that fails here goes with its caller's. */
static pg_noinline Label *
MakeNormalizedLabel(const Label *whole)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr scan", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	const char *text = NormalizeText(whole->text, whole->length);
	Label *label = MakeTextLabel((StatementText){text, (int) strlen(text)});

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return label;
}

Label *
LabelNormalized(StatementText text)
{
	RecentText *known = text.length > 0 ? RememberText(text) : NULL;

	if (known && known->normalized == NULL)
		known->normalized = MakeNormalizedLabel(known->whole);
	return known ? known->normalized : &no_text_label;
}

void
ForgetRecentLabels(void)
{
	for (int i = 0; i < RECENT_LABELS; i++)
		ForgetText(&recent[i]);
}
