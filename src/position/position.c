/*
 * position.c
 *	  Gives this backend its position: in shared memory if there is any, and else its own.
 */
#include "postgres.h"

#include "storage/ipc.h"

#include "position/position.h"
#include "shmem.h"

static SharedArray positions = {"pg_tsc_instr positions", 0, sizeof(Position)};
static Position private_position pg_attribute_aligned(64) = {.row = NO_ROW, .node = NO_NODE};

Position *my_position = &private_position;

void
RequestPositions(void)
{
	RequestSharedArray(&positions);
}

/* Runs before the PGPROC, and with it the position, can go to another process. */
static void
LeaveSharedPosition(int code, Datum argument)
{
	my_position = &private_position;
}

/* Call it once, outside any frame. */
void
SharePosition(void)
{
	Position *shared = GetMySharedElement(&positions);

	if (shared == NULL)
		return;
	on_shmem_exit(LeaveSharedPosition, 0);
	memcpy(shared, &private_position, offsetof(Position, loans));
	my_position = shared;
}

Position *
GetSharedPosition(int number)
{
	return GetSharedElement(&positions, number);
}
