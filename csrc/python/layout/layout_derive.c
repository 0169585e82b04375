/* The methods of Layout that return a new Layout. */
#include "python/layout/layout.h"

#include "python/args.h"
#include "python/errors.h"

/* Negative indices count from the end. A repeated index counts once, at its first position. */
static int add_index(ost_pick *pick, ost_axis axis, PyObject *value, PyObject *slots)
{
    int64_t index;
    if (ost_py_integer(value, "an index", &index) < 0)
        return -1;
    if (index < -axis.degree || index >= axis.degree) {
        PyErr_Format(ost_py_StrategyError, "index %S is outside axis '%s', whose degree is %d",
                     value, axis.name, axis.degree);
        return -1;
    }
    index += index < 0 ? axis.degree : 0;
    PyObject *key = PyLong_FromLongLong(index);
    const int32_t slot = key ? ost_py_number_key(slots, key) : -1;
    Py_XDECREF(key);
    if (slot < 0)
        return -1;
    pick->indices[slot] = (int32_t)index;
    pick->count = (int32_t)PyDict_GET_SIZE(slots);
    return 0;
}

/* The caller frees pick->indices, even on failure. */
static int read_pick(ost_pick *pick, ost_axis axis, PyObject *value)
{
    /* A NumPy array always has __len__, which fails if it has no dimensions. */
    Py_ssize_t count = PySequence_Check(value) ? PySequence_Size(value) : -1;
    if ((pick->drops_axis = count < 0)) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError))
            return -1;
        PyErr_Clear();
        count = 1;
    }
    if (count == 0) {
        PyErr_Format(ost_py_StrategyError, "no index is selected on axis '%s'", axis.name);
        return -1;
    }
    pick->indices = calloc((size_t)Py_MIN(count, axis.degree), sizeof *pick->indices);
    PyObject *slots = pick->indices ? PyDict_New() : PyErr_NoMemory();
    int result = slots ? 0 : -1;
    for (Py_ssize_t i = 0; result == 0 && i < count; i++) {
        PyObject *item = pick->drops_axis ? Py_NewRef(value) : PySequence_GetItem(value, i);
        result = item && PyErr_CheckSignals() == 0 ? add_index(pick, axis, item, slots) : -1;
        Py_XDECREF(item);
    }
    Py_XDECREF(slots);
    return result;
}

PyObject *ost_py_layout_select(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs,
                               PyObject *kwnames)
{
    if (nargs > 0)
        return PyErr_Format(PyExc_TypeError, "select() takes only keywords, as in select(pp=0)");
    ost_pick picks[OST_MAX_AXES] = {0};
    ost_axes given = {0};
    if (kwnames && ost_py_layout_axes(self, PySequence_Fast_ITEMS(kwnames),
                                      PyTuple_GET_SIZE(kwnames), &given) < 0)
        return NULL;
    PyObject *values[OST_MAX_AXES] = {0};
    for (int32_t i = 0; i < given.count; i++)
        values[given.index[i]] = args[i];
    int status = 0;
    for (int k = 0; status == 0 && k < OST_MAX_AXES; k++)
        if (values[k])
            status = read_pick(&picks[k], self->layout.shape.axes[k], values[k]);
    PyObject *result = NULL;
    if (status == 0) {
        ost_layout kept;
        ost_error error;
        result = ost_py_layout_result(ost_layout_select(&kept, &self->layout, picks, &error), &kept,
                                      &error);
    }
    for (int k = 0; k < OST_MAX_AXES; k++)
        free(picks[k].indices);
    return result;
}

PyObject *ost_py_layout_fuse(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs < 1)
        return PyErr_Format(PyExc_TypeError, "fuse() takes a name and then the axes to fuse");
    const char *name = ost_py_axis_name(args[0]);
    ost_axes axes;
    if (!name || ost_py_layout_axes(self, args + 1, nargs - 1, &axes) < 0)
        return NULL;
    ost_layout fused;
    ost_error error;
    return ost_py_layout_result(ost_layout_fuse(&fused, &self->layout, name, &axes, &error), &fused,
                                &error);
}

PyObject *ost_py_layout_split(ost_py_layout *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"axis", "parts", NULL};
    PyObject *name, *parts;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO:split", keywords, &name, &parts))
        return NULL;
    ost_grid_shape shape;
    const int32_t axis = ost_py_layout_axis(self, name);
    PyObject *keeper = axis < 0 ? NULL : ost_py_grid_shape_from(parts, &shape);
    if (!keeper)
        return NULL;
    ost_layout split;
    ost_error error;
    PyObject *result = ost_py_layout_result(
        ost_layout_split(&split, &self->layout, axis, &shape, &error), &split, &error);
    Py_DECREF(keeper);
    return result;
}

/* Numbers the hosts in order of appearance. Returns how many there are. */
static int32_t number_hosts(PyObject *hosts, int32_t size, int32_t *numbered)
{
    PyObject *numbers = PyDict_New();
    for (int32_t cell = 0; numbers && cell < size; cell++) {
        PyObject *host = PySequence_GetItem(hosts, cell);
        /* An element of a tensor hashes by identity, so an integer stands for its value. */
        if (host && PyIndex_Check(host))
            Py_SETREF(host, PyNumber_Index(host));
        if (!host || (numbered[cell] = ost_py_number_key(numbers, host)) < 0)
            Py_CLEAR(numbers);
        Py_XDECREF(host);
    }
    const int32_t count = numbers ? (int32_t)PyDict_GET_SIZE(numbers) : -1;
    Py_XDECREF(numbers);
    return count;
}

PyObject *ost_py_layout_place(ost_py_layout *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"hosts", NULL};
    PyObject *hosts;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O:place", keywords, &hosts))
        return NULL;
    const int32_t size = self->layout.cells.size;
    const Py_ssize_t given = PySequence_Size(hosts);
    if (given < 0)
        return NULL;
    if (given != size)
        return PyErr_Format(ost_py_StrategyError,
                            "place() needs one host for each of %d ranks, but was given %zd", size,
                            given);
    int32_t *numbered = calloc((size_t)size, sizeof *numbered);
    if (!numbered)
        return PyErr_NoMemory();
    const int32_t count = number_hosts(hosts, size, numbered);
    PyObject *result = NULL;
    if (count > 0) {
        ost_layout placed;
        ost_error error;
        result = ost_py_layout_result(
            ost_layout_place(&placed, &self->layout, numbered, count, &error), &placed, &error);
    }
    free(numbered);
    return result;
}

/* Adds the axes of `order`, a list of names, with degree 1. */
static int add_ordered_axes(ost_grid_shape *shape, PyObject *order)
{
    PyObject *one = PyLong_FromLong(1);
    int result = one ? 0 : -1;
    for (Py_ssize_t i = 0; result == 0 && i < PyList_GET_SIZE(order); i++)
        result = ost_py_grid_shape_add(shape, PyList_GET_ITEM(order, i), one);
    Py_XDECREF(one);
    return result;
}

static int set_degree(ost_grid_shape *shape, PyObject *name, PyObject *degree, PyObject *order)
{
    ost_grid_shape given = {0};
    if (ost_py_grid_shape_add(&given, name, degree) < 0)
        return -1;
    const ost_axis axis = given.axes[0];
    for (int32_t k = 0; k < shape->count; k++) {
        if (strcmp(shape->axes[k].name, axis.name) == 0) {
            shape->axes[k] = axis;
            return 0;
        }
    }
    if (axis.degree != 1) {
        PyErr_Format(ost_py_StrategyError, "axis %R has degree %d but is not in the order %R", name,
                     axis.degree, order);
        return -1;
    }
    ost_error error;
    return ost_py_check(ost_grid_shape_add(shape, axis, &error), &error);
}

static PyObject *reversed_from_offset(const ost_grid_shape *fastest_first, PyObject *rank_offset)
{
    ost_grid_shape shape = {.count = fastest_first->count};
    for (int32_t k = 0; k < shape.count; k++)
        shape.axes[k] = fastest_first->axes[shape.count - 1 - k];
    ost_error error;
    int32_t size = -1;
    int64_t offset = 0;
    if (ost_py_check(ost_grid_shape_fit(&shape, &size, "", &error), &error) < 0 ||
        (rank_offset && ost_py_integer(rank_offset, "rank_offset", &offset) < 0))
        return NULL;
    if (offset < 0 || offset > INT32_MAX - size)
        return PyErr_Format(ost_py_StrategyError,
                            "rank_offset is %S, but must be 0 to %d for %d ranks", rank_offset,
                            INT32_MAX - size, size);
    ost_layout layout;
    ost_ranks ranks = ost_ranks_range((int32_t)offset, size);
    return ost_py_layout_result(ost_layout_init(&layout, &shape, &ranks, &error), &layout, &error);
}

/* Which of from_megatron's own two parameters `keyword` is; -1 for an axis. */
static int megatron_parameter(PyObject *keyword)
{
    if (PyUnicode_CompareWithASCIIString(keyword, "order") == 0)
        return 0;
    return PyUnicode_CompareWithASCIIString(keyword, "rank_offset") == 0 ? 1 : -1;
}

PyObject *ost_py_layout_from_megatron(PyObject *Py_UNUSED(type), PyObject *const *args,
                                      Py_ssize_t nargs, PyObject *kwnames)
{
    const Py_ssize_t keyword_count = kwnames ? PyTuple_GET_SIZE(kwnames) : 0;
    PyObject *own[2] = {nargs > 0 ? args[0] : NULL, nargs > 1 ? args[1] : NULL};
    bool misused = nargs > 2;
    for (Py_ssize_t i = 0; i < keyword_count; i++) {
        const int parameter = megatron_parameter(PyTuple_GET_ITEM(kwnames, i));
        if (parameter >= 0) {
            misused = misused || own[parameter];
            own[parameter] = args[nargs + i];
        }
    }
    if (misused || !own[0] || !PyUnicode_Check(own[0]))
        return PyErr_Format(PyExc_TypeError, "from_megatron() takes an order string, an optional "
                                             "rank_offset, and degrees as keywords");
    PyObject *lowered = PyObject_CallMethod((PyObject *)&PyUnicode_Type, "lower", "(O)", own[0]);
    PyObject *order = lowered ? PyObject_CallMethod(lowered, "split", "s", "-") : NULL;
    Py_XDECREF(lowered);
    ost_grid_shape shape = {0};
    int status = order ? add_ordered_axes(&shape, order) : -1;
    for (Py_ssize_t i = 0; status == 0 && i < keyword_count; i++)
        if (megatron_parameter(PyTuple_GET_ITEM(kwnames, i)) < 0)
            status = set_degree(&shape, PyTuple_GET_ITEM(kwnames, i), args[nargs + i], own[0]);
    PyObject *result = status == 0 ? reversed_from_offset(&shape, own[1]) : NULL;
    Py_XDECREF(order);
    return result;
}
