/* The steps of verify(), which saving a checkpoint also runs, and the exit status after an
 * unhandled failure. */
#include "comm/verify.h"

#include "comm/unhandled.h"
#include "python/collectives/objects.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/group/group.h"
#include "python/job/job.h"

/* The background saves that have not ended, or whose errors the program has not received. */
static _Atomic long unsettled_saves;

static PyObject *take_items(void *items, size_t bytes)
{
    PyObject *own = items ? PyBytes_FromStringAndSize(items, (Py_ssize_t)bytes) : PyErr_NoMemory();
    free(items);
    return own;
}

/* Takes over the bytes `own`, and returns a bytearray of all members' bytes, concatenated. */
static PyObject *gather_items(PyObject *group, PyObject *own)
{
    PyObject *all = own ? ost_py_all_gather_object(group, own) : NULL;
    PyObject *empty = all ? PyByteArray_FromStringAndSize(NULL, 0) : NULL;
    PyObject *joined = empty ? PyObject_CallMethod(empty, "join", "O", all) : NULL;
    Py_XDECREF(own);
    Py_XDECREF(all);
    Py_XDECREF(empty);
    return joined;
}

static int compare_lanes(PyObject *group, ost_job *job, PyObject *summaries)
{
    ost_lane_summary *all = (ost_lane_summary *)PyByteArray_AS_STRING(summaries);
    const size_t count = (size_t)PyByteArray_GET_SIZE(summaries) / sizeof *all;
    PyObject *excerpts = NULL;
    size_t excerpt_count = 0;
    if (ost_verify_is_inconclusive(all, count)) {
        ost_lane_excerpt *own = ost_verify_excerpts(job, all, count, &excerpt_count);
        if (!(excerpts = gather_items(group, take_items(own, excerpt_count * sizeof *own))))
            return -1;
        excerpt_count = (size_t)PyByteArray_GET_SIZE(excerpts) / sizeof *own;
    }
    const void *theirs = excerpts ? PyByteArray_AS_STRING(excerpts) : NULL;
    ost_error error;
    const ost_status status = ost_verify_compare(job, all, count, theirs, excerpt_count, &error);
    Py_XDECREF(excerpts);
    return ost_py_check(status, &error);
}

/* The group keeps its job alive. */
static ost_job *running_job_of(PyObject *group)
{
    if (!ost_py_is_group(group)) {
        PyErr_Format(PyExc_TypeError, "%R is no Group", group);
        return NULL;
    }
    ost_job *job = ((ost_py_group *)group)->comm->job;
    ost_error error;
    return ost_py_check(ost_job_check(job, &error), &error) < 0 ? NULL : job;
}

static PyObject *summarise_issued(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *group;
    int only_blocking;
    ost_job *job =
        PyArg_ParseTuple(args, "Op", &group, &only_blocking) ? running_job_of(group) : NULL;
    if (!job)
        return NULL;
    size_t count = 0;
    ost_lane_summary *own = ost_verify_summarise(job, only_blocking, &count);
    return take_items(own, count * sizeof *own);
}

/* Another thread may call this, after the one that made the summary has issued more. */
static PyObject *compare_issued(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *group, *own;
    ost_job *job = PyArg_ParseTuple(args, "OS", &group, &own) ? running_job_of(group) : NULL;
    if (!job)
        return NULL;
    PyObject *summaries = gather_items(group, Py_NewRef(own));
    const int result = summaries ? compare_lanes(group, job, summaries) : -1;
    Py_XDECREF(summaries);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static ost_status check_jobs(ost_job *const *jobs, size_t count, ost_waiter *waiter,
                             ost_error *error)
{
    for (size_t i = 0; i < count; i++)
        if (!ost_job_is_inherited(jobs[i]))
            OST_TRY(ost_verify_pending(jobs[i], waiter, error));
    if (ost_unhandled_check(waiter == NULL, error) == OST_OK)
        return OST_OK;
    ost_error_append(error, ". Results since then may be wrong; restore them, and call regroup() "
                            "to go on");
    return error->status;
}

static PyObject *check_issued(PyObject *Py_UNUSED(module), PyObject *waits)
{
    size_t count;
    ost_job **jobs = ost_py_jobs_retain(&count);
    if (!jobs)
        return NULL;
    ost_py_waiter waiter = ost_py_waiter_begin();
    ost_error error;
    const ost_status status =
        check_jobs(jobs, count, waits == Py_True ? &waiter.base : NULL, &error);
    ost_py_waiter_end(&waiter);
    while (count > 0)
        ost_job_release(jobs[--count]);
    PyMem_Free(jobs);
    return ost_py_check(status, &error) < 0 ? NULL : Py_NewRef(Py_None);
}

static bool must_fail(void)
{
    const bool fails = ost_unhandled_fails_exit(ost_py_report_failure);
    if (fails)
        fputs("orthostrat: exiting with status 1, as no call has raised the error of an operation "
              "that failed\n",
              stderr);
    else if (unsettled_saves)
        fputs("orthostrat: exiting with status 1, as a background save has not succeeded, and no "
              "call has raised its error\n",
              stderr);
    return fails || unsettled_saves;
}

static PyObject *set_unsettled_saves(PyObject *Py_UNUSED(module), PyObject *given)
{
    long count;
    if (!PyArg_Parse(given, "l", &count))
        return NULL;
    unsettled_saves = count;
    Py_RETURN_NONE;
}

static PyObject *must_exit_with_failure(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(must_fail());
}

/* Python's own exit functions cannot change the status. glibc lets a handler exit again, and then
 * runs the handlers that are left. */
static void change_status(int status, void *Py_UNUSED(argument))
{
    if (status == 0 && must_fail())
        exit(1); /* NOLINT(concurrency-mt-unsafe) */
}

static PyMethodDef functions[] = {
    {"_summarise_issued", summarise_issued, METH_VARARGS, NULL},
    {"_compare_issued", compare_issued, METH_VARARGS, NULL},
    {"_check_issued", check_issued, METH_O, NULL},
    {"_set_unsettled_saves", set_unsettled_saves, METH_O, NULL},
    {"_must_exit_with_failure", must_exit_with_failure, METH_NOARGS, NULL},
    {0},
};

int ost_py_add_verify(PyObject *module)
{
    if (on_exit(change_status, NULL) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
