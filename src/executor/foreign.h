/*
 * foreign.h
 *	  Spotting code that a signal could disturb, before it runs.
 */
#ifndef TSC_FOREIGN_H
#define TSC_FOREIGN_H

#include "executor/execdesc.h"

#include "executor/plans.h"

extern void WatchForForeignCode(void);
extern void CheckPlanForForeignCode(PlanSurvey survey);
extern void CheckQueryForForeignCode(const QueryDesc *desc);
extern void MarkQueryChecked(const QueryDesc *desc);

#endif
