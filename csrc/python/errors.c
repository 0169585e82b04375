/* Turns an ost_error into a Python exception. */
#include "python/errors.h"

#include "comm/recorder.h"
#include "comm/unhandled.h"

PyObject *ost_py_StrategyError;
PyObject *ost_py_BackendError;
void (*ost_py_before_raising)(void);
static PyObject *CollectiveError, *MismatchError, *PeerLostError, *CollectiveTimeoutError;

static PyObject **const CLASS_OF_STATUS[] = {
    [OST_ERR_STRATEGY] = &ost_py_StrategyError,  [OST_ERR_BACKEND] = &ost_py_BackendError,
    [OST_ERR_MISMATCH] = &MismatchError,         [OST_ERR_PEER_LOST] = &PeerLostError,
    [OST_ERR_TIMEOUT] = &CollectiveTimeoutError, [OST_ERR_INTERRUPTED] = &CollectiveError,
};

PyObject *ost_py_list_culprits(const ost_error *error)
{
    PyObject *culprits = ost_py_int_tuple(error->culprits, error->culprit_count);
    if (culprits)
        Py_SETREF(culprits, PySequence_List(culprits));
    return culprits;
}

static int set_culprits(PyObject *exception, const ost_error *error)
{
    PyObject *culprits = ost_py_list_culprits(error);
    const int result = culprits ? PyObject_SetAttrString(exception, "culprits", culprits) : -1;
    Py_XDECREF(culprits);
    return result;
}

void ost_py_report_failure(const ost_error *failure)
{
    fprintf(stderr,
            "orthostrat: an operation failed in the background, and its output is not "
            "valid: %s\n",
            failure->message);
}

void ost_py_raise(const ost_error *error)
{
    if (error->unhandled)
        ost_unhandled_note_raised(error->unhandled);
    /* Write the flight record now, since the exception may end the process. */
    if (error->status >= OST_ERR_BACKEND)
        ost_recorder_flush();
    if (ost_py_before_raising)
        ost_py_before_raising();
    /* A signal handler's exception, which is what interrupted the wait, takes precedence. */
    if (PyErr_Occurred())
        return;
    PyObject *class = error->status == OST_ERR_MEMORY  ? PyExc_MemoryError
                      : error->status == OST_ERR_VALUE ? PyExc_ValueError
                                                       : *CLASS_OF_STATUS[error->status];
    /* A message that was cut may end in half a character. */
    PyObject *message =
        PyUnicode_DecodeUTF8(error->message, (Py_ssize_t)strlen(error->message), "replace");
    PyObject *exception = message ? PyObject_CallOneArg(class, message) : NULL;
    Py_XDECREF(message);
    if (exception && (error->culprit_count == 0 || set_culprits(exception, error) == 0))
        PyErr_SetObject(class, exception);
    Py_XDECREF(exception);
}

PyObject *ost_py_take_exception(void)
{
    if (!PyErr_Occurred())
        return NULL;
    PyObject *class, *exception, *traceback;
    PyErr_Fetch(&class, &exception, &traceback);
    PyErr_NormalizeException(&class, &exception, &traceback);
    if (traceback)
        PyException_SetTraceback(exception, traceback);
    Py_XDECREF(class);
    Py_XDECREF(traceback);
    return exception;
}

void ost_py_restore_exception(PyObject *exception)
{
    if (exception)
        PyErr_Restore(Py_NewRef(Py_TYPE(exception)), exception,
                      PyException_GetTraceback(exception));
}

int ost_py_add_errors(PyObject *Py_UNUSED(module))
{
    if (!(ost_py_StrategyError = ost_py_import("orthostrat._errors", "StrategyError")))
        return -1;
    if (!(ost_py_BackendError = ost_py_import("orthostrat._errors", "BackendError")))
        return -1;
    if (!(CollectiveError = ost_py_import("orthostrat._errors", "CollectiveError")))
        return -1;
    if (!(MismatchError = ost_py_import("orthostrat._errors", "MismatchError")))
        return -1;
    if (!(PeerLostError = ost_py_import("orthostrat._errors", "PeerLostError")))
        return -1;
    if (!(CollectiveTimeoutError = ost_py_import("orthostrat._errors", "CollectiveTimeoutError")))
        return -1;
    return 0;
}
