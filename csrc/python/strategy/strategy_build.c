/* Reads the arguments of OrthogonalStrategy and makes its groups. */
#include "python/strategy/strategy.h"

#include "python/args.h"
#include "python/errors.h"
#include "python/group/group.h"
#include "python/job/job.h"
#include "python/strategy/strategy_group.h"
#include "record/fingerprint.h"

/* Appends the entry to `entries` as a tuple, which keeps the axis's name alive. */
static int read_entry(PyObject *given, ost_grid_shape *shape, PyObject *entries)
{
    if (!(PyTuple_Check(given) || PyList_Check(given)) || PySequence_Fast_GET_SIZE(given) < 3 ||
        !PyCallable_Check(PySequence_Fast_GET_ITEM(given, 2))) {
        PyErr_Format(PyExc_TypeError,
                     "a strategy is (name, degree, factory), with a callable factory, not %R",
                     given);
        return -1;
    }
    PyObject **items = PySequence_Fast_ITEMS(given);
    PyObject *entry =
        Py_BuildValue("NNN", Py_NewRef(items[0]), Py_NewRef(items[1]), Py_NewRef(items[2]));
    int result = entry ? PyList_Append(entries, entry) : -1;
    if (result == 0)
        result =
            ost_py_grid_shape_add(shape, PyTuple_GET_ITEM(entry, 0), PyTuple_GET_ITEM(entry, 1));
    Py_XDECREF(entry);
    return result;
}

static PyObject *read_entries(PyObject *list_of_strategy, ost_grid_shape *shape)
{
    if (ost_py_require_order(list_of_strategy, "list_of_strategy") < 0)
        return NULL;
    PyObject *iterator = PyObject_GetIter(list_of_strategy);
    PyObject *entries = iterator ? PyList_New(0) : NULL;
    for (bool more = entries != NULL; more;) {
        PyObject *item = PyIter_Next(iterator);
        more = item && read_entry(item, shape, entries) == 0;
        Py_XDECREF(item);
    }
    if (PyErr_Occurred())
        Py_CLEAR(entries);
    Py_XDECREF(iterator);
    return entries;
}

static ost_py_layout *new_layout(ost_grid_shape *shape, PyObject *rank_list, int32_t job_size)
{
    ost_error error;
    if (rank_list == Py_None &&
        ost_py_check(ost_grid_shape_fit(shape, &job_size, "the job's size", &error), &error) < 0)
        return NULL;
    ost_py_layout *layout = ost_py_layout_new(shape, rank_list == Py_None ? NULL : rank_list);
    if (layout && ost_py_layout_require_in_job(layout, job_size) < 0)
        Py_CLEAR(layout);
    return layout;
}

static int add_fused_group(const ost_py_strategy_state *state, PyObject *name, PyObject *axis_names)
{
    if (PyUnicode_Check(axis_names)) {
        PyErr_Format(ost_py_StrategyError, "fusion %R needs a list of axes, not the string %R",
                     name, axis_names);
        return -1;
    }
    if (ost_py_require_order(axis_names, "a fusion's axes") < 0)
        return -1;
    PyObject *names = PySequence_Tuple(axis_names);
    ost_axes axes;
    ost_py_table *table = NULL;
    if (names && ost_py_layout_axes(state->layout, PySequence_Fast_ITEMS(names),
                                    PyTuple_GET_SIZE(names), &axes) == 0)
        table = ost_py_table_new(state->layout, &axes);
    Py_XDECREF(names);
    if (!table)
        return -1;
    table->group_name = PyUnicode_Check(name) ? PyUnicode_FromObject(name) : NULL;
    PyObject *group = PyErr_Occurred() ? NULL
                                       : PyObject_CallOneArg((PyObject *)ost_py_StrategyGroupBase,
                                                             (PyObject *)table);
    const int result = group ? PyDict_SetItem(state->fused_groups, name, group) : -1;
    Py_XDECREF(group);
    Py_DECREF(table);
    return result;
}

static int add_fused_groups(const ost_py_strategy_state *state, PyObject *fusions)
{
    if (fusions == Py_None)
        return 0;
    if (!PyObject_HasAttrString(fusions, "keys")) {
        PyErr_Format(PyExc_TypeError, "fused_strategy_dict must map names to lists of axes, not %R",
                     fusions);
        return -1;
    }
    PyObject *copy = PyDict_New(), *name, *axes;
    int result = copy ? PyDict_Update(copy, fusions) : -1;
    for (Py_ssize_t position = 0; result == 0 && PyDict_Next(copy, &position, &name, &axes);)
        result = add_fused_group(state, name, axes);
    Py_XDECREF(copy);
    return result;
}

static int add_axis_group(const ost_py_strategy_state *state, int32_t axis, PyObject *factory)
{
    ost_py_table *table = ost_py_table_new(state->layout, &(ost_axes){.count = 1, .index = {axis}});
    if (!table)
        return -1;
    const bool takes_table = PyType_Check(factory) &&
                             PyType_IsSubtype((PyTypeObject *)factory, ost_py_StrategyGroupBase);
    PyObject *rows = takes_table ? Py_NewRef(table) : ost_py_table_to_list(table);
    PyObject *group = rows ? PyObject_CallOneArg(factory, rows) : NULL;
    const int result = group ? PyList_Append(state->axis_groups, group) : -1;
    Py_XDECREF(group);
    Py_XDECREF(rows);
    Py_DECREF(table);
    return result;
}

int ost_py_strategy_build(ost_py_strategy_state *state, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"list_of_strategy", "fused_strategy_dict", "strategy_rank_list",
                               "keep_order", NULL};
    PyObject *list_of_strategy, *fusions = Py_None, *rank_list = Py_None;
    int keep_order = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|OO$p:OrthogonalStrategy", keywords,
                                     &list_of_strategy, &fusions, &rank_list, &keep_order))
        return -1;
    ost_grid_shape shape = {0};
    PyObject *entries = read_entries(list_of_strategy, &shape);
    if (!entries)
        return -1;
    state->job = ost_py_job();
    if (state->job) {
        ost_job_retain(state->job);
        state->layout = new_layout(&shape, rank_list, state->job->settings.size);
    }
    state->axis_groups = state->job && state->layout ? PyList_New(0) : NULL;
    state->fused_groups = state->axis_groups ? PyDict_New() : NULL;
    /* Fusions first: a bad one is then refused before a factory has made groups of its own. */
    const bool outer_keeps_order = ost_py_keeping_order;
    const uint64_t outer_strategy = ost_py_current_strategy;
    ost_py_keeping_order = keep_order;
    ost_py_current_strategy = state->hash =
        state->layout ? ost_fingerprint_hash(&state->layout->layout) : 0;
    int result = state->fused_groups ? add_fused_groups(state, fusions) : -1;
    for (int32_t axis = 0; result == 0 && axis < shape.count; axis++) {
        PyObject *factory = PyTuple_GET_ITEM(PyList_GET_ITEM(entries, axis), 2);
        result = add_axis_group(state, axis, factory);
    }
    ost_py_keeping_order = outer_keeps_order;
    ost_py_current_strategy = outer_strategy;
    if (result == 0 && state->job->record && !ost_job_is_inherited(state->job))
        ost_fingerprint_record(state->job->record, state->job->settings.rank,
                               &state->layout->layout, state->hash);
    Py_DECREF(entries);
    return result;
}

static PyTypeObject *factory_for(const char *axis)
{
    if (strcmp(axis, "dp") == 0)
        return ost_py_DPGroup;
    if (strcmp(axis, "mp") == 0 || strcmp(axis, "tp") == 0)
        return ost_py_MPGroup;
    if (strcmp(axis, "pp") == 0)
        return ost_py_PPGroup;
    return strcmp(axis, "sharding") == 0 ? ost_py_ShardingGroup : ost_py_StrategyGroupBase;
}

static PyObject *entries_for(const ost_py_layout *layout)
{
    const ost_grid_shape *shape = &layout->layout.shape;
    PyObject *entries = PyList_New(shape->count);
    for (int32_t k = 0; entries && k < shape->count; k++) {
        const ost_axis axis = shape->axes[k];
        PyObject *entry = Py_BuildValue("siO", axis.name, axis.degree, factory_for(axis.name));
        PyList_SET_ITEM(entries, k, entry);
        if (!entry)
            Py_CLEAR(entries);
    }
    return entries;
}

PyObject *ost_py_strategy_from_layout(PyObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"layout", "fused_strategy_dict", "keep_order", NULL};
    ost_py_layout *layout;
    PyObject *fusions = Py_None;
    int keep_order = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!|O$p:from_layout", keywords, ost_py_Layout,
                                     &layout, &fusions, &keep_order))
        return NULL;
    PyObject *entries = entries_for(layout);
    PyObject *given =
        entries ? Py_BuildValue("NON", entries, fusions, ost_py_layout_ranks(layout)) : NULL;
    if (!given)
        return NULL;
    /* A subclass written for Paddle does not know keep_order, so it is passed only when set. */
    PyObject *options = keep_order ? Py_BuildValue("{sO}", "keep_order", Py_True) : PyDict_New();
    PyObject *result = options ? PyObject_Call(type, given, options) : NULL;
    Py_XDECREF(options);
    Py_DECREF(given);
    return result;
}
