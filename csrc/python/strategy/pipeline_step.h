/* One step of a pipeline, on one stage. pipeline_run.c runs the passes, pipeline_transfers.c moves
 * their results, and pipeline_control.c makes all stages begin, end or fail the step together. */
#ifndef OST_PYTHON_STRATEGY_PIPELINE_STEP_H
#define OST_PYTHON_STRATEGY_PIPELINE_STEP_H

#include "python/strategy/strategy_group.h"

#include "pipeline/header.h"
#include "pipeline/schedule.h"
#include "python/group/group.h"

typedef struct {
    ost_py_group *group;
    int32_t peer;
    bool is_routed;        /* the next field has been decided */
    bool header_on_device; /* no backend carries CPU tensors between its two ranks */
} ost_py_step_link;

/* What goes one way through the stage. */
typedef struct {
    PyObject *pass;    /* the user's function; borrowed */
    PyObject *arrived; /* a list of the inputs whose receives have been posted */
    Py_ssize_t taken;  /* how many of those a pass has had */
    PyObject *pending; /* the Task of the last batch with a transfer this way, or NULL */
} ost_py_step_flow;

typedef struct {
    ost_pipeline pipeline;
    int directions; /* see ost_pipeline_tick */
    int32_t stage;
    ost_py_group *control; /* all stages, in order, on a channel of their own */
    ost_py_step_link links[OST_LINK_COUNT];
    ost_py_step_flow flows[OST_DIRECTION_COUNT];
    /* The Task of the last batch of headers. A transfer that an abort finds with no Task would be
     * reported as a failure in the background. */
    PyObject *headers;
    PyObject *empty;  /* borrowed */
    bool is_adapters; /* see ost_py_pipeline_run_for_adapter */
    bool is_in_pass;  /* in `pass`, or in reading its result */
    ost_pass pass;
} ost_py_step;

/* pipeline_run.c: the methods of PPGroup. */

PyObject *ost_py_pipeline_run(PyObject *self, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames);
/* The same, but `empty` is also told whether the tensor belongs on a GPU, and every stage returns
 * the scalar tensor that the model's last piece has returned from its last forward pass. */
PyObject *ost_py_pipeline_run_for_adapter(PyObject *self, PyObject *const *args, Py_ssize_t nargs,
                                          PyObject *kwnames);
/* For an adapter that has refused its own arguments: takes the place of `run`, and raises
 * `exception` once the other stages have heard of it. */
PyObject *ost_py_pipeline_refuse(PyObject *self, PyObject *exception);

/* pipeline_transfers.c */

/* 1 if a backend carries CPU tensors among the group's members, and 0 if none does. */
int ost_py_carries_cpu_tensors(ost_py_group *group);
/* Describes what a pass has returned: a tensor, None, or a tuple of those. */
int ost_py_step_describe(const ost_py_step *step, PyObject *output, ost_header *header);
/* Calls the user's `empty`, and checks that the result is such a tensor. */
PyObject *ost_py_step_make_tensor(const ost_py_step *step, ost_header_item item);
/* Trades the tick's headers with the neighbours, and then posts its transfers. `output` and
 * `header` are read only if the tick sends. */
int ost_py_step_exchange(ost_py_step *step, const ost_tick *tick, PyObject *output,
                         const ost_header *header);

/* pipeline_control.c. Every stage calls the first two. */

/* Compares the stages' schedules. If this stage has refused its arguments, that exception is
 * pending, and the others are told of it. After a refusal or a mismatch the groups stay usable. */
int ost_py_step_begin(const ost_py_step *step);
/* Waits until every stage has run its last pass. Sets `result`, which is a scalar or absent, to
 * the last stage's. */
int ost_py_step_end(const ost_py_step *step, ost_header_item *result);
/* Fails the links and the control group, so that the pending exception ends the step on the other
 * stages too. An exception stays pending. */
void ost_py_step_abort(const ost_py_step *step);

#endif
