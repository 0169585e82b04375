/* The entry point of orthostrat._core, and the list of the parts that make up the module. */
#include "python/module.h"

#include "base/error.h"

/* In the order in which they are added: a base type must come before its subclasses. */
static int (*const PARTS[])(PyObject *module) = {
    ost_py_add_errors,       ost_py_add_blame,          ost_py_add_redop,
    ost_py_add_buffer,       ost_py_add_shared_tensors, ost_py_add_gradient_sync,
    ost_py_add_sharded,      ost_py_add_view,           ost_py_add_job,
    ost_py_add_shutdown,     ost_py_add_settings,       ost_py_add_context,
    ost_py_add_diagnostics,  ost_py_add_verify,         ost_py_add_bootstrap,
    ost_py_add_cpu_backends, ost_py_add_nccl,           ost_py_add_convert,
    ost_py_add_tensor_bytes, ost_py_add_bench,          ost_py_add_checkpoint,
    ost_py_add_planner,      ost_py_add_task,           ost_py_add_join,
    ost_py_add_batch,        ost_py_add_group,          ost_py_add_layout,
    ost_py_add_rank_table,   ost_py_add_strategy_group, ost_py_add_pipeline_group,
    ost_py_add_schedule,     ost_py_add_registration,   ost_py_add_strategy,
    ost_py_add_reshard,      ost_py_add_observer,       ost_py_add_sites,
    ost_py_add_fake_tensors,
};

static int exec_module(PyObject *module)
{
    static bool loaded;
    if (loaded) {
        PyErr_SetString(PyExc_ImportError, "orthostrat can be loaded only once per process");
        return -1;
    }
    loaded = true;
    for (size_t i = 0; i < OST_LENGTH(PARTS); i++)
        if (PARTS[i](module) < 0)
            return -1;
    return 0;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, exec_module}, {0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "orthostrat._core",
    .m_doc = "The compiled core of orthostrat.",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__core(void)
{
    return PyModuleDef_Init(&definition);
}
