#include "python/gil.h"

static void step_aside(ost_waiter *base)
{
    ost_py_waiter *waiter = (ost_py_waiter *)base;
    if (!waiter->saved)
        waiter->saved = PyEval_SaveThread();
}

static bool is_interrupted(ost_waiter *base)
{
    ost_py_waiter_end((ost_py_waiter *)base);
    const bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    step_aside(base);
    return raised;
}

ost_py_waiter ost_py_waiter_begin(void)
{
    return (ost_py_waiter){.base = {.step_aside = step_aside, .is_interrupted = is_interrupted}};
}
