/* The path that all of Group's methods share. A call is posted here or, inside `with batch():`,
 * collected. */
#ifndef OST_PYTHON_COLLECTIVES_ENTRY_H
#define OST_PYTHON_COLLECTIVES_ENTRY_H

#include "python/collectives/work.h"

/* Runs one method of Group. Returns None, or a Task if `call->sync_op` is false. */
PyObject *ost_py_run(PyObject *group, const ost_py_call *call);

typedef struct {
    PyObject *group;
    PyObject *tensor;
    int32_t peer; /* a position in `group` */
    bool sends;
} ost_py_p2p_op;

/* Validates all the sends and receives, then posts them together; inside `with batch():` it adds
 * them to that batch. Returns None, or one Task for all of them if `sync_op` is false. `sync_op`
 * and `stream` are the caller's arguments, or NULL. `count` may be 0. */
PyObject *ost_py_run_p2p(const ost_py_p2p_op *ops, size_t count, PyObject *sync_op,
                         PyObject *stream);

#endif
