/*
 * file.h
 *	  The history on disk. Whatever goes wrong with the file is only logged.
 */
#ifndef TSC_FILE_H
#define TSC_FILE_H

#include "history/sums.h"

/* Fills empty sums, if there is a good file. */
extern void LoadHistory(Sums *sums);

/* A thread writes, so that a slow disk costs no looks. Each save must be ended before the next begins. */
extern void BeginSaving(void);

/* Returns whether no save is under way any more. */
extern bool EndSaving(bool waits);

#endif
