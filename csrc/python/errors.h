/* The one place where a status becomes an exception. */
#ifndef OST_PYTHON_ERRORS_H
#define OST_PYTHON_ERRORS_H

#include "python/module.h"

#include "base/error.h"

extern PyObject *ost_py_StrategyError;
extern PyObject *ost_py_BackendError;

/* Raises the exception that `error` stands for. */
void ost_py_raise(const ost_error *error);

PyObject *ost_py_list_culprits(const ost_error *error);

/* Prints the failure of a background operation that nobody waits for. It needs no GIL. */
void ost_py_report_failure(const ost_error *failure);

/* Removes the pending exception and returns it, or NULL if there is none. */
PyObject *ost_py_take_exception(void);
/* Makes such an exception pending again, and takes over the reference. */
void ost_py_restore_exception(PyObject *exception);

/* 0 for OST_OK; otherwise raises and returns -1. */
static inline int ost_py_check(ost_status status, const ost_error *error)
{
    if (status == OST_OK)
        return 0;
    ost_py_raise(error);
    return -1;
}

/* NULL, or waits until a backend has let go of the tensors of failed calls, since whoever catches
 * the exception may use them again. */
extern void (*ost_py_before_raising)(void);

#endif
