/*
 * rights.c
 *	  Decides which rows of a profile or of the history a reader may see.
 *
 * A profile has the times of one statement, and the history those of the whole server. Both are trees, whose nodes are
 * called rows here. The row of a statement or a function has the role that it ran as.
 * If the reader lacks that role's privileges, the row and all rows below it are replaced by one row that shows only
 * their total time.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "utils/acl.h"

#include "profile/record.h"

typedef struct RowVisibility
{
	int32 shown_as;		/* the result of DecideVisibility for this row */
	int32 first_hidden; /* list of its hidden children, with only the first of each group; or NO_ROW */
	int32 next_hidden;	/* link in the parent's first_hidden */
	uint32 group;		/* hidden siblings with the same group are shown as one row */
	bool is_hidden;
} RowVisibility;

struct Visibility
{
	Oid last_role; /* consecutive rows mostly have the same role, so the last result of MaySeeRole is cached */
	bool may_see_last_role;
	int32 count; /* the number of rows decided so far */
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

/*
 * Returns the child of "parent" that represents the group of the hidden "row". If the group has none yet, "row" itself
 * becomes its representative.
 */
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
