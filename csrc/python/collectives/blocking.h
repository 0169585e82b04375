/* Lets one thread at a time into a group's blocking collectives. Calls from two threads would be
 * matched in whatever order they arrived on each rank. CPU and CUDA collectives are ordered
 * separately. */
#ifndef OST_PYTHON_COLLECTIVES_BLOCKING_H
#define OST_PYTHON_COLLECTIVES_BLOCKING_H

#include "python/group/group.h"

/* Raises the BackendError for the second thread, and returns -1. */
int ost_py_blocking_refuse(const ost_py_group *group, ost_kind method);

/* Needs the GIL. Unless `*entered` is then NULL, pass it to ost_py_blocking_end while `comm` lives.
 * A thread may enter again, as an object's two calls and a signal handler do. */
static inline int ost_py_blocking_begin(const ost_py_group *group, ost_comm *comm, ost_kind method,
                                        bool on_device, const void ***entered)
{
    const void *self = PyThreadState_Get(), **inside = &comm->blocked_threads[on_device];
    *entered = NULL;
    if (*inside == self || comm->members.size == 1 || method == OST_CONNECT ||
        ost_rules[method].pairwise || ost_job_is_inherited(comm->job))
        return 0;
    if (*inside)
        return ost_py_blocking_refuse(group, method);
    *inside = self;
    *entered = inside;
    return 0;
}

static inline void ost_py_blocking_end(const void **entered)
{
    if (entered)
        *entered = NULL;
}

#endif
