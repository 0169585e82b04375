/* RankTable, a sequence of rows, and _RankList, the flat sequence behind Layout.ranks.
 *
 * Both are views of a layout and share their code. A _RankList is the table along no axis, with
 * each one-rank row given as that rank. */
#include "python/layout/layout.h"

#include "python/args.h"
#include "python/errors.h"

enum { ROWS_SHOWN = 8, REPR_BYTES = 1024 };

PyTypeObject *ost_py_RankTable;
static PyTypeObject *RankList;

static ost_py_table *view_new(PyTypeObject *type, ost_py_layout *owner, const ost_axes *axes)
{
    ost_py_table *self = (ost_py_table *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->owner = (ost_py_layout *)Py_NewRef(owner);
        self->axes = *axes;
    }
    return self;
}

ost_py_table *ost_py_table_new(ost_py_layout *owner, const ost_axes *axes)
{
    return view_new(ost_py_RankTable, owner, axes);
}

PyObject *ost_py_layout_ranks(ost_py_layout *owner)
{
    const ost_ranks *cells = &owner->layout.cells;
    if (cells->list || cells->depth > 1)
        return (PyObject *)view_new(RankList, owner, &(ost_axes){0});
    const long long step = cells->depth ? cells->strides[0].stride : 1;
    return PyObject_CallFunction((PyObject *)&PyRange_Type, "iLL", cells->first,
                                 cells->first + cells->size * step, step);
}

int ost_py_layout_ranks_from(PyObject *iterable, ost_ranks *ranks)
{
    if (!Py_IS_TYPE(iterable, RankList))
        return ost_py_ranks_from(iterable, ranks);
    ost_error error;
    const ost_layout *layout = &((ost_py_table *)iterable)->owner->layout;
    return ost_py_check(ost_ranks_copy(ranks, &layout->cells, &error), &error);
}

static void view_dealloc(ost_py_table *self)
{
    PyTypeObject *type = Py_TYPE(self);
    Py_DECREF(self->owner);
    Py_XDECREF(self->group_name);
    type->tp_free(self);
    Py_DECREF(type);
}

static bool is_flat(ost_py_table *self)
{
    return Py_IS_TYPE((PyObject *)self, RankList);
}

static int32_t row_size(const ost_py_table *self)
{
    return ost_layout_row_size(&self->owner->layout, &self->axes);
}

static Py_ssize_t view_length(ost_py_table *self)
{
    return self->owner->layout.cells.size / row_size(self);
}

static int row_at(const ost_py_table *self, Py_ssize_t number, ost_ranks *row)
{
    const ost_layout *layout = &self->owner->layout;
    const int32_t cell = ost_layout_row_start(layout, &self->axes, (int32_t)number);
    ost_error error;
    return ost_py_check(ost_layout_row_through(layout, &self->axes, cell, row, &error), &error);
}

static PyObject *view_item(ost_py_table *self, Py_ssize_t index)
{
    if (index < 0 || index >= view_length(self))
        return PyErr_Format(PyExc_IndexError, "index out of range: there are %zd %s",
                            view_length(self), is_flat(self) ? "ranks" : "rows");
    if (is_flat(self))
        return PyLong_FromLong(ost_ranks_at(&self->owner->layout.cells, (int32_t)index));
    ost_ranks row;
    if (row_at(self, index, &row) < 0)
        return NULL;
    PyObject *list = ost_py_ranks_to_list(&row);
    ost_ranks_free(&row);
    return list;
}

static PyObject *items(ost_py_table *self, Py_ssize_t start, Py_ssize_t step, Py_ssize_t count)
{
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *item = PyErr_CheckSignals() < 0 ? NULL : view_item(self, start + i * step);
        PyList_SET_ITEM(list, i, item);
        if (!item)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *ost_py_table_to_list(ost_py_table *self)
{
    return items(self, 0, 1, view_length(self));
}

static PyObject *view_tolist(ost_py_table *self, PyObject *Py_UNUSED(ignored))
{
    return ost_py_table_to_list(self);
}

static PyObject *view_subscript(ost_py_table *self, PyObject *key)
{
    if (PySlice_Check(key)) {
        Py_ssize_t start, stop, step;
        if (PySlice_Unpack(key, &start, &stop, &step) < 0)
            return NULL;
        const Py_ssize_t count = PySlice_AdjustIndices(view_length(self), &start, &stop, step);
        return items(self, start, step, count);
    }
    const Py_ssize_t index = PyNumber_AsSsize_t(key, PyExc_IndexError);
    if (index == -1 && PyErr_Occurred())
        return NULL;
    return view_item(self, index < 0 ? index + view_length(self) : index);
}

/* The only index at which `value` could be, which follows from its first rank. It is -1 if there is
 * none, and -2 on failure. */
static Py_ssize_t candidate_index(ost_py_table *self, PyObject *value)
{
    if (!is_flat(self)) {
        if (!PyList_Check(value) || PyList_GET_SIZE(value) != row_size(self))
            return -1;
        value = PyList_GET_ITEM(value, 0);
    }
    if (!PyIndex_Check(value))
        return -1;
    Py_INCREF(value);
    const Py_ssize_t rank = PyNumber_AsSsize_t(value, NULL);
    Py_DECREF(value);
    if (rank == -1 && PyErr_Occurred())
        return -2;
    const int32_t cell = ost_layout_find(&self->owner->layout, rank);
    return cell < 0 ? -1 : ost_layout_row_number(&self->owner->layout, &self->axes, cell);
}

static Py_ssize_t find(ost_py_table *self, PyObject *value)
{
    const Py_ssize_t index = candidate_index(self, value);
    if (index < 0)
        return index;
    PyObject *item = view_item(self, index);
    const int equal = item ? PyObject_RichCompareBool(item, value, Py_EQ) : -1;
    Py_XDECREF(item);
    return equal > 0 ? index : equal - 1;
}

static int view_contains(ost_py_table *self, PyObject *value)
{
    const Py_ssize_t index = find(self, value);
    return index < -1 ? -1 : index >= 0;
}

static PyObject *view_count(ost_py_table *self, PyObject *value)
{
    const int found = view_contains(self, value);
    return found < 0 ? NULL : PyLong_FromLong(found);
}

static PyObject *view_index(ost_py_table *self, PyObject *args)
{
    PyObject *value;
    Py_ssize_t start = 0, stop = PY_SSIZE_T_MAX;
    if (!PyArg_ParseTuple(args, "O|nn:index", &value, &start, &stop))
        return NULL;
    PySlice_AdjustIndices(view_length(self), &start, &stop, 1);
    const Py_ssize_t index = find(self, value);
    if (index >= start && index < stop)
        return PyLong_FromSsize_t(index);
    return index < -1 ? NULL : PyErr_Format(PyExc_ValueError, "%R is not in the sequence", value);
}

static int equals_view(ost_py_table *self, ost_py_table *other)
{
    if (row_size(self) != row_size(other))
        return 0;
    ost_ranks here = {0}, there = {0};
    ost_error error;
    ost_status status = ost_layout_rows(&self->owner->layout, &self->axes, &here, &error);
    if (status == OST_OK)
        status = ost_layout_rows(&other->owner->layout, &other->axes, &there, &error);
    const int equal = ost_py_check(status, &error) < 0 ? -1 : ost_ranks_equal(&here, &there);
    ost_ranks_free(&here);
    ost_ranks_free(&there);
    return equal;
}

static int equals_sequence(ost_py_table *self, PyObject *other)
{
    const Py_ssize_t length = PySequence_Size(other);
    int equal = length < 0 ? -1 : length == view_length(self);
    for (Py_ssize_t i = 0; equal > 0 && i < length; i++) {
        PyObject *theirs = PySequence_GetItem(other, i);
        PyObject *ours = theirs ? view_item(self, i) : NULL;
        equal = ours ? PyObject_RichCompareBool(ours, theirs, Py_EQ) : -1;
        Py_XDECREF(ours);
        Py_XDECREF(theirs);
    }
    return equal;
}

static PyObject *view_compare(ost_py_table *self, PyObject *other, int op)
{
    const bool is_view = Py_IS_TYPE(other, Py_TYPE(self));
    if ((op != Py_EQ && op != Py_NE) ||
        !(is_view || PyList_Check(other) || PyTuple_Check(other) || PyRange_Check(other)))
        Py_RETURN_NOTIMPLEMENTED;
    const int equal =
        is_view ? equals_view(self, (ost_py_table *)other) : equals_sequence(self, other);
    return equal < 0 ? NULL : PyBool_FromLong(equal == (op == Py_EQ));
}

static PyObject *view_repr(ost_py_table *self)
{
    char text[REPR_BYTES] = "";
    if (is_flat(self)) {
        ost_ranks_describe(&self->owner->layout.cells, text, sizeof text);
        return PyUnicode_FromString(text);
    }
    const Py_ssize_t count = view_length(self);
    for (Py_ssize_t number = 0; number < count; number++) {
        if (count > ROWS_SHOWN && number == ROWS_SHOWN / 2) {
            ost_text_append(text, sizeof text, ", ...");
            number = count - 1;
        }
        ost_ranks row;
        if (row_at(self, number, &row) < 0)
            return NULL;
        ost_text_append(text, sizeof text, "%s", number ? ", " : "");
        ost_ranks_describe(&row, text, sizeof text);
        ost_ranks_free(&row);
    }
    return PyUnicode_FromFormat("RankTable([%s])", text);
}

static PyObject *new_array(ost_py_table *self)
{
    /* Looking these up takes longer than filling a small array. */
    static PyObject *empty, *int64;
    if (!empty && !(empty = ost_py_import("numpy", "empty")))
        return NULL;
    if (!int64 && !(int64 = ost_py_call_helper("numpy", "dtype", "(s)", "int64")))
        return NULL;
    const Py_ssize_t length = view_length(self);
    PyObject *rows = PyLong_FromSsize_t(length), *columns = PyLong_FromLong(row_size(self));
    PyObject *shape = rows && columns ? PyTuple_Pack(is_flat(self) ? 1 : 2, rows, columns) : NULL;
    PyObject *array =
        shape ? PyObject_Vectorcall(empty, (PyObject *[]){shape, int64}, 2, NULL) : NULL;
    Py_XDECREF(rows);
    Py_XDECREF(columns);
    Py_XDECREF(shape);
    Py_buffer buffer;
    if (!array || PyObject_GetBuffer(array, &buffer, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(array);
        return NULL;
    }
    ost_layout_write_rows(&self->owner->layout, &self->axes, buffer.buf);
    PyBuffer_Release(&buffer);
    return array;
}

static PyObject *view_array(ost_py_table *self, PyObject *const *args, Py_ssize_t nargs,
                            PyObject *kwnames)
{
    static ost_py_signature signature = {
        .function = "__array__", .names = {"dtype", "copy"}, .positional = 2};
    PyObject *given[OST_PY_MAX_PARAMETERS];
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0)
        return NULL;
    PyObject *dtype = given[0], *copy = given[1];
    if (copy == Py_False)
        return PyErr_Format(PyExc_ValueError,
                            "these ranks are computed on demand, so an array of them is a copy");
    PyObject *array = new_array(self);
    if (array && ost_py_given(dtype))
        Py_SETREF(array, PyObject_CallMethod(array, "astype", "(O)", dtype));
    return array;
}

static PyObject *view_reduce(ost_py_table *self, PyObject *Py_UNUSED(ignored))
{
    if (is_flat(self))
        return Py_BuildValue("N(Os)", ost_py_import("builtins", "getattr"), self->owner, "ranks");
    PyObject *names = ost_py_layout_axis_names(self->owner, &self->axes);
    PyObject *groups = names ? PyObject_GetAttrString((PyObject *)self->owner, "groups") : NULL;
    return Py_BuildValue("NN", groups, names);
}

static PyMethodDef methods[] = {
    {"tolist", OST_PY_METHOD(view_tolist), METH_NOARGS,
     "tolist($self, /)\n--\n\nEvery item, in a list."},
    {"count", OST_PY_METHOD(view_count), METH_O,
     "count($self, value, /)\n--\n\n1 if `value` is an item, else 0."},
    {"index", OST_PY_METHOD(view_index), METH_VARARGS,
     "index($self, value, start=0, stop=sys.maxsize, /)\n--\n\nThe index of `value`."},
    {"__array__", OST_PY_METHOD(view_array), METH_FASTCALL | METH_KEYWORDS,
     "__array__($self, /, dtype=None, copy=None)\n--\n\nA new NumPy array of int64."},
    {"__reduce__", OST_PY_METHOD(view_reduce), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "A read-only sequence that is computed from a layout on demand."},
    {Py_tp_dealloc, view_dealloc},
    {Py_tp_repr, view_repr},
    {Py_tp_hash, PyObject_HashNotImplemented},
    {Py_tp_richcompare, view_compare},
    {Py_tp_iter, PySeqIter_New},
    {Py_sq_length, view_length},
    {Py_sq_item, view_item},
    {Py_sq_contains, view_contains},
    {Py_mp_subscript, view_subscript},
    {Py_tp_methods, methods},
    {0, NULL},
};

static PyTypeObject *add_view_type(PyObject *module, const char *name)
{
    PyType_Spec spec = {
        .name = name,
        .basicsize = sizeof(ost_py_table),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                 Py_TPFLAGS_SEQUENCE,
        .slots = slots,
    };
    PyTypeObject *type = ost_py_add_type(module, &spec, NULL);
    PyObject *sequence = type ? ost_py_import("collections.abc", "Sequence") : NULL;
    PyObject *registered = sequence ? PyObject_CallMethod(sequence, "register", "O", type) : NULL;
    Py_XDECREF(sequence);
    Py_XDECREF(registered);
    return registered ? type : NULL;
}

int ost_py_add_rank_table(PyObject *module)
{
    ost_py_RankTable = add_view_type(module, "orthostrat.RankTable");
    RankList = ost_py_RankTable ? add_view_type(module, "orthostrat._core._RankList") : NULL;
    return RankList ? 0 : -1;
}
