/* What Megatron and torchtitan can run. orthostrat/_planner/arguments.py writes their flags. */
#ifndef OST_PLANNER_FRAMEWORK_H
#define OST_PLANNER_FRAMEWORK_H

#include "planner/config.h"

/* Why the problem's framework cannot run an otherwise possible configuration, or NULL if it can. */
const char *ost_framework_objection(const ost_problem *problem, const ost_config *config);

#endif
