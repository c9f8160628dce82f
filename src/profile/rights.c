/*
 * rights.c
 *	  Decides which rows of a profile or of the history a reader may see.
 *
 * A statement or a function has the role that it ran as. A reader who lacks that role's
 * privileges sees one row with the total time in place of it and all below it.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "utils/acl.h"

#include "profile/record.h"

typedef struct RowVisibility
{
	int32 shown_as;
	int32 first_hidden; /* the list of its children that each stand for a hidden group, or NO_ROW */
	int32 next_hidden;	/* the next in its parent's list */
	uint32 group;
	bool is_hidden;
} RowVisibility;

struct Visibility
{
	Oid last_role; /* rows come in runs of one role, so the last answer is kept */
	bool may_see_last_role;
	int32 count;
	RowVisibility rows[FLEXIBLE_ARRAY_MEMBER];
};

bool
MaySeeAllRoles(void)
{
	return has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS);
}

bool
MaySeeRole(Oid role)
{
	return MaySeeAllRoles() || has_privs_of_role(GetUserId(), role);
}

Visibility *
BeginVisibility(uint32 count)
{
	Visibility *visibility =
		palloc_extended(sizeof(Visibility) + (Size) count * sizeof(RowVisibility), MCXT_ALLOC_HUGE);

	visibility->last_role = InvalidOid;
	visibility->count = 0;
	return visibility;
}

static bool
MustHide(Visibility *visibility, Oid role)
{
	if (OidIsValid(role) && role != visibility->last_role)
	{
		visibility->may_see_last_role = MaySeeRole(role);
		visibility->last_role = role;
	}
	return OidIsValid(role) && !visibility->may_see_last_role;
}

/* Returns the child of "parent" that stands for a hidden group. If there is none yet, "row" becomes that. */
static int32
JoinHiddenGroup(RowVisibility *rows, int32 parent, int32 row)
{
	for (int32 sibling = rows[parent].first_hidden; sibling != NO_ROW; sibling = rows[sibling].next_hidden)
		if (rows[sibling].group == rows[row].group)
			return sibling;
	rows[row].next_hidden = rows[parent].first_hidden;
	return rows[parent].first_hidden = row;
}

int32
DecideVisibility(Visibility *visibility, int32 parent, Oid role, uint32 group)
{
	RowVisibility *rows = visibility->rows;
	int32 row = visibility->count++;
	bool is_under_hidden = parent != NO_ROW && rows[parent].is_hidden;

	Assert(parent < row);
	rows[row] = (RowVisibility){row, NO_ROW, NO_ROW, group, is_under_hidden || MustHide(visibility, role)};
	if (is_under_hidden)
		rows[row].shown_as = rows[parent].shown_as;
	else if (rows[row].is_hidden && parent != NO_ROW)
		rows[row].shown_as = JoinHiddenGroup(rows, parent, row);
	return rows[row].shown_as;
}

bool
IsHiddenRow(const Visibility *visibility, int32 row)
{
	Assert(row < visibility->count);
	return visibility->rows[row].is_hidden;
}
