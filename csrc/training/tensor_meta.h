/* The metadata of a gradient or a parameter, which stays the same from step to step. */
#ifndef OST_TRAINING_TENSOR_META_H
#define OST_TRAINING_TENSOR_META_H

#include "op/dtype.h"

typedef struct {
    size_t count; /* elements */
    ost_dtype dtype;
    uint64_t shape_hash; /* of its dimensions as they lie in memory */
    uint64_t order_hash; /* of which dimensions those are */
} ost_tensor_meta;

static inline size_t ost_tensor_meta_bytes(const ost_tensor_meta *meta)
{
    return meta->count * meta->dtype.size;
}

static inline bool ost_type_is_half(ost_type type)
{
    return type == OST_FLOAT16 || type == OST_BFLOAT16;
}

static inline bool ost_type_is_float(ost_type type)
{
    return ost_type_is_half(type) || type == OST_FLOAT32 || type == OST_FLOAT64;
}

#endif
