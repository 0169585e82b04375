/* Reads axis names and degrees from Python arguments. */
#include "python/layout/layout.h"

#include "python/args.h"
#include "python/errors.h"

static int require_str(PyObject *name)
{
    if (PyUnicode_Check(name))
        return 0;
    PyErr_Format(PyExc_TypeError, "an axis name must be a str, not %s", Py_TYPE(name)->tp_name);
    return -1;
}

static int is_keyword(PyObject *name)
{
    static PyObject *iskeyword;
    if (!iskeyword && !(iskeyword = ost_py_import("keyword", "iskeyword")))
        return -1;
    PyObject *answer = PyObject_CallOneArg(iskeyword, name);
    const int result = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return result;
}

const char *ost_py_axis_name(PyObject *name)
{
    if (require_str(name) < 0)
        return NULL;
    const bool is_public = PyUnicode_IsIdentifier(name) && PyUnicode_ReadChar(name, 0) != '_';
    const int refused = is_public ? is_keyword(name) : 1;
    if (refused > 0)
        PyErr_Format(ost_py_StrategyError,
                     "%R cannot name an axis: a name is an identifier, is no keyword and does not "
                     "start with an underscore",
                     name);
    return refused ? NULL : PyUnicode_AsUTF8(name);
}

int ost_py_grid_shape_add(ost_grid_shape *shape, PyObject *name, PyObject *degree)
{
    const char *text = ost_py_axis_name(name);
    if (!text)
        return -1;
    char what[128] = "";
    int64_t value;
    if (!PyLong_CheckExact(degree))
        ost_text_append(what, sizeof what, "the degree of '%s'", text);
    if (ost_py_integer(degree, what, &value) < 0)
        return -1;
    if (value < INT32_MIN || value > INT32_MAX) {
        PyErr_Format(ost_py_StrategyError, "axis %R has degree %S, outside 1 to 2**31 - 1", name,
                     degree);
        return -1;
    }
    ost_error error;
    const ost_axis axis = {.name = text, .degree = (int32_t)value};
    return ost_py_check(ost_grid_shape_add(shape, axis, &error), &error);
}

static int add_pair(ost_grid_shape *shape, PyObject *item, PyObject *keeper)
{
    if (!(PyTuple_Check(item) || PyList_Check(item)) || PySequence_Fast_GET_SIZE(item) != 2) {
        PyErr_Format(PyExc_TypeError, "an axis is a (name, degree) pair, not %R", item);
        return -1;
    }
    PyObject *pair =
        PyTuple_Pack(2, PySequence_Fast_GET_ITEM(item, 0), PySequence_Fast_GET_ITEM(item, 1));
    int result = pair ? PyList_Append(keeper, pair) : -1;
    if (result == 0)
        result = ost_py_grid_shape_add(shape, PyTuple_GET_ITEM(pair, 0), PyTuple_GET_ITEM(pair, 1));
    Py_XDECREF(pair);
    return result;
}

PyObject *ost_py_grid_shape_from(PyObject *axes, ost_grid_shape *shape)
{
    *shape = (ost_grid_shape){0};
    if (ost_py_require_order(axes, "the axes") < 0)
        return NULL;
    const bool is_mapping = PyDict_Check(axes) || PyObject_HasAttrString(axes, "items");
    PyObject *pairs = is_mapping ? PyMapping_Items(axes) : Py_NewRef(axes);
    PyObject *iterator = pairs ? PyObject_GetIter(pairs) : NULL;
    PyObject *keeper = iterator ? PyList_New(0) : NULL;
    for (bool more = keeper != NULL; more;) {
        PyObject *item = PyIter_Next(iterator);
        more = item && add_pair(shape, item, keeper) == 0;
        Py_XDECREF(item);
    }
    if (PyErr_Occurred())
        Py_CLEAR(keeper);
    Py_XDECREF(iterator);
    Py_XDECREF(pairs);
    return keeper;
}

int32_t ost_py_layout_axis(const ost_py_layout *self, PyObject *name)
{
    if (require_str(name) < 0)
        return -1;
    for (int32_t k = 0; k < self->layout.shape.count; k++) {
        PyObject *known = PyTuple_GET_ITEM(self->names, k);
        if (known == name || PyUnicode_Compare(known, name) == 0)
            return k;
    }
    PyErr_Format(ost_py_StrategyError, "there is no axis %R; the axes are %R", name, self->names);
    return -1;
}

int ost_py_layout_axes(const ost_py_layout *self, PyObject *const *names, Py_ssize_t count,
                       ost_axes *axes)
{
    *axes = (ost_axes){0};
    for (Py_ssize_t i = 0; i < count; i++) {
        const int32_t axis = ost_py_layout_axis(self, names[i]);
        if (axis < 0)
            return -1;
        if (ost_axes_has(axes, axis)) {
            PyErr_Format(ost_py_StrategyError, "axis %R is repeated", names[i]);
            return -1;
        }
        axes->index[axes->count++] = axis;
    }
    return 0;
}

PyObject *ost_py_layout_axis_names(const ost_py_layout *self, const ost_axes *axes)
{
    PyObject *names = PyTuple_New(axes->count);
    for (int32_t i = 0; names && i < axes->count; i++)
        PyTuple_SET_ITEM(names, i, Py_NewRef(PyTuple_GET_ITEM(self->names, axes->index[i])));
    return names;
}

PyObject *ost_py_layout_label(const ost_py_layout *self, const ost_axes *axes)
{
    PyObject *names = ost_py_layout_axis_names(self, axes);
    PyObject *plus = names ? PyUnicode_FromOrdinal('+') : NULL;
    PyObject *label = plus ? PyUnicode_Join(plus, names) : NULL;
    Py_XDECREF(plus);
    Py_XDECREF(names);
    return label;
}
