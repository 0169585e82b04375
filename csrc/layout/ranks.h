/* An ordered set of global ranks: the members of a group.
 *
 * A set cut from a range is kept as strides, so that every call here costs O(axes) whatever its
 * size. Any other set is kept as a list. */
#ifndef OST_LAYOUT_RANKS_H
#define OST_LAYOUT_RANKS_H

#include "base/error.h"

enum { OST_MAX_AXES = 16 };

typedef struct {
    int32_t extent, stride;
} ost_stride;

typedef struct {
    int32_t size;
    int32_t *list; /* owned; NULL for a strided set */
    int32_t first;
    int32_t depth;
    ost_stride strides[OST_MAX_AXES]; /* the last varies fastest */
} ost_ranks;

/* first + sum(index[k] * stride[k]), in row-major order. Strides may be negative, but must nest
 * as a grid's do: each is larger in magnitude than the whole span of the smaller ones. */
ost_ranks ost_ranks_strided(int32_t first, const ost_stride *strides, int32_t depth);
ost_ranks ost_ranks_range(int32_t first, int32_t size);
/* Takes over `list`, which came from malloc. */
ost_ranks ost_ranks_adopt(int32_t *list, int32_t size);

OST_CHECKED ost_status ost_ranks_copy(ost_ranks *copy, const ost_ranks *ranks, ost_error *error);
void ost_ranks_free(ost_ranks *ranks);

int32_t ost_ranks_at(const ost_ranks *ranks, int32_t position);
/* The position of `rank`, or -1. */
int32_t ost_ranks_find(const ost_ranks *ranks, int64_t rank);
void ost_ranks_sort(ost_ranks *ranks);

/* OST_ERR_STRATEGY unless the set is non-empty, free of repeats and within [0, world_size). */
OST_CHECKED ost_status ost_ranks_check(const ost_ranks *ranks, int32_t world_size,
                                       ost_error *error);

/* Depends on the members and their order alone, not on how the set is kept. */
uint64_t ost_ranks_hash(const ost_ranks *ranks);

/* Appends "[0, 4]", or for a long set its first members and its last. */
void ost_ranks_describe(const ost_ranks *ranks, char *text, size_t capacity);

#endif
