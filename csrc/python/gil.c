/* Releases the GIL during slow calls, and checks for signals. */
#include "python/gil.h"

static void on_slow_call(ost_waiter *base)
{
    ost_py_waiter *waiter = (ost_py_waiter *)base;
    if (!waiter->saved)
        waiter->saved = PyEval_SaveThread();
}

int32_t ost_py_own_threads;

/* The program's Python threads. While the OOB thread starts or ends, the count may be too high, but
 * is never too low. */
static int32_t count_threads(void)
{
    int32_t count = 0;
    for (PyThreadState *each = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); each;
         each = PyThreadState_Next(each))
        count++;
    return count - ost_py_own_threads;
}

static bool is_interrupted(ost_waiter *base)
{
    ost_py_waiter_end((ost_py_waiter *)base);
    const bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    if (base->thread_count)
        *base->thread_count = count_threads();
    on_slow_call(base);
    return raised;
}

ost_py_waiter ost_py_waiter_begin(void)
{
    return (ost_py_waiter){
        .base = {.on_slow_call = on_slow_call, .is_interrupted = is_interrupted}};
}
