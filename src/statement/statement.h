/*
 * statement.h
 *	  The client's statement: what phase it is in, and what its text is.
 *
 * A client waits from the moment its message arrives until the last byte of the
 * answer is sent. Core's hooks cover only parts of that time, and do not say
 * whether they are called for the client's statement or for one inside a function.
 * Two features must agree on the phase and on which statement is the client's: the
 * profile, which times one statement, and the history, which samples the whole server.
 * So hooks/client.c works that out once, keeps it in "client", and tells both of each
 * change. Both show time as a tree of "rows", such as statements, phases and plan nodes.
 *
 * For example, the message "INSERT INTO t VALUES (1); SELECT 2" takes "client" through:
 *
 *	  INSERT: parsing, planning, starting, running, sending
 *	  SELECT: parsing, planning, starting, running, sending, committing
 *	  idle
 *
 * Over the extended protocol a statement spans several messages, with the phase
 * "idle" between them, because the client may pause there. A Parse message ends in the
 * phase "parsing", a Bind in "planning" or "starting", and an Execute in "sending". The
 * Sync then goes straight to "committing".
 */
#ifndef TSC_STATEMENT_H
#define TSC_STATEMENT_H

#include "datatype/timestamp.h"
#include "executor/execdesc.h"
#include "nodes/memnodes.h"
#include "nodes/parsenodes.h"
#include "tcop/tcopprot.h"
#include "utils/portal.h"

/* Adds a value to a 64-bit hash. Saved histories hold such hashes, so the formula must not change. */
static inline uint64
MixKey(uint64 key, uint64 value)
{
	key = (key ^ value) * UINT64CONST(0x9E3779B97F4A7C15);
	return key ^ (key >> 29);
}

/*
 * A statement may skip phases, and an error leads from any of them to idle.
 *
 *	  connecting --> idle --> parsing --> planning --> starting --> running --> sending --> committing
 *					 ^  |		 ^												 |	|		  ^	 |	|
 *					 |  |		 +------ the message holds another statement ----+--|---------|--+	|
 *					 |  +------------------------------ Sync -----------------------|---------+		|
 *					 +----------------------- the message has been handled ---------+---------------+
 */
typedef enum StatementPhase
{
	PHASE_IDLE,		  /* between messages, or in a message of which no hook has told us yet */
	PHASE_CONNECTING, /* until the backend's first transaction commits */
	PHASE_PARSING,	  /* with rewriting, and the table locks that both take */
	PHASE_PLANNING,
	PHASE_STARTING,	  /* ExecutorStart */
	PHASE_RUNNING,	  /* ExecutorRun, ExecutorFinish or ProcessUtility */
	PHASE_SENDING,	  /* the run is over; the portal sends any rows that it stored, and is dropped */
	PHASE_COMMITTING, /* deferred triggers, held cursors, the WAL flush, a wait for a standby */
} StatementPhase;

/* Only hooks/client.c changes "client". In a process without a client, its phase stays PHASE_IDLE. */
typedef struct ClientStatement
{
	StatementPhase phase;
	bool is_known;	 /* the statement is identified, so the fields of the next group are valid */
	bool is_in_hook; /* one of its hooks is in progress, so any other hook is for an inner statement */
	bool has_failed;

	uint32 serial;		/* counts up whenever a statement is identified, once for each of its messages */
	const char *source; /* NULL for a fast-path call; for an EXECUTE, NULL except while its prepared statement runs */
	int location;		/* of the statement within "source", as core gives it */
	int length;
	int after;		   /* where the statement before it in the message ends; 0 if there is none, or that is unknown */
	int64 query_id;	   /* core's, or 0 */
	Oid role;		   /* the current user outside any function */
	NodeTag utility;   /* the type of a utility statement, or T_Invalid */
	bool is_fast_path; /* a function call by the protocol's FunctionCall message */
	const QueryDesc *query;	   /* the plan that last started or ran; compare it, but do not dereference it */
	bool has_more_plans;	   /* rules have made further plans of the statement, which run after "query" */
	TimestampTz message;	   /* when the present message arrived */
	TimestampTz bind_message;  /* in an Execute message, when the portal's Bind arrived; else "message" */
	TimestampTz parsing_since; /* "message", or when the previous statement of the message ended; 0 if unknown */

	/* The state of a statement after its run. The three flags keep their values from one message to the next. */
	bool stores_rows;	/* the portal has stored its rows and sends them after the run, as for RETURNING and FETCH */
	bool awaits_sync;	/* the transaction commits when the client sends Sync */
	bool has_committed; /* the transaction has committed, and has only locks to release and files to remove */
	int sqlstate;		/* of the error in this message, or 0 if the server does not log errors */
} ClientStatement;

extern ClientStatement client __attribute__((visibility("hidden")));

/*
 * The innermost utility statement in progress, if it runs plans of its own: EXPLAIN,
 * CREATE TABLE AS, DECLARE, COPY, REFRESH, and while profiling also EXECUTE. Core gives
 * such a plan the whole source text and no location. Only hooks/utility.c changes "enclosing".
 */
typedef struct EnclosingStatement
{
	const char *source; /* the source text of its plans; NULL if there is no enclosing statement */
	int location;
	int length;
	NodeTag utility;
	bool explains_times; /* an EXPLAIN ANALYZE with TIMING */
	int frame_depth;	 /* NextFrameDepth() when its own plans start; inner statements are nested deeper */
	struct Row *row;	 /* its row in the profile that is being recorded, or NULL */
} EnclosingStatement;

extern EnclosingStatement enclosing __attribute__((visibility("hidden")));

/*
 * text.c: labels, and finding a statement in its source text
 */

/* A longer statement's text is cut. */
#define MAX_LABEL_BYTES (1024 * 1024)

#define ELLIPSIS "..."
#define ELLIPSIS_LENGTH 3

/* The text of a row. It is reference-counted, so that a statement that runs again copies nothing. */
typedef struct Label
{
	const char *text;
	int32 length;
	int32 references;
	uint64 key; /* distinguishes the row from its siblings; for a statement, HashStatement of the whole text */
} Label;

/* The labels of rows outside any plan. Their keys are the same in every process, and in saved histories. */
extern Label parsing_label, planning_label, start_up_label, jit_label, sending_label, storing_label, overflow_label,
	no_text_label, commit_label, commit_text_label, prepare_text_label, untracked_label, triggers_label, beyond_label,
	connecting_label, fast_path_label;

/* Returns a new label with a reference count of 0. With a NULL context, it lasts until its last ReleaseLabel. */
extern Label *MakeLabel(MemoryContext context, const char *text, int length);

/* For code that reads a profile, and frees all its memory at once. */
static inline Label *
MakeTemporaryLabel(const char *text)
{
	return MakeLabel(CurrentMemoryContext, text, (int) strlen(text));
}

static inline Label *
RetainLabel(Label *label)
{
	if (label)
		label->references++;
	return label;
}

static inline void
ReleaseLabel(Label *label)
{
	Assert(label == NULL || label->references > 0);
	if (label && --label->references == 0)
		pfree(label);
}

/* One statement within a source text. It has no terminating zero byte. */
typedef struct StatementText
{
	const char *start;
	int length;
} StatementText;

/*
 * Core copies source texts, for example into portals, so pointers to the same text can differ. IsSameSource takes two
 * texts for the same if they agree in this many leading bytes.
 */
#define COMPARED_BYTES 128

static inline bool
IsSameSource(const char *a, const char *b)
{
	return a && b && (a == b || strncmp(a, b, COMPARED_BYTES) == 0);
}

/* Notes a location that the parser has just found, so that CutStatement need not check that it lies within "source". */
extern void NoteParsedLocation(const char *source, int location);

/*
 * Returns a statement's text, from a location and a length as core has them. A plan without a location gets the text of
 * the enclosing or the client's statement that it is part of. Failing that, it gets the whole source, or an empty text
 * if a semicolon suggests that the source holds several statements.
 */
extern StatementText CutStatement(const char *source, int location, int length);

/* The same for a query, which may be a cursor's whose DECLARE has ended. */
extern StatementText CutQueryText(const QueryDesc *desc);

/* The same for a cursor, which may have outlasted its query by WITH HOLD. */
extern StatementText CutPortalText(const PortalData *portal);

/* Returns where the statement before a cursor's DECLARE ends in the portal's source; 0 if that is not known. */
extern int FindEndBeforeCursor(const PortalData *portal);

/* Saves the enclosing DECLARE's location for the three functions above. Call it when its query has started. */
extern void RememberCursorText(const QueryDesc *desc);

/*
 * Could core's query id of this utility statement be a hash of one of its constants? Such an id must not be kept, since
 * a password could be guessed from it. If "utility" is NULL, the answer is yes.
 */
extern bool MayHashConstant(const Node *utility, StatementText text);

/* Is the statement at this location the first, or the last, in "source"? Comments and semicolons do not count. */
extern bool IsFirstStatement(const char *source, int location);
extern bool IsLastStatement(const char *source, int location, int length);

/* Returns what follows any white space, comments and semicolons at the start of a text. */
extern const char *SkipToStatement(const char *text);

/* Returns the end of the block comment that begins at "text", or the text's zero byte. Such comments nest. */
extern const char *SkipBlockComment(const char *text);

extern uint64 HashStatement(StatementText text);

/*
 * Return a label for a text, either as it is or without its constants and comments (see normalize.h). The label lasts
 * until the next call unless it is retained. The last few are cached, until DISCARD ALL calls ForgetRecentLabels.
 */
extern Label *LabelStatement(StatementText text);
extern Label *LabelNormalized(StatementText text);
extern void ForgetRecentLabels(void);

/*
 * Returns the argument with which "function" is registered as a reset callback of the context, or NULL. Core's queries
 * and prepared statements have no field for our use, so we attach our data to their memory contexts in this way.
 */
static inline void *
FindResetCallback(MemoryContext context, MemoryContextCallbackFunction function)
{
	for (const MemoryContextCallback *callback = context->reset_cbs; callback; callback = callback->next)
		if (callback->func == function)
			return callback->arg;
	return NULL;
}

/*
 * encoding.c: text from other databases. A character that the wanted encoding lacks becomes a question mark.
 */

/* Returns the encoding that this session's text is in: the database's, or for SQL_ASCII the client's. */
extern int TextEncoding(void);
extern char *ConvertText(const char *text, int encoding, int wanted);

/* Converts to TextEncoding(). */
extern char *ImportText(const char *text, int encoding);

/* The same for text in the encoding of "database", which may have been dropped. May return "text" itself. */
extern const char *ImportFromDatabase(const char *text, Oid database);

/*
 * Prepares any text that one of our SQL functions returns. The result is valid in this database, and can be sent to the
 * client even after a function such as left() has cut it. May return "text" itself.
 */
extern const char *ExportText(const char *text);

#endif
