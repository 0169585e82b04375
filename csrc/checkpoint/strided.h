/* Copies between a tensor of any strides and its elements packed in C order. `start` and `stop`
 * give a range of elements in that order, which is not empty. */
#ifndef OST_CHECKPOINT_STRIDED_H
#define OST_CHECKPOINT_STRIDED_H

#include "op/tensor.h"

/* Bytes of the tensor's memory, counted from its first element, so `first` may be negative. */
typedef struct {
    int64_t first;
    size_t bytes;
} ost_byte_range;

/* The extent of a range: memory that contains its elements, and no more if the tensor is
 * contiguous. */
ost_byte_range ost_strided_extent(const ost_tensor *tensor, size_t start, size_t stop);

/* Whether two elements may share memory, as those of a broadcast view do. */
bool ost_strided_may_alias(const ost_tensor *tensor);

/* Whether two tensors that are not empty may share memory. It is never wrongly false, and it tells
 * interleaved slices of one tensor apart. */
bool ost_strided_may_overlap(const ost_tensor *a, const ost_tensor *b);

/* Sets `box` to a view of the first elements of a range, as many as form a box, in a tensor that is
 * not contiguous. */
void ost_strided_box(const ost_tensor *tensor, size_t start, size_t stop, ost_tensor *box);

/* Changes the steps to those of the tensor's compact form, which has its elements in the same order
 * in memory, but no gaps. This function and the next take only a tensor that is not contiguous, and
 * whose elements do not alias each other. */
void ost_strided_compact(ost_tensor *tensor);

/* A distance in bytes in a tensor's extent, and in that of a form of it that has no gaps. */
typedef struct {
    size_t strided, compact;
} ost_distance;

/* A tensor's elements and nothing else, as `count` planes of `height` rows of `width` bytes. */
typedef struct {
    size_t count, width, height;
    ost_distance pitch; /* from row to row, at most INT32_MAX; 0 if a plane is one row */
    int32_t ndim;       /* of the grid of planes */
    size_t dims[OST_MAX_DIMS];
    ost_distance steps[OST_MAX_DIMS];
} ost_planes;

/* `compact_steps` are those of the form without gaps, and have the same signs as the tensor's. */
ost_planes ost_strided_planes(const ost_tensor *tensor, const int64_t *compact_steps);

/* Where a plane starts. */
ost_distance ost_planes_offset(const ost_planes *planes, size_t number);

/* `extent_data` is CPU memory that holds the range's extent. */
void ost_strided_pack(const ost_tensor *tensor, size_t start, size_t stop, const char *extent_data,
                      char *packed);
void ost_strided_unpack(const ost_tensor *tensor, size_t start, size_t stop, char *extent_data,
                        const char *packed);

#endif
