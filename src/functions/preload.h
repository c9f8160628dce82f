/*
 * preload.h
 *	  How the library got here, and whether new connections will have it.
 */
#ifndef TSC_PRELOAD_H
#define TSC_PRELOAD_H

extern void NoteHowLoaded(void);
extern const char *HowLoaded(void);
extern char *PreloadAdvice(void);

#endif
