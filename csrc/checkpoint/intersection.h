/* Reads the intersection of a saved part of a tensor with a wanted region of that tensor. */
#ifndef OST_CHECKPOINT_INTERSECTION_H
#define OST_CHECKPOINT_INTERSECTION_H

#include "op/tensor.h"

/* The elements [first, last), in C order, of the box at `start` of size `shape`. */
typedef struct {
    int32_t ndim;
    int64_t start[OST_MAX_DIMS], shape[OST_MAX_DIMS];
    int64_t first, last;
} ost_region;

/* A region's elements, packed in a file from `offset` on. */
typedef struct {
    ost_region region;
    int file;
    int64_t offset, element_bytes;
    const char *checksums;
} ost_saved_part;

typedef enum { OST_READ_DONE, OST_READ_FAILED, OST_READ_CUT_SHORT, OST_READ_DAMAGED } ost_read_end;

typedef struct {
    ost_read_end end;
    int error_number; /* if it failed */
    int64_t position; /* in the file, of where it ends or of the damaged block */
} ost_read_result;

/* Reads and checks the blocks that hold common elements, and no others. Unless `into` is NULL, it
 * copies those elements to their places in it, which holds `wanted` packed. */
ost_read_result ost_read_intersection(const ost_saved_part *part, const ost_region *wanted,
                                      char *into);

/* Asks the kernel to fetch those blocks, without waiting for them. */
void ost_prefetch_intersection(const ost_saved_part *part, const ost_region *wanted);

#endif
