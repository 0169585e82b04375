/* The flattened model: tensors laid end to end, padded with zeros and cut into equal shards. It is
 * only arithmetic, and never exists in memory as a whole. */
#ifndef OST_TRAINING_FLAT_H
#define OST_TRAINING_FLAT_H

#include "training/tensor_meta.h"

typedef struct {
    size_t count;   /* tensors */
    size_t *starts; /* of each, and then of the padding */
    size_t shard;   /* elements in each shard */
} ost_flat;

/* Elements [start, stop) of tensor `index`, which lie `offset` elements into a window. */
typedef struct {
    size_t index, start, stop, offset;
} ost_flat_piece;

OST_CHECKED ost_status ost_flat_init(ost_flat *flat, const ost_tensor_meta *metas, size_t count,
                                     int32_t shards, ost_error *error);
void ost_flat_free(ost_flat *flat);

/* What the window of `length` elements from `begin` holds of one tensor; start == stop if nothing.
 */
ost_flat_piece ost_flat_segment(const ost_flat *flat, size_t index, size_t begin, size_t length);

/* Writes the window's segments that are not empty, in order, and returns how many: at most
 * `flat->count`. What follows the last is padding. */
size_t ost_flat_segments(const ost_flat *flat, size_t begin, size_t length,
                         ost_flat_piece *segments);

/* The narrowest float type that holds the values of all the tensors, which are floats or empty. */
ost_type ost_flat_common_type(const ost_tensor_meta *metas, size_t count);

#endif
