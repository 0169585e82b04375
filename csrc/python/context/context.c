/* The type, its all-or-nothing updates, and the process's own context. */
#include "python/context/context.h"

ost_py_context *ost_py_process_context;

/* A value is NULL where a setting is taken back. */
typedef struct {
    ost_py_settings values;
    bool changes[OST_SETTING_COUNT];
} update;

static void release(ost_py_settings *settings)
{
    for (int i = 0; i < OST_SETTING_COUNT; i++)
        Py_CLEAR(settings->given[i]);
}

static int check_together(const ost_py_context *context, const update *wanted)
{
    ost_py_settings after;
    for (int i = 0; i < OST_SETTING_COUNT; i++)
        after.given[i] = wanted->changes[i] ? wanted->values.given[i] : context->settings.given[i];
    return ost_py_settings_check(&after);
}

/* Only what changes is held against the job: the rest may be meant for an earlier or later one,
 * and is checked when it is used. */
static int check_job(const ost_py_settings *changes)
{
    if (!changes->given[OST_SETTING_DEVICE_NUM] && !changes->given[OST_SETTING_GLOBAL_RANK] &&
        !changes->given[OST_SETTING_PIPELINE_STAGES])
        return 0;
    PyObject *place = ost_py_call_helper("orthostrat._context", "known_place", "()");
    int rank, world_size, result = place ? 0 : -1;
    if (place && place != Py_None)
        result = PyArg_ParseTuple(place, "ii", &rank, &world_size)
                     ? ost_py_settings_check_job(changes, rank, world_size)
                     : -1;
    Py_XDECREF(place);
    return result;
}

static int apply(ost_py_context *context, update *wanted, bool against_job)
{
    int result = against_job ? check_job(&wanted->values) : 0;
    /* No Python code runs from here on, so no other thread comes between check and change. */
    if (result == 0)
        result = check_together(context, wanted);
    for (int i = 0; result == 0 && i < OST_SETTING_COUNT; i++)
        if (wanted->changes[i])
            Py_XSETREF(context->settings.given[i], Py_XNewRef(wanted->values.given[i]));
    context->ordering =
        (ost_ordering)ost_py_settings_number(&context->settings, OST_SETTING_COMMUNI_PARALLEL_MODE);
    release(&wanted->values);
    return result;
}

static int add_change(update *wanted, ost_setting setting, PyObject *value)
{
    wanted->changes[setting] = true;
    Py_XSETREF(wanted->values.given[setting], value ? ost_py_setting_read(setting, value) : NULL);
    return value && !wanted->values.given[setting] ? -1 : 0;
}

int ost_py_context_set(ost_py_context *context, ost_setting setting, PyObject *value)
{
    update wanted = {0};
    return add_change(&wanted, setting, value) < 0 ? -1 : apply(context, &wanted, true);
}

int ost_py_context_update(ost_py_context *context, PyObject *settings, bool against_job)
{
    PyObject *items = settings ? PyDict_Items(settings) : PyList_New(0);
    update wanted = {0};
    int result = items ? 0 : -1;
    for (Py_ssize_t i = 0; result == 0 && i < PyList_GET_SIZE(items); i++) {
        PyObject *item = PyList_GET_ITEM(items, i);
        const int setting = ost_py_setting_find(PyTuple_GET_ITEM(item, 0));
        result =
            setting < 0 ? -1 : add_change(&wanted, (ost_setting)setting, PyTuple_GET_ITEM(item, 1));
    }
    Py_XDECREF(items);
    if (result == 0)
        return apply(context, &wanted, against_job);
    release(&wanted.values);
    return -1;
}

int ost_py_context_reset(ost_py_context *context, PyObject *names)
{
    update wanted = {0};
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++) {
        const int setting = ost_py_setting_find(PyTuple_GET_ITEM(names, i));
        if (setting < 0)
            return -1;
        wanted.changes[setting] = true;
    }
    if (PyTuple_GET_SIZE(names) == 0) {
        for (int i = 0; i < OST_SETTING_COUNT; i++)
            wanted.changes[i] = true;
        PyDict_Clear(context->group_fusions);
    }
    return apply(context, &wanted, false);
}

PyObject *ost_py_context_get(ost_py_context *context, ost_setting setting)
{
    PyObject *value = Py_NewRef(ost_py_settings_get(&context->settings, setting));
    if (PyTuple_Check(value))
        Py_SETREF(value, PySequence_List(value));
    return value;
}

PyObject *ost_py_context_given(ost_py_context *context)
{
    PyObject *given = PyDict_New();
    for (ost_setting i = 0; given && i < OST_SETTING_COUNT; i++) {
        if (!context->settings.given[i])
            continue;
        PyObject *value = ost_py_context_get(context, i);
        if (!value || PyDict_SetItemString(given, ost_py_setting_name(i), value) < 0)
            Py_CLEAR(given);
        Py_XDECREF(value);
    }
    return given;
}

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
    release(&context->settings);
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
    PyObject *place = ost_py_call_helper("orthostrat._context", "find_place", "()");
    if (place)
        Py_SETREF(place, place == Py_None
                             ? ost_py_context_get(context, setting)
                             : PySequence_GetItem(place, setting == OST_SETTING_DEVICE_NUM));
    return place;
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
    {"_process_context", process_context, METH_NOARGS, NULL},
    {"auto_parallel_context", process_context, METH_NOARGS,
     "auto_parallel_context()\n--\n\nThe process-wide ParallelContext, which context=None means."},
    {"set_auto_parallel_context", OST_PY_METHOD(set_process_context), METH_VARARGS | METH_KEYWORDS,
     "set_auto_parallel_context(**settings)\n--\n\n"
     "Update the process-wide context. If anything is refused, nothing changes."},
    {"get_auto_parallel_context", OST_PY_METHOD(get_process_context), METH_VARARGS | METH_KEYWORDS,
     "get_auto_parallel_context(name)\n--\n\nOne setting of the process-wide context."},
    {"reset_auto_parallel_context", reset_process_context, METH_NOARGS,
     "reset_auto_parallel_context()\n--\n\nTake back every setting of the process-wide context."},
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
