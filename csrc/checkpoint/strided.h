/* Copies between a tensor of any strides and its elements packed in C order. A stretch is the
 * elements [start, stop) in that order, and is not empty. */
#ifndef OST_CHECKPOINT_STRIDED_H
#define OST_CHECKPOINT_STRIDED_H

#include "op/tensor.h"

/* Bytes of the tensor's memory, counted from its first element, so `first` may be negative. */
typedef struct {
    int64_t first;
    size_t bytes;
} ost_reach;

/* Memory that contains the stretch: exactly it if the tensor is contiguous. */
ost_reach ost_strided_reach(const ost_tensor *tensor, size_t start, size_t stop);

/* Whether two elements may share memory, as those of a broadcast view do. */
bool ost_strided_may_overlap(const ost_tensor *tensor);

/* A tensor's elements and nothing else, as `count` planes of `height` rows of `width` bytes. */
typedef struct {
    size_t count, width, height;
    size_t pitch; /* from row to row, at most INT32_MAX; 0 if a plane is one row */
    int32_t ndim; /* of the grid of planes */
    size_t dims[OST_MAX_DIMS], steps[OST_MAX_DIMS];
} ost_planes;

/* For a tensor that is not contiguous, and whose elements do not overlap. */
ost_planes ost_strided_planes(const ost_tensor *tensor);

/* Where a plane starts in the reach of the whole tensor. */
size_t ost_planes_offset(const ost_planes *planes, size_t number);

/* `reached` is host memory that holds the stretch's reach. */
void ost_strided_pack(const ost_tensor *tensor, size_t start, size_t stop, const char *reached,
                      char *packed);
void ost_strided_unpack(const ost_tensor *tensor, size_t start, size_t stop, char *reached,
                        const char *packed);

#endif
