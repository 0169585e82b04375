/* A shape in 32 bits, for members to compare. It leaves out the first dimension, which follows
 * from the number of elements. */
#ifndef OST_OP_SHAPE_CODE_H
#define OST_OP_SHAPE_CODE_H

#include "op/tensor.h"

enum { OST_SHAPE_CODE_NDIM_SHIFT = 28 };

uint32_t ost_shape_encode(ost_shape shape);

/* 0 where the number of elements says all: with fewer than two dimensions, or no elements. */
static inline uint32_t ost_shape_code(const ost_tensor *tensor)
{
    return tensor->ndim < 2 || tensor->count == 0 ? 0 : ost_shape_encode(ost_tensor_shape(tensor));
}

static inline uint32_t ost_shape_code_ndim(uint32_t code)
{
    return code >> OST_SHAPE_CODE_NDIM_SHIFT;
}

/* For tensors of one size. A tensor may be viewed with more or fewer dimensions, but not with
 * other ones. */
static inline bool ost_shape_codes_conflict(uint32_t a, uint32_t b)
{
    return a != b && ost_shape_code_ndim(a) == ost_shape_code_ndim(b);
}

/* "shape (2, 3)" for `count` elements, or a short hash if the dimensions were too large to keep. */
ost_shape_text ost_shape_code_name(uint32_t code, uint64_t count);

#endif
