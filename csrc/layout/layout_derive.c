#include <stdlib.h>

#include "layout/layout.h"

/* False unless the ranks that are kept of every picked axis are evenly spaced. */
static bool select_strided(const ost_layout *layout, const ost_pick *picks, ost_ranks *kept)
{
    ost_stride strides[OST_MAX_AXES];
    int32_t depth = 0, first = layout->grid.first;
    for (int32_t k = 0; k < layout->shape.count; k++) {
        const ost_ranks offsets = ost_ranks_strided(0, layout->grid.strides + layout->bounds[k],
                                                    layout->bounds[k + 1] - layout->bounds[k]);
        const ost_pick pick = picks[k];
        if (!pick.indices) {
            for (int32_t i = 0; i < offsets.depth; i++)
                strides[depth++] = offsets.strides[i];
            continue;
        }
        const int32_t start = ost_ranks_at(&offsets, pick.indices[0]);
        first += start;
        if (pick.count == 1)
            continue;
        const int32_t step = ost_ranks_at(&offsets, pick.indices[1]) - start;
        for (int32_t i = 2; i < pick.count; i++)
            if (ost_ranks_at(&offsets, pick.indices[i]) != start + (int64_t)i * step)
                return false;
        strides[depth++] = (ost_stride){.extent = pick.count, .stride = step};
    }
    *kept = ost_ranks_strided(first, strides, depth);
    return true;
}

static int32_t kept_degree(const ost_layout *layout, const ost_pick *picks, int32_t axis)
{
    return picks[axis].indices ? picks[axis].count : layout->shape.axes[axis].degree;
}

static ost_status select_listed(const ost_layout *layout, const ost_pick *picks, ost_ranks *kept,
                                ost_error *error)
{
    int32_t size = 1;
    for (int32_t k = 0; k < layout->shape.count; k++)
        size *= kept_degree(layout, picks, k);
    int32_t *list = malloc((size_t)size * sizeof *list);
    if (!list)
        return ost_fail_memory(error);
    for (int32_t cell = 0; cell < size; cell++) {
        int32_t coords[OST_MAX_AXES], inner = size;
        for (int32_t k = 0; k < layout->shape.count; k++) {
            const int32_t degree = kept_degree(layout, picks, k);
            inner /= degree;
            const int32_t index = cell / inner % degree;
            coords[k] = picks[k].indices ? picks[k].indices[index] : index;
        }
        list[cell] = ost_ranks_at(&layout->cells, ost_layout_cell(layout, coords));
    }
    *kept = ost_ranks_adopt(list, size);
    return OST_OK;
}

ost_status ost_layout_select(ost_layout *result, const ost_layout *layout,
                             const ost_pick picks[OST_MAX_AXES], ost_error *error)
{
    ost_grid_shape shape = {0};
    for (int32_t k = 0; k < layout->shape.count; k++)
        if (!picks[k].drops_axis)
            shape.axes[shape.count++] = (ost_axis){.name = layout->shape.axes[k].name,
                                                   .degree = kept_degree(layout, picks, k)};
    ost_ranks kept;
    if (layout->cells.list || !select_strided(layout, picks, &kept))
        OST_TRY(select_listed(layout, picks, &kept, error));
    return ost_layout_init(result, &shape, &kept, error);
}

ost_status ost_layout_fuse(ost_layout *result, const ost_layout *layout, const char *name,
                           const ost_axes *axes, ost_error *error)
{
    if (axes->count == 0)
        return ost_fail(error, OST_ERR_STRATEGY, "there are no axes to fuse into '%s'", name);
    ost_grid_shape shape = {0};
    ost_axes order = {0};
    for (int32_t k = 0; k < layout->shape.count; k++) {
        if (k == axes->index[0]) {
            const ost_axis fused = {.name = name, .degree = ost_layout_row_size(layout, axes)};
            OST_TRY(ost_grid_shape_add(&shape, fused, error));
            for (int32_t i = 0; i < axes->count; i++)
                order.index[order.count++] = axes->index[i];
        } else if (!ost_axes_has(axes, k)) {
            OST_TRY(ost_grid_shape_add(&shape, layout->shape.axes[k], error));
            order.index[order.count++] = k;
        }
    }
    ost_ranks cells;
    OST_TRY(ost_layout_rows(layout, &order, &cells, error));
    return ost_layout_init(result, &shape, &cells, error);
}

ost_status ost_layout_split(ost_layout *result, const ost_layout *layout, int32_t axis,
                            const ost_grid_shape *parts, ost_error *error)
{
    ost_axis whole = layout->shape.axes[axis];
    if (parts->count == 0)
        return ost_fail(error, OST_ERR_STRATEGY, "there are no parts to split '%s' into",
                        whole.name);
    char label[OST_MESSAGE_BYTES / 4] = "";
    ost_text_append(label, sizeof label, "the degree of '%s'", whole.name);
    ost_grid_shape fitted = *parts, shape = {0};
    OST_TRY(ost_grid_shape_fit(&fitted, &whole.degree, label, error));
    for (int32_t k = 0; k < layout->shape.count; k++) {
        if (k != axis)
            OST_TRY(ost_grid_shape_add(&shape, layout->shape.axes[k], error));
        for (int32_t i = 0; k == axis && i < fitted.count; i++)
            OST_TRY(ost_grid_shape_add(&shape, fitted.axes[i], error));
    }
    ost_ranks cells;
    OST_TRY(ost_ranks_copy(&cells, &layout->cells, error));
    return ost_layout_init(result, &shape, &cells, error);
}

/* A host's ranks that are not placed yet. */
typedef struct {
    int32_t next; /* the cell of the first */
    int32_t count;
} host_queue;

/* A block is one row along the last k axes. Hosts fill as many of the largest blocks as they can,
 * then of the next size with what is left. Each size divides the one before, so all stay aligned.
 */
static void pack_hosts(const ost_layout *layout, host_queue *queues, int32_t host_count,
                       const int32_t *filter, int32_t *placed)
{
    int32_t block = layout->cells.size;
    for (int32_t k = 0; k <= layout->shape.count; k++) {
        for (host_queue *queue = queues; queue < queues + host_count; queue++) {
            for (const int32_t left = queue->count % block; queue->count > left; queue->count--) {
                *placed++ = ost_ranks_at(&layout->cells, queue->next);
                queue->next = filter[queue->next];
            }
        }
        if (k < layout->shape.count)
            block /= layout->shape.axes[k].degree;
    }
}

ost_status ost_layout_place(ost_layout *result, const ost_layout *layout, const int32_t *hosts,
                            int32_t host_count, ost_error *error)
{
    const int32_t size = layout->cells.size;
    host_queue *queues = calloc((size_t)host_count, sizeof *queues);
    int32_t *filter = calloc((size_t)size, sizeof *filter); /* next cell on the same host */
    ost_ranks placed = ost_ranks_adopt(calloc((size_t)size, sizeof *placed.list), size);
    const bool allocated = queues && filter && placed.list;
    if (allocated) {
        for (int32_t cell = size - 1; cell >= 0; cell--) {
            host_queue *queue = &queues[hosts[cell]];
            filter[cell] = queue->next;
            *queue = (host_queue){.next = cell, .count = queue->count + 1};
        }
        pack_hosts(layout, queues, host_count, filter, placed.list);
    }
    free(queues);
    free(filter);
    if (allocated)
        return ost_layout_init(result, &layout->shape, &placed, error);
    ost_ranks_free(&placed);
    return ost_fail_memory(error);
}
