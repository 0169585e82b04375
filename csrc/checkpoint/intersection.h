/* Reads the intersection of a saved part of a tensor with a wanted region of that tensor, for any
 * number of tensors that are cut alike. */
#ifndef OST_CHECKPOINT_INTERSECTION_H
#define OST_CHECKPOINT_INTERSECTION_H

#include "checkpoint/region.h"

/* The same region of `count` tensors, each packed in one file. */
typedef struct {
    ost_region region;
    int file;
    int64_t element_bytes;
    size_t count;
    const int64_t *offsets;
    const char *checksums; /* those of each part in turn, or NULL if the file has none */
} ost_saved_parts;

typedef enum { OST_READ_DONE, OST_READ_FAILED, OST_READ_CUT_SHORT, OST_READ_DAMAGED } ost_read_end;

typedef struct {
    ost_read_end end;
    int error_number; /* if it failed */
    int64_t position; /* in the file, of where it ends or of the damaged block */
    size_t part;      /* which was being read */
} ost_read_result;

/* Reads and checks the blocks that hold common elements, and no others. Unless `into` is NULL, it
 * copies each part's common elements to their places in its target, which holds `wanted` packed.
 * Without checksums it reads the common elements, and the gaps under a block between them. */
ost_read_result ost_read_intersections(const ost_saved_parts *parts, const ost_region *wanted,
                                       char *const *into);

/* Asks the kernel to fetch those blocks, without waiting for them. */
void ost_prefetch_intersections(const ost_saved_parts *parts, const ost_region *wanted);

#endif
