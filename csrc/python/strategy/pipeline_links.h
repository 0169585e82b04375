/* The groups that link a pipeline stage to the stages before and after it. */
#ifndef OST_PYTHON_STRATEGY_PIPELINE_LINKS_H
#define OST_PYTHON_STRATEGY_PIPELINE_LINKS_H

#include "python/strategy/strategy_group.h"

#include "pipeline/schedule.h"
#include "python/errors.h"

typedef struct {
    const char *method;
    bool sends;
    bool with_next; /* the neighbour is the next stage, not the previous one */
} ost_py_link_role;

extern const ost_py_link_role ost_py_link_roles[OST_LINK_COUNT];

static inline ost_direction ost_py_link_direction(const ost_py_link_role *role)
{
    return role->sends == role->with_next ? OST_FORWARD : OST_BACKWARD;
}

/* The PPGroup's tuple of links, borrowed. Raises if this rank is in no pipeline. */
static inline PyObject *ost_py_pipeline_links(PyObject *self)
{
    PyObject *links = ((ost_py_strategy_group *)self)->state.fields[OST_FIELD_LINKS];
    if (links == Py_None)
        return PyErr_Format(ost_py_StrategyError, "this rank is in no pipeline of the PPGroup");
    return links ? links : ost_py_uninitialised(self);
}

/* Sets the fields that only a PPGroup has. */
int ost_py_pipeline_build(ost_py_group_state *state, const ost_py_membership *member);

#endif
