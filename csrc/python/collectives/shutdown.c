/* The C half of shutdown(): stops the job, and frees what its calls and groups still hold. */
#include "python/collectives/work.h"

#include "comm/unhandled.h"
#include "python/job/job.h"

static PyObject *stop_job(PyObject *Py_UNUSED(module), PyObject *with_joined)
{
    if (ost_py_jobs_stop(with_joined == Py_True) < 0)
        return NULL;
    ost_unhandled_clear(true);
    ost_py_forget_world();
    ost_py_work_reclaim();
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"_stop_job", stop_job, METH_O, NULL}, {0}};

int ost_py_add_shutdown(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
