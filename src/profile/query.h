/*
 * query.h
 *	  A query's place in the profile, from its start-up through each of its runs.
 */
#ifndef TSC_QUERY_H
#define TSC_QUERY_H

#include "profile/plans.h"
#include "profile/statement.h"
#include "timing/running.h"

/* Every query that we time is one of these. One without a text is not profiled. */
typedef struct ProfiledQuery
{
	Label *text;
	Oid role;
	PlanInfo *plan;		/* may go before the query does, if that fails */
	Record *own_record; /* if a client's portal runs it */

	/* The last two hold in the record with this serial number. */
	uint64 placed_in;
	Row *caller;
	Row *statement;
	bool has_tallies; /* of that statement, or private ones if there is none */

	Tally *private_root;
	int64 jit_seen_ns;
	struct TriggerWatch *triggers;

	MemoryContextCallback on_free;
	TimedQuery timed; /* last, because its end is not zeroed */
} ProfiledQuery;

/* What is known of a query before it has any memory. */
typedef struct StartUp
{
	Place place;
	PlanInfo *plan;
	Row *row;
} StartUp;

/* Both return false, or NULL, for what is not profiled. */
extern bool PlaceStartUp(const QueryDesc *desc, StartUp *start_up);
extern Row *PlaceRun(ProfiledQuery *query, bool at_finish, Place *place);

/* For the beginning and the end of a start-up, within its frame. */
extern void LoadJit(const QueryDesc *desc, const Place *place);
extern void KeepPlace(ProfiledQuery *query, const StartUp *start_up);

extern Tally *UsePrivateTallies(ProfiledQuery *query);
extern void SetJitApart(ProfiledQuery *query, Tally *from);

/* Only then can a generic plan differ from a custom one. */
static inline bool
HasValuesToPlanBy(const PlannedStmt *stmt, ParamListInfo params)
{
	return params && params->numParams > 0 && stmt->relationOids != NIL;
}

/* What a run spends outside its top node, it spends on the rows that come out of that. */
static inline Label *
DeliveryLabel(const QueryDesc *desc)
{
	if (desc->operation != CMD_SELECT && !desc->plannedstmt->hasReturning)
		return NULL;
	switch (desc->dest->mydest)
	{
		case DestRemote:
		case DestRemoteExecute:
		case DestCopyOut:
			return &sending_label;
		case DestTuplestore:
		case DestIntoRel:
		case DestTransientRel:
			return &storing_label;
		default:
			return IsSerializing(desc->dest->mydest) ? &sending_label : NULL;
	}
}

static inline ProfiledQuery *
AsProfiled(const TimedQuery *timed)
{
	return (ProfiledQuery *) ((char *) timed - offsetof(ProfiledQuery, timed));
}

#endif
