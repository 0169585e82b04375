/* A waiter that gives up the GIL once a call proves slow, and runs signal handlers meanwhile. */
#ifndef OST_PYTHON_GIL_H
#define OST_PYTHON_GIL_H

#include "python/module.h"

#include "base/waiter.h"

typedef struct {
    ost_waiter base;
    PyThreadState *saved; /* not NULL while the GIL is given up */
} ost_py_waiter;

ost_py_waiter ost_py_waiter_begin(void);

/* The number of the library's own Python threads. They make no collective call, so they cannot end
 * a deadlock. */
extern int32_t ost_py_own_threads;

/* Takes the GIL back. If the wait was interrupted, the handler's exception is then set. */
static inline void ost_py_waiter_end(ost_py_waiter *waiter)
{
    if (waiter->saved)
        PyEval_RestoreThread(waiter->saved);
    waiter->saved = NULL;
}

#endif
