/* What stays the same of a gradient or a parameter from step to step. */
#ifndef OST_TRAINING_SLOT_H
#define OST_TRAINING_SLOT_H

#include "op/dtype.h"

typedef struct {
    size_t count; /* elements */
    ost_dtype dtype;
    uint64_t shape_hash; /* of its dimensions as they lie in memory */
    uint64_t order_hash; /* of which dimensions those are */
} ost_slot;

static inline size_t ost_slot_bytes(const ost_slot *slot)
{
    return slot->count * slot->dtype.size;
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
