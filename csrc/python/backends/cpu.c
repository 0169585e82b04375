/* The backends for CPU tensors: shared memory, MPI and the store. The MPI backend gets the path and
 * the constants of its library from mpi4py. */
#include "python/backends/backends.h"

#include "backends/mpi/library.h"
#include "backends/mpi/mpi_backend.h"
#include "backends/shm/shm.h"
#include "backends/store/store.h"
#include "python/errors.h"

_Static_assert(sizeof(ost_mpi_handle) == sizeof(unsigned long), "handles are read with \"k\"");

const ost_backend *const ost_py_node_local_backend = &ost_shm_backend;

const ost_backend *ost_py_inter_node_backend(const char *name)
{
    return strcmp(name, "mpi") == 0    ? &ost_mpi_backend
           : strcmp(name, "gloo") == 0 ? ost_py_gloo_backend()
                                       : &ost_store_backend;
}

bool ost_py_begins_on_store(const ost_backend *inter_node)
{
    return inter_node && inter_node != &ost_mpi_backend;
}

static PyObject *bind_mpi(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"path",     "handle_bytes",   "world",       "errors_return",
                               "in_place", "error_truncate", "highest_tag", "byte",
                               "types",    "redops",         NULL};
    ost_mpi_constants given = {0};
    ost_mpi_handle in_place, *types = given.types, *redops = given.redops;
    const char *path;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "ykkkkiik(kkkk)(kkkk)", keywords, &path,
                                     &given.handle_bytes, &given.world, &given.errors_return,
                                     &in_place, &given.error_truncate, &given.highest_tag,
                                     &given.byte, &types[OST_INT32], &types[OST_INT64],
                                     &types[OST_FLOAT32], &types[OST_FLOAT64], &redops[OST_SUM],
                                     &redops[OST_MAX], &redops[OST_MIN], &redops[OST_PROD]))
        return NULL;
    given.in_place = (void *)in_place;
    redops[OST_AVG] = redops[OST_SUM];
    ost_error error;
    if (ost_py_check(ost_mpi_bind(path, &given, &error), &error) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *finalise_at_exit(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    ost_error error;
    if (!PyArg_ParseTuple(args, "y", &path) ||
        ost_py_check(ost_mpi_finalise_at_exit(path, &error), &error) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *has_unfinished_work(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(ost_mpi_has_unfinished_work());
}

/* For tests of the sizes at which the copies change. */
static PyObject *shm_part_bytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    int size;
    if (!PyArg_ParseTuple(args, "i", &size))
        return NULL;
    if (size < 1)
        return PyErr_Format(PyExc_ValueError, "a group cannot have %d members", size);
    return Py_BuildValue("nn", (Py_ssize_t)ost_shm_part_bytes(size),
                         (Py_ssize_t)ost_shm_inline_part_bytes(size));
}

static PyMethodDef functions[] = {
    {"_shm_part_bytes", shm_part_bytes, METH_VARARGS, NULL},
    {"_bind_mpi", OST_PY_METHOD(bind_mpi), METH_VARARGS | METH_KEYWORDS, NULL},
    {"_finalise_mpi_at_exit", finalise_at_exit, METH_VARARGS, NULL},
    {"_mpi_has_unfinished_work", has_unfinished_work, METH_NOARGS, NULL},
    {0},
};

int ost_py_add_cpu_backends(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
