/* What every file of the extension shares. Include it first: it brings in Python.h.
 *
 * Functions in this folder need the GIL and follow CPython's convention: NULL or -1 with an
 * exception set. A job's sockets, threads and libraries belong to the process, so the module is
 * loaded once per process and each file keeps its own types in file-level variables. */
#ifndef OST_PYTHON_MODULE_H
#define OST_PYTHON_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

/* Each adds one file's types and functions to the module. They run in this order. */
#define OST_PY_PARTS(X) \
    X(errors)           \
    X(blame)            \
    X(redop)            \
    X(buffer)           \
    X(shared_tensors)   \
    X(gradient_sync)    \
    X(sharded)          \
    X(view)             \
    X(job)              \
    X(settings)         \
    X(context)          \
    X(watch)            \
    X(verify)           \
    X(peering)          \
    X(mpi)              \
    X(device)           \
    X(moves)            \
    X(borrowed)         \
    X(bench)            \
    X(checkpoint)       \
    X(planner)          \
    X(task)             \
    X(join)             \
    X(transfers) X(group) X(layout) X(rank_table) X(strategy_group) X(pipeline_group) X(strategy)

#define OST_PY_DECLARE_PART(part) int ost_py_add_##part(PyObject *module);
OST_PY_PARTS(OST_PY_DECLARE_PART)

/* Makes a heap type, adds it to the module and returns a reference that is kept for good. */
PyTypeObject *ost_py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base);

/* C reaches Python modules only through the next two functions. Give `module` and `name` as string
 * literals, so that a search finds them and tests/project/test_helper_modules.py can check them. */

/* Imports `module` and returns a new reference to its attribute `name`. */
PyObject *ost_py_import(const char *module, const char *name);

/* Calls that attribute. `format` is Py_BuildValue's, and must describe a tuple of arguments. */
PyObject *ost_py_call_helper(const char *module, const char *name, const char *format, ...);

/* Casts any calling convention to what PyMethodDef holds. */
#define OST_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
