/* Regions of a tensor: the geometry of its saved parts, and of what a rank wants of it. */
#ifndef OST_CHECKPOINT_REGION_H
#define OST_CHECKPOINT_REGION_H

#include "op/tensor.h"

/* The elements [first, last), in C order, of the box at `start` of size `shape`. */
typedef struct {
    int32_t ndim;
    int64_t start[OST_MAX_DIMS], shape[OST_MAX_DIMS];
    int64_t first, last;
} ost_region;

/* Whether the smallest boxes around two regions intersect. Neither region may be empty. The answer
 * is exact for whole boxes. */
bool ost_regions_may_intersect(const ost_region *a, const ost_region *b);

#endif
