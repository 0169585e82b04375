/* The start of a NumPy array. Extensions have these fields compiled into them, so every release
 * since 1.0 has kept them in place. A test compiles them against NumPy's header. */
#ifndef OST_PYTHON_TENSOR_NDARRAY_H
#define OST_PYTHON_TENSOR_NDARRAY_H

#include "python/module.h"

typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    const int64_t *dims, *strides;
    PyObject *base, *descriptor;
    unsigned flags;
} ost_ndarray;

#define OST_NDARRAY_WRITEABLE 0x400U
/* Set on the results of numpy.broadcast_arrays, which NumPy exports only for reading. */
#define OST_NDARRAY_WARNS_ON_WRITE 0x80000000U

#endif
