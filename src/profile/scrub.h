/*
 * scrub.h
 *	  A statement's text without its constants and comments, any of which may be a secret.
 */
#ifndef TSC_SCRUB_H
#define TSC_SCRUB_H

/*
 * Returns the text with $n for each constant. What cannot be read safely is left out,
 * with all that follows. Takes any bytes, reads no catalog, and sends no message.
 */
extern char *ScrubText(const char *text, int length);

#endif
