/* The Layout type, and the sequences of ranks that it returns. */
#ifndef OST_PYTHON_LAYOUT_LAYOUT_H
#define OST_PYTHON_LAYOUT_LAYOUT_H

#include "python/module.h"

#include "layout/layout.h"

typedef struct {
    PyObject_HEAD
    ost_layout layout;
    PyObject *names;      /* a tuple of str, which holds the text of the layout's names */
    PyObject *coord_type; /* made at first use, since that takes longer than all else here */
} ost_py_layout;

/* All rows of a layout along some axes. */
typedef struct {
    PyObject_HEAD
    ost_py_layout *owner;
    ost_axes axes;
    /* The name that a strategy gives to the groups that are made from this table. */
    PyObject *group_name; /* a str, or NULL for the names of the axes */
} ost_py_table;

extern PyTypeObject *ost_py_Layout, *ost_py_RankTable;

/* layout.c */

/* `ranks` is an iterable, or NULL. */
ost_py_layout *ost_py_layout_new(const ost_grid_shape *shape, PyObject *ranks);
/* The Layout for what a core function has just returned, or its exception. Takes over `layout`. */
PyObject *ost_py_layout_result(ost_status status, ost_layout *layout, const ost_error *error);
/* Finds the cell that holds `rank`, or raises if the layout does not have that rank. */
int ost_py_layout_locate(const ost_py_layout *self, int64_t rank, int32_t *cell);

PyObject *ost_py_layout_coord(ost_py_layout *self, int64_t rank);
int ost_py_layout_require_in_job(const ost_py_layout *self, int32_t job_size);
/* The caller frees `row`. */
int ost_py_layout_row_of(const ost_py_layout *self, int64_t rank, const ost_axes *axes,
                         ost_ranks *row);

/* layout_args.c */

/* The text of `name`, which is refused unless a named tuple could have a field of that name. */
const char *ost_py_axis_name(PyObject *name);
/* Adds an axis that borrows the text of `name`. */
int ost_py_grid_shape_add(ost_grid_shape *shape, PyObject *name, PyObject *degree);
/* Reads a mapping or an iterable of pairs. Returns an object that keeps the names alive. */
PyObject *ost_py_grid_shape_from(PyObject *axes, ost_grid_shape *shape);
/* The index of the axis called `name`. */
int32_t ost_py_layout_axis(const ost_py_layout *self, PyObject *name);
int ost_py_layout_axes(const ost_py_layout *self, PyObject *const *names, Py_ssize_t count,
                       ost_axes *axes);
/* A tuple of their names. */
PyObject *ost_py_layout_axis_names(const ost_py_layout *self, const ost_axes *axes);
/* Their names as a group's name: "mp+pp". */
PyObject *ost_py_layout_label(const ost_py_layout *self, const ost_axes *axes);

/* layout_derive.c: methods of Layout */

PyObject *ost_py_layout_select(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs,
                               PyObject *kwnames);
PyObject *ost_py_layout_fuse(ost_py_layout *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *ost_py_layout_split(ost_py_layout *self, PyObject *args, PyObject *kwargs);
PyObject *ost_py_layout_place(ost_py_layout *self, PyObject *args, PyObject *kwargs);
PyObject *ost_py_layout_from_megatron(PyObject *type, PyObject *const *args, Py_ssize_t nargs,
                                      PyObject *kwnames);

/* layout_show.c: methods of Layout */

PyObject *ost_py_layout_to_svg(ost_py_layout *self, PyObject *args, PyObject *kwargs);
PyObject *ost_py_layout_repr_svg(ost_py_layout *self, PyObject *ignored);
PyObject *ost_py_layout_group_number(ost_py_layout *self, PyObject *args);
PyObject *ost_py_layout_locality(ost_py_layout *self, PyObject *args);
PyObject *ost_py_layout_host_parts(ost_py_layout *self, PyObject *args);

/* rank_table.c */

ost_py_table *ost_py_table_new(ost_py_layout *owner, const ost_axes *axes);
PyObject *ost_py_table_to_list(ost_py_table *self);
/* Layout.ranks: a range where one will do, else a view. */
PyObject *ost_py_layout_ranks(ost_py_layout *owner);
/* As ost_py_ranks_from, but such a view is not enumerated. */
int ost_py_layout_ranks_from(PyObject *iterable, ost_ranks *ranks);

#endif
