/* What every file of the extension shares. Include it first: it brings in Python.h.
 *
 * Functions in this folder need the GIL and follow CPython's convention: NULL or -1 with an
 * exception set. A job's sockets, threads and libraries belong to the process, so the module is
 * loaded once per process and each file keeps its own types in file-level variables.
 *
 * A subfolder includes only this folder and the subfolders before it: layout, tensor, backends,
 * job, settings, group, collectives, strategy, context, training, tools, init. */
#ifndef OST_PYTHON_MODULE_H
#define OST_PYTHON_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

/* The parts of the module. Each adds one file's types and functions, and init/init.c calls it. */
int ost_py_add_batch(PyObject *module);
int ost_py_add_bench(PyObject *module);
int ost_py_add_blame(PyObject *module);
int ost_py_add_bootstrap(PyObject *module);
int ost_py_add_buffer(PyObject *module);
int ost_py_add_checkpoint(PyObject *module);
int ost_py_add_context(PyObject *module);
int ost_py_add_convert(PyObject *module);
int ost_py_add_cpu_backends(PyObject *module);
int ost_py_add_diagnostics(PyObject *module);
int ost_py_add_errors(PyObject *module);
int ost_py_add_fake_tensors(PyObject *module);
int ost_py_add_gradient_sync(PyObject *module);
int ost_py_add_group(PyObject *module);
int ost_py_add_job(PyObject *module);
int ost_py_add_join(PyObject *module);
int ost_py_add_layout(PyObject *module);
int ost_py_add_nccl(PyObject *module);
int ost_py_add_observer(PyObject *module);
int ost_py_add_pipeline_group(PyObject *module);
int ost_py_add_planner(PyObject *module);
int ost_py_add_rank_table(PyObject *module);
int ost_py_add_redop(PyObject *module);
int ost_py_add_registration(PyObject *module);
int ost_py_add_schedule(PyObject *module);
int ost_py_add_reshard(PyObject *module);
int ost_py_add_settings(PyObject *module);
int ost_py_add_sharded(PyObject *module);
int ost_py_add_shared_tensors(PyObject *module);
int ost_py_add_shutdown(PyObject *module);
int ost_py_add_sites(PyObject *module);
int ost_py_add_strategy(PyObject *module);
int ost_py_add_strategy_group(PyObject *module);
int ost_py_add_task(PyObject *module);
int ost_py_add_tensor_bytes(PyObject *module);
int ost_py_add_verify(PyObject *module);
int ost_py_add_view(PyObject *module);

/* Makes a heap type and adds it to the module. The caller keeps the reference for ever. */
PyTypeObject *ost_py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base);

/* C reaches Python modules only through the next two functions. Give `module` and `name` as string
 * literals, so that a search finds them and tests/project/test_helper_modules.py can check them. */

/* Imports `module` and returns a new reference to its attribute `name`. */
PyObject *ost_py_import(const char *module, const char *name);

/* Calls that attribute. `format` is Py_BuildValue's, and must describe a tuple of arguments. */
PyObject *ost_py_call_helper(const char *module, const char *name, const char *format, ...);

PyObject *ost_py_int_tuple(const int32_t *values, int32_t count);

/* Casts any calling convention to what PyMethodDef holds. */
#define OST_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
