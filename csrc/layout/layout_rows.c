#include <stdlib.h>

#include "layout/layout.h"

/* Elements that are copied at a time: long enough to vectorise, short enough to stay in L1. */
enum { COPY_BLOCK = 512 };

bool ost_axes_has(const ost_axes *axes, int32_t axis)
{
    for (int32_t i = 0; i < axes->count; i++)
        if (axes->index[i] == axis)
            return true;
    return false;
}

ost_axes ost_layout_other_axes(const ost_layout *layout, const ost_axes *axes)
{
    ost_axes others = {0};
    for (int32_t k = 0; k < layout->shape.count; k++)
        if (!ost_axes_has(axes, k))
            others.index[others.count++] = k;
    return others;
}

int32_t ost_layout_row_size(const ost_layout *layout, const ost_axes *axes)
{
    int32_t size = 1;
    for (int32_t i = 0; i < axes->count; i++)
        size *= layout->shape.axes[axes->index[i]].degree;
    return size;
}

/* The part of the grid that starts at `cell` and runs along `axes`. */
static ost_ranks walk(const ost_layout *layout, const ost_axes *axes, int32_t cell)
{
    ost_stride strides[OST_MAX_AXES];
    int32_t depth = 0;
    for (int32_t i = 0; i < axes->count; i++)
        for (int32_t k = layout->bounds[axes->index[i]]; k < layout->bounds[axes->index[i] + 1];
             k++)
            strides[depth++] = layout->grid.strides[k];
    return ost_ranks_strided(ost_ranks_at(&layout->grid, cell), strides, depth);
}

/* Every axis, with `axes` as the fastest. */
static ost_axes rows_order(const ost_layout *layout, const ost_axes *axes)
{
    ost_axes order = ost_layout_other_axes(layout, axes);
    for (int32_t i = 0; i < axes->count; i++)
        order.index[order.count++] = axes->index[i];
    return order;
}

ost_status ost_layout_row_through(const ost_layout *layout, const ost_axes *axes, int32_t cell,
                                  ost_ranks *row, ost_error *error)
{
    int32_t coords[OST_MAX_AXES];
    ost_layout_coords(layout, cell, coords);
    for (int32_t i = 0; i < axes->count; i++)
        coords[axes->index[i]] = 0;
    *row = walk(layout, axes, ost_layout_cell(layout, coords));
    if (!layout->cells.list)
        return OST_OK;
    int32_t *list = malloc((size_t)row->size * sizeof *list);
    if (!list)
        return ost_fail_memory(error);
    for (int32_t i = 0; i < row->size; i++)
        list[i] = layout->cells.list[ost_ranks_at(row, i)];
    *row = ost_ranks_adopt(list, row->size);
    return OST_OK;
}

int32_t ost_layout_row_start(const ost_layout *layout, const ost_axes *axes, int32_t number)
{
    int32_t coords[OST_MAX_AXES] = {0};
    for (int32_t k = layout->shape.count - 1; k >= 0; k--) {
        if (!ost_axes_has(axes, k)) {
            coords[k] = number % layout->shape.axes[k].degree;
            number /= layout->shape.axes[k].degree;
        }
    }
    return ost_layout_cell(layout, coords);
}

int32_t ost_layout_row_number(const ost_layout *layout, const ost_axes *axes, int32_t cell)
{
    int32_t coords[OST_MAX_AXES], number = 0;
    ost_layout_coords(layout, cell, coords);
    for (int32_t k = 0; k < layout->shape.count; k++)
        if (!ost_axes_has(axes, k))
            number = number * layout->shape.axes[k].degree + coords[k];
    return number;
}

ost_status ost_layout_rows(const ost_layout *layout, const ost_axes *axes, ost_ranks *rows,
                           ost_error *error)
{
    const ost_axes order = rows_order(layout, axes);
    return ost_layout_row_through(layout, &order, 0, rows, error);
}

static void copy_shifted(int64_t *restrict to, const int64_t *restrict from, int64_t count,
                         int64_t shift)
{
    for (int64_t i = 0; i < count; i++)
        to[i] = from[i] + shift;
}

/* Each stride repeats what is already written, shifted. Copying ever longer runs keeps the inner
 * loop long however short the rows are. */
void ost_layout_write_rows(const ost_layout *layout, const ost_axes *axes, int64_t *out)
{
    const ost_axes order = rows_order(layout, axes);
    const ost_ranks all = walk(layout, &order, 0);
    out[0] = all.first;
    int64_t written = 1;
    for (int32_t k = all.depth - 1; k >= 0; k--) {
        const int64_t unit = written, extent = all.strides[k].extent;
        for (int64_t copies = 1, block = 1; copies < extent;) {
            const int64_t count = block < extent - copies ? block : extent - copies;
            copy_shifted(out + copies * unit, out, count * unit, copies * all.strides[k].stride);
            copies += count;
            if (block * unit < COPY_BLOCK)
                block = copies;
        }
        written *= extent;
    }
    for (int64_t i = 0; layout->cells.list && i < written; i++)
        out[i] = layout->cells.list[out[i]];
}

static void start_difference(const ost_layout *layout, const ost_axes *axes, ost_error *error)
{
    ost_error_set(error, OST_ERR_STRATEGY, "the layouts have different groups along (");
    for (int32_t i = 0; i < axes->count; i++)
        ost_error_append(error, "%s%s", i ? ", " : "", layout->shape.axes[axes->index[i]].name);
    ost_error_append(error, "): ");
}

static void append_both(const ost_ranks *here, const ost_ranks *there, ost_error *error)
{
    ost_ranks_describe(here, error->message, sizeof error->message);
    ost_error_append(error, " in this layout and ");
    ost_ranks_describe(there, error->message, sizeof error->message);
    ost_error_append(error, " in the other");
}

static ost_status require_same_ranks(const ost_layout *a, const ost_axes *axes, const ost_layout *b,
                                     ost_error *error)
{
    ost_ranks here = {0}, there = {0};
    ost_status status = ost_ranks_copy(&here, &a->cells, error);
    if (status == OST_OK && (status = ost_ranks_copy(&there, &b->cells, error)) == OST_OK) {
        ost_ranks_sort(&here);
        ost_ranks_sort(&there);
        if (!ost_ranks_equal(&here, &there)) {
            start_difference(a, axes, error);
            ost_error_append(error, "the ranks are ");
            append_both(&here, &there, error);
            status = OST_ERR_STRATEGY;
        }
    }
    ost_ranks_free(&here);
    ost_ranks_free(&there);
    return status;
}

ost_status ost_layout_require_same_rows(const ost_layout *a, const ost_axes *a_axes,
                                        const ost_layout *b, const ost_axes *b_axes,
                                        ost_error *error)
{
    OST_TRY(require_same_ranks(a, a_axes, b, error));
    /* Strided rows are shifted copies of the first, and copies tile a set in only one way. */
    const bool strided = !a->cells.list && !b->cells.list;
    const int32_t count = strided ? 1 : a->cells.size / ost_layout_row_size(a, a_axes);
    ost_status status = OST_OK;
    for (int32_t number = 0; status == OST_OK && number < count; number++) {
        const int32_t cell = ost_layout_row_start(a, a_axes, number);
        const int32_t rank = ost_ranks_at(&a->cells, cell);
        ost_ranks here = {0}, there = {0};
        status = ost_layout_row_through(a, a_axes, cell, &here, error);
        if (status == OST_OK)
            status = ost_layout_row_through(b, b_axes, ost_layout_find(b, rank), &there, error);
        if (status == OST_OK && !ost_ranks_equal(&here, &there)) {
            start_difference(a, a_axes, error);
            ost_error_append(error, "rank %d is in ", rank);
            append_both(&here, &there, error);
            status = OST_ERR_STRATEGY;
        }
        ost_ranks_free(&here);
        ost_ranks_free(&there);
    }
    return status;
}
