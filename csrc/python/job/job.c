/* Starts and stops this process's job, and the jobs of joined groups. */
#include "python/job/job.h"

#include "base/clock.h"
#include "comm/lifecycle.h"
#include "op/reduce.h"
#include "python/backends/backends.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/sites.h"

static ost_job *running;
/* The jobs of joined groups. The array has room to append `running`, so that all can stop
 * together. */
static ost_job **joined_jobs;
static size_t joined_job_count;
PyObject *ost_py_job_log;

ost_job *ost_py_job(void)
{
    while (!running) {
        PyObject *result = ost_py_call_helper("orthostrat._job", "ensure_started", "()");
        if (!result)
            return NULL;
        Py_DECREF(result);
    }
    return running;
}

ost_job *ost_py_job_bootstrapped(void)
{
    while (!running || !(running->joined || ost_job_is_inherited(running))) {
        PyObject *result = ost_py_call_helper("orthostrat._job", "ensure_joined", "()");
        if (!result)
            return NULL;
        Py_DECREF(result);
    }
    return running;
}

int ost_py_job_rank_and_size(int32_t *rank, int32_t *world_size)
{
    const ost_job *job = ost_py_job();
    if (!job)
        return -1;
    *rank = job->settings.rank;
    *world_size = job->settings.size;
    return 0;
}

int ost_py_read_timeout(PyObject *seconds, int64_t *timeout)
{
    const double value = PyFloat_AsDouble(seconds);
    if (value == -1 && PyErr_Occurred()) {
        PyErr_Format(PyExc_TypeError, "timeout must be a number of seconds, not %s",
                     Py_TYPE(seconds)->tp_name);
        return -1;
    }
    if (!(value > 0)) {
        PyErr_Format(PyExc_ValueError, "timeout must be a positive number of seconds, not %R",
                     seconds);
        return -1;
    }
    const double nanoseconds = value * (double)OST_SECOND + 0.5;
    *timeout = nanoseconds < (double)OST_FOREVER ? (int64_t)nanoseconds : OST_FOREVER;
    return 0;
}

ost_job **ost_py_jobs_retain(size_t *count)
{
    ost_job **jobs = PyMem_Calloc(joined_job_count + 1, sizeof(ost_job *));
    if (!jobs)
        return (ost_job **)PyErr_NoMemory();
    for (*count = 0; *count < joined_job_count; ++*count)
        ost_job_retain(jobs[*count] = joined_jobs[*count]);
    if (running)
        ost_job_retain(jobs[(*count)++] = running);
    return jobs;
}

static PyObject *start_job(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"rank", "world_size", "local_rank", "timeout", "check", "log", NULL};
    ost_job_settings settings = {.cpu_backend = ost_py_node_local_backend,
                                 .device_backend = ost_py_device_backend,
                                 .print_failure = ost_py_report_failure,
                                 .take_stack = ost_py_take_stack};
    PyObject *timeout, *check, *log;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iiiOOO", keywords, &settings.rank,
                                     &settings.size, &settings.local_rank, &timeout, &check,
                                     &log) ||
        ost_py_read_timeout(timeout, &settings.timeout) < 0)
        return NULL;
    if (running || settings.rank < 0 || settings.rank >= settings.size)
        return PyErr_Format(ost_py_BackendError, "cannot start rank %d of %d%s", settings.rank,
                            settings.size, running ? " beside a running job" : "");
    settings.check = check != Py_False;
    settings.check_before_launch = check == Py_True;
    ost_error error;
    if (ost_py_check(ost_job_start(&running, &settings, &error), &error) < 0)
        return NULL;
    Py_XSETREF(ost_py_job_log, log == Py_None ? NULL : Py_NewRef(log));
    Py_RETURN_NONE;
}

/* Takes over the references to the jobs, which no other thread may be able to find any more. */
static int stop(ost_job *const *jobs, size_t count)
{
    ost_py_waiter waiter = ost_py_waiter_begin();
    ost_jobs_stop(jobs, count, &waiter.base);
    ost_py_waiter_end(&waiter);
    for (size_t i = 0; i < count; i++)
        ost_job_release(jobs[i]);
    return PyErr_Occurred() ? -1 : 0;
}

ost_job *ost_py_joined_job_start(ost_job_settings settings)
{
    ost_job **grown = PyMem_Realloc(joined_jobs, (joined_job_count + 2) * sizeof(ost_job *));
    if (!grown)
        return (ost_job *)PyErr_NoMemory();
    joined_jobs = grown;
    settings.print_failure = ost_py_report_failure;
    ost_job *job;
    ost_error error;
    if (ost_py_check(ost_job_start(&job, &settings, &error), &error) < 0)
        return NULL;
    ost_job_retain(job);
    return joined_jobs[joined_job_count++] = job;
}

int ost_py_joined_job_stop(ost_job *job)
{
    for (size_t i = 0; i < joined_job_count; i++) {
        if (joined_jobs[i] == job) {
            joined_jobs[i] = joined_jobs[--joined_job_count];
            return stop(&job, 1);
        }
    }
    return PyErr_Occurred() ? -1 : 0;
}

int ost_py_jobs_stop(bool with_joined)
{
    ost_job *own = NULL, **jobs = &own;
    size_t count = 0;
    if (with_joined && joined_jobs) {
        jobs = joined_jobs;
        count = joined_job_count;
        joined_jobs = NULL;
        joined_job_count = 0;
    }
    if (running)
        jobs[count++] = running;
    running = NULL;
    const int result = stop(jobs, count);
    if (jobs != &own)
        PyMem_Free(jobs);
    return result;
}

static PyObject *is_initialized(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(running != NULL);
}

static PyObject *get_rank(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return ost_py_job() ? PyLong_FromLong(running->settings.rank) : NULL;
}

static PyObject *get_world_size(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return ost_py_job() ? PyLong_FromLong(running->settings.size) : NULL;
}

static PyObject *get_local_rank(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return ost_py_job() ? PyLong_FromLong(running->settings.local_rank) : NULL;
}

static PyObject *choose_reductions(PyObject *Py_UNUSED(module), PyObject *vector_bytes)
{
    const size_t most = PyLong_AsSize_t(vector_bytes);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(ost_reduce_choose(most));
}

static PyMethodDef functions[] = {
    {"_start_job", OST_PY_METHOD(start_job), METH_VARARGS | METH_KEYWORDS, NULL},
    {"_choose_reductions", choose_reductions, METH_O, NULL},
    {"is_initialized", is_initialized, METH_NOARGS,
     "is_initialized()\n--\n\nWhether a job is running. Unlike the other calls, it starts none."},
    {"get_rank", get_rank, METH_NOARGS, "get_rank()\n--\n\nThis process's global rank."},
    {"get_world_size", get_world_size, METH_NOARGS,
     "get_world_size()\n--\n\nThe number of ranks in the job."},
    {"get_local_rank", get_local_rank, METH_NOARGS,
     "get_local_rank()\n--\n\nThis process's index among the ranks on its host."},
    {0},
};

int ost_py_add_job(PyObject *module)
{
    ost_reduce_choose(SIZE_MAX);
    return PyModule_AddFunctions(module, functions);
}
