/* The methods of Layout that draw it, and the arithmetic that orthostrat._show asks of it. */
#include "python/layout/layout.h"

#include "python/args.h"
#include "python/errors.h"

enum { USUAL_PER_HOST = 8 };

/* A converter for "O&". */
static int read_per_host(PyObject *value, void *result)
{
    int64_t count;
    if (ost_py_integer(value, "per_host", &count) < 0)
        return 0;
    if (count < 1 || count > INT32_MAX) {
        PyErr_Format(PyExc_ValueError, "per_host must be from 1 to 2**31 - 1, not %S", value);
        return 0;
    }
    *(int32_t *)result = (int32_t)count;
    return 1;
}

static int read_axes(const ost_py_layout *self, PyObject *names, ost_axes *axes)
{
    return ost_py_layout_axes(self, PySequence_Fast_ITEMS(names), PyTuple_GET_SIZE(names), axes);
}

PyObject *ost_py_layout_to_svg(ost_py_layout *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"per_host", "axes", "rank", NULL};
    int32_t per_host = USUAL_PER_HOST;
    PyObject *axes = Py_None, *rank = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|$O&OO:to_svg", keywords, read_per_host,
                                     &per_host, &axes, &rank))
        return NULL;
    return ost_py_call_helper("orthostrat._show.svg", "to_svg", "(OiOO)", self, per_host, axes,
                              rank);
}

PyObject *ost_py_layout_repr_svg(ost_py_layout *self, PyObject *Py_UNUSED(ignored))
{
    return ost_py_call_helper("orthostrat._show.svg", "for_notebook", "(Oi)", self, USUAL_PER_HOST);
}

/* (axes, rank): the index of the rank's group in groups(*axes). */
PyObject *ost_py_layout_group_number(ost_py_layout *self, PyObject *args)
{
    PyObject *names;
    int32_t rank, cell;
    ost_axes axes;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &names, &rank) ||
        read_axes(self, names, &axes) < 0 || ost_py_layout_locate(self, rank, &cell) < 0)
        return NULL;
    return PyLong_FromLong(ost_layout_row_number(&self->layout, &axes, cell));
}

/* (axes, per_host): the fields of ost_row_locality. */
PyObject *ost_py_layout_locality(ost_py_layout *self, PyObject *args)
{
    PyObject *names;
    int32_t per_host;
    ost_axes axes;
    ost_row_locality locality;
    ost_error error;
    if (!PyArg_ParseTuple(args, "O!O&", &PyTuple_Type, &names, read_per_host, &per_host) ||
        read_axes(self, names, &axes) < 0 ||
        ost_py_check(ost_layout_locality(&self->layout, &axes, per_host, &locality, &error),
                     &error) < 0)
        return NULL;
    return Py_BuildValue("iiiii", locality.fewest_hosts, locality.most_hosts, locality.crossing,
                         locality.crossing_rank, locality.stride);
}

/* (axes, rank, per_host, per_part): ost_ranks_host_parts of the rank's group. */
PyObject *ost_py_layout_host_parts(ost_py_layout *self, PyObject *args)
{
    PyObject *names;
    int32_t rank, per_host, per_part;
    ost_axes axes;
    ost_ranks row, parts;
    if (!PyArg_ParseTuple(args, "O!iO&O&", &PyTuple_Type, &names, &rank, read_per_host, &per_host,
                          read_per_host, &per_part) ||
        read_axes(self, names, &axes) < 0 || ost_py_layout_row_of(self, rank, &axes, &row) < 0)
        return NULL;
    ost_error error;
    const ost_status status = ost_ranks_host_parts(&row, per_host, per_part, &parts, &error);
    ost_ranks_free(&row);
    if (ost_py_check(status, &error) < 0)
        return NULL;
    PyObject *list = ost_py_ranks_to_list(&parts);
    ost_ranks_free(&parts);
    return list;
}
