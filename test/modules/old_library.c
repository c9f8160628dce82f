/*
 * old_library.c
 *	  Stands in for the library of 1.0.0: it has that release's main setting, and no later symbol.
 */
#include "postgres.h"

#include "compat.h"

PG_MODULE_MAGIC;

static char *mode;

void
_PG_init(void)
{
	DefineCustomStringVariable(
		"pg_tsc_instr.mode", "Does nothing.", NULL, &mode, "auto", PGC_USERSET, 0, NULL, NULL, NULL);
}
