/*
 * abbreviate.c
 *	  Shortens the label of a statement, a plan node, a trigger or a lock's holder, by dropping its least useful parts.
 *
 * An ORM's statement begins with hundreds of characters of quoted columns, so cutting its end would leave nothing that
 * tells it from the others. Each of these stages is tried in turn, until the text fits:
 *
 *	  SELECT "books"."id", "books"."title" FROM "books" WHERE "books"."author_id" = $1 ORDER BY "books"."id"
 *	  SELECT books.id, books.title FROM books WHERE books.author_id = $1 ORDER BY books.id
 *	  SELECT ... FROM books WHERE books.author_id = $1 ORDER BY books.id
 *	  SELECT ... FROM books WHERE author_id = $1 ORDER BY id
 *	  SELECT ... FROM books WHERE auth...
 *
 * The result is for people to read, and is not SQL. Nothing here reads a catalog, so an abort callback may use it.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "output/output.h"
#include "statement/lexer.h"

/* Only this many bytes from the beginning of a label are used. */
#define MAX_SEARCHED_BYTES 16384

/* A list of one item that is no longer than this stays, as in "SELECT count(*) FROM". */
#define SHORT_LIST_BYTES 20

/* Each stage includes the earlier ones. */
typedef enum Stage
{
	WITHOUT_QUOTES,
	WITHOUT_LISTS,
	WITHOUT_QUALIFIERS,
} Stage;

/*
 * A statement's text as abbreviated at some Stage. Its "subject" is the first table that it names, with the keyword
 * before it, as in "FROM books". subject and subject_end are byte offsets into the text, or both 0 if there is none.
 */
typedef struct Draft
{
	StringInfoData text;
	int subject;
	int subject_end;
} Draft;

static bool
Fits(const StringInfoData *text, int columns)
{
	return TextWidth(text->data, text->len) <= columns;
}

static bool
IsAnyWord(Token token, const char *const *words)
{
	while (*words && !IsWord(token, *words))
		words++;
	return *words != NULL;
}

#define IS_ANY(token, ...) IsAnyWord(token, (const char *const[]){__VA_ARGS__, NULL})

static bool
PrecedesTable(Token token)
{
	return IS_ANY(token, "from", "join", "into", "update", "table", "only", "on", "copy");
}

/* Appends a token. A quoted name loses its quotes if it is one word without capitals. */
static void
AppendToken(StringInfo out, Token token)
{
	bool is_plain = token.kind == TOKEN_QUOTED_NAME && token.length > 2 && token.start[0] == '"' &&
		(int) strspn(token.start + 1, "abcdefghijklmnopqrstuvwxyz0123456789_") == token.length - 2;

	appendBinaryStringInfo(out, token.start + is_plain, token.length - 2 * is_plain);
}

/*
 * Moves the lexer past a list of columns or values, to the clause or the parenthesis that ends it. For a single short
 * item, returns false and leaves the lexer where it was.
 */
static bool
SkipList(Lexer *lexer)
{
	Lexer ahead = *lexer;
	bool has_several = false;
	int depth = 0;

	for (Token token; (token = PeekToken(&ahead)).kind != TOKEN_END; ReadToken(&ahead))
	{
		if (depth == 0 &&
			(token.kind == TOKEN_CLOSE || token.kind == TOKEN_SEMICOLON ||
				IS_ANY(token, "from", "where", "returning", "on", "union")))
			break;
		depth += (token.kind == TOKEN_OPEN) - (token.kind == TOKEN_CLOSE);
		has_several |= token.kind == TOKEN_COMMA && depth == 0;
	}
	if (!has_several && ahead.next - lexer->next <= SHORT_LIST_BYTES)
		return false;
	*lexer = ahead;
	return true;
}

/*
 * Does a list that may be left out follow this token? If the statement names no table, as in "SELECT f(), g()", its
 * list must stay, because nothing else identifies it.
 */
static bool
PrecedesList(Token token, const Draft *draft, bool is_insert, bool has_table)
{
	if (token.kind == TOKEN_OPEN)
		return is_insert && draft->subject_end > 0 && draft->text.len <= draft->subject_end + (int) strlen(" (");
	return has_table && IS_ANY(token, "select", "set", "values", "returning");
}

static bool
NamesTable(StatementText text)
{
	Lexer lexer = StartLexer(text, TEXT_CUT);

	for (Token token; (token = ReadToken(&lexer)).kind != TOKEN_END;)
		if (IS_ANY(token, "from", "into", "update"))
			return true;
	return false;
}

static void
WriteDraft(Draft *draft, StatementText text, Stage stage)
{
	Lexer lexer = StartLexer(text, TEXT_CUT);
	StringInfo out = &draft->text;
	bool is_insert = IsWord(PeekToken(&lexer), "insert");
	bool has_table = NamesTable(text);
	bool is_in_condition = false;
	const char *copied = text.start;
	Token last = {text.start, 0, TOKEN_END};
	int last_at = 0;

	resetStringInfo(out);
	draft->subject = draft->subject_end = 0;
	for (Token token; (token = ReadToken(&lexer)).kind != TOKEN_END; last = token, copied = lexer.next)
	{
		bool follows_subject = out->len > 0 && out->len == draft->subject_end && token.start == copied;

		if (token.start > copied && out->len > 0)
			appendStringInfoChar(out, ' ');
		is_in_condition = IS_ANY(token, "where", "by") || (is_in_condition && !IS_ANY(token, "from", "join"));
		if (stage >= WITHOUT_QUALIFIERS && is_in_condition && IsName(token) && *lexer.next == '.' &&
			lexer.next[1] != '.')
		{
			ReadToken(&lexer);
			continue;
		}
		if (draft->subject_end == 0 && IsName(token) && PrecedesTable(last) && !PrecedesTable(token))
		{
			draft->subject = last_at;
			follows_subject = true;
		}
		last_at = out->len;
		AppendToken(out, token);
		if (follows_subject && (IsName(token) || token.kind == TOKEN_DOT))
			draft->subject_end = out->len;
		if (stage >= WITHOUT_LISTS && PrecedesList(token, draft, is_insert, has_table) && SkipList(&lexer))
			appendStringInfoString(out, token.kind == TOKEN_OPEN ? ELLIPSIS : " " ELLIPSIS);
	}

	/* The lexer stops before an unterminated string or comment, so copy the rest of the text as it is. */
	if (lexer.is_incomplete)
		appendBinaryStringInfo(out, copied, (int) (text.start + text.length - copied));
}

/* Appends a draft that is too wide. It loses its end, and its middle too if the table's name would be lost. */
static void
AppendCut(StringInfo out, const Draft *draft, int columns)
{
	const char *text = draft->text.data;
	int subject_columns = TextWidth(text + draft->subject, draft->subject_end - draft->subject) +
		(text[draft->subject_end] != '\0' ? ELLIPSIS_LENGTH : 0);
	int head_columns = Max(columns - subject_columns - 1, (int) strlen("SELECT " ELLIPSIS));
	int start = out->len;

	if (TextWidth(text, draft->subject) > head_columns + (int) strlen(" INTO"))
	{
		AppendOneLine(out, text, head_columns, MAX_SEARCHED_BYTES);
		appendStringInfoChar(out, ' ');
	}
	else
		appendBinaryStringInfo(out, text, draft->subject);
	AppendOneLine(out, text + draft->subject,
		Max(columns - TextWidth(out->data + start, out->len - start), subject_columns), MAX_SEARCHED_BYTES);

	/* The cut may have fallen within an ellipsis that stands for a list, which leaves too many dots. */
	while (strcmp(out->data + Max(out->len - ELLIPSIS_LENGTH - 1, 0), "." ELLIPSIS) == 0)
		out->data[--out->len] = '\0';
}

static void
AppendStatement(StringInfo out, StatementText text, int columns)
{
	Draft draft;

	initStringInfo(&draft.text);
	for (Stage stage = WITHOUT_QUOTES; stage <= WITHOUT_QUALIFIERS; stage++)
	{
		WriteDraft(&draft, text, stage);
		if (Fits(&draft.text, columns))
			break;
	}
	if (Fits(&draft.text, columns))
		appendStringInfoString(out, draft.text.data);
	else
		AppendCut(out, &draft, Max(columns, (int) strlen("SELECT " ELLIPSIS)));
	pfree(draft.text.data);
}

/* If the text is too wide, cuts the first occurrence of "words" in it down to its first "kept" bytes. */
static void
DropWords(StringInfo text, const char *words, int kept, int columns)
{
	char *at = Fits(text, columns) ? NULL : strstr(text->data, words);

	if (at == NULL)
		return;
	memmove(at + kept, at + strlen(words), strlen(at + strlen(words)) + 1);
	text->len = (int) strlen(text->data);
}

/* Shortens "Index Scan using books_pkey on books b" in place, at most to "Index Scan books_pkey". */
static void
AbbreviateNode(StringInfo text, int columns)
{
	char *on = strstr(text->data, " on ");
	const char *using = strstr(text->data, " using ");
	char *table = on ? on + strlen(" on ") : NULL;
	char *end = table;

	for (bool is_quoted = false; end && *end != '\0' && (*end != ' ' || is_quoted); end++)
		is_quoted ^= *end == '"';
	if (end)
		*end = '\0';
	text->len = (int) strlen(text->data);

	if (on == NULL || using == NULL || using > on)
		return;

	/* An index's name mostly begins with its table's, which then need not be repeated. */
	if (!Fits(text, columns + (int) strlen("using ")) && strstr(using, table) < on)
		text->data[text->len = (int) (on - text->data)] = '\0';
	DropWords(text, " using ", 1, columns);
}

/* Returns the length of the words before a blocker's statement, such as "Blocked by idle: "; or 0 if there are none. */
static int
MeasureBlockersPrefix(const char *label)
{
	int length = 0;

	for (int state = 0; state < HOLDER_STATES && StartsWith(label, BLOCKED_BY); state++)
		if (StartsWith(label + strlen(BLOCKED_BY), holder_prefixes[state]))
			length = Max(length, (int) (strlen(BLOCKED_BY) + strlen(holder_prefixes[state])));
	return length;
}

char *
AbbreviateLabel(const char *label, RowKind kind, int columns)
{
	StringInfoData line;
	StringInfoData out;
	int prefix = kind == ROW_BLOCKER ? MeasureBlockersPrefix(label) : 0;
	int length;

	initStringInfo(&line);
	AppendOneLine(&line, label, MAX_SEARCHED_BYTES, MAX_SEARCHED_BYTES);
	if (Fits(&line, columns))
		return line.data;
	if (kind == ROW_NODE || kind == ROW_PLAN)
		AbbreviateNode(&line, columns);
	if (kind == ROW_TRIGGER)
		DropWords(&line, "Trigger for constraint ", (int) strlen("Trigger "), columns);
	if (kind != ROW_STATEMENT && kind != ROW_BLOCKER)
		return line.data;

	/* The lexer gets the original label, because a line break may be what ends a comment. */
	initStringInfo(&out);
	appendBinaryStringInfo(&out, label, prefix);
	label += prefix;
	length = (int) strnlen(label, MAX_SEARCHED_BYTES);
	AppendStatement(
		&out, (StatementText){label, pg_encoding_mbcliplen(TextEncoding(), label, length, length)}, columns - prefix);
	resetStringInfo(&line);
	AppendOneLine(&line, out.data, MAX_SEARCHED_BYTES, MAX_SEARCHED_BYTES);
	pfree(out.data);
	return line.data;
}

void
AppendLabel(StringInfo out, const char *label, RowKind kind, int max_columns, int max_bytes)
{
	char *text = AbbreviateLabel(label, kind, max_columns);

	AppendOneLine(out, text, max_columns, max_bytes);
	pfree(text);
}
