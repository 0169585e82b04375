/* Joins the job's other ranks, and runs the OOB thread, which exchanges its messages through a
 * Python mailbox in the store. */
#include "python/job/job.h"

#include "bootstrap/oob_thread.h"
#include "comm/lifecycle.h"
#include "python/backends/backends.h"
#include "python/errors.h"
#include "python/gil.h"

static const char JOB_CAPSULE[] = "orthostrat.job";

/* The OOB thread holds the GIL only inside this transport's calls. */
typedef struct {
    ost_store_transport base;
    PyObject *mailbox;
    PyObject *collected; /* the last list of messages, which is freed when the GIL is next held */
    PyThreadState *saved;
} python_transport;

static PyObject *enter(ost_store_transport *base)
{
    python_transport *transport = (python_transport *)base;
    PyEval_RestoreThread(transport->saved);
    Py_CLEAR(transport->collected);
    return transport->mailbox;
}

/* Takes over `result`, and turns a pending exception into the status. */
static ost_status leave(ost_store_transport *base, PyObject *result, ost_error *error)
{
    ost_status status = OST_OK;
    python_transport *transport = (python_transport *)base;
    Py_XDECREF(result);
    PyObject *exception = ost_py_take_exception();
    if (exception) {
        PyObject *text = PyObject_CallMethod(transport->mailbox, "explain", "O", exception);
        const char *message = text ? PyUnicode_AsUTF8(text) : NULL;
        status = ost_fail(error, OST_ERR_BACKEND, "%s", message ? message : "the store failed");
        PyErr_Clear();
        Py_XDECREF(text);
        Py_DECREF(exception);
    }
    transport->saved = PyEval_SaveThread();
    return status;
}

static ost_status find(ost_store_transport *transport, int32_t rank, uint64_t *address,
                       ost_error *error)
{
    PyObject *found = PyObject_CallMethod(enter(transport), "find", "i", rank);
    *address = found ? PyLong_AsUnsignedLongLong(found) : 0;
    return leave(transport, found, error);
}

static ost_status post(ost_store_transport *transport, int32_t rank, uint64_t address,
                       const void *bytes, size_t length, ost_error *error)
{
    PyObject *none = PyObject_CallMethod(enter(transport), "post", "iKy#", rank,
                                         (unsigned long long)address, bytes, (Py_ssize_t)length);
    return leave(transport, none, error);
}

/* The messages are received without the GIL, as a reply may wait for this rank's stack. */
static ost_status collect(ost_store_transport *transport, ost_oob *oob, ost_error *error)
{
    PyObject *messages = PyObject_CallMethod(enter(transport), "collect", NULL);
    ((python_transport *)transport)->collected = messages;
    const Py_ssize_t count = messages ? PyList_Size(messages) : 0;
    for (Py_ssize_t i = 0; i < count && PyBytes_Size(PyList_GET_ITEM(messages, i)) >= 0;)
        i++;
    OST_TRY(leave(transport, NULL, error));
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *message = PyList_GET_ITEM(messages, i);
        OST_TRY(ost_oob_receive(oob, PyBytes_AS_STRING(message), (size_t)PyBytes_GET_SIZE(message),
                                error));
    }
    return OST_OK;
}

static PyObject *run_oob_thread(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule;
    python_transport transport = {.base = {.find = find, .post = post, .collect = collect}};
    if (!PyArg_ParseTuple(args, "OO", &capsule, &transport.mailbox))
        return NULL;
    const ost_job *job = PyCapsule_GetPointer(capsule, JOB_CAPSULE);
    if (!job)
        return NULL;
    transport.base.is_fallback = PyObject_HasAttrString(transport.mailbox, "IS_FALLBACK");
    ost_py_own_threads++;
    transport.saved = PyEval_SaveThread();
    ost_oob_thread_run(job->oob, &transport.base);
    enter(&transport.base);
    ost_py_own_threads--;
    Py_RETURN_NONE;
}

static void release_capsule(PyObject *capsule)
{
    ost_job_release(PyCapsule_GetPointer(capsule, JOB_CAPSULE));
}

/* If the job has an OOB channel, returns the capsule that the OOB thread's function takes. */
static PyObject *join_job(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"socket_prefix", "generation", "host",       "limitation",
                               "address",       "hosts",      "inter_node", "always_inter_node",
                               "local_rank",    NULL};
    ost_bootstrap_params params = {0};
    unsigned long long host, address = 0;
    const char *hosts = NULL, *inter_node = NULL;
    Py_ssize_t hosts_bytes = 0;
    int never_shm = false;
    ost_job *job = ost_py_job();
    if (!job || !PyArg_ParseTupleAndKeywords(
                    args, kwargs, "ziKs|Kz#zpi", keywords, &params.socket_prefix,
                    &params.generation, &host, &params.unsupported_message, &address, &hosts,
                    &hosts_bytes, &inter_node, &never_shm, &job->settings.local_rank))
        return NULL;
    if (job->joined || (hosts && (size_t)hosts_bytes != sizeof host * (size_t)job->settings.size))
        return PyErr_Format(ost_py_BackendError, "cannot join twice, or with too few hosts");
    params.host = host;
    params.address = address;
    params.hosts = hosts;
    params.never_shm = never_shm;
    params.inter_node_backend = inter_node ? ost_py_inter_node_backend(inter_node) : NULL;
    ost_error error;
    if (ost_py_check(ost_job_join(job, &params, &error), &error) < 0)
        return NULL;
    if (!job->oob)
        Py_RETURN_NONE;
    PyObject *capsule = PyCapsule_New(job, JOB_CAPSULE, release_capsule);
    if (capsule)
        ost_job_retain(job);
    return capsule;
}

static PyMethodDef functions[] = {
    {"_join_job", OST_PY_METHOD(join_job), METH_VARARGS | METH_KEYWORDS, NULL},
    {"_run_oob_thread", run_oob_thread, METH_VARARGS, NULL},
    {0},
};

static void forget_threads(void)
{
    ost_py_own_threads = 0;
}

int ost_py_add_bootstrap(PyObject *module)
{
    pthread_atfork(NULL, NULL, forget_threads);
    return PyModule_AddFunctions(module, functions);
}
