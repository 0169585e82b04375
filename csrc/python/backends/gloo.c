/* The Gloo backend's binding, through the class in orthostrat/_job/gloo.py. The backend's helper
 * threads hold the GIL only inside these functions, and torch gives it up while Gloo waits. */
#include "python/backends/backends.h"

#include "backends/gloo/connection.h"
#include "backends/gloo/gloo_backend.h"
#include "backends/store/store.h"
#include "python/errors.h"
#include "python/gil.h"

static PyGILState_STATE enter(void)
{
    const PyGILState_STATE state = PyGILState_Ensure();
    ost_py_own_threads++;
    return state;
}

/* Takes over `result`, and turns a pending exception into the status. */
static ost_status leave(PyGILState_STATE state, PyObject *result, ost_error *error)
{
    Py_XDECREF(result);
    ost_status status = OST_OK;
    PyObject *exception = ost_py_take_exception();
    if (exception) {
        PyObject *text = ost_py_call_helper("orthostrat._job.gloo", "explain", "(O)", exception);
        const char *message = text ? PyUnicode_AsUTF8(text) : NULL;
        status = ost_fail(error, OST_ERR_BACKEND, "%s", message ? message : "Gloo failed");
        PyErr_Clear();
        Py_XDECREF(text);
        Py_DECREF(exception);
    }
    ost_py_own_threads--;
    PyGILState_Release(state);
    return status;
}

static ost_status create(const char *id, int32_t position, int32_t size, void **context,
                         ost_error *error)
{
    const PyGILState_STATE state = enter();
    *context = ost_py_call_helper("orthostrat._job.gloo", "Context", "(sii)", id, position, size);
    return leave(state, NULL, error);
}

static ost_status connect_context(void *context, ost_error *error)
{
    const PyGILState_STATE state = enter();
    return leave(state, PyObject_CallMethod(context, "connect", NULL), error);
}

static PyObject *start_call(PyObject *context, const ost_msg_call *call)
{
    const bool sends = call->kind == OST_MSG_SEND;
    /* torch warns of a read-only buffer, though a send only reads it. */
    PyObject *memory = PyMemoryView_FromMemory(sends ? (char *)call->input : call->output,
                                               call->count, PyBUF_WRITE);
    return PyObject_CallMethod(context, "start", "iNii", sends, memory, call->peer, call->tag);
}

static ost_status exchange(void *context, const ost_msg_call *calls, int count, int32_t *peer,
                           ost_error *error)
{
    const PyGILState_STATE state = enter();
    PyObject *works = PyList_New(count);
    bool is_well = works != NULL;
    /* The first round starts every call, and the second waits for each. */
    for (int i = 0; is_well && i < 2 * count; i++) {
        PyObject *result = i < count ? start_call(context, &calls[i])
                                     : PyObject_CallMethod(context, "wait", "O",
                                                           PyList_GET_ITEM(works, i - count));
        is_well = result != NULL;
        if (!is_well && PyErr_ExceptionMatches(PyExc_RuntimeError))
            *peer = calls[i % count].peer;
        if (i < count)
            PyList_SET_ITEM(works, i, result);
        else
            Py_XDECREF(result);
    }
    return leave(state, works, error);
}

static void abort_context(void *context)
{
    const PyGILState_STATE state = enter();
    leave(state, PyObject_CallMethod(context, "abort", NULL), &(ost_error){0});
}

static void destroy(void *context)
{
    const PyGILState_STATE state = enter();
    PyObject *none = PyObject_CallMethod(context, "close", NULL);
    Py_DECREF(context);
    leave(state, none, &(ost_error){0});
}

static void await_aborts(void)
{
    if (!ost_gloo_is_aborting())
        return;
    PyThreadState *saved = PyEval_SaveThread();
    ost_gloo_await_aborts();
    PyEval_RestoreThread(saved);
}

const ost_backend *ost_py_gloo_backend(void)
{
    static const ost_gloo_binding BINDING = {create, connect_context, exchange, abort_context,
                                             destroy};
    ost_py_before_raising = await_aborts;
    return ost_gloo_backend(&BINDING, &ost_store_backend);
}
