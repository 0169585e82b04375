/* The groups that link a pipeline stage to the stages before and after it. */
#ifndef OST_PYTHON_STRATEGY_PIPELINE_LINKS_H
#define OST_PYTHON_STRATEGY_PIPELINE_LINKS_H

#include "python/strategy/strategy_group.h"

typedef struct {
    const char *method;
    bool sends;
    bool with_next; /* the neighbour is the next stage, not the previous one */
} ost_py_link_role;

extern const ost_py_link_role ost_py_link_roles[OST_LINK_COUNT];

/* Sets the fields that only a PPGroup has. */
int ost_py_pipeline_build(ost_py_group_state *state, const ost_py_membership *member);

#endif
