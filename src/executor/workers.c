/*
 * workers.c
 *	  Carries a query's mode to its workers, in a hidden setting.
 *
 * Workers copy the leader's settings when they launch, by which time the mode
 * itself may have changed.
 */
#include "postgres.h"

#include "executor/workers.h"

/* The value is these flags, and the mode above them. */
#define LEADER_SETTING "pg_tsc_instr.leader_state"
#define LEADER_HAS_SPOKEN 1
#define LEADER_EXPLAINS 2
#define LEADER_AVOIDS_COUNTER 4
#define LEADER_MODE_SHIFT 3

static int leader_state;

void
DefineLeaderSetting(void)
{
	DefineCustomIntVariable(LEADER_SETTING, "Carries a query's mode to its parallel workers. For internal use.", NULL,
		&leader_state, 0, 0, ((MODE_OFF + 1) << LEADER_MODE_SHIFT) - 1, PGC_SUSET,
		GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE, NULL, NULL, NULL);
}

/* Returns the level at which AtEOXact_GUC undoes this. An abort does so by itself. */
int
InformWorkers(TimingMode mode, bool explained, bool avoids_counter)
{
	int guc_level = NewGUCNestLevel();
	int state = (int) mode << LEADER_MODE_SHIFT | LEADER_HAS_SPOKEN;
	char value[12];

	state |= (explained ? LEADER_EXPLAINS : 0) | (avoids_counter ? LEADER_AVOIDS_COUNTER : 0);
	snprintf(value, sizeof(value), "%d", state);
	set_config_option(LEADER_SETTING, value, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	return guc_level;
}

/* In a worker, replaces its own choices by its leader's. */
void
FollowLeader(TimingMode *mode, bool *explained)
{
	if (!(leader_state & LEADER_HAS_SPOKEN))
		return;
	*mode = leader_state >> LEADER_MODE_SHIFT;
	*explained = (leader_state & LEADER_EXPLAINS) != 0;
	if (leader_state & LEADER_AVOIDS_COUNTER)
		AbandonCounter(NULL);
}
