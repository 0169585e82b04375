/* Maps ranges of the flattened model to pieces of its tensors. */
#include "training/flat.h"

#include <stdlib.h>

ost_status ost_flat_init(ost_flat *flat, const ost_tensor_meta *metas, size_t count, int32_t shards,
                         ost_error *error)
{
    *flat = (ost_flat){.count = count, .starts = calloc(count + 1, sizeof(size_t))};
    if (!flat->starts)
        return ost_fail_memory(error);
    for (size_t i = 0; i < count; i++)
        flat->starts[i + 1] = flat->starts[i] + metas[i].count;
    flat->shard = (flat->starts[count] + (size_t)shards - 1) / (size_t)shards;
    return OST_OK;
}

void ost_flat_free(ost_flat *flat)
{
    free(flat->starts);
    *flat = (ost_flat){0};
}

ost_flat_piece ost_flat_segment(const ost_flat *flat, size_t index, size_t begin, size_t length)
{
    const size_t first = flat->starts[index], last = flat->starts[index + 1];
    const size_t from = first > begin ? first : begin;
    const size_t until = last < begin + length ? last : begin + length;
    if (from >= until)
        return (ost_flat_piece){.index = index};
    return (ost_flat_piece){index, from - first, until - first, from - begin};
}

size_t ost_flat_segments(const ost_flat *flat, size_t begin, size_t length,
                         ost_flat_piece *segments)
{
    size_t low = 0, found = 0;
    for (size_t high = flat->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (flat->starts[middle + 1] <= begin)
            low = middle + 1;
        else
            high = middle;
    }
    for (size_t i = low; i < flat->count && flat->starts[i] < begin + length; i++) {
        segments[found] = ost_flat_segment(flat, i, begin, length);
        found += segments[found].stop > segments[found].start;
    }
    return found;
}

ost_type ost_flat_common_type(const ost_tensor_meta *metas, size_t count)
{
    ost_type common = OST_OPAQUE;
    for (size_t i = 0; i < count; i++) {
        const ost_type type = metas[i].dtype.type;
        if (metas[i].count == 0 || type == common)
            continue;
        common = common == OST_OPAQUE                           ? type
                 : common == OST_FLOAT64 || type == OST_FLOAT64 ? OST_FLOAT64
                                                                : OST_FLOAT32;
    }
    return common == OST_OPAQUE ? OST_FLOAT32 : common;
}
