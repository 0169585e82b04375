#include "checkpoint/reshard/tensors.h"

#include <stdlib.h>
#include <string.h>

#include "checkpoint/strided.h"

/* A view of a box within the tensor's. It has as few dimensions as can be, so its rows are long,
 * and equal memory gives equal views. `start` may be NULL for zeros. */
static void view_box(const ost_local_tensor *local, const int64_t *start, const int64_t *shape,
                     ost_tensor *view)
{
    view->data = local->data;
    view->dtype = local->dtype;
    view->device = local->device;
    view->count = 1;
    int32_t ndim = 0;
    for (int32_t k = 0; k < local->ndim; k++) {
        view->data += start ? start[k] * local->steps[k] : 0;
        view->count *= (size_t)shape[k];
        if (shape[k] == 1)
            continue;
        if (ndim == 0 || view->steps[ndim - 1] != shape[k] * local->steps[k])
            view->dims[ndim++] = 1;
        view->dims[ndim - 1] *= shape[k];
        view->steps[ndim - 1] = local->steps[k];
    }
    view->ndim = ndim;
    view->contiguous = ndim == 0 || (ndim == 1 && view->steps[0] == local->dtype.size);
}

static bool is_same_view(const ost_tensor *a, const ost_tensor *b)
{
    const size_t bytes = (size_t)a->ndim * sizeof(int64_t);
    return a->data == b->data && a->device == b->device && ost_dtype_equal(a->dtype, b->dtype) &&
           a->ndim == b->ndim && memcmp(a->dims, b->dims, bytes) == 0 &&
           memcmp(a->steps, b->steps, bytes) == 0;
}

/* One side of a transfer, from that element of the transfer on to the end of its tensor. */
static void find_elements(const ost_reshard_tensors *tensors, const ost_transfer *transfer,
                          ost_side side, int64_t element, ost_elements *found)
{
    const size_t number = transfer->first_tensor[side] + (size_t)(element / transfer->count);
    const ost_local_tensor *local = &tensors->tensors[side][number];
    const int64_t *shape = tensors->plan->numbers + transfer->box;
    view_box(local, shape + (size_t)transfer->ndim * (1 + side), shape, &found->tensor);
    found->start = (size_t)(transfer->first + element % transfer->count);
    found->stream = local->stream;
}

/* Copies the bytes [begin, end) of a flow that belong to this transfer. `slice` holds those bytes,
 * and is unused for what is kept. */
static ost_status copy_transfer(const ost_reshard_tensors *tensors, ost_direction direction,
                                const ost_transfer *transfer, ost_slice slice,
                                ost_round_buffer buffer, ost_error *error)
{
    const size_t size = transfer->dtype.size;
    size_t at = slice.begin > transfer->offset ? slice.begin : transfer->offset;
    int64_t element = transfer->begin + (int64_t)((at - transfer->offset) / size);
    while (element < transfer->end && at < slice.end) {
        const int64_t in_tensor = transfer->count - element % transfer->count;
        size_t count =
            (size_t)(in_tensor < transfer->end - element ? in_tensor : transfer->end - element);
        count = count < (slice.end - at) / size ? count : (slice.end - at) / size;
        ost_elements sides[OST_SIDES];
        for (ost_side side = OST_SOURCE; side < OST_SIDES; side++) {
            if (direction != (side == OST_SOURCE ? OST_RECEIVED : OST_SENT))
                find_elements(tensors, transfer, side, element, &sides[side]);
            else
                sides[side] = (ost_elements){.tensor = {.data = buffer.data + (at - slice.begin),
                                                        .count = count,
                                                        .dtype = transfer->dtype,
                                                        .device = buffer.device,
                                                        .contiguous = true},
                                             .stream = buffer.stream};
        }
        if (!is_same_view(&sides[OST_TARGET].tensor, &sides[OST_SOURCE].tensor))
            OST_TRY(ost_elements_copy(&sides[OST_TARGET], &sides[OST_SOURCE], count,
                                      &tensors->buffers, error));
        element += (int64_t)count;
        at += count * size;
    }
    return OST_OK;
}

/* The transfer that holds that byte of the flow. */
static size_t find_transfer(const ost_flow *flow, size_t byte)
{
    size_t low = 0, high = flow->transfer_count;
    while (high - low > 1) {
        const size_t middle = low + (high - low) / 2;
        if (flow->transfers[middle].offset <= byte)
            low = middle;
        else
            high = middle;
    }
    return low;
}

ost_status ost_reshard_copy_round(const ost_reshard_tensors *tensors, ost_direction direction,
                                  size_t round, size_t rounds, ost_round_buffer buffer,
                                  ost_error *error)
{
    const ost_traffic *traffic = &tensors->plan->traffic[direction];
    for (size_t i = 0; i < traffic->flow_count; i++) {
        const ost_flow *flow = &traffic->flows[i];
        const ost_slice slice = ost_flow_slice(flow, round, rounds);
        for (size_t t = find_transfer(flow, slice.begin);
             t < flow->transfer_count && flow->transfers[t].offset < slice.end; t++)
            OST_TRY(copy_transfer(tensors, direction, &flow->transfers[t], slice, buffer, error));
        if (direction != OST_KEPT)
            buffer.data += slice.padded;
    }
    return OST_OK;
}

/* A tensor in the search for overlaps. */
typedef struct {
    uintptr_t low, high; /* its extent */
    ost_side side;
    size_t number;
    int64_t in_place;               /* of a target: the elements that are its source's own */
    const ost_local_tensor *source; /* that source */
} placed;

static void view_memory(const ost_local_tensor *local, ost_tensor *view)
{
    view_box(local, NULL, local->dims, view);
    if (view->ndim != 1 || view->count == (size_t)(local->last - local->first))
        return;
    view->data += local->first * view->steps[0];
    view->dims[0] = local->last - local->first;
    view->count = (size_t)view->dims[0];
}

static void count_in_place(const ost_reshard_tensors *tensors, placed *targets)
{
    const ost_traffic *kept = &tensors->plan->traffic[OST_KEPT];
    for (size_t i = 0; i < kept->transfer_count; i++) {
        const ost_transfer *transfer = &kept->transfers[i];
        for (size_t n = 0; (int64_t)n * transfer->count < transfer->end; n++) {
            ost_elements from, to;
            find_elements(tensors, transfer, OST_SOURCE, (int64_t)n * transfer->count, &from);
            find_elements(tensors, transfer, OST_TARGET, (int64_t)n * transfer->count, &to);
            if (!is_same_view(&from.tensor, &to.tensor))
                continue;
            placed *target = &targets[transfer->first_tensor[OST_TARGET] + n];
            target->in_place += transfer->count;
            target->source = &tensors->tensors[OST_SOURCE][transfer->first_tensor[OST_SOURCE] + n];
        }
    }
}

static bool is_spoilt_by(const ost_reshard_tensors *tensors, const placed *other,
                         const placed *target)
{
    const ost_local_tensor *local = &tensors->tensors[target->side][target->number];
    if (target->side != OST_TARGET || target->in_place == local->last - local->first)
        return false;
    ost_tensor view, other_view;
    view_memory(&tensors->tensors[other->side][other->number], &other_view);
    /* A source that lies wholly in its place is not written, under whichever name it comes. */
    if (target->source && target->in_place == target->source->last - target->source->first) {
        view_memory(target->source, &view);
        if (is_same_view(&view, &other_view))
            return false;
    }
    view_memory(local, &view);
    return ost_strided_may_overlap(&view, &other_view);
}

static int compare_places(const void *left, const void *right)
{
    const placed *a = left, *b = right;
    return (a->low > b->low) - (a->low < b->low);
}

static ost_overlap search(const ost_reshard_tensors *tensors, const placed *sorted, size_t count)
{
    for (const placed *a = sorted; a < sorted + count; a++)
        for (const placed *b = a + 1; b < sorted + count && b->low < a->high; b++) {
            if (is_spoilt_by(tensors, b, a))
                return (ost_overlap){true, a->number, b->number, b->side};
            if (is_spoilt_by(tensors, a, b))
                return (ost_overlap){true, b->number, a->number, a->side};
        }
    return (ost_overlap){.is_found = false};
}

ost_status ost_reshard_find_overlap(const ost_reshard_tensors *tensors, ost_overlap *overlap,
                                    ost_error *error)
{
    const size_t count = tensors->counts[OST_SOURCE] + tensors->counts[OST_TARGET];
    placed *all = calloc(count + 1, sizeof *all), *next = all;
    if (!all)
        return ost_fail_memory(error);
    for (ost_side side = OST_SOURCE; side < OST_SIDES; side++)
        for (size_t number = 0; number < tensors->counts[side]; number++) {
            ost_tensor view;
            view_memory(&tensors->tensors[side][number], &view);
            const ost_byte_range extent = ost_strided_extent(&view, 0, view.count);
            const uintptr_t low = (uintptr_t)(view.data + extent.first);
            *next++ =
                (placed){.low = low, .high = low + extent.bytes, .side = side, .number = number};
        }
    count_in_place(tensors, all + tensors->counts[OST_SOURCE]);
    qsort(all, count, sizeof *all, compare_places);
    *overlap = search(tensors, all, count);
    free(all);
    return OST_OK;
}
