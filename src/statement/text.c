/*
 * text.c
 *	  Finds a statement's own text in a source text that may hold many, and makes labels of texts.
 *
 * A script of ten thousand statements may come as one message. So finding a
 * statement must not take longer the more text comes before it.
 *
 * A Label is the text of one row in a profile or in the history. The exported
 * functions are documented in statement.h.
 */
#include "postgres.h"

#include "compat.h"

#include "common/hashfn.h"
#include "mb/pg_wchar.h"
#include "parser/scansup.h"
#include "tcop/pquery.h"
#include "utils/memutils.h"

#include "statement/normalize.h"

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
Label triggers_label = CONSTANT_LABEL("AFTER triggers", 13);
Label beyond_label = CONSTANT_LABEL("Beyond the history's limits", 14);
Label connecting_label = CONSTANT_LABEL("Connecting", 15);
Label fast_path_label = CONSTANT_LABEL("Fast-path function call", 16);

ClientStatement client;
EnclosingStatement enclosing;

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

		/* In SQL_ASCII the text has the client's encoding, in which only an ASCII byte surely ends a character. */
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
 * How many texts keep their labels cached. A statement is labelled when it is planned and again when it starts, and
 * inner statements may be planned in between.
 */
#define RECENT_LABELS 4

typedef struct RecentText
{
	Label *whole;
	Label *normalized; /* NULL until it is asked for */
} RecentText;

static RecentText recent[RECENT_LABELS];

/* Where the parser last found a statement. "source" may have been freed, so it must not be dereferenced. */
static struct
{
	const char *source;
	int location;
} parsed;

/* The place of a DECLARE in its source text. It lives in the memory of the cursor's portal. */
typedef struct CursorText
{
	MemoryContextCallback tag;
	const char *source; /* the portal's copy */
	int location;
	int length;
	int after; /* as in ClientStatement */
} CursorText;

void
NoteParsedLocation(const char *source, int location)
{
	parsed.source = source;
	parsed.location = location;
}

/* Is the location within the text? Another module may have paired a plan with a shorter text than it was made of. */
static bool
FitsSource(const char *source, int location)
{
	return source == debug_query_string || (source == parsed.source && location == parsed.location) ||
		strnlen(source, location) == location;
}

/*
 * Gives a plan without a location that of the enclosing or the client's statement. A plan inside EXPLAIN or the like
 * has the location 0 and no length, and a rule's action has the location -1.
 */
static inline void
InheritLocation(const char *source, int *location, int *length)
{
	if (enclosing.source && (*location < 0 || (*location == 0 && *length == 0)) &&
		IsSameSource(source, enclosing.source))
	{
		*location = enclosing.location;
		*length = enclosing.length;
	}
	else if (*location < 0 && client.is_known && source == client.source)
	{
		*location = client.location;
		*length = client.length;
	}
}

StatementText
CutStatement(const char *source, int location, int length)
{
	StatementText text = {source ? source : "", 0};
	bool is_located;

	InheritLocation(source, &location, &length);
	is_located = source && location >= 0 && FitsSource(source, location);
	text.start += is_located ? location : 0;
	text.length = (int) (is_located && length > 0 ? strnlen(text.start, length) : strlen(text.start));

	while (text.length > 0 && scanner_isspace(text.start[0]))
		text.start++, text.length--;
	while (text.length > 0 && (scanner_isspace(text.start[text.length - 1]) || text.start[text.length - 1] == ';'))
		text.length--;

	/* Without a location the text is the whole source, whose other statements may hold a password. */
	if (!is_located && memchr(text.start, ';', text.length))
		text.length = 0;
	return text;
}

/* This reset callback does nothing. FindResetCallback uses its address to find a portal's CursorText. */
static void
TagCursorText(void *unused)
{
}

void
RememberCursorText(const QueryDesc *desc)
{
	CursorText *text;

	Assert(enclosing.utility == T_DeclareCursorStmt);
	if (ActivePortal == NULL || ActivePortal->sourceText != desc->sourceText)
		return;
	text = MemoryContextAlloc(ActivePortal->portalContext, sizeof(CursorText));
	*text = (CursorText){{TagCursorText, text}, desc->sourceText, enclosing.location, enclosing.length, 0};
	if (client.is_known && client.source == enclosing.source && client.location == enclosing.location)
		text->after = client.after;
	MemoryContextRegisterResetCallback(ActivePortal->portalContext, &text->tag);
}

/* If the query is a portal's, then the parent of its es_query_cxt is the portal's context. */
StatementText
CutQueryText(const QueryDesc *desc)
{
	MemoryContext portal = desc->estate ? desc->estate->es_query_cxt->parent : NULL;
	const CursorText *cursor = portal ? FindResetCallback(portal, TagCursorText) : NULL;

	if (cursor && cursor->source == desc->sourceText)
		return CutStatement(desc->sourceText, cursor->location, cursor->length);
	return CutStatement(desc->sourceText, desc->plannedstmt->stmt_location, desc->plannedstmt->stmt_len);
}

StatementText
CutPortalText(const PortalData *portal)
{
	const CursorText *cursor = FindResetCallback(portal->portalContext, TagCursorText);
	const PlannedStmt *stmt = portal->stmts != NIL ? linitial(portal->stmts) : NULL;

	if (cursor)
		return CutStatement(portal->sourceText, cursor->location, cursor->length);
	return CutStatement(portal->sourceText, stmt ? stmt->stmt_location : -1, stmt ? stmt->stmt_len : 0);
}

int
FindEndBeforeCursor(const PortalData *portal)
{
	const CursorText *cursor = FindResetCallback(portal->portalContext, TagCursorText);

	return cursor ? cursor->after : 0;
}

/* Could the text hold a string or a number? Says yes if in doubt, as for a quote within a comment. */
static bool
MayHaveConstant(StatementText text)
{
	for (int i = 1; i < text.length; i++)
		if (text.start[i] == '\'' || text.start[i] == '$' ||
			(isdigit((unsigned char) text.start[i]) && !isalnum((unsigned char) text.start[i - 1]) &&
				text.start[i - 1] != '_'))
			return true;
	return false;
}

bool
MayHashConstant(const Node *utility, StatementText text)
{
	/* The id of an EXPLAIN or a CREATE TABLE AS takes in that of the utility statement within, such as an EXECUTE. */
	while (utility && (IsA(utility, ExplainStmt) || IsA(utility, CreateTableAsStmt)))
	{
		const Node *inner = IsA(utility, ExplainStmt) ? ((const ExplainStmt *) utility)->query
													  : ((const CreateTableAsStmt *) utility)->query;

		if (IsA(inner, Query) && ((const Query *) inner)->utilityStmt == NULL)
			break;
		utility = IsA(inner, Query) ? ((const Query *) inner)->utilityStmt : NULL;
	}
	return !HAS_UTILITY_IDS || utility == NULL || (!IdIgnoresConstants(utility) && MayHaveConstant(text));
}

const char *
SkipBlockComment(const char *text)
{
	int depth = 0;

	do
	{
		bool opens = text[0] == '/' && text[1] == '*';
		bool closes = text[0] == '*' && text[1] == '/';

		depth += opens - closes;
		text += opens || closes ? 2 : 1;
	} while (depth > 0 && *text != '\0');
	return text;
}

const char *
SkipToStatement(const char *text)
{
	for (;;)
	{
		if (*text == ';' || scanner_isspace(*text))
			text++;
		else if (text[0] == '-' && text[1] == '-')
			text += strcspn(text, "\r\n");
		else if (text[0] == '/' && text[1] == '*')
			text = SkipBlockComment(text);
		else
			return text;
	}
}

bool
IsFirstStatement(const char *source, int location)
{
	return location <= 0 || SkipToStatement(source) - source >= location;
}

bool
IsLastStatement(const char *source, int location, int length)
{
	return location < 0 || length <= 0 || *SkipToStatement(source + location + length) == '\0';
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

static pg_noinline Label *
MakeNormalizedLabel(StatementText text)
{
	char *normalized = NormalizeText(text.start, text.length);
	Label *label = MakeTextLabel((StatementText){normalized, (int) strlen(normalized)});

	pfree(normalized);
	return label;
}

Label *
LabelNormalized(StatementText text)
{
	RecentText *known = text.length > 0 ? RememberText(text) : NULL;

	if (known && known->normalized == NULL)
		known->normalized = MakeNormalizedLabel(text);
	return known ? known->normalized : &no_text_label;
}

void
ForgetRecentLabels(void)
{
	for (int i = 0; i < RECENT_LABELS; i++)
		ForgetText(&recent[i]);
}
