/* Finds the parameters that no member has a gradient for, with one small all-reduce in each step.
 *
 * A member that has every gradient knows the answer, and on CUDA only queues the call. One that
 * lacks some waits for the device. A captured step cannot, and takes the answer of the step before.
 */
#ifndef OST_PYTHON_TRAINING_UNUSED_PARAMETERS_H
#define OST_PYTHON_TRAINING_UNUSED_PARAMETERS_H

#include "python/group/group.h"
#include "python/tensor/buffer.h"

typedef struct {
    size_t count;
    /* A flag for each entry. The caller fills `here` before it posts. */
    uint8_t *here, *anywhere;
    /* False after a captured step whose `here` is not that of the step before it. */
    bool is_known;

    uint8_t *before;      /* `here` in the last step that was not captured */
    ost_py_buffer *flags; /* NULL in a group of one */
    bool is_posted;       /* the caller clears it for each step */
    bool is_captured;
    PyObject *task;
} ost_py_usage;

/* Clear `self` even after a failure. */
int ost_py_usage_init(ost_py_usage *self, const ost_py_group *group, int32_t device, size_t count);
void ost_py_usage_clear(ost_py_usage *self);

/* After a failure, each of these two can be called again. */
int ost_py_usage_post(ost_py_usage *self, ost_py_group *group, void *stream);
/* Sets `anywhere` and `is_known`. */
int ost_py_usage_await(ost_py_usage *self);

/* Raises the error for an answer that is needed but not known. Returns -1. */
int ost_py_usage_refuse(const char *method);

#endif
