/* Reads and updates a context. An update changes all of its settings or none. */
#include "python/settings/context.h"

ost_py_context *ost_py_process_context;

/* A value is NULL where the update unsets a setting. */
typedef struct {
    ost_py_settings values;
    bool changes[OST_SETTING_COUNT];
} update;

static int check_together(const ost_py_context *context, const update *wanted)
{
    ost_py_settings after;
    for (int i = 0; i < OST_SETTING_COUNT; i++)
        after.given[i] = wanted->changes[i] ? wanted->values.given[i] : context->settings.given[i];
    return ost_py_settings_check(&after);
}

/* Only the changed settings are checked against the job. The others may be meant for an earlier or
 * later job, and are checked when they are used. */
static int check_job(const ost_py_settings *changes)
{
    if (!changes->given[OST_SETTING_DEVICE_NUM] && !changes->given[OST_SETTING_GLOBAL_RANK] &&
        !changes->given[OST_SETTING_PIPELINE_STAGES])
        return 0;
    PyObject *rank_and_size = ost_py_call_helper("orthostrat._context", "known_place", "()");
    int rank, world_size, result = rank_and_size ? 0 : -1;
    if (rank_and_size && rank_and_size != Py_None)
        result = PyArg_ParseTuple(rank_and_size, "ii", &rank, &world_size)
                     ? ost_py_settings_check_job(changes, rank, world_size)
                     : -1;
    Py_XDECREF(rank_and_size);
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
    ost_py_settings_clear(&wanted->values);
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
    ost_py_settings_clear(&wanted.values);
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
