/* Task: what an asynchronous call returns. */
#ifndef OST_PYTHON_GROUP_TASK_H
#define OST_PYTHON_GROUP_TASK_H

#include "python/group/work.h"

/* Takes its own reference to each work. */
PyObject *ost_py_task_new(ost_py_work *const *works, size_t count);

#endif
