/*
 * log.h
 *	  Writing a profile to the server's log.
 */
#ifndef TSC_LOG_H
#define TSC_LOG_H

#include "profile/record.h"

typedef enum LogFormat
{
	LOG_AS_TEXT,
	LOG_AS_JSON,
} LogFormat;

extern int log_format;

/* Reads no catalog and leaves no memory behind, so an abort callback may call it. */
extern void LogProfile(const Record *record);

#endif
