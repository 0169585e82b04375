/* Sends and receives that are posted together. */
#ifndef OST_PYTHON_TRANSFERS_H
#define OST_PYTHON_TRANSFERS_H

#include "python/module.h"

typedef struct {
    PyObject *group;
    PyObject *tensor;
    int32_t peer; /* a position in `group` */
    bool sends;
} ost_py_transfer;

/* Validates every transfer, then posts them all; inside `with batch():` it adds them to that
 * batch. Returns None, or one Task for all of them if `sync_op` is false. `sync_op` and `stream`
 * are the caller's arguments, or NULL. `count` may be 0. */
PyObject *ost_py_exchange(const ost_py_transfer *transfers, size_t count, PyObject *sync_op,
                          PyObject *stream);

#endif
