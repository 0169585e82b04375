/* Where every call is either started or, inside `with batch():`, collected. */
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
} ost_py_transfer;

enum { OST_PY_MAX_TRANSFERS = 4 };

/* Validates every transfer, then posts them all; inside `with batch():` it adds them to that
 * batch. Returns None, or one Task for all of them if `sync_op` is false. `sync_op` and `stream`
 * are the caller's arguments, or NULL. `count` is from 0 to OST_PY_MAX_TRANSFERS. */
PyObject *ost_py_exchange(const ost_py_transfer *transfers, size_t count, PyObject *sync_op,
                          PyObject *stream);

#endif
