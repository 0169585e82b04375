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

/* A tensor's elements and nothing else, as `count` planes of `height` rows of `width` bytes. */
typedef struct {
    size_t count, width, height;
    size_t pitch; /* from row to row, at most INT32_MAX; 0 if a plane is one row */
    int32_t ndim; /* of the grid of planes */
    size_t dims[OST_MAX_DIMS], steps[OST_MAX_DIMS];
} ost_planes;

/* Only for a tensor that is not contiguous, and whose elements do not alias each other. */
ost_planes ost_strided_planes(const ost_tensor *tensor);

/* Where a plane starts in the extent of the whole tensor. */
size_t ost_planes_offset(const ost_planes *planes, size_t number);

/* `extent_data` is CPU memory that holds the range's extent. */
void ost_strided_pack(const ost_tensor *tensor, size_t start, size_t stop, const char *extent_data,
                      char *packed);
void ost_strided_unpack(const ost_tensor *tensor, size_t start, size_t stop, char *extent_data,
                        const char *packed);

#endif
