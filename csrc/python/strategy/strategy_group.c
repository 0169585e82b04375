/* StrategyGroupBase, DPGroup, MPGroup and ShardingGroup. */
#include "python/strategy/strategy_group.h"

#include <structmember.h>

#include "python/args.h"
#include "python/errors.h"
#include "python/group/group.h"
#include "python/job/job.h"
#include "python/layout/layout.h"
#include "python/strategy/pipeline_links.h"

PyTypeObject *ost_py_StrategyGroupBase, *ost_py_DPGroup, *ost_py_MPGroup, *ost_py_ShardingGroup;
PyTypeObject *ost_py_PPGroup;

PyObject *ost_py_uninitialised(PyObject *self)
{
    return PyErr_Format(ost_py_StrategyError,
                        "this %s is not initialised: its __init__ must call super().__init__",
                        ost_py_class_name(self));
}

/* The usual name of the axis that `self` is for; NULL for the base class. */
static const char *kind_of(PyObject *self)
{
    if (PyObject_TypeCheck(self, ost_py_PPGroup))
        return "pp";
    if (PyObject_TypeCheck(self, ost_py_DPGroup))
        return "dp";
    if (PyObject_TypeCheck(self, ost_py_MPGroup))
        return "mp";
    return PyObject_TypeCheck(self, ost_py_ShardingGroup) ? "sharding" : NULL;
}

/* Takes over `row`, which holds this rank, and appends its Group to `groups`. */
static int join_row(ost_py_membership *member, ost_ranks row, PyObject *groups)
{
    ost_ranks_free(&member->row);
    member->row = row;
    ost_ranks members;
    ost_error error;
    if (ost_py_check(ost_ranks_copy(&members, &row, &error), &error) < 0)
        return -1;
    if (!member->keep_order)
        ost_ranks_sort(&members);
    PyObject *group = ost_py_group_new(&members, NULL, member->name);
    ost_ranks_free(&members);
    const int result = group ? PyList_Append(groups, group) : -1;
    Py_XDECREF(group);
    return result;
}

/* Looks at this rank's row alone. Returns the value of world_size. */
static PyObject *read_table(ost_py_membership *member, const ost_py_table *table, int32_t job_size,
                            PyObject *groups)
{
    const ost_layout *layout = &table->owner->layout;
    if (ost_py_layout_require_in_job(table->owner, job_size) < 0)
        return NULL;
    member->longest_row = ost_layout_row_size(layout, &table->axes);
    Py_XSETREF(member->name, table->group_name ? Py_NewRef(table->group_name)
                                               : ost_py_layout_label(table->owner, &table->axes));
    if (!member->name)
        return NULL;
    ost_ranks row;
    if (ost_layout_find(layout, member->rank) >= 0 &&
        (ost_py_layout_row_of(table->owner, member->rank, &table->axes, &row) < 0 ||
         join_row(member, row, groups) < 0))
        return NULL;
    return PyLong_FromLong(member->longest_row);
}

/* Returns the row's length. */
static int32_t read_row(ost_py_membership *member, PyObject *ranks, Py_ssize_t number,
                        int32_t job_size, PyObject *groups)
{
    if (!Py_TYPE(ranks)->tp_iter && !PySequence_Check(ranks)) {
        PyErr_Format(PyExc_TypeError, "list_of_ranks is a list of lists, but row %zd is %R", number,
                     ranks);
        return -1;
    }
    if (member->has_stages && ost_py_require_order(ranks, "a pipeline's stages") < 0)
        return -1;
    if (member->keep_order && ost_py_require_order(ranks, "with keep_order, a row") < 0)
        return -1;
    ost_ranks row;
    if (ost_py_layout_ranks_from(ranks, &row) < 0)
        return -1;
    ost_error error;
    int32_t size = row.size;
    if (ost_ranks_check(&row, job_size, &error) != OST_OK) {
        ost_error_prepend(&error, "row %zd of list_of_ranks: ", number);
        ost_py_raise(&error);
        size = -1;
    } else if (ost_ranks_find(&row, member->rank) >= 0) {
        return join_row(member, row, groups) < 0 ? -1 : size;
    }
    ost_ranks_free(&row);
    return size;
}

/* Checks every row, so that all ranks refuse a bad one. Returns the value of world_size. */
static PyObject *read_rows(ost_py_membership *member, PyObject *list_of_ranks, int32_t job_size,
                           PyObject *groups)
{
    PyObject *rows = PySequence_Tuple(list_of_ranks);
    if (!rows)
        return NULL;
    const Py_ssize_t count = PyTuple_GET_SIZE(rows);
    PyObject *sizes =
        count ? PyList_New(0) : PyErr_Format(ost_py_StrategyError, "list_of_ranks has no rows");
    bool even = true;
    for (Py_ssize_t i = 0; sizes && i < count; i++) {
        const int32_t size = read_row(member, PyTuple_GET_ITEM(rows, i), i, job_size, groups);
        PyObject *item = size < 0 ? NULL : PyLong_FromLong(size);
        if (!item || PyList_Append(sizes, item) < 0)
            Py_CLEAR(sizes);
        Py_XDECREF(item);
        even = even && (i == 0 || size == member->longest_row);
        member->longest_row = Py_MAX(member->longest_row, size);
    }
    Py_DECREF(rows);
    /* The order of the rows shows only in a list of lengths or of groups. */
    if (sizes && (!even || PyList_GET_SIZE(groups) > 1) &&
        ost_py_require_order(list_of_ranks, "rows that intersect or differ in length") < 0)
        Py_CLEAR(sizes);
    if (sizes && even)
        Py_SETREF(sizes, PyLong_FromLong(member->longest_row));
    return sizes;
}

static int build(PyObject *self, PyObject *rows, ost_py_membership *member,
                 ost_py_group_state *state)
{
    PyObject **fields = state->fields;
    const char *kind = kind_of(self);
    int32_t job_size;
    if (ost_py_job_rank_and_size(&member->rank, &job_size) < 0)
        return -1;
    member->name = kind ? PyUnicode_FromString(kind) : NULL;
    fields[OST_FIELD_LIST_OF_RANKS] = Py_NewRef(rows);
    fields[OST_FIELD_RANK] = PyLong_FromLong(member->rank);
    PyObject *groups = fields[OST_FIELD_LIST_OF_GROUP] = PyList_New(0);
    if (!groups || PyErr_Occurred())
        return -1;
    fields[OST_FIELD_WORLD_SIZE] = Py_IS_TYPE(rows, ost_py_RankTable)
                                       ? read_table(member, (ost_py_table *)rows, job_size, groups)
                                       : read_rows(member, rows, job_size, groups);
    if (!fields[OST_FIELD_WORLD_SIZE])
        return -1;
    const Py_ssize_t count = PyList_GET_SIZE(groups);
    if (kind && count > 1) {
        PyErr_Format(ost_py_StrategyError, "rank %d is in %zd %s groups, but may be in only one",
                     member->rank, count, kind);
        return -1;
    }
    if (!(fields[OST_FIELD_HANDLES] = PyList_AsTuple(groups)))
        return -1;
    PyObject *group = count == 1 ? PyList_GET_ITEM(groups, 0) : groups;
    fields[OST_FIELD_GROUP] = Py_NewRef(count ? group : Py_None);
    if (count == 1 && PyObject_TypeCheck(self, ost_py_MPGroup))
        ((ost_py_group *)group)->comm->wants_one_host = true;
    return member->has_stages ? ost_py_pipeline_build(state, member) : 0;
}

static void release(ost_py_group_state state)
{
    for (int field = 0; field < OST_FIELD_COUNT; field++)
        Py_XDECREF(state.fields[field]);
}

static void replace_state(ost_py_strategy_group *self, ost_py_group_state state)
{
    const ost_py_group_state old = self->state;
    self->state = state;
    release(old);
}

/* Every class has this one __init__, which goes by the type of `self`. A class with several of
 * them as bases is then set up as all of them, as cooperating Python classes would be. */
_Thread_local bool ost_py_keeping_order;

static int group_init(PyObject *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"list_of_ranks", "keep_order", NULL};
    PyObject *rows;
    int keep_order = ost_py_keeping_order;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|$p:__init__", keywords, &rows, &keep_order))
        return -1;
    ost_py_membership member = {.keep_order = keep_order,
                                .has_stages = PyObject_TypeCheck(self, ost_py_PPGroup)};
    ost_py_group_state state = {0};
    const int result = build(self, rows, &member, &state);
    ost_ranks_free(&member.row);
    Py_XDECREF(member.name);
    if (result == 0)
        replace_state((ost_py_strategy_group *)self, state);
    else
        release(state);
    return result;
}

static int group_traverse(ost_py_strategy_group *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->dict);
    for (int field = 0; field < OST_FIELD_COUNT; field++)
        Py_VISIT(self->state.fields[field]);
    return 0;
}

static int group_clear(ost_py_strategy_group *self)
{
    replace_state(self, (ost_py_group_state){0});
    Py_CLEAR(self->dict);
    return 0;
}

static void group_dealloc(ost_py_strategy_group *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    group_clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

PyObject *ost_py_strategy_group_get(PyObject *self, void *field)
{
    PyObject *value = ((ost_py_strategy_group *)self)->state.fields[(intptr_t)field];
    return value ? Py_NewRef(value) : ost_py_uninitialised(self);
}

static PyObject *get_tracker(ost_py_strategy_group *self, void *Py_UNUSED(closure))
{
    PyObject **tracker = &self->state.fields[OST_FIELD_TRACKER];
    if (*tracker)
        return Py_NewRef(*tracker);
    if (!self->state.fields[OST_FIELD_GROUP])
        return ost_py_uninitialised((PyObject *)self);
    PyObject *type = ost_py_import("orthostrat._rng", "RNGStatesTracker");
    PyObject *made = type ? PyObject_CallNoArgs(type) : NULL;
    Py_XDECREF(type);
    if (!made)
        return NULL;
    /* Another thread may have made one meanwhile. */
    if (!*tracker)
        *tracker = Py_NewRef(made);
    Py_SETREF(made, Py_NewRef(*tracker));
    return made;
}

static int set_tracker(ost_py_strategy_group *self, PyObject *value, void *Py_UNUSED(closure))
{
    Py_XSETREF(self->state.fields[OST_FIELD_TRACKER], Py_XNewRef(value));
    return 0;
}

static PyObject *group_get_tracker(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return PyObject_GetAttrString(self, "random_states_tracker");
}

static PyObject *group_add_random_seed(PyObject *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"name", "seed", NULL};
    PyObject *name, *seed;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO:add_random_seed", keywords, &name, &seed))
        return NULL;
    PyObject *tracker = group_get_tracker(self, NULL);
    PyObject *result = tracker ? PyObject_CallMethod(tracker, "add", "OO", name, seed) : NULL;
    Py_XDECREF(tracker);
    return result;
}

static PyObject *group_repr(ost_py_strategy_group *self)
{
    const ost_py_group_state *state = &self->state;
    if (!state->fields[OST_FIELD_GROUP])
        return PyUnicode_FromFormat("<%s, not initialised>", ost_py_class_name((PyObject *)self));
    /* A repr may run Python code, which could initialise `self` again. */
    PyObject *size = Py_NewRef(state->fields[OST_FIELD_WORLD_SIZE]);
    PyObject *group = Py_NewRef(state->fields[OST_FIELD_GROUP]);
    PyObject *text = PyUnicode_FromFormat("%s(world_size=%R, group=%R)",
                                          ost_py_class_name((PyObject *)self), size, group);
    Py_DECREF(size);
    Py_DECREF(group);
    return text;
}

static PyMethodDef methods[] = {
    {"add_random_seed", OST_PY_METHOD(group_add_random_seed), METH_VARARGS | METH_KEYWORDS,
     "add_random_seed($self, /, name, seed)\n--\n\nAdd a random stream to this object's tracker."},
    {"get_random_states_tracker", group_get_tracker, METH_NOARGS,
     "get_random_states_tracker($self, /)\n--\n\nThis object's own RNGStatesTracker."},
    {0},
};

#define FIELD_OFFSET(field) offsetof(ost_py_strategy_group, state.fields[field])

/* Subclasses may set or delete these, as in Paddle, so no C code relies on them. */
static PyMemberDef members[] = {
    {"list_of_group", T_OBJECT_EX, FIELD_OFFSET(OST_FIELD_LIST_OF_GROUP), 0,
     "This rank's groups, one for each row that it is in."},
    {"_rank", T_OBJECT_EX, FIELD_OFFSET(OST_FIELD_RANK), 0, NULL},
    {"_list_of_ranks", T_OBJECT_EX, FIELD_OFFSET(OST_FIELD_LIST_OF_RANKS), 0, NULL},
    {"__dictoffset__", T_PYSSIZET, offsetof(ost_py_strategy_group, dict), READONLY, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(ost_py_strategy_group, weak_references), READONLY,
     NULL},
    {0},
};

static PyGetSetDef properties[] = {
    OST_PY_GROUP_PROPERTY("group", OST_FIELD_GROUP,
                          "This rank's Group: None if it is in no row, a list if in several."),
    OST_PY_GROUP_PROPERTY("world_size", OST_FIELD_WORLD_SIZE,
                          "The length of a row, or a list of lengths if they differ."),
    {"random_states_tracker", (getter)get_tracker, (setter)set_tracker,
     "This object's own RNGStatesTracker.", NULL},
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "StrategyGroupBase" OST_PY_GROUP_SIGNATURE
                "This rank's groups among some rows of global ranks. Nothing is sent."},
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_init, group_init},
    {Py_tp_traverse, group_traverse},
    {Py_tp_clear, group_clear},
    {Py_tp_dealloc, group_dealloc},
    {Py_tp_repr, group_repr},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {0, NULL},
};

int ost_py_add_strategy_group(PyObject *module)
{
    PyType_Spec spec = {
        .name = "orthostrat.StrategyGroupBase",
        .basicsize = sizeof(ost_py_strategy_group),
        .flags = OST_PY_SUBCLASSABLE | Py_TPFLAGS_HAVE_GC,
        .slots = slots,
    };
    if (!(ost_py_StrategyGroupBase = ost_py_add_type(module, &spec, NULL)))
        return -1;
    const struct {
        PyTypeObject **type;
        const char *name;
        char *doc;
    } kinds[] = {
        {&ost_py_DPGroup, "orthostrat.DPGroup",
         "DPGroup" OST_PY_GROUP_SIGNATURE "This rank's data-parallel group."},
        {&ost_py_MPGroup, "orthostrat.MPGroup",
         "MPGroup" OST_PY_GROUP_SIGNATURE "This rank's tensor-parallel group."},
        {&ost_py_ShardingGroup, "orthostrat.ShardingGroup",
         "ShardingGroup" OST_PY_GROUP_SIGNATURE "This rank's group for sharded optimizer state."},
    };
    for (size_t i = 0; i < OST_LENGTH(kinds); i++) {
        PyType_Slot doc[] = {{Py_tp_doc, kinds[i].doc}, {0, NULL}};
        spec = (PyType_Spec){.name = kinds[i].name, .flags = OST_PY_SUBCLASSABLE, .slots = doc};
        if (!(*kinds[i].type = ost_py_add_type(module, &spec, ost_py_StrategyGroupBase)))
            return -1;
    }
    return 0;
}
