/* Packs and unpacks strided tensors. */
#include "checkpoint/strided.h"

#include <stdlib.h>
#include <string.h>

ost_byte_range ost_strided_extent(const ost_tensor *tensor, size_t start, size_t stop)
{
    const size_t size = tensor->dtype.size;
    if (tensor->contiguous)
        return (ost_byte_range){(int64_t)(start * size), (stop - start) * size};
    ost_byte_range extent = {0, size};
    for (int32_t k = 0; k < tensor->ndim; k++) {
        const int64_t across = (tensor->dims[k] - 1) * tensor->steps[k];
        extent.first += across < 0 ? across : 0;
        extent.bytes += (size_t)llabs(across);
    }
    return extent;
}

bool ost_strided_may_alias(const ost_tensor *tensor)
{
    /* No elements alias if each dimension steps over all that the finer ones cover. */
    for (int32_t k = 0; !tensor->contiguous && k < tensor->ndim; k++) {
        int64_t covered = tensor->dtype.size;
        for (int32_t finer = 0; finer < tensor->ndim; finer++)
            if (finer != k && llabs(tensor->steps[finer]) <= llabs(tensor->steps[k]))
                covered += (tensor->dims[finer] - 1) * llabs(tensor->steps[finer]);
        if (tensor->dims[k] > 1 && llabs(tensor->steps[k]) < covered)
            return true;
    }
    return false;
}

/* What the dimensions with steps below some limit span, and the longest of those steps. */
typedef struct {
    int64_t bytes, pitch;
} inner_extent;

static inner_extent extent_below(const ost_tensor *tensor, int64_t limit)
{
    if (tensor->contiguous)
        return (inner_extent){(int64_t)(tensor->count * tensor->dtype.size), 0};
    inner_extent extent = {tensor->dtype.size, 0};
    for (int32_t k = 0; k < tensor->ndim; k++) {
        const int64_t step = llabs(tensor->steps[k]);
        if (step < limit) {
            extent.bytes += (tensor->dims[k] - 1) * step;
            extent.pitch = step > extent.pitch ? step : extent.pitch;
        }
    }
    return extent;
}

bool ost_strided_may_overlap(const ost_tensor *a, const ost_tensor *b)
{
    int64_t distance = (intptr_t)b->data + ost_strided_extent(b, 0, b->count).first -
                       (intptr_t)a->data - ost_strided_extent(a, 0, a->count).first;
    inner_extent one = extent_below(a, INT64_MAX), other = extent_below(b, INT64_MAX);
    if (a->device != b->device || distance >= one.bytes || -distance >= other.bytes)
        return false;
    /* Both repeat with the longest step, so it is enough to compare them within one period. */
    for (int64_t period; (period = one.pitch > other.pitch ? one.pitch : other.pitch) > 0;) {
        one = extent_below(a, period);
        other = extent_below(b, period);
        distance = (distance % period + period) % period;
        const bool meets_this = distance < one.bytes, meets_next = period - distance < other.bytes;
        if (one.bytes > period || other.bytes > period || (meets_this && meets_next))
            return true;
        if (!meets_this && !meets_next)
            return false;
        distance -= meets_next ? period : 0;
    }
    return true;
}

/* The dimension with the shortest step above `step`, or -1. */
static int32_t next_dimension(const ost_tensor *tensor, int64_t step)
{
    int32_t next = -1;
    for (int32_t k = 0; k < tensor->ndim; k++)
        if (tensor->dims[k] > 1 && llabs(tensor->steps[k]) > step &&
            (next < 0 || llabs(tensor->steps[k]) < llabs(tensor->steps[next])))
            next = k;
    return next;
}

void ost_strided_compact(ost_tensor *tensor)
{
    const ost_tensor strided = *tensor;
    int64_t step = tensor->dtype.size;
    for (int32_t k = next_dimension(&strided, 0); k >= 0;
         k = next_dimension(&strided, llabs(strided.steps[k]))) {
        tensor->steps[k] = strided.steps[k] < 0 ? -step : step;
        step *= strided.dims[k];
    }
}

ost_planes ost_strided_planes(const ost_tensor *tensor, const int64_t *compact_steps)
{
    ost_planes planes = {.count = 1, .width = tensor->dtype.size, .height = 1};
    for (int32_t k = next_dimension(tensor, 0); k >= 0;
         k = next_dimension(tensor, llabs(tensor->steps[k]))) {
        const size_t length = (size_t)tensor->dims[k], step = (size_t)llabs(tensor->steps[k]);
        const size_t compact = (size_t)llabs(compact_steps[k]);
        const int32_t last = planes.ndim - 1;
        if (step == planes.width && compact == planes.width) {
            planes.width *= length;
        } else if (last >= 0 && step == planes.steps[last].strided * planes.dims[last] &&
                   compact == planes.steps[last].compact * planes.dims[last]) {
            planes.dims[last] *= length;
        } else {
            planes.steps[planes.ndim] = (ost_distance){step, compact};
            planes.dims[planes.ndim++] = length;
        }
    }
    /* The longest dimension gives the rows, so that there are few planes. */
    int32_t rows = -1;
    for (int32_t k = 0; k < planes.ndim; k++)
        if (planes.steps[k].strided <= INT32_MAX &&
            (rows < 0 || planes.dims[k] > planes.dims[rows]))
            rows = k;
    if (rows >= 0) {
        planes.pitch = planes.steps[rows];
        planes.height = planes.dims[rows];
        planes.dims[rows] = 1;
    }
    for (int32_t k = 0; k < planes.ndim; k++)
        planes.count *= planes.dims[k];
    return planes;
}

ost_distance ost_planes_offset(const ost_planes *planes, size_t number)
{
    ost_distance offset = {0, 0};
    for (int32_t k = 0; k < planes->ndim; k++) {
        offset.strided += number % planes->dims[k] * planes->steps[k].strided;
        offset.compact += number % planes->dims[k] * planes->steps[k].compact;
        number /= planes->dims[k];
    }
    return offset;
}

static inline void copy_each(char *to, int64_t to_step, const char *from, int64_t from_step,
                             size_t count, size_t size)
{
    for (int64_t i = 0; i < (int64_t)count; i++)
        memcpy(to + i * to_step, from + i * from_step, size);
}

static void copy_row(char *to, int64_t to_step, const char *from, int64_t from_step, size_t count,
                     size_t size)
{
    if (to_step == (int64_t)size && from_step == to_step)
        memcpy(to, from, count * size);
    /* With a constant size, memcpy compiles to one instruction instead of a call. */
    else if (size == 2)
        copy_each(to, to_step, from, from_step, count, 2);
    else if (size == 4)
        copy_each(to, to_step, from, from_step, count, 4);
    else
        copy_each(to, to_step, from, from_step, count, size);
}

static int64_t offset_of(const ost_tensor *tensor, size_t element)
{
    int64_t offset = 0;
    for (int32_t k = tensor->ndim - 1; k >= 0; k--) {
        offset += (int64_t)(element % (size_t)tensor->dims[k]) * tensor->steps[k];
        element /= (size_t)tensor->dims[k];
    }
    return offset;
}

void ost_strided_box(const ost_tensor *tensor, size_t start, size_t stop, ost_tensor *box)
{
    *box = *tensor;
    box->data += offset_of(tensor, start);
    box->count = 1;
    bool is_whole = true; /* in all the dimensions after k */
    for (int32_t k = tensor->ndim - 1; k >= 0; k--) {
        const size_t length = (size_t)tensor->dims[k], left = length - start / box->count % length;
        const size_t fitting = is_whole ? (stop - start) / box->count : 1;
        box->dims[k] = (int64_t)(fitting < left ? fitting : left);
        box->count *= (size_t)box->dims[k];
        is_whole = is_whole && box->dims[k] == tensor->dims[k];
    }
}

static void copy(const ost_tensor *tensor, size_t start, size_t stop, char *to, const char *from,
                 bool packs)
{
    const size_t size = tensor->dtype.size;
    if (tensor->contiguous || tensor->ndim < 1) {
        memcpy(to, from, (stop - start) * size);
        return;
    }
    const int64_t first = ost_strided_extent(tensor, start, stop).first;
    const int64_t step = tensor->steps[tensor->ndim - 1];
    const size_t width = (size_t)tensor->dims[tensor->ndim - 1];
    for (size_t at = start, count; at < stop; at += count) {
        count = width - at % width < stop - at ? width - at % width : stop - at;
        const int64_t strided = offset_of(tensor, at) - first;
        const size_t packed = (at - start) * size;
        if (packs)
            copy_row(to + packed, (int64_t)size, from + strided, step, count, size);
        else
            copy_row(to + strided, step, from + packed, (int64_t)size, count, size);
    }
}

void ost_strided_pack(const ost_tensor *tensor, size_t start, size_t stop, const char *extent_data,
                      char *packed)
{
    copy(tensor, start, stop, packed, extent_data, true);
}

void ost_strided_unpack(const ost_tensor *tensor, size_t start, size_t stop, char *extent_data,
                        const char *packed)
{
    copy(tensor, start, stop, extent_data, packed, false);
}
