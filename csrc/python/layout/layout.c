/* Makes Layout objects, and answers the queries that other C files have about them. */
#include "python/layout/layout.h"

#include "python/args.h"
#include "python/errors.h"

PyTypeObject *ost_py_Layout;

/* Makes the object's own copy of the names and points the layout at it. */
static int own_names(ost_py_layout *self)
{
    ost_grid_shape *shape = &self->layout.shape;
    if (!(self->names = PyTuple_New(shape->count)))
        return -1;
    for (int32_t k = 0; k < shape->count; k++) {
        PyObject *name = PyUnicode_FromString(shape->axes[k].name);
        PyTuple_SET_ITEM(self->names, k, name);
        if (!name || !(shape->axes[k].name = PyUnicode_AsUTF8(name)))
            return -1;
    }
    return 0;
}

PyObject *ost_py_layout_result(ost_status status, ost_layout *layout, const ost_error *error)
{
    if (ost_py_check(status, error) < 0)
        return NULL;
    ost_py_layout *self = (ost_py_layout *)PyType_GenericAlloc(ost_py_Layout, 0);
    if (!self) {
        ost_layout_free(layout);
        return NULL;
    }
    self->layout = *layout;
    if (own_names(self) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

ost_py_layout *ost_py_layout_new(const ost_grid_shape *shape, PyObject *ranks)
{
    ost_ranks cells;
    if (ranks && (ost_py_require_order(ranks, "a layout's ranks") < 0 ||
                  ost_py_layout_ranks_from(ranks, &cells) < 0))
        return NULL;
    ost_layout layout;
    ost_error error;
    const ost_status status = ost_layout_init(&layout, shape, ranks ? &cells : NULL, &error);
    return (ost_py_layout *)ost_py_layout_result(status, &layout, &error);
}

int ost_py_layout_locate(const ost_py_layout *self, int64_t rank, int32_t *cell)
{
    ost_error error;
    return ost_py_check(ost_layout_locate(&self->layout, rank, cell, &error), &error);
}

PyObject *ost_py_layout_coord(ost_py_layout *self, int64_t rank)
{
    int32_t cell, coords[OST_MAX_AXES];
    if (ost_py_layout_locate(self, rank, &cell) < 0)
        return NULL;
    if (!self->coord_type) {
        PyObject *make = ost_py_import("orthostrat._coordinate", "coordinate_type");
        PyObject *type = make ? PyObject_CallOneArg(make, self->names) : NULL;
        Py_XDECREF(make);
        if (!type)
            return NULL;
        Py_XSETREF(self->coord_type, type);
    }
    ost_layout_coords(&self->layout, cell, coords);
    PyObject *values = ost_py_int_tuple(coords, self->layout.shape.count);
    PyObject *coord = values ? PyObject_Call(self->coord_type, values, NULL) : NULL;
    Py_XDECREF(values);
    return coord;
}

int ost_py_layout_require_in_job(const ost_py_layout *self, int32_t job_size)
{
    const int32_t highest = ost_layout_highest_rank(&self->layout);
    if (highest < job_size)
        return 0;
    ost_error error;
    ost_error_set(&error, OST_ERR_STRATEGY, "rank %d is outside the job, whose ranks are 0 to %d",
                  highest, job_size - 1);
    if (self->layout.cells.size > job_size) {
        ost_error_append(&error, ": the degrees (");
        ost_grid_shape_describe(&self->layout.shape, error.message, sizeof error.message);
        ost_error_append(&error, ") multiply to %d; launch that many ranks, or change the degrees",
                         self->layout.cells.size);
    }
    return ost_py_check(error.status, &error);
}

int ost_py_layout_row_of(const ost_py_layout *self, int64_t rank, const ost_axes *axes,
                         ost_ranks *row)
{
    int32_t cell;
    if (ost_py_layout_locate(self, rank, &cell) < 0)
        return -1;
    ost_error error;
    return ost_py_check(ost_layout_row_through(&self->layout, axes, cell, row, &error), &error);
}
