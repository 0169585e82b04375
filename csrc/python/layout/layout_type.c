/* The Layout type: its constructor, queries, pickling and table of methods. */
#include "python/layout/layout.h"

#include <structmember.h>

#include "python/args.h"
#include "python/errors.h"

static PyObject *layout_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"axes", "ranks", NULL};
    PyObject *axes, *ranks = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|O:Layout", keywords, &axes, &ranks))
        return NULL;
    ost_grid_shape shape;
    PyObject *keeper = ost_py_grid_shape_from(axes, &shape);
    if (!keeper)
        return NULL;
    ost_py_layout *self = ost_py_layout_new(&shape, ranks == Py_None ? NULL : ranks);
    Py_DECREF(keeper);
    return (PyObject *)self;
}

static void layout_dealloc(ost_py_layout *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ost_layout_free(&self->layout);
    Py_XDECREF(self->names);
    Py_XDECREF(self->coord_type);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *get_degrees(ost_py_layout *self, void *Py_UNUSED(closure))
{
    int32_t degrees[OST_MAX_AXES];
    for (int32_t k = 0; k < self->layout.shape.count; k++)
        degrees[k] = self->layout.shape.axes[k].degree;
    return ost_py_int_tuple(degrees, self->layout.shape.count);
}

static PyObject *get_ranks(ost_py_layout *self, void *Py_UNUSED(closure))
{
    return ost_py_layout_ranks(self);
}

static PyObject *layout_coord(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames)
{
    static ost_py_signature signature = {
        .function = "coord", .names = {"rank"}, .required = 1, .positional = 1};
    PyObject *values[OST_PY_MAX_PARAMETERS];
    int64_t rank;
    if (ost_py_parse(&signature, args, nargs, kwnames, values) < 0 ||
        ost_py_integer(values[0], "a rank", &rank) < 0)
        return NULL;
    return ost_py_layout_coord(self, rank);
}

static PyObject *layout_rank(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs,
                             PyObject *kwnames)
{
    if (nargs > 0)
        return PyErr_Format(PyExc_TypeError, "rank() takes only keywords, as in rank(dp=0, mp=1)");
    ost_axes given = {0};
    if (kwnames && ost_py_layout_axes(self, PySequence_Fast_ITEMS(kwnames),
                                      PyTuple_GET_SIZE(kwnames), &given) < 0)
        return NULL;
    const ost_axis *axes = self->layout.shape.axes;
    const ost_axes missing = ost_layout_other_axes(&self->layout, &given);
    if (missing.count > 0)
        return PyErr_Format(ost_py_StrategyError, "rank() was given no coordinate on axis '%s'",
                            axes[missing.index[0]].name);
    int32_t coords[OST_MAX_AXES];
    for (int32_t i = 0; i < given.count; i++) {
        const ost_axis axis = axes[given.index[i]];
        int64_t value;
        if (ost_py_integer(args[i], "a coordinate", &value) < 0)
            return NULL;
        if (value < 0 || value >= axis.degree)
            return PyErr_Format(ost_py_StrategyError,
                                "coordinate %S is outside axis '%s', whose degree is %d", args[i],
                                axis.name, axis.degree);
        coords[given.index[i]] = (int32_t)value;
    }
    const int32_t cell = ost_layout_cell(&self->layout, coords);
    return PyLong_FromLong(ost_ranks_at(&self->layout.cells, cell));
}

static PyObject *layout_group_of(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs < 1)
        return PyErr_Format(PyExc_TypeError, "group_of() takes a rank and then axes");
    int64_t rank;
    ost_axes axes;
    ost_ranks row;
    if (ost_py_integer(args[0], "a rank", &rank) < 0 ||
        ost_py_layout_axes(self, args + 1, nargs - 1, &axes) < 0 ||
        ost_py_layout_row_of(self, rank, &axes, &row) < 0)
        return NULL;
    PyObject *list = ost_py_ranks_to_list(&row);
    ost_ranks_free(&row);
    return list;
}

static PyObject *layout_groups(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs)
{
    ost_axes axes;
    if (ost_py_layout_axes(self, args, nargs, &axes) < 0)
        return NULL;
    return (PyObject *)ost_py_table_new(self, &axes);
}

static PyObject *layout_seed(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs < 2)
        return PyErr_Format(PyExc_TypeError, "seed() takes a base seed, a rank and then axes");
    int64_t rank;
    int32_t cell;
    ost_axes axes;
    const uint64_t base = PyLong_AsUnsignedLongLongMask(args[0]);
    if (PyErr_Occurred() || ost_py_integer(args[1], "a rank", &rank) < 0 ||
        ost_py_layout_axes(self, args + 2, nargs - 2, &axes) < 0 ||
        ost_py_layout_locate(self, rank, &cell) < 0)
        return NULL;
    return PyLong_FromUnsignedLong(ost_layout_seed(&self->layout, base, cell, &axes));
}

static PyObject *layout_require_same_groups(ost_py_layout *self, PyObject *const *args,
                                            Py_ssize_t nargs)
{
    if (nargs < 1 || !Py_IS_TYPE(args[0], ost_py_Layout))
        return PyErr_Format(PyExc_TypeError, "require_same_groups() takes a Layout and then axes");
    const ost_py_layout *other = (ost_py_layout *)args[0];
    ost_axes here, there;
    ost_error error;
    if (ost_py_layout_axes(self, args + 1, nargs - 1, &here) < 0 ||
        ost_py_layout_axes(other, args + 1, nargs - 1, &there) < 0 ||
        ost_py_check(
            ost_layout_require_same_rows(&self->layout, &here, &other->layout, &there, &error),
            &error) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static int layout_contains(ost_py_layout *self, PyObject *value)
{
    int64_t rank;
    if (PyBool_Check(value) || !PyIndex_Check(value))
        return 0;
    if (ost_py_integer(value, "a rank", &rank) < 0)
        return -1;
    return ost_layout_find(&self->layout, rank) >= 0;
}

static PyObject *layout_compare(ost_py_layout *self, PyObject *other, int op)
{
    if ((op != Py_EQ && op != Py_NE) || !Py_IS_TYPE(other, ost_py_Layout))
        Py_RETURN_NOTIMPLEMENTED;
    const bool equal = ost_layout_equal(&self->layout, &((ost_py_layout *)other)->layout);
    return PyBool_FromLong(equal == (op == Py_EQ));
}

static Py_hash_t layout_hash(ost_py_layout *self)
{
    return (Py_hash_t)(ost_layout_hash(&self->layout) & (uint64_t)PY_SSIZE_T_MAX);
}

static PyObject *axes_dict(const ost_py_layout *self)
{
    PyObject *axes = PyDict_New();
    for (int32_t k = 0; axes && k < self->layout.shape.count; k++) {
        PyObject *degree = PyLong_FromLong(self->layout.shape.axes[k].degree);
        if (!degree || PyDict_SetItem(axes, PyTuple_GET_ITEM(self->names, k), degree) < 0)
            Py_CLEAR(axes);
        Py_XDECREF(degree);
    }
    return axes;
}

static PyObject *layout_repr(ost_py_layout *self)
{
    const ost_ranks plain = ost_ranks_range(0, self->layout.cells.size);
    PyObject *axes = axes_dict(self);
    PyObject *ranks = axes ? ost_py_layout_ranks(self) : NULL;
    PyObject *text = NULL;
    if (ranks)
        text = ost_ranks_equal(&self->layout.cells, &plain)
                   ? PyUnicode_FromFormat("Layout(%R)", axes)
                   : PyUnicode_FromFormat("Layout(%R, ranks=%R)", axes, ranks);
    Py_XDECREF(axes);
    Py_XDECREF(ranks);
    return text;
}

static PyObject *layout_reduce(ost_py_layout *self, PyObject *Py_UNUSED(ignored))
{
    const ost_ranks *cells = &self->layout.cells;
    PyObject *axes = axes_dict(self);
    if (!axes)
        return NULL;
    if (cells->list)
        return Py_BuildValue("O(NN)", ost_py_Layout, axes, ost_py_ranks_to_list(cells));
    PyObject *strides = PyTuple_New(cells->depth);
    for (int32_t k = 0; strides && k < cells->depth; k++) {
        PyObject *pair = Py_BuildValue("ii", cells->strides[k].extent, cells->strides[k].stride);
        PyTuple_SET_ITEM(strides, k, pair);
        if (!pair)
            Py_CLEAR(strides);
    }
    PyObject *restore =
        strides ? PyObject_GetAttrString((PyObject *)ost_py_Layout, "_from_strides") : NULL;
    return Py_BuildValue("N(NiN)", restore, axes, cells->first, strides);
}

static int read_strides(int32_t first, PyObject *pairs, ost_ranks *ranks)
{
    ost_stride strides[OST_MAX_AXES];
    const Py_ssize_t depth = PyTuple_GET_SIZE(pairs);
    int64_t size = 1, lowest = first, highest = first;
    bool valid = depth <= OST_MAX_AXES && first >= 0 && first < INT32_MAX;
    for (Py_ssize_t k = 0; valid && k < depth; k++) {
        if (!PyArg_Parse(PyTuple_GET_ITEM(pairs, k), "(ii)", &strides[k].extent,
                         &strides[k].stride))
            return -1;
        const int64_t span = ((int64_t)strides[k].extent - 1) * strides[k].stride;
        *(span < 0 ? &lowest : &highest) += span;
        size *= strides[k].extent;
        valid = span != 0 && size > 0 && size <= INT32_MAX && lowest >= 0 && highest < INT32_MAX;
    }
    if (!valid) {
        PyErr_Format(ost_py_StrategyError, "no layout has the strides %R from rank %d", pairs,
                     first);
        return -1;
    }
    *ranks = ost_ranks_strided(first, strides, (int32_t)depth);
    return 0;
}

/* Pickles name this method, so it keeps its name and arguments. */
static PyObject *layout_from_strides(PyObject *Py_UNUSED(type), PyObject *args)
{
    PyObject *axes, *pairs;
    int32_t first;
    ost_ranks ranks;
    ost_grid_shape shape;
    if (!PyArg_ParseTuple(args, "OiO!", &axes, &first, &PyTuple_Type, &pairs) ||
        read_strides(first, pairs, &ranks) < 0)
        return NULL;
    PyObject *keeper = ost_py_grid_shape_from(axes, &shape);
    if (!keeper)
        return NULL;
    ost_layout layout;
    ost_error error;
    PyObject *result =
        ost_py_layout_result(ost_layout_init(&layout, &shape, &ranks, &error), &layout, &error);
    Py_DECREF(keeper);
    return result;
}

static PyMethodDef methods[] = {
    {"coord", OST_PY_METHOD(layout_coord), METH_FASTCALL | METH_KEYWORDS,
     "coord($self, /, rank)\n--\n\nThe coordinates of a rank, as a named tuple."},
    {"rank", OST_PY_METHOD(layout_rank), METH_FASTCALL | METH_KEYWORDS,
     "rank($self, /, **coords)\n--\n\nThe rank at a coordinate on every axis."},
    {"group_of", OST_PY_METHOD(layout_group_of), METH_FASTCALL,
     "group_of($self, rank, /, *axes)\n--\n\n"
     "The ranks that differ from `rank` only on `axes`, the last named axis fastest."},
    {"groups", OST_PY_METHOD(layout_groups), METH_FASTCALL,
     "groups($self, /, *axes)\n--\n\n"
     "Every group along `axes`, in row-major order of the other axes."},
    {"select", OST_PY_METHOD(ost_py_layout_select), METH_FASTCALL | METH_KEYWORDS,
     "select($self, /, **coords)\n--\n\n"
     "A part of the layout. An index drops its axis; a list of indices keeps it."},
    {"fuse", OST_PY_METHOD(ost_py_layout_fuse), METH_FASTCALL,
     "fuse($self, name, /, *axes)\n--\n\n"
     "The layout with `axes` joined into one, which stands where the first of them stood."},
    {"split", OST_PY_METHOD(ost_py_layout_split), METH_VARARGS | METH_KEYWORDS,
     "split($self, /, axis, parts)\n--\n\n"
     "The layout with `axis` cut into `parts`, which maps names to degrees; one may be -1."},
    {"seed", OST_PY_METHOD(layout_seed), METH_FASTCALL,
     "seed($self, base, rank, /, *axes)\n--\n\n"
     "A seed below 2**32 that differs along `axes` and nowhere else."},
    {"require_same_groups", OST_PY_METHOD(layout_require_same_groups), METH_FASTCALL,
     "require_same_groups($self, other, /, *axes)\n--\n\n"
     "Raise StrategyError unless both layouts have the same groups along `axes`."},
    {"place", OST_PY_METHOD(ost_py_layout_place), METH_VARARGS | METH_KEYWORDS,
     "place($self, /, hosts)\n--\n\n"
     "Reorder the ranks to keep the fastest axes inside a host. hosts[i] is that of ranks[i]."},
    {"from_megatron", OST_PY_METHOD(ost_py_layout_from_megatron),
     METH_FASTCALL | METH_KEYWORDS | METH_CLASS,
     "from_megatron($type, /, order, rank_offset=0, **degrees)\n--\n\n"
     "The layout of a Megatron order string such as 'tp-cp-ep-dp-pp', fastest axis first."},
    {"to_svg", OST_PY_METHOD(ost_py_layout_to_svg), METH_VARARGS | METH_KEYWORDS,
     "to_svg($self, /, *, per_host=8, axes=None, rank=None)\n--\n\n"
     "A picture of the ranks on their hosts, coloured by group, as the text of an SVG file."},
    {"_repr_svg_", OST_PY_METHOD(ost_py_layout_repr_svg), METH_NOARGS,
     "_repr_svg_($self, /)\n--\n\nThe picture for a notebook, or None if it has too many ranks."},
    {"_group_number", OST_PY_METHOD(ost_py_layout_group_number), METH_VARARGS, NULL},
    {"_locality", OST_PY_METHOD(ost_py_layout_locality), METH_VARARGS, NULL},
    {"_host_parts", OST_PY_METHOD(ost_py_layout_host_parts), METH_VARARGS, NULL},
    {"_from_strides", layout_from_strides, METH_VARARGS | METH_CLASS, NULL},
    {"__reduce__", OST_PY_METHOD(layout_reduce), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"names", T_OBJECT_EX, offsetof(ost_py_layout, names), READONLY,
     "The names of the axes, slowest first."},
    {"size", T_INT, offsetof(ost_py_layout, layout.cells.size), READONLY, "The number of ranks."},
    {0},
};

static PyGetSetDef properties[] = {
    {"degrees", (getter)get_degrees, NULL, "The degrees of the axes, slowest first.", NULL},
    {"ranks", (getter)get_ranks, NULL, "The rank in each cell, in row-major order.", NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Layout(axes, ranks=None)\n--\n\n"
                "A grid of named axes with one rank in each cell. The last axis varies fastest."},
    {Py_tp_new, layout_new},
    {Py_tp_dealloc, layout_dealloc},
    {Py_tp_repr, layout_repr},
    {Py_tp_hash, layout_hash},
    {Py_tp_richcompare, layout_compare},
    {Py_sq_contains, layout_contains},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {0, NULL},
};

static PyObject *require_order(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *iterable;
    const char *what;
    if (!PyArg_ParseTuple(args, "Os", &iterable, &what) || ost_py_require_order(iterable, what) < 0)
        return NULL;
    return Py_NewRef(iterable);
}

int ost_py_add_layout(PyObject *module)
{
    static PyMethodDef functions[] = {{"_require_order", require_order, METH_VARARGS, NULL}, {0}};
    static PyType_Spec spec = {
        .name = "orthostrat.Layout",
        .basicsize = sizeof(ost_py_layout),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
        .slots = slots,
    };
    ost_py_Layout = ost_py_add_type(module, &spec, NULL);
    return ost_py_Layout ? PyModule_AddFunctions(module, functions) : -1;
}
