/* Task: what an asynchronous call returns. */
#ifndef OST_PYTHON_COLLECTIVES_TASK_H
#define OST_PYTHON_COLLECTIVES_TASK_H

#include "python/collectives/work.h"

/* Takes its own reference to each work. */
PyObject *ost_py_task_new(ost_py_work *const *works, size_t count);

/* Waits for a Task and drops it, unless `*pending` is NULL. After a failure it is kept. */
int ost_py_task_await(PyObject **pending);

#endif
