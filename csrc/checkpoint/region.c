/* Compares regions by their bounding boxes. */
#include "checkpoint/region.h"

/* The lowest and the highest index of a region's elements in each dimension. */
static void find_bounds(const ost_region *region, int64_t *low, int64_t *high)
{
    int64_t row = (int64_t)ost_shape_count((ost_shape){region->ndim, region->shape});
    int64_t first = region->first, last = region->last - 1;
    for (int32_t k = 0; k < region->ndim; k++) {
        row /= region->shape[k];
        low[k] = region->start[k] + first / row;
        high[k] = region->start[k] + last / row;
        first = low[k] == high[k] ? first % row : 0;
        last = low[k] == high[k] ? last % row : row - 1;
    }
}

bool ost_regions_may_intersect(const ost_region *a, const ost_region *b)
{
    int64_t low[2][OST_MAX_DIMS], high[2][OST_MAX_DIMS];
    find_bounds(a, low[0], high[0]);
    find_bounds(b, low[1], high[1]);
    for (int32_t k = 0; k < a->ndim && k < b->ndim; k++)
        if (low[0][k] > high[1][k] || low[1][k] > high[0][k])
            return false;
    return true;
}
