/* Element types and reductions. */
#ifndef OST_OP_DTYPE_H
#define OST_OP_DTYPE_H

#include <stdbool.h>

#include "base/error.h"

typedef enum {
    OST_OPAQUE, /* any other type: it can be moved but not reduced */
    OST_BOOL,
    OST_INT8,
    OST_UINT8,
    OST_INT16,
    OST_UINT16,
    OST_INT32,
    OST_UINT32,
    OST_INT64,
    OST_UINT64,
    OST_FLOAT16,
    OST_BFLOAT16,
    OST_FLOAT32,
    OST_FLOAT64,
    OST_COMPLEX32,
    OST_COMPLEX64,
    OST_COMPLEX128,
    OST_FLOAT8_E3M4, /* the 8-bit floats are in DLPack's order */
    OST_FLOAT8_E4M3,
    OST_FLOAT8_E4M3B11FNUZ,
    OST_FLOAT8_E4M3FN,
    OST_FLOAT8_E4M3FNUZ,
    OST_FLOAT8_E5M2,
    OST_FLOAT8_E5M2FNUZ,
    OST_FLOAT8_E8M0FNU,
    OST_TYPE_COUNT,
} ost_type;

typedef struct {
    ost_type type;
    uint32_t size; /* bytes */
    uint32_t tag;  /* tells opaque types apart; 0 for the others */
} ost_dtype;

/* Numbered as Paddle numbers them, up to the bitwise ones, which Paddle lacks. */
typedef enum {
    OST_SUM,
    OST_MAX,
    OST_MIN,
    OST_PROD,
    OST_AVG,
    OST_BAND,
    OST_BOR,
    OST_BXOR,
    OST_REDOP_COUNT,
} ost_redop;

static inline bool ost_redop_is_bitwise(ost_redop redop)
{
    return redop >= OST_BAND;
}

ost_dtype ost_dtype_of(ost_type type);
/* The type that NumPy or ml_dtypes calls `name`. For any other name, an opaque type of `size`. One
 * thread at a time may call it. */
ost_dtype ost_dtype_named(const char *name, uint32_t size);

static inline bool ost_dtype_equal(ost_dtype a, ost_dtype b)
{
    return a.type == b.type && a.size == b.size && a.tag == b.tag;
}

/* A value, so that `ost_dtype_name(dtype).text` can stand in a call to printf. */
typedef struct {
    char text[48];
} ost_name;

ost_name ost_dtype_name(ost_dtype dtype);
const char *ost_redop_name(ost_redop redop);

/* The scalars that a reduction works on: uint8 for bool, the parts of a complex number. */
ost_dtype ost_dtype_scalar(ost_dtype dtype);

/* Whether it is one of the 8-bit floats' reductions, which only some devices have. */
bool ost_dtype_reduces_only_on_devices(ost_dtype dtype, ost_redop redop);

/* OST_ERR_VALUE unless every backend for CPU memory has this reduction. */
OST_CHECKED ost_status ost_dtype_check_reduction(ost_dtype dtype, ost_redop redop,
                                                 ost_error *error);

#endif
