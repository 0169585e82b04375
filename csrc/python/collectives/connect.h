/* Connects groups ahead of their first call. */
#ifndef OST_PYTHON_COLLECTIVES_CONNECT_H
#define OST_PYTHON_COLLECTIVES_CONNECT_H

#include "python/module.h"

typedef struct {
    PyObject *group;
    bool for_p2p; /* the group has two members, and will be used for sends */
} ost_py_connection;

/* Reads a `device` argument as an index, OST_ANY_DEVICE or, also for NULL and None, OST_CPU. */
int ost_py_read_device(PyObject *device, int32_t *index);

/* Starts all the connections together, so that none waits behind another, and waits for them.
 * `device` is the caller's argument; NULL or None stands for the CPU. */
int ost_py_connect(const ost_py_connection *connections, size_t count, PyObject *device);

#endif
