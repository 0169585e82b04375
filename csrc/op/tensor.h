/* A borrowed view of a tensor's memory, whichever protocol it came through. */
#ifndef OST_OP_TENSOR_H
#define OST_OP_TENSOR_H

#include "op/op.h"

enum { OST_MAX_DIMS = 64 };

typedef struct {
    int32_t ndim;
    const int64_t *dims;
} ost_shape;

typedef struct {
    char *data;
    size_t count; /* elements */
    ost_dtype dtype;
    int32_t device;
    bool readonly, contiguous;
    int32_t ndim;
    int64_t dims[OST_MAX_DIMS];
    int64_t steps[OST_MAX_DIMS]; /* in bytes; set only if it is not contiguous */
} ost_tensor;

/* Sets the shape, the count and `contiguous` of a tensor whose dtype is set. `strides` may be NULL
 * for C order, and count in `stride_unit` per element: 1 or the element's size. */
OST_CHECKED ost_status ost_tensor_set_shape(ost_tensor *tensor, ost_shape shape,
                                            const int64_t *strides, int64_t stride_unit,
                                            ost_error *error);

static inline ost_shape ost_tensor_shape(const ost_tensor *tensor)
{
    return (ost_shape){tensor->ndim, tensor->dims};
}

/* A scalar counts as one row of one element. */
static inline int64_t ost_shape_rows(ost_shape shape)
{
    return shape.ndim ? shape.dims[0] : 1;
}

static inline ost_shape ost_shape_row(ost_shape shape)
{
    return shape.ndim ? (ost_shape){shape.ndim - 1, shape.dims + 1} : shape;
}

size_t ost_shape_count(ost_shape shape);
bool ost_shape_equal(ost_shape a, ost_shape b);

typedef struct {
    char text[128];
} ost_shape_text;

/* As Python prints a tuple. */
ost_shape_text ost_shape_name(ost_shape shape);
/* "the host" or "CUDA device 1". */
ost_name ost_device_name(int32_t device);

#endif
