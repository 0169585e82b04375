/* The ParallelContext type, and the module's functions for the process-wide context. */
#include "python/context/context_methods.h"

#include "python/settings/context.h"

static PyObject *context_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    if (args && PyTuple_GET_SIZE(args) > 0)
        return PyErr_Format(PyExc_TypeError, "ParallelContext() takes its settings by keyword");
    ost_py_context *context = (ost_py_context *)type->tp_alloc(type, 0);
    if (context && (!(context->group_fusions = PyDict_New()) ||
                    ost_py_context_update(context, kwargs, true) < 0))
        Py_CLEAR(context);
    return (PyObject *)context;
}

static void context_dealloc(ost_py_context *context)
{
    PyTypeObject *type = Py_TYPE(context);
    ost_py_settings_clear(&context->settings);
    Py_XDECREF(context->group_fusions);
    type->tp_free(context);
    Py_DECREF(type);
}

static PyObject *context_repr(PyObject *self)
{
    return ost_py_call_helper("orthostrat._context", "describe", "(O)", self);
}

static PyObject *context_compare(PyObject *self, PyObject *other, int op)
{
    if (!Py_IS_TYPE(other, Py_TYPE(self)) || (op != Py_EQ && op != Py_NE))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *own = PyObject_CallMethod(self, "__getstate__", NULL);
    PyObject *theirs = own ? PyObject_CallMethod(other, "__getstate__", NULL) : NULL;
    PyObject *result = theirs ? PyObject_RichCompare(own, theirs, op) : NULL;
    Py_XDECREF(own);
    Py_XDECREF(theirs);
    return result;
}

static int context_setattr(PyObject *self, PyObject *name, PyObject *value)
{
    const int setting = ost_py_setting_find(name);
    return setting < 0 ? -1
                       : ost_py_context_set((ost_py_context *)self, (ost_setting)setting, value);
}

static PyGetSetDef attributes[OST_SETTING_COUNT + 1];

/* Left at their defaults, these two would tell every rank of a job that it is rank 0 of 1. */
static PyObject *read_setting(ost_py_context *context, ost_setting setting)
{
    if (context->settings.given[setting] ||
        (setting != OST_SETTING_GLOBAL_RANK && setting != OST_SETTING_DEVICE_NUM))
        return ost_py_context_get(context, setting);
    PyObject *rank_and_size = ost_py_call_helper("orthostrat._context", "find_place", "()");
    if (rank_and_size)
        Py_SETREF(rank_and_size,
                  rank_and_size == Py_None
                      ? ost_py_context_get(context, setting)
                      : PySequence_GetItem(rank_and_size, setting == OST_SETTING_DEVICE_NUM));
    return rank_and_size;
}

static PyObject *get_attribute(PyObject *self, void *definition)
{
    return read_setting((ost_py_context *)self,
                        (ost_setting)((PyGetSetDef *)definition - attributes));
}

static PyObject *process_context(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return Py_NewRef(ost_py_process_context);
}

static PyObject *set_process_context(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    if (!PyArg_ParseTuple(args, ":set_auto_parallel_context") ||
        ost_py_context_update(ost_py_process_context, kwargs, true) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *get_process_context(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"name", NULL};
    PyObject *name;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O:get_auto_parallel_context", keywords, &name))
        return NULL;
    const int setting = ost_py_setting_find(name);
    return setting < 0 ? NULL : read_setting(ost_py_process_context, (ost_setting)setting);
}

static PyObject *reset_process_context(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return PyObject_CallMethod((PyObject *)ost_py_process_context, "reset", NULL);
}

static PyMethodDef functions[] = {
    {"auto_parallel_context", process_context, METH_NOARGS,
     "auto_parallel_context()\n--\n\nThe process-wide ParallelContext, which context=None means."},
    {"set_auto_parallel_context", OST_PY_METHOD(set_process_context), METH_VARARGS | METH_KEYWORDS,
     "set_auto_parallel_context(**settings)\n--\n\n"
     "Update the process-wide context. If anything is refused, nothing changes."},
    {"get_auto_parallel_context", OST_PY_METHOD(get_process_context), METH_VARARGS | METH_KEYWORDS,
     "get_auto_parallel_context(name)\n--\n\nOne setting of the process-wide context."},
    {"reset_auto_parallel_context", reset_process_context, METH_NOARGS,
     "reset_auto_parallel_context()\n--\n\nUnset every setting of the process-wide context."},
    {0},
};

int ost_py_add_context(PyObject *module)
{
    for (ost_setting i = 0; i < OST_SETTING_COUNT; i++)
        attributes[i] = (PyGetSetDef){.name = ost_py_setting_name(i),
                                      .get = get_attribute,
                                      .doc = ost_py_setting_doc(i),
                                      .closure = &attributes[i]};
    PyType_Slot slots[] = {{Py_tp_doc, "ParallelContext(**settings)\n--\n\n"
                                       "How a job trains, in MindSpore's settings.\n\n"
                                       "Each is an attribute that can be read, set and deleted."},
                           {Py_tp_new, context_new},
                           {Py_tp_dealloc, context_dealloc},
                           {Py_tp_repr, context_repr},
                           {Py_tp_richcompare, context_compare},
                           {Py_tp_hash, PyObject_HashNotImplemented},
                           {Py_tp_setattro, context_setattr},
                           {Py_tp_methods, ost_py_context_methods},
                           {Py_tp_getset, attributes},
                           {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat.ParallelContext",
                        .basicsize = sizeof(ost_py_context),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                        .slots = slots};
    PyTypeObject *type = ost_py_add_type(module, &spec, NULL);
    ost_py_process_context = type ? (ost_py_context *)context_new(type, NULL, NULL) : NULL;
    return ost_py_process_context ? PyModule_AddFunctions(module, functions) : -1;
}
