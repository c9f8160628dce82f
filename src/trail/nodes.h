/*
 * nodes.h
 *	  Wrappers that only note which node runs, for the plans that we do not time.
 */
#ifndef TSC_TRAIL_NODES_H
#define TSC_TRAIL_NODES_H

#include "executor/execdesc.h"

/* Wraps them at a query's first run. Returns whether the top node has a wrapper. */
extern bool FollowNodes(const QueryDesc *desc);

#endif
