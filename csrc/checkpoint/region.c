#include "checkpoint/region.h"

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static int64_t most(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* How many elements of the box `inner` come before the element with that number in `outer`. */
static int64_t count_before(const ost_region *outer, int64_t element, const ost_region *inner)
{
    int64_t row = (int64_t)ost_shape_count((ost_shape){outer->ndim, outer->shape});
    int64_t inner_row = (int64_t)ost_shape_count((ost_shape){inner->ndim, inner->shape});
    if (element == row)
        return inner_row;
    int64_t before = 0;
    for (int32_t k = 0; k < inner->ndim; k++) {
        row /= outer->shape[k];
        inner_row /= inner->shape[k];
        const int64_t index = outer->start[k] + element / row - inner->start[k];
        before += most(0, least(index, inner->shape[k])) * inner_row;
        if (index < 0 || index >= inner->shape[k])
            break;
        element %= row;
    }
    return before;
}

bool ost_regions_intersect(const ost_region *a, const ost_region *b, ost_region *common)
{
    if (a->ndim != b->ndim)
        return false;
    common->ndim = a->ndim;
    for (int32_t k = 0; k < a->ndim; k++) {
        common->start[k] = most(a->start[k], b->start[k]);
        common->shape[k] =
            least(a->start[k] + a->shape[k], b->start[k] + b->shape[k]) - common->start[k];
        if (common->shape[k] <= 0)
            return false;
    }
    common->first = most(count_before(a, a->first, common), count_before(b, b->first, common));
    common->last = least(count_before(a, a->last, common), count_before(b, b->last, common));
    return common->first < common->last;
}
