#include "python/collectives/observer.h"

#include <signal.h>

#include "base/hash.h"
#include "comm/liveness.h"
#include "python/errors.h"
#include "python/job/job.h"
#include "record/fingerprint.h"

PyObject *ost_py_observer;
static int64_t timeout_after_signal;

static int drop_result(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Whether the call would stay on the CPU even in a job that has its tensors on GPUs. */
static bool is_host_only(const ost_py_work *work)
{
    bool only_bytes = work->held > 0;
    for (size_t i = 0; i < work->held; i++)
        only_bytes &=
            PyByteArray_Check(work->holds[i].object) || PyBytes_Check(work->holds[i].object);
    return only_bytes || !ost_op_has_tensors(&work->request.op);
}

/* The global rank of the call's root or peer, or -1. */
static int32_t find_peer(const ost_request *request)
{
    const ost_op *op = &request->op;
    const ost_rule *rule = &ost_rules[op->kind];
    return (rule->rooted || rule->pairwise) && op->root != OST_ANY_SOURCE
               ? ost_ranks_at(&request->comm->members, op->root)
               : -1;
}

/* Takes over `task`. */
static PyObject *describe(ost_py_work *work, PyObject *task)
{
    const ost_op *op = &work->request.op;
    const ost_py_group *group = work->group;
    const ost_call call = ost_call_of(op);
    char text[192] = "";
    if (op->kind == OST_CONNECT)
        ost_text_append(text, sizeof text, "connect()");
    else
        ost_op_describe(op, text, sizeof text);
    /* The channel's name may have been cut in the middle of a character. */
    return Py_BuildValue("NNO(KONssKKiO)", PyLong_FromVoidPtr(work), task, group,
                         (unsigned long long)work->request.comm->id,
                         group->name ? group->name : Py_None,
                         PyUnicode_DecodeFSDefault(group->channel), ost_rules[op->kind].name, text,
                         (unsigned long long)ost_hash_bytes((const char *)&call, sizeof call),
                         (unsigned long long)ost_op_count_elements(op) * op->dtype.size,
                         find_peer(&work->request), is_host_only(work) ? Py_True : Py_False);
}

int ost_py_observe_post(ost_py_work *const *works, size_t count, bool sync,
                        PyObject *(*new_task)(ost_py_work *const *works, size_t count))
{
    PyObject *calls = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; calls && i < count; i++) {
        PyObject *task = new_task(&works[i], 1);
        PyObject *call = task ? describe(works[i], task) : NULL;
        PyTuple_SET_ITEM(calls, (Py_ssize_t)i, call);
        if (!call)
            Py_CLEAR(calls);
    }
    return calls ? drop_result(PyObject_CallMethod(ost_py_observer, "post", "NO", calls,
                                                   sync ? Py_True : Py_False))
                 : -1;
}

int ost_py_observe_wait(ost_request *const *requests, size_t count)
{
    PyObject *keys = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; keys && i < count; i++) {
        PyObject *key = PyLong_FromVoidPtr(requests[i]);
        PyList_SET_ITEM(keys, (Py_ssize_t)i, key);
        if (!key)
            Py_CLEAR(keys);
    }
    return keys ? drop_result(PyObject_CallMethod(ost_py_observer, "wait", "N", keys)) : -1;
}

int ost_py_observe_return(int result)
{
    /* A signal handler may have forked during the wait. */
    if (!ost_py_observer)
        return result;
    PyObject *error = ost_py_take_exception();
    if (drop_result(
            PyObject_CallMethod(ost_py_observer, "resume", "(O)", error ? error : Py_None)) < 0) {
        Py_XDECREF(error);
        return -1;
    }
    ost_py_restore_exception(error);
    return result;
}

static PyObject *set_observer(PyObject *Py_UNUSED(module), PyObject *observer)
{
    Py_XSETREF(ost_py_observer, observer == Py_None ? NULL : Py_NewRef(observer));
    Py_RETURN_NONE;
}

/* In C, because a waiting rank's main thread may be where no Python handler runs. */
static void shorten_timeouts(int number)
{
    (void)number;
    ost_longest_timeout = timeout_after_signal;
}

static PyObject *shorten_timeouts_at(PyObject *Py_UNUSED(module), PyObject *args)
{
    int number;
    PyObject *seconds;
    if (!PyArg_ParseTuple(args, "iO", &number, &seconds) ||
        ost_py_read_timeout(seconds, &timeout_after_signal) < 0)
        return NULL;
    const struct sigaction action = {.sa_handler = shorten_timeouts, .sa_flags = SA_RESTART};
    return sigaction(number, &action, NULL) == 0 ? Py_NewRef(Py_None)
                                                 : PyErr_SetFromErrno(PyExc_OSError);
}

/* "pp=1, tp=0" in the strategy that the group's rank built last, or "". */
static PyObject *describe_coordinates(PyObject *Py_UNUSED(module), PyObject *group)
{
    if (!ost_py_is_group(group))
        return PyErr_Format(PyExc_TypeError, "a Group is required");
    const ost_job *job = ((ost_py_group *)group)->comm->job;
    char text[OST_MAX_AXES * 48] = "";
    if (job->record)
        ost_fingerprint_describe_rank(job->record, job->settings.rank, text, sizeof text);
    return PyUnicode_DecodeFSDefault(text);
}

static PyMethodDef functions[] = {
    {"_set_observer", set_observer, METH_O, NULL},
    {"_shorten_timeouts_at", shorten_timeouts_at, METH_VARARGS, NULL},
    {"_describe_coordinates", describe_coordinates, METH_O, NULL},
    {0},
};

int ost_py_add_observer(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
