/* Regions of a tensor: the geometry of its parts, and of what a rank wants of it. */
#ifndef OST_CHECKPOINT_REGION_H
#define OST_CHECKPOINT_REGION_H

#include "op/tensor.h"

/* The elements [first, last), in C order, of the box at `start` of size `shape`. */
typedef struct {
    int32_t ndim;
    int64_t start[OST_MAX_DIMS], shape[OST_MAX_DIMS];
    int64_t first, last;
} ost_region;

/* Finds the elements that two regions of one tensor share, or returns false if there are none. They
 * are a region too, as all boxes list their common elements in the same order. */
bool ost_regions_intersect(const ost_region *a, const ost_region *b, ost_region *common);

#endif
