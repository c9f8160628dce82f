/*
 * log.h
 *	  Writing a profile to the server's log.
 */
#ifndef TSC_LOG_H
#define TSC_LOG_H

#include "profile/record.h"

/* Reads no catalog and leaves no memory behind, so an abort callback may call it. */
extern void LogProfile(const Record *record);

#endif
