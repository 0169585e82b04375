/* The OrthogonalStrategy type and its methods. */
#include "python/strategy/strategy.h"

#include <structmember.h>

#include "python/args.h"
#include "python/errors.h"
#include "python/group/group.h"
#include "python/strategy/overridable.h"
#include "python/strategy/strategy_group.h"

typedef struct {
    PyObject_HEAD
    PyObject *dict, *weak_references;
    ost_py_strategy_state state;
    ost_py_context *context; /* that built it, or NULL */
} strategy;

static PyTypeObject *strategy_type;

bool ost_py_strategy_set_context(PyObject *object, ost_py_context *context)
{
    if (!PyObject_TypeCheck(object, strategy_type))
        return false;
    Py_XSETREF(((strategy *)object)->context, (ost_py_context *)Py_NewRef(context));
    return true;
}

static void release(ost_py_strategy_state state)
{
    Py_XDECREF(state.layout);
    Py_XDECREF(state.axis_groups);
    Py_XDECREF(state.fused_groups);
    if (state.job)
        ost_job_release(state.job);
}

static void replace_state(strategy *self, ost_py_strategy_state state)
{
    const ost_py_strategy_state old = self->state;
    self->state = state;
    release(old);
}

/* A copy that stays valid whatever Python code does to `self`. The caller releases it. */
static int hold_state(strategy *self, ost_py_strategy_state *state)
{
    *state = self->state;
    if (!state->layout) {
        ost_py_uninitialised((PyObject *)self);
        return -1;
    }
    ost_job_retain(state->job);
    Py_INCREF(state->layout);
    Py_INCREF(state->axis_groups);
    Py_INCREF(state->fused_groups);
    return 0;
}

static int32_t own_rank(const ost_py_strategy_state *state)
{
    return state->job->settings.rank;
}

static int require_running_job(const ost_py_strategy_state *state)
{
    ost_error error;
    return ost_py_check(ost_job_check(state->job, &error), &error);
}

static int strategy_init(strategy *self, PyObject *args, PyObject *kwargs)
{
    ost_py_strategy_state state = {0};
    const int result = ost_py_strategy_build(&state, args, kwargs);
    if (result == 0)
        replace_state(self, state);
    else
        release(state);
    return result;
}

/* The argument of the methods that take one name. Borrowed. */
static PyObject *parse_name(ost_py_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                            PyObject *kwnames)
{
    PyObject *values[OST_PY_MAX_PARAMETERS];
    return ost_py_parse(signature, args, nargs, kwnames, values) < 0 ? NULL : values[0];
}

#define NAME_SIGNATURE(method) \
    {.function = (method), .names = {"name"}, .required = 1, .positional = 1}

static PyObject *axis_group(strategy *self, PyObject *name)
{
    ost_py_strategy_state state;
    if (hold_state(self, &state) < 0)
        return NULL;
    const int32_t axis = ost_py_layout_axis(state.layout, name);
    PyObject *group = axis < 0 ? NULL : Py_XNewRef(PyList_GetItem(state.axis_groups, axis));
    release(state);
    return group;
}

static PyObject *strategy_strategy_group(strategy *self, PyObject *const *args, Py_ssize_t nargs,
                                         PyObject *kwnames)
{
    static ost_py_signature signature = NAME_SIGNATURE("strategy_group");
    PyObject *name = parse_name(&signature, args, nargs, kwnames);
    return name ? axis_group(self, name) : NULL;
}

static PyObject *strategy_rank_in_strategy(strategy *self, PyObject *const *args, Py_ssize_t nargs,
                                           PyObject *kwnames)
{
    static ost_py_signature signature = NAME_SIGNATURE("rank_in_strategy");
    PyObject *name = parse_name(&signature, args, nargs, kwnames);
    PyObject *owner = name ? axis_group(self, name) : NULL;
    PyObject *group = owner ? PyObject_GetAttrString(owner, "group") : NULL;
    PyObject *rank = NULL;
    if (group == Py_None)
        PyErr_Format(ost_py_StrategyError, "rank %d is in no group along %R",
                     own_rank(&self->state), name);
    else if (group)
        rank = PyObject_GetAttrString(group, "rank");
    Py_XDECREF(group);
    Py_XDECREF(owner);
    return rank;
}

static PyObject *strategy_fused_strategy_group(strategy *self, PyObject *const *args,
                                               Py_ssize_t nargs, PyObject *kwnames)
{
    static ost_py_signature signature = NAME_SIGNATURE("fused_strategy_group");
    PyObject *name = parse_name(&signature, args, nargs, kwnames);
    ost_py_strategy_state state;
    if (!name || hold_state(self, &state) < 0)
        return NULL;
    PyObject *group = Py_XNewRef(PyDict_GetItemWithError(state.fused_groups, name));
    PyObject *known = group || PyErr_Occurred() ? NULL : PyDict_Keys(state.fused_groups);
    if (known)
        PyErr_Format(ost_py_StrategyError, "there is no fusion %R; the fusions are %R", name,
                     known);
    Py_XDECREF(known);
    release(state);
    return group;
}

static PyObject *group_along(const ost_py_strategy_state *state, PyObject *const *names,
                             Py_ssize_t count, PyObject *channel)
{
    ost_axes axes;
    ost_ranks row;
    if (require_running_job(state) < 0 ||
        ost_py_layout_axes(state->layout, names, count, &axes) < 0 ||
        ost_py_layout_row_of(state->layout, own_rank(state), &axes, &row) < 0)
        return NULL;
    PyObject *name = ost_py_layout_label(state->layout, &axes);
    PyObject *group = name ? ost_py_group_new(&row, channel, name) : NULL;
    Py_XDECREF(name);
    ost_ranks_free(&row);
    if (group)
        ((ost_py_group *)group)->strategy = state->hash;
    return group;
}

static PyObject *strategy_group(strategy *self, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *kwnames)
{
    static ost_py_signature signature = {.function = "group", .names = {"channel"}};
    PyObject *values[OST_PY_MAX_PARAMETERS];
    if (ost_py_parse(&signature, args + nargs, 0, kwnames, values) < 0)
        return NULL;
    if (values[0] && !PyUnicode_Check(values[0]))
        return PyErr_Format(PyExc_TypeError, "channel must be a str, not %s",
                            Py_TYPE(values[0])->tp_name);
    ost_py_strategy_state state;
    if (hold_state(self, &state) < 0)
        return NULL;
    PyObject *group = group_along(&state, args, nargs, values[0]);
    release(state);
    if (group && self->context)
        ost_py_group_set_context((ost_py_group *)group, self->context);
    return group;
}

static PyObject *strategy_connect(strategy *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"device", NULL};
    PyObject *device = Py_None;
    ost_py_strategy_state state;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|O:connect", keywords, &device) ||
        hold_state(self, &state) < 0)
        return NULL;
    const bool connected =
        require_running_job(&state) == 0 && ost_py_strategy_connect(&state, device) == 0;
    release(state);
    return connected ? Py_NewRef(Py_None) : NULL;
}

static PyObject *get_layout(strategy *self, void *Py_UNUSED(closure))
{
    PyObject *layout = (PyObject *)self->state.layout;
    return layout ? Py_NewRef(layout) : ost_py_uninitialised((PyObject *)self);
}

static PyObject *get_coord(strategy *self, void *Py_UNUSED(closure))
{
    ost_py_strategy_state state;
    if (hold_state(self, &state) < 0)
        return NULL;
    PyObject *coord = ost_py_layout_coord(state.layout, own_rank(&state));
    release(state);
    return coord;
}

static PyObject *strategy_repr(strategy *self)
{
    if (!self->state.layout)
        return PyUnicode_FromFormat("<%s, not initialised>", ost_py_class_name((PyObject *)self));
    const int32_t rank = own_rank(&self->state);
    PyObject *layout = Py_NewRef(self->state.layout);
    PyObject *fusions = PyDict_Keys(self->state.fused_groups);
    PyObject *text =
        fusions ? PyUnicode_FromFormat("%s(%R, fused=%R, rank=%d)",
                                       ost_py_class_name((PyObject *)self), layout, fusions, rank)
                : NULL;
    Py_XDECREF(fusions);
    Py_DECREF(layout);
    return text;
}

static int strategy_traverse(strategy *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->dict);
    Py_VISIT(self->state.axis_groups);
    Py_VISIT(self->state.fused_groups);
    return 0;
}

static int strategy_clear(strategy *self)
{
    replace_state(self, (ost_py_strategy_state){0});
    Py_CLEAR(self->dict);
    Py_CLEAR(self->context);
    return 0;
}

static void strategy_dealloc(strategy *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    strategy_clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"strategy_group", OST_PY_METHOD(strategy_strategy_group), METH_FASTCALL | METH_KEYWORDS,
     "strategy_group($self, /, name)\n--\n\nWhat the factory of that axis returned."},
    {"fused_strategy_group", OST_PY_METHOD(strategy_fused_strategy_group),
     METH_FASTCALL | METH_KEYWORDS,
     "fused_strategy_group($self, /, name)\n--\n\nThe StrategyGroupBase of that fusion."},
    {"rank_in_strategy", OST_PY_METHOD(strategy_rank_in_strategy), METH_FASTCALL | METH_KEYWORDS,
     "rank_in_strategy($self, /, name)\n--\n\nThis rank's position in the group of that axis."},
    {"group", OST_PY_METHOD(strategy_group), METH_FASTCALL | METH_KEYWORDS,
     "group($self, /, *axes, channel='')\n--\n\n"
     "A new handle on this rank's Group along any axes, with its members in the layout's order."},
    {"connect", OST_PY_METHOD(strategy_connect), METH_VARARGS | METH_KEYWORDS,
     "connect($self, /, device=None)\n--\n\n"
     "Connect the declared groups now instead of at first use. Every rank of the layout calls it."},
    {"from_layout", OST_PY_METHOD(ost_py_strategy_from_layout),
     METH_VARARGS | METH_KEYWORDS | METH_CLASS,
     "from_layout($type, /, layout, fused_strategy_dict=None, *, keep_order=False)\n--\n\n"
     "The strategy of a layout. Axes called dp, mp, tp, sharding and pp get their usual classes."},
    {0},
};

static PyMemberDef members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(strategy, dict), READONLY, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(strategy, weak_references), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    OST_PY_OVERRIDABLE("layout", get_layout, NULL,
                       "The Layout of the axes over the strategy's ranks."),
    OST_PY_OVERRIDABLE("coord", get_coord, NULL, "This rank's coordinates, as a named tuple."),
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc,
     "OrthogonalStrategy(list_of_strategy, fused_strategy_dict=None, "
     "strategy_rank_list=None, *, keep_order=False)\n--\n\n"
     "Parallel axes, each (name, degree, factory), and this rank's groups along them.\n\n"
     "The last axis varies fastest. Nothing is sent until a group is used."},
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_init, strategy_init},
    {Py_tp_traverse, strategy_traverse},
    {Py_tp_clear, strategy_clear},
    {Py_tp_dealloc, strategy_dealloc},
    {Py_tp_repr, strategy_repr},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {0, NULL},
};

int ost_py_add_strategy(PyObject *module)
{
    static PyType_Spec spec = {
        .name = "orthostrat.OrthogonalStrategy",
        .basicsize = sizeof(strategy),
        .flags = OST_PY_SUBCLASSABLE | Py_TPFLAGS_HAVE_GC,
        .slots = slots,
    };
    return (strategy_type = ost_py_add_type(module, &spec, NULL)) ? 0 : -1;
}
