/* OrthogonalStrategy: a layout, and this rank's groups along its axes. */
#ifndef OST_PYTHON_STRATEGY_STRATEGY_H
#define OST_PYTHON_STRATEGY_STRATEGY_H

#include "python/layout/layout.h"
#include "python/settings/context.h"

#include "comm/job.h"

/* All NULL before __init__, which builds a whole new one and then swaps it in, so that a failure
 * changes nothing. */
typedef struct {
    ost_job *job; /* the job that it was made in, which may have ended */
    ost_py_layout *layout;
    uint64_t hash;          /* the strategy's fingerprint */
    PyObject *axis_groups;  /* a list of what each axis's factory returned */
    PyObject *fused_groups; /* a dict */
} ost_py_strategy_state;

/* If `object` is a strategy, the groups that its `group` method makes later get `context`. Returns
 * whether it is a strategy. */
bool ost_py_strategy_set_context(PyObject *object, ost_py_context *context);

/* strategy_build.c */

/* Fills `state` from the arguments of __init__. The caller releases it, even on failure. */
int ost_py_strategy_build(ost_py_strategy_state *state, PyObject *args, PyObject *kwargs);
PyObject *ost_py_strategy_from_layout(PyObject *type, PyObject *args, PyObject *kwargs);

/* strategy_connect.c */

/* Connects the groups of every axis and fusion, and the links of every pipeline, together. */
int ost_py_strategy_connect(const ost_py_strategy_state *state, PyObject *device);

#endif
