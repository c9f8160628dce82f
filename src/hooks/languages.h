/*
 * languages.h
 *	  Rows for functions in procedural languages other than PL/pgSQL.
 */
#ifndef TSC_LANGUAGES_H
#define TSC_LANGUAGES_H

/* Hooks function calls, for the rest of the session. */
extern void FollowOtherLanguages(void);

#endif
