/*
 * flame.h
 *	  A flame graph as SVG, with callers above their callees.
 */
#ifndef TSC_FLAME_H
#define TSC_FLAME_H

#include "nodes/pg_list.h"

#include "picture/markup.h"

typedef struct FlameFrame
{
	const char *label;
	struct FlameFrame *parent; /* NULL for the root */
	double total_us;
	double self_us;

	/* For drawing. */
	int depth;
	double next_us; /* where its next child begins */
} FlameFrame;

/* A frame with less of the whole is not drawn. */
#define LEAST_FLAME_SHARE 0.0005

/* Takes a list of all frames, each after its parent. Changes only the fields for drawing. */
extern void DrawFlames(StringInfo out, const List *frames);

#endif
