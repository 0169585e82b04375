/* Groups of processes that share nothing but a unique id. Each is the world of a job of its own. */
#include "python/group/group.h"

#include "python/backends/backends.h"
#include "python/collectives/connect.h"
#include "python/errors.h"
#include "python/job/job.h"

static int check_device(PyObject *device)
{
    int32_t index;
    if (ost_py_read_device(device, &index) == 0 && index != OST_CPU)
        return 0;
    /* The reader's own refusal would suggest "cpu". */
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_ValueError))
        return -1;
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "device must be a CUDA device, such as 0 or 'cuda:0', not %R",
                 device);
    return -1;
}

/* NCCL's message rarely says what went wrong, and nothing else is known, so list the usual
 * causes. */
static void add_remedy(const ost_comm *comm)
{
    if (!comm->failed || !PyErr_ExceptionMatches(PyExc_RuntimeError) ||
        comm->failure.status == OST_ERR_INTERRUPTED)
        return;
    ost_error error = comm->failure;
    ost_error_prepend(&error, "nccl.join: ");
    ost_error_append(
        &error,
        ". Each rank from 0 to %d must join once, with the same id and size, while the "
        "process that made the id is alive; another attempt needs a new id",
        comm->members.size - 1);
    PyErr_Clear();
    ost_py_raise(&error);
}

static ost_py_group *connect_world(ost_job *job, PyObject *device, PyObject *nccl_config)
{
    const ost_ranks everyone = ost_ranks_range(0, job->settings.size);
    /* With the unique id as its channel, the group's id is equal on all members and new. */
    ost_py_group *group = ost_py_group_in(job, &everyone, job->unique_id, sizeof job->unique_id);
    if (!group)
        return NULL;
    snprintf(group->label, sizeof group->label, "(joined)");
    if (ost_py_group_configure(group, NULL, nccl_config) < 0 ||
        ost_py_connect(&(ost_py_connection){.group = (PyObject *)group}, 1, device) < 0) {
        add_remedy(group->comm);
        Py_CLEAR(group);
    }
    return group;
}

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_job_settings settings = {.device_backend = ost_py_device_backend};
    const char *id;
    Py_ssize_t length;
    PyObject *device, *timeout, *nccl_config, *check, *log;
    if (!PyArg_ParseTuple(args, "y#iiOOOOO", &id, &length, &settings.rank, &settings.size, &device,
                          &timeout, &nccl_config, &check, &log) ||
        check_device(device) < 0 || ost_py_read_timeout(timeout, &settings.timeout) < 0)
        return NULL;
    if (length != OST_UNIQUE_ID_BYTES || settings.rank < 0 || settings.rank >= settings.size)
        return PyErr_Format(PyExc_ValueError,
                            "cannot join as rank %d of %d with an id of %zd bytes", settings.rank,
                            settings.size, length);
    settings.unique_id = id;
    settings.check = check != Py_False;
    if (log != Py_None)
        Py_XSETREF(ost_py_job_log, Py_NewRef(log));
    ost_job *job = ost_py_joined_job_start(settings);
    if (!job)
        return NULL;
    ost_py_group *group = connect_world(job, device, nccl_config);
    if (!group) {
        /* A pending exception would cut short the wait for the teardown, as Ctrl-C does. */
        PyObject *failure =
            PyErr_ExceptionMatches(PyExc_Exception) ? ost_py_take_exception() : NULL;
        if (ost_py_joined_job_stop(job) == 0)
            ost_py_restore_exception(failure);
        else
            Py_XDECREF(failure);
    }
    ost_job_release(job);
    return (PyObject *)group;
}

static PyMethodDef functions[] = {
    {"_nccl_join", join, METH_VARARGS, NULL},
    {0},
};

int ost_py_add_join(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
