/*
 * normalize.c
 *	  Removes from a statement's text what may be secret or differs between executions, and hashes the rest.
 *
 * pg_stat_statements replaces the constants whose locations parse analysis has recorded. That keeps comments, and does
 * not work for a statement that failed or for most utility statements. So we work on the tokens alone:
 *
 *	  ALTER ROLE joe PASSWORD 'secret' -- new        becomes      ALTER ROLE joe PASSWORD $1
 *	  DELETE FROM t WHERE a IN (1, -2, NULL)         becomes      DELETE FROM t WHERE a IN ($1, ...)
 *
 * Each Take function adds tokens to the hash and, if a text is wanted, to the text. All constants and parameters, which
 * we call values, hash alike. The items of a list, the rows of VALUES and the WHEN or ELSE arms of a CASE are each
 * hashed on their own. One whose hash equals that of the item before it is left out of the statement's hash, and its
 * text is replaced by "...". Where the lexer cannot tell whether the rest is part of a constant, the text ends in "..."
 * too. The exported functions are documented in normalize.h.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "statement/excerpt.h"
#include "statement/lexer.h"
#include "statement/normalize.h"
#include "statement/token_hash.h"

/* The queries that check a foreign key begin with this. We keep the 1, because people recognize those queries by it. */
#define EXISTENCE_CHECK "SELECT 1 FROM "

/* Lists are tracked to this depth of nesting. In a deeper one, repeated items are not dropped. */
#define MAX_NESTED_LISTS 32

/* No select list has more than 1664 columns, so a longer number in ORDER BY is no column's position. */
#define MAX_POSITION_DIGITS 4

/* Within this many brackets or more, no number is a position. That also bounds how often IsWholeKey reads a token. */
#define MAX_SORT_DEPTH 32

/*
 * HashColumns may read up to READ_AHEAD bytes beyond its "stop". It does not check for interrupts, so it is given at
 * most MAX_UNCHECKED_BYTES at a time.
 */
#define READ_AHEAD 16
#define MAX_UNCHECKED_BYTES (16 * 1024)

#define NO_DEPTH (-1)

/*
 * What is hashed in the place of a value, a name that TakeName hides, a DO block's body, and an unreadable end. Read as
 * text, each is two control characters, so it cannot be mistaken for a token.
 */
enum
{
	HASHED_VALUE = 0x101,
	HASHED_NAME = 0x102,
	HASHED_BLOCK = 0x103,
	HASHED_ELLIPSIS = 0x104,
};

typedef enum ListKind
{
	LIST_IN,
	LIST_ARRAY,
	LIST_ROWS,
	LIST_ARMS
} ListKind;

/* A list whose end has not been reached. */
typedef struct OpenList
{
	ListKind kind;
	int depth;			/* how many brackets are open around its items */
	int kept_items;		/* how many items have ended and were not dropped as repeats */
	bool is_shortened;	/* the text has "..." after the last item that was kept */
	TokenKind before;	/* the token before its keyword */
	uint64 hash_before; /* the hash before its keyword */
	uint64 outer_hash;	/* the hash up to the last item that was kept */
	uint64 last_item;	/* that item's own hash */
	int64 text_length;	/* the state of the Writer when the current item began */
	int64 last_number;
	int values; /* Normalizer.values at that time */
} OpenList;

typedef struct Writer
{
	Excerpt excerpt;
	bool keeps_names;
	const char *gap;		 /* the end of the last token that was written */
	const char *kept_number; /* the 1 of EXISTENCE_CHECK, or NULL */
	int64 last_number;		 /* the n of the last $n that has replaced a constant */
	int64 highest_parameter;
	int64 from_offset; /* where the first FROM outside brackets is in the normalized text, or 0 */
} Writer;

typedef struct Normalizer
{
	Lexer lexer;
	uint64 hash;		/* of the current item of the innermost list, or else of the statement */
	Writer *writer;		/* NULL if only the hash is wanted */
	TokenKind previous; /* the last token that was taken */
	bool is_block;		/* the text is PL/pgSQL, whose DECLARE, EXECUTE and FETCH are not those of SQL */
	bool may_enclose;	/* an EXECUTE or a DECLARE here would be a command, alone or within EXPLAIN or CREATE */
	int depth;			/* how many brackets are open */
	int set_depth;		/* the depth of the SET clause that we are in, or NO_DEPTH */
	uint32 sort_depths; /* a DepthBit for each open GROUP BY, ORDER BY or DISTINCT ON, and each bracket that is a key of
						   one */
	uint32 group_depths; /* those of sort_depths that belong to a GROUP BY; the other bits mean nothing */
	int comma_depth;	 /* the depth at which a comma ends an item of the innermost list, or NO_DEPTH */
	int values;			 /* how many constants and parameters have been taken */
	int list_count;
	OpenList *lists;
} Normalizer;

static uint64 Normalize(StatementText text, TextOrigin origin, Writer *writer, bool is_block);

/*
 * Writing
 */

static void
WriteString(Writer *writer, const char *string)
{
	AppendToExcerpt(&writer->excerpt, string, (int64) strlen(string));
}

/* Writes "text" in the place of a token, after the white space before it. A gap with a comment becomes one space. */
static void
WriteInPlace(Writer *writer, Token token, const char *text, int length)
{
	const char *gap = writer->gap ? writer->gap : token.start;
	const char *at = gap;

	while (at < token.start && ClassOf(*at) == BYTE_SPACE)
		at++;
	if (at < token.start)
		WriteString(writer, " ");
	else if (at > gap)
		AppendToExcerpt(&writer->excerpt, gap, at - gap);
	AppendToExcerpt(&writer->excerpt, text, length);
	writer->gap = token.start + token.length;
}

static void
WriteValue(Writer *writer, Token token)
{
	char text[1 + MAXINT8LEN + 1] = "$";

	if (token.kind == TOKEN_PARAMETER)
	{
		int64 number = 0;

		for (int i = 1; i < token.length && number <= PG_INT32_MAX; i++)
			number = number * 10 + token.start[i] - '0';
		writer->highest_parameter = Max(writer->highest_parameter, number);
	}
	if (token.kind == TOKEN_PARAMETER || token.start == writer->kept_number)
		WriteInPlace(writer, token, token.start, token.length);
	else
		WriteInPlace(writer, token, text, 1 + pg_lltoa(++writer->last_number, text + 1));
}

/*
 * Single tokens
 */

/* Takes a token as it is. */
static inline void
TakeToken(Normalizer *state, Token token)
{
	state->hash = MixToken(state->hash, token, state->lexer.end);
	state->previous = token.kind;
	if (state->writer)
		WriteInPlace(state->writer, token, token.start, token.length);
}

static void
TakeNextToken(Normalizer *state)
{
	TakeToken(state, ReadToken(&state->lexer));
}

static inline void
TakeBareValue(Normalizer *state, Token token)
{
	state->hash = Mix(state->hash, HASHED_VALUE);
	state->previous = TOKEN_PARAMETER;
	state->values++;
	if (state->writer)
		WriteValue(state->writer, token);
}

/*
 * Takes the name of a cursor, a savepoint or a prepared statement, if the next token is a name. Drivers make such names
 * up, so they all hash alike, and are written as "?" unless the Writer has keeps_names.
 */
static void
TakeName(Normalizer *state)
{
	Token name;

	if (!IsName(PeekToken(&state->lexer)))
		return;
	name = ReadToken(&state->lexer);
	state->hash = Mix(state->hash, HASHED_NAME);
	state->previous = TOKEN_WORD;
	if (state->writer && state->writer->keeps_names)
		WriteInPlace(state->writer, name, name.start, name.length);
	else if (state->writer)
		WriteInPlace(state->writer, name, "?", 1);
}

static bool
IsSign(Token token)
{
	return token.kind == TOKEN_OPERATOR && token.length == 1 && (*token.start == '-' || *token.start == '+');
}

/* If this token is a sign and a number follows, reads that number and makes one token of the two. */
static bool
JoinSignedNumber(Normalizer *state, Token *token)
{
	if (!IsSign(*token) || PeekToken(&state->lexer).kind != TOKEN_NUMBER)
		return false;
	ReadToken(&state->lexer);
	*token = (Token){token->start, (int) (state->lexer.next - token->start), TOKEN_NUMBER};
	return true;
}

static bool
ExpectsOperand(const Normalizer *state)
{
	return state->previous == TOKEN_OPERATOR || state->previous == TOKEN_OPEN || state->previous == TOKEN_COMMA ||
		state->previous >= WORD_BEFORE_OPERAND;
}

static Token
PeekSecondToken(const Normalizer *state)
{
	Lexer ahead = state->lexer;

	ReadToken(&ahead);
	return ReadToken(&ahead);
}

/*
 * Values and their casts
 */

static OpenList *
InnermostList(const Normalizer *state)
{
	return state->list_count > 0 ? &state->lists[state->list_count - 1] : NULL;
}

/* Does this token go on with the name of a type, as in timestamp(3) with time zone or public.mood[]? */
static bool
ContinuesType(const Normalizer *state, Token token, bool is_in_brackets)
{
	if (is_in_brackets)
		return token.kind == TOKEN_NUMBER || token.kind == TOKEN_COMMA || token.kind == TOKEN_CLOSE || IsName(token);
	if (state->previous == TOKEN_CAST || state->previous == TOKEN_DOT)
		return IsName(token);
	return token.kind == TOKEN_CAST || token.kind == TOKEN_DOT || token.kind == TOKEN_OPEN ||
		IsWord(token, "precision") || IsWord(token, "varying") || IsWord(token, "with") || IsWord(token, "without") ||
		IsWord(token, "time") || IsWord(token, "zone");
}

/*
 * Is the value just taken in a place where drivers fill in columns? That is an item of a list, a column of a VALUES
 * row, a result of a CASE, or what SET assigns. "before" is the token before the value.
 */
static bool
IsFilledIn(const Normalizer *state, TokenKind before)
{
	const OpenList *list = InnermostList(state);

	if (list && state->depth == list->depth + (list->kind == LIST_ROWS))
		return before != TOKEN_OPERATOR;
	return state->depth == state->set_depth && before == TOKEN_OPERATOR;
}

/* Is the very next byte a comma or a closing parenthesis? That follows most values, and spares us a PeekToken. */
static inline bool
IsAtPunctuation(const Lexer *lexer)
{
	return lexer->next < lexer->end && (*lexer->next == ',' || *lexer->next == ')');
}

/*
 * Takes any casts of the value that was just taken. "before" is the token before that value. A driver adds a cast to a
 * date but not to a NULL in the same place, or picks an integer type by the value. So a cast does not count in the hash
 * where IsFilledIn is true, nor where another cast overrides it, as in ('{1}'::int2[])::integer[].
 */
static void
TakeCasts(Normalizer *state, TokenKind before)
{
	uint64 hash = state->hash;
	int depth = state->depth;

	if (IsAtPunctuation(&state->lexer) || PeekToken(&state->lexer).kind != TOKEN_CAST)
		return;
	while (ContinuesType(state, PeekToken(&state->lexer), state->depth > depth))
	{
		Token token = ReadToken(&state->lexer);

		state->depth += (token.kind == TOKEN_OPEN) - (token.kind == TOKEN_CLOSE);
		if (token.kind == TOKEN_NUMBER)
			TakeBareValue(state, token);
		else
			TakeToken(state, token);
	}
	if (IsFilledIn(state, before) ||
		(before == TOKEN_OPEN && PeekToken(&state->lexer).kind == TOKEN_CLOSE &&
			PeekSecondToken(state).kind == TOKEN_CAST))
		state->hash = hash;
}

static void
TakeValue(Normalizer *state, Token token)
{
	TokenKind before = state->previous;

	TakeBareValue(state, token);
	TakeCasts(state, before);
}

/* Does this TRUE, FALSE, NULL or DEFAULT stand as a value? NOT NULL, ON NULL and COPY's NULL 'text' are syntax. */
static bool
IsValueWord(const Normalizer *state, Token word)
{
	const OpenList *list = InnermostList(state);

	if (!ExpectsOperand(state))
		return false;
	if (word.kind == WORD_DEFAULT)
		return list && list->kind == LIST_ROWS;
	return word.kind == WORD_TRUE_OR_FALSE ||
		(state->previous != WORD_NOT && state->previous != WORD_ON && PeekToken(&state->lexer).kind != TOKEN_STRING);
}

/*
 * Positions of columns
 *
 * The number in ORDER BY 2 is kept, since another position makes another query. A number is a position if it is a whole
 * "key" of GROUP BY, ORDER BY or DISTINCT ON. Brackets may stand around a key. In GROUP BY they may hold several,
 * as in ROLLUP (1, (2, 3)).
 */

static inline uint32
DepthBit(int depth)
{
	return depth < MAX_SORT_DEPTH ? 1U << depth : 0;
}

/* Notes that keys begin at the present depth. */
static void
BeginKeys(Normalizer *state, bool are_grouped)
{
	uint32 bit = DepthBit(state->depth);

	state->sort_depths |= bit;
	state->group_depths = are_grouped ? state->group_depths | bit : state->group_depths & ~bit;
}

static inline bool
IsGrouping(const Normalizer *state)
{
	return (state->group_depths & DepthBit(state->depth)) != 0;
}

/* In PL/pgSQL we would miss the clause's end, and keep the 1234 of ORDER BY a LOOP RAISE 'pin %', 1234. */
static inline bool
IsAtKey(const Normalizer *state)
{
	return state->sort_depths != 0 && (state->sort_depths & DepthBit(state->depth)) && !state->is_block &&
		(state->previous == WORD_GROUP_OR_ORDER || state->previous == TOKEN_COMMA || state->previous == TOKEN_OPEN);
}

/* Does this token make the number or the bracket before it a part of an expression? */
static bool
ContinuesExpression(Token token)
{
	return token.kind == TOKEN_OPERATOR || token.kind == TOKEN_CAST || token.kind == TOKEN_DOT ||
		token.kind == WORD_IN || token.kind == WORD_IS || token.kind == WORD_NOT || IsWord(token, "between") ||
		IsWord(token, "overlaps") || IsWord(token, "operator") || IsWord(token, "isnull") || IsWord(token, "notnull");
}

static bool
IsPosition(const Normalizer *state, Token number)
{
	return IsAtKey(state) && number.length <= MAX_POSITION_DIGITS && !ContinuesExpression(PeekToken(&state->lexer));
}

/* Is the bracket that has just been opened a whole key, unlike the first in ORDER BY (1234, a) < (b, c)? */
static bool
IsWholeKey(Lexer ahead, bool may_hold_several)
{
	for (int depth = 1; depth > 0;)
	{
		Token token = ReadToken(&ahead);

		if (token.kind == TOKEN_END || token.kind == TOKEN_SEMICOLON || token.kind == WORD_SELECT ||
			(token.kind == TOKEN_COMMA && !may_hold_several))
			return false;
		depth += (token.kind == TOKEN_OPEN) - (token.kind == TOKEN_CLOSE);
	}
	return !ContinuesExpression(ReadToken(&ahead));
}

static inline void
TakeOpen(Normalizer *state, Token bracket)
{
	bool is_key = IsAtKey(state) && IsWholeKey(state->lexer, IsGrouping(state));
	bool is_grouped = is_key && IsGrouping(state);

	state->depth++;
	if (is_key)
		BeginKeys(state, is_grouped);
	TakeToken(state, bracket);
}

/* Takes ROLLUP, CUBE or GROUPING SETS. If that begins a key of GROUP BY, the bracket after it holds further keys. */
static void
TakeGroupingWord(Normalizer *state, Token word)
{
	bool is_at_key = IsAtKey(state) && IsGrouping(state);

	TakeToken(state, word);
	if (is_at_key && IsWord(PeekToken(&state->lexer), "sets"))
		TakeNextToken(state);
	if (is_at_key && PeekToken(&state->lexer).kind == TOKEN_OPEN)
		state->previous = WORD_GROUP_OR_ORDER;
}

static void
TakeDistinct(Normalizer *state, Token word)
{
	TakeToken(state, word);
	if (PeekToken(&state->lexer).kind != WORD_ON || PeekSecondToken(state).kind != TOKEN_OPEN)
		return;
	TakeNextToken(state);
	TakeNextToken(state);
	state->depth++;
	BeginKeys(state, false);
}

/*
 * Lists
 */

static void
SetListCount(Normalizer *state, int count)
{
	const OpenList *list;

	state->list_count = count;
	list = InnermostList(state);
	state->comma_depth = list && (list->kind == LIST_IN || list->kind == LIST_ARRAY) ? list->depth : NO_DEPTH;
}

/* Begins an item, and notes the Writer's state so that EndItem can take back the item and the comma before it. */
static void
BeginItem(Normalizer *state, OpenList *list)
{
	state->hash = HASH_SEED;
	list->values = state->values;
	if (state->writer)
	{
		list->text_length = state->writer->excerpt.length;
		list->last_number = state->writer->last_number;
	}
}

/*
 * Keeps the current item, or drops it if it repeats the item before. An item without any value, as in ARRAY[a, a], was
 * not filled in by a driver, so it is kept unless it is a row of VALUES.
 */
static void
EndItem(Normalizer *state, OpenList *list)
{
	if (list->kept_items == 0 || state->hash != list->last_item ||
		(state->values == list->values && list->kind != LIST_ROWS))
	{
		list->outer_hash = Mix(list->outer_hash, state->hash);
		list->last_item = state->hash;
		list->kept_items++;
		list->is_shortened = false;
	}
	else if (state->writer)
	{
		state->writer->excerpt.length = list->text_length;
		state->writer->last_number = list->last_number;
		if (!list->is_shortened)
			WriteString(state->writer, list->kind == LIST_ARMS ? " " ELLIPSIS : ", " ELLIPSIS);
		list->is_shortened = true;
	}
}

/* Takes the comma between two items, which belongs to the hash of neither. */
static void
TakeSeparator(Normalizer *state, Token comma)
{
	OpenList *list = InnermostList(state);

	EndItem(state, list);
	BeginItem(state, list);
	TakeToken(state, comma);
	state->hash = HASH_SEED;
}

/* Takes a keyword that begins a list, and the opening bracket of IN or ARRAY. */
static void
BeginList(Normalizer *state, Token keyword, ListKind kind)
{
	OpenList list = {.kind = kind, .before = state->previous, .hash_before = state->hash};

	TakeToken(state, keyword);
	if (state->list_count == MAX_NESTED_LISTS)
		return;
	if (kind == LIST_IN || kind == LIST_ARRAY)
	{
		TakeNextToken(state);
		state->depth++;
	}
	list.depth = state->depth;
	list.outer_hash = state->hash;
	BeginItem(state, &list);
	state->lists[state->list_count] = list;
	SetListCount(state, state->list_count + 1);
}

/* Ends the innermost list and returns it. The result is valid until the next BeginList. */
static const OpenList *
EndList(Normalizer *state)
{
	OpenList *list = InnermostList(state);

	EndItem(state, list);
	state->hash = list->outer_hash;
	SetListCount(state, state->list_count - 1);
	return list;
}

static bool
BeginsQuery(Token token)
{
	return token.kind == WORD_SELECT || token.kind == WORD_VALUES || IsWord(token, "with");
}

/* Takes IN, ARRAY or VALUES, each of which has other uses than to begin a list. */
static void
TakeListWord(Normalizer *state, Token word)
{
	Token bracket = PeekToken(&state->lexer);

	/* This ends the clause in GROUP BY a UNION VALUES (1), (2). */
	if (word.kind == WORD_VALUES)
		state->sort_depths &= ~DepthBit(state->depth);
	if (bracket.kind != TOKEN_OPEN || *bracket.start != (word.kind == WORD_ARRAY ? '[' : '(') ||
		(word.kind == WORD_IN && BeginsQuery(PeekSecondToken(state))))
		TakeToken(state, word);
	else if (word.kind != WORD_IN)
		BeginList(state, word, word.kind == WORD_ARRAY ? LIST_ARRAY : LIST_ROWS);
	else
		BeginList(state, word, LIST_IN);
}

/* Takes a closing bracket, which may end a list or a row. */
static void
TakeClose(Normalizer *state, Token bracket)
{
	const OpenList *list = NULL;

	state->sort_depths &= ~DepthBit(state->depth);
	state->depth = Max(state->depth - 1, 0);
	state->set_depth = state->set_depth > state->depth ? NO_DEPTH : state->set_depth;
	while (state->list_count > 0 && InnermostList(state)->depth > state->depth)
		list = EndList(state);
	TakeToken(state, bracket);

	/* An array of only values hashes as one value, because a driver may write one parameter as ARRAY[1] or as '{}'. */
	if (list && list->kind == LIST_ARRAY && list->kept_items == 1 &&
		(list->last_item == HASH_SEED || list->last_item == Mix(HASH_SEED, HASHED_VALUE)))
	{
		state->hash = Mix(list->hash_before, HASHED_VALUE);
		TakeCasts(state, list->before);
	}
	else if ((list = InnermostList(state)) != NULL && list->kind == LIST_ROWS && list->depth == state->depth)
	{
		if (PeekToken(&state->lexer).kind == TOKEN_COMMA)
			TakeSeparator(state, ReadToken(&state->lexer));
		else
			EndList(state);
	}
}

/* Takes WHEN, ELSE or END, which end an arm if they belong to a CASE. */
static void
TakeArmWord(Normalizer *state, Token word)
{
	OpenList *list = InnermostList(state);
	bool ends_arm = list && list->kind == LIST_ARMS && list->depth == state->depth;

	if (ends_arm && word.kind == WORD_END)
		EndList(state);
	else if (ends_arm)
	{
		EndItem(state, list);
		BeginItem(state, list);
	}
	TakeToken(state, word);
}

/*
 * Statements
 */

static bool
EndsStatement(Token token)
{
	return token.kind == TOKEN_END || token.kind == TOKEN_SEMICOLON;
}

/* Takes the rest of a statement whose last token is a name, such as FETCH 10 FROM c. In CLOSE ALL there is none. */
static void
TakeUpToLastName(Normalizer *state)
{
	Token token;

	while (!EndsStatement(token = PeekToken(&state->lexer)))
	{
		if (IsName(token) && !IsWord(token, "all") && EndsStatement(PeekSecondToken(state)))
		{
			TakeName(state);
			return;
		}
		token = ReadToken(&state->lexer);
		if (token.kind == TOKEN_NUMBER || token.kind == TOKEN_STRING || JoinSignedNumber(state, &token))
			TakeBareValue(state, token);
		else
			TakeToken(state, token);
	}
}

static bool
IsPlpgsql(Token token)
{
	if (token.kind == TOKEN_STRING || token.kind == TOKEN_QUOTED_NAME)
		return token.length == strlen("'plpgsql'") && memcmp(token.start + 1, "plpgsql", strlen("plpgsql")) == 0;
	return IsWord(token, "plpgsql");
}

/* Is the DO block that the lexer is in known to be in PL/pgSQL? If its text is cut, a LANGUAGE may have been lost. */
static bool
IsPlpgsqlBlock(Lexer ahead)
{
	Token token;

	if (ahead.origin != TEXT_PARSED)
		return false;
	while (!EndsStatement(token = ReadToken(&ahead)))
		if (IsWord(token, "language") && !IsPlpgsql(ReadToken(&ahead)))
			return false;
	return !ahead.is_incomplete;
}

/*
 * Takes the body of a DO block in PL/pgSQL, which has the same tokens as SQL. The parser saw the body only as a string,
 * so the quotes within it may not pair up. Unless it is in dollar quotes and passes HasSoundQuotes, we therefore read
 * it only up to its first quote. A body in single quotes that has a prefix or a backslash is taken as one value,
 * because an escape could hide a quote.
 */
static void
TakeBlockBody(Normalizer *state, Token string)
{
	bool has_dollars = *string.start == '$';
	int delimiter =
		has_dollars ? (int) ((const char *) memchr(string.start + 1, '$', string.length - 1) + 1 - string.start) : 1;
	StatementText body = {string.start + delimiter, string.length - 2 * delimiter};
	TextOrigin origin;

	if (!has_dollars && (*string.start != '\'' || memchr(body.start, '\\', body.length)))
	{
		TakeBareValue(state, string);
		return;
	}
	origin = has_dollars && HasSoundQuotes(body) ? TEXT_CUT : TEXT_UNPARSED;
	if (state->writer)
		WriteInPlace(state->writer, string, "$$ ", strlen("$$ "));
	state->hash = Mix(Mix(state->hash, HASHED_BLOCK), Normalize(body, origin, state->writer, true));
	state->previous = TOKEN_STRING;
	if (state->writer)
	{
		WriteString(state->writer, " $$");
		state->writer->gap = string.start + string.length;
	}
}

/* Takes what follows DO, up to and with the body if that is PL/pgSQL. Any other body is left to be taken as a value. */
static void
TakeBlock(Normalizer *state)
{
	if (!IsPlpgsqlBlock(state->lexer))
		return;
	if (IsWord(PeekToken(&state->lexer), "language"))
	{
		TakeNextToken(state);
		if (IsName(PeekToken(&state->lexer)))
			TakeNextToken(state);
		else
			TakeBareValue(state, ReadToken(&state->lexer));
	}
	if (PeekToken(&state->lexer).kind == TOKEN_STRING)
		TakeBlockBody(state, ReadToken(&state->lexer));
}

/* Takes the beginning of a statement, if its first word is one that a name or a block follows. */
static void
TakeFirstWords(Normalizer *state)
{
	Token word = PeekToken(&state->lexer);

	state->depth = 0;
	state->set_depth = NO_DEPTH;
	state->sort_depths = 0;
	state->may_enclose = !state->is_block &&
		(word.kind == WORD_EXECUTE || word.kind == WORD_DECLARE || IsWord(word, "explain") || IsWord(word, "create"));
	if (state->is_block || word.kind != TOKEN_WORD)
		return;
	if (IsWord(word, "fetch") || IsWord(word, "move") || IsWord(word, "close") || IsWord(word, "savepoint") ||
		IsWord(word, "release") || IsWord(word, "deallocate"))
	{
		TakeNextToken(state);
		TakeUpToLastName(state);
	}
	else if (IsWord(word, "rollback"))
	{
		TakeNextToken(state);
		if (IsWord(PeekToken(&state->lexer), "to") || IsWord(PeekSecondToken(state), "to"))
			TakeUpToLastName(state);
	}
	else if (IsWord(word, "prepare"))
	{
		TakeNextToken(state);
		if (!IsWord(PeekToken(&state->lexer), "transaction"))
			TakeName(state);
	}
	else if (IsWord(word, "do"))
	{
		TakeNextToken(state);
		TakeBlock(state);
	}
}

/* A semicolon counts in the hash only if it lies between two statements. */
static void
TakeSemicolon(Normalizer *state, Token semicolon)
{
	uint64 hash;

	while (state->list_count > 0)
		EndList(state);
	hash = state->hash;
	TakeToken(state, semicolon);
	if (hash == HASH_SEED || EndsStatement(PeekToken(&state->lexer)))
		state->hash = hash;
	TakeFirstWords(state);
}

/* Takes EXECUTE or DECLARE, and the name after it if the word is a command, unlike in a trigger's EXECUTE FUNCTION. */
static void
TakeCommandWord(Normalizer *state, Token word)
{
	Token next = PeekToken(&state->lexer);

	TakeToken(state, word);
	if (state->may_enclose && state->depth == 0 && next.kind != WORD_ON && !IsWord(next, "function") &&
		!IsWord(next, "procedure"))
		TakeName(state);
}

/* Takes a keyword that begins a clause, and notes which clause we are in. */
static void
TakeClauseWord(Normalizer *state, Token word)
{
	TakeToken(state, word);
	state->may_enclose &= state->depth > 0;
	state->set_depth = state->set_depth == state->depth ? NO_DEPTH : state->set_depth;
	state->sort_depths &= ~DepthBit(state->depth);
	if (word.kind == WORD_SET)
		state->set_depth = state->depth;
	else if (word.kind == WORD_GROUP_OR_ORDER && IsWord(PeekToken(&state->lexer), "by"))
	{
		TakeNextToken(state);
		if (PeekToken(&state->lexer).kind == WORD_DISTINCT || IsWord(PeekToken(&state->lexer), "all"))
			TakeNextToken(state);
		state->previous = WORD_GROUP_OR_ORDER;
		BeginKeys(state, IsWord(word, "group"));
	}
	else if (word.kind == WORD_FROM && state->depth == 0 && state->writer && state->writer->from_offset == 0)
		state->writer->from_offset = state->writer->excerpt.length - word.length;
}

static void
TakeKeyword(Normalizer *state, Token word)
{
	switch (word.kind)
	{
		case WORD_TRUE_OR_FALSE:
		case WORD_NULL:
		case WORD_DEFAULT:
			if (IsValueWord(state, word))
				TakeValue(state, word);
			else
				TakeToken(state, word);
			break;
		case WORD_NOT:
			/* No operand follows IS NOT, just as none follows IS. */
			word.kind = state->previous == WORD_IS ? WORD_IS : WORD_NOT;
			TakeToken(state, word);
			break;
		case WORD_IN:
		case WORD_ARRAY:
		case WORD_VALUES:
			TakeListWord(state, word);
			break;
		case WORD_CASE:
			BeginList(state, word, LIST_ARMS);
			break;
		case WORD_WHEN_OR_ELSE:
		case WORD_END:
			TakeArmWord(state, word);
			break;
		case WORD_EXECUTE:
		case WORD_DECLARE:
			TakeCommandWord(state, word);
			break;
		case WORD_GROUPING:
			TakeGroupingWord(state, word);
			break;
		case WORD_DISTINCT:
			TakeDistinct(state, word);
			break;
		case WORD_CURRENT:
			TakeToken(state, word);
			if (IsWord(PeekToken(&state->lexer), "of"))
			{
				TakeNextToken(state);
				TakeName(state);
			}
			break;
		case WORD_SELECT:
		case WORD_FROM:
		case WORD_WHERE_OR_RETURNING:
		case WORD_SET:
		case WORD_GROUP_OR_ORDER:
			TakeClauseWord(state, word);
			break;
		default:
			TakeToken(state, word);
	}
}

static void
TakeAnyToken(Normalizer *state, Token token)
{
	/* After a dot, even a reserved word is a column's name. */
	if (token.kind > TOKEN_WORD && state->previous == TOKEN_DOT)
		token.kind = TOKEN_WORD;

	if (token.kind > TOKEN_WORD)
		TakeKeyword(state, token);
	else if (token.kind == TOKEN_STRING || token.kind == TOKEN_PARAMETER ||
		(token.kind == TOKEN_NUMBER && !IsPosition(state, token)) ||
		(token.kind == TOKEN_OPERATOR && ExpectsOperand(state) && JoinSignedNumber(state, &token)))
		TakeValue(state, token);
	else if (token.kind == TOKEN_COMMA && state->depth == state->comma_depth)
		TakeSeparator(state, token);
	else if (token.kind == TOKEN_CLOSE)
		TakeClose(state, token);
	else if (token.kind == TOKEN_SEMICOLON)
		TakeSemicolon(state, token);
	else if (token.kind == TOKEN_OPEN)
		TakeOpen(state, token);
	else
		TakeToken(state, token);
}

/*
 * Hashes names, dots and commas, up to the first token that needs TakeAnyToken, or to about "stop". A long query is
 * mostly a list of columns, and this is several times as fast as ReadToken and TakeAnyToken, with the same result.
 */
static pg_noinline void
HashColumns(Normalizer *state, const char *stop)
{
	const char *at = state->lexer.next;
	const char *after;
	uint64 hash = state->hash;
	TokenKind previous = state->previous;

	for (;;)
	{
		while (ClassOf(*at) == BYTE_SPACE && at < stop)
			at++;
		if ((after = HashName(&hash, at, stop, true)) == NULL)
			break;
		at = after;
		previous = TOKEN_WORD;
		if (*at == '.')
		{
			uint64 qualified = Mix(hash, '.');

			if ((after = HashName(&qualified, at + 1, stop, false)) == NULL)
				break;
			at = after;
			hash = qualified;
		}
		if (*at == ',' && state->depth != state->comma_depth)
		{
			hash = Mix(hash, ',');
			previous = TOKEN_COMMA;
			at++;
		}
		if (*at == ' ')
			at++;
	}
	state->lexer.next = at;
	state->hash = hash;
	state->previous = previous;
}

/* Reads a whole text, and returns its statementid. "writer" may be NULL. */
static uint64
Normalize(StatementText text, TextOrigin origin, Writer *writer, bool is_block)
{
	OpenList lists[MAX_NESTED_LISTS];
	Normalizer state = {.lexer = StartLexer(text, origin),
		.hash = HASH_SEED,
		.writer = writer,
		.is_block = is_block,
		.comma_depth = NO_DEPTH,
		.lists = lists};
	Token token;

	if (writer)
		writer->gap = NULL;
	TakeFirstWords(&state);
	while ((token = ReadToken(&state.lexer)).kind != TOKEN_END)
	{
		TakeAnyToken(&state, token);
		if (writer == NULL && token.kind >= TOKEN_OPERATOR && state.lexer.end - state.lexer.next > READ_AHEAD)
			HashColumns(
				&state, state.lexer.next + Min(state.lexer.end - state.lexer.next - READ_AHEAD, MAX_UNCHECKED_BYTES));
	}
	while (state.list_count > 0)
		EndList(&state);
	if (state.lexer.is_incomplete)
	{
		state.hash = Mix(state.hash, HASHED_ELLIPSIS);
		if (writer)
			WriteString(writer, writer->gap ? " " ELLIPSIS : ELLIPSIS);
	}
	state.hash = Mix(state.hash, 0);
	state.hash ^= state.hash >> 32;
	return state.hash != 0 ? state.hash : 1;
}

uint64
HashNormalized(StatementText text)
{
	return Normalize(text, TEXT_PARSED, NULL, false);
}

/*
 * Does the work of WriteNormalized and NormalizeText. Two things are known only at the end of the text: its highest
 * parameter $n, after which the constants are numbered, and whether it fits. Each can make us write it once more.
 */
static uint64
WriteText(char *buffer, int size, StatementText text, TextOrigin origin, bool keeps_names)
{
	Writer blank = {.excerpt = PlanExcerpt(buffer, size, 0, 0), .keeps_names = keeps_names};
	Writer writer;
	uint64 id;

	if (text.length >= strlen(EXISTENCE_CHECK) && memcmp(text.start, EXISTENCE_CHECK, strlen(EXISTENCE_CHECK)) == 0)
		blank.kept_number = text.start + strlen("SELECT ");
	writer = blank;
	id = Normalize(text, origin, &writer, false);
	if (writer.highest_parameter > 0 && writer.last_number > 0)
	{
		blank.last_number = writer.highest_parameter;
		writer = blank;
		Normalize(text, origin, &writer, false);
	}
	if (writer.excerpt.length >= size)
	{
		blank.excerpt = PlanExcerpt(buffer, size, writer.excerpt.length, writer.from_offset);
		writer = blank;
		Normalize(text, origin, &writer, false);
	}
	FinishExcerpt(&writer.excerpt);
	return id;
}

uint64
WriteNormalized(char *buffer, int size, StatementText text, TextOrigin origin)
{
	return WriteText(buffer, size, text, origin, false);
}

char *
NormalizeText(const char *text, int length)
{
	/* At worst each byte becomes a $n with 11 digits. */
	int size = (int) Min((int64) length * 12 + 16, MAX_LABEL_BYTES + 1);
	char *buffer = palloc(size);

	WriteText(buffer, size, (StatementText){text, length}, TEXT_PARSED, true);
	return buffer;
}

/* A long script may follow the statement, so we avoid strlen, and search ever longer prefixes of the text. */
StatementText
FindFirstStatement(const char *text)
{
	text += strspn(text, "; \t\r\n");
	for (size_t limit = 1024;; limit *= 4)
	{
		int length = (int) strnlen(text, limit);
		Lexer lexer = StartLexer((StatementText){text, length}, TEXT_CUT);
		const char *start = text;
		Token token = {0};

		if (memchr(text, ';', length) != NULL)
			while ((token = ReadToken(&lexer)).kind == TOKEN_SEMICOLON)
				start = lexer.next;
		while (!EndsStatement(token))
			token = ReadToken(&lexer);
		if (token.kind == TOKEN_SEMICOLON)
			return (StatementText){start, (int) (token.start - start)};
		if (length < limit)
			return (StatementText){start, (int) (text + length - start)};
	}
}
