#include "op/dtype.h"

#include <stdio.h>
#include <string.h>

#include "base/hash.h"

#define ONLY(a, b) (1U << (a) | 1U << (b))
#define ARITHMETIC ((1U << OST_BAND) - 1)
#define BITWISE (1U << OST_BAND | 1U << OST_BOR | 1U << OST_BXOR)

static const struct {
    const char *name;
    uint32_t size;
    unsigned reductions;
    ost_type scalar; /* if not the type itself */
} TYPES[OST_TYPE_COUNT] = {
    [OST_OPAQUE] = {"", 0, 0, 0},
    [OST_BOOL] = {"bool", 1, ONLY(OST_MAX, OST_MIN) | BITWISE, OST_UINT8},
    [OST_INT8] = {"int8", 1, ARITHMETIC | BITWISE, 0},
    [OST_UINT8] = {"uint8", 1, ARITHMETIC | BITWISE, 0},
    [OST_INT16] = {"int16", 2, BITWISE, 0},
    [OST_UINT16] = {"uint16", 2, BITWISE, 0},
    [OST_INT32] = {"int32", 4, ARITHMETIC | BITWISE, 0},
    [OST_UINT32] = {"uint32", 4, ARITHMETIC | BITWISE, 0},
    [OST_INT64] = {"int64", 8, ARITHMETIC | BITWISE, 0},
    [OST_UINT64] = {"uint64", 8, ARITHMETIC | BITWISE, 0},
    [OST_FLOAT16] = {"float16", 2, ARITHMETIC, 0},
    [OST_BFLOAT16] = {"bfloat16", 2, ARITHMETIC, 0},
    [OST_FLOAT32] = {"float32", 4, ARITHMETIC, 0},
    [OST_FLOAT64] = {"float64", 8, ARITHMETIC, 0},
    [OST_COMPLEX32] = {"complex32", 4, ONLY(OST_SUM, OST_AVG), OST_FLOAT16},
    [OST_COMPLEX64] = {"complex64", 8, ONLY(OST_SUM, OST_AVG), OST_FLOAT32},
    [OST_COMPLEX128] = {"complex128", 16, ONLY(OST_SUM, OST_AVG), OST_FLOAT64},
    [OST_FLOAT8_E3M4] = {"float8_e3m4", 1, 0, 0},
    [OST_FLOAT8_E4M3] = {"float8_e4m3", 1, 0, 0},
    [OST_FLOAT8_E4M3B11FNUZ] = {"float8_e4m3b11fnuz", 1, 0, 0},
    [OST_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, 0, 0},
    [OST_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1, 0, 0},
    [OST_FLOAT8_E5M2] = {"float8_e5m2", 1, 0, 0},
    [OST_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1, 0, 0},
    [OST_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1, 0, 0},
};

static const char *const REDOP_NAMES[OST_REDOP_COUNT] = {
    [OST_SUM] = "sum", [OST_MAX] = "max",   [OST_MIN] = "min", [OST_PROD] = "prod",
    [OST_AVG] = "avg", [OST_BAND] = "band", [OST_BOR] = "bor", [OST_BXOR] = "bxor",
};

/* For messages only: the names of the first opaque types that this process has met. */
static struct {
    uint32_t tag;
    ost_name name;
} opaque_names[32];
static _Atomic size_t opaque_count;

static const ost_name *find_opaque_name(uint32_t tag)
{
    for (size_t i = opaque_count; i-- > 0;)
        if (opaque_names[i].tag == tag)
            return &opaque_names[i].name;
    return NULL;
}

static ost_dtype opaque(const char *name, uint32_t size)
{
    const uint32_t tag = (uint32_t)ost_hash_bytes(name, strlen(name));
    const size_t next = opaque_count;
    if (next < OST_LENGTH(opaque_names) && !find_opaque_name(tag)) {
        opaque_names[next].tag = tag;
        snprintf(opaque_names[next].name.text, sizeof(ost_name), "type '%.40s'", name);
        opaque_count = next + 1;
    }
    return (ost_dtype){.type = OST_OPAQUE, .size = size, .tag = tag};
}

ost_dtype ost_dtype_of(ost_type type)
{
    return (ost_dtype){.type = type, .size = TYPES[type].size};
}

ost_dtype ost_dtype_named(const char *name, uint32_t size)
{
    for (ost_type type = OST_BOOL; type < OST_TYPE_COUNT; type++)
        if (TYPES[type].size == size && strcmp(TYPES[type].name, name) == 0)
            return ost_dtype_of(type);
    return opaque(name, size);
}

ost_name ost_dtype_name(ost_dtype dtype)
{
    const ost_name *known = dtype.type == OST_OPAQUE ? find_opaque_name(dtype.tag) : NULL;
    if (known)
        return *known;
    ost_name name;
    if (dtype.type == OST_OPAQUE)
        snprintf(name.text, sizeof name.text, "opaque %u-byte type %08x", dtype.size, dtype.tag);
    else
        snprintf(name.text, sizeof name.text, "%s", TYPES[dtype.type].name);
    return name;
}

const char *ost_redop_name(ost_redop redop)
{
    return REDOP_NAMES[redop];
}

ost_dtype ost_dtype_scalar(ost_dtype dtype)
{
    return TYPES[dtype.type].scalar ? ost_dtype_of(TYPES[dtype.type].scalar) : dtype;
}

bool ost_dtype_reduces_only_on_devices(ost_dtype dtype, ost_redop redop)
{
    return (dtype.type == OST_FLOAT8_E4M3FN || dtype.type == OST_FLOAT8_E5M2) &&
           (ARITHMETIC & 1U << redop);
}

ost_status ost_dtype_check_reduction(ost_dtype dtype, ost_redop redop, ost_error *error)
{
    const unsigned reductions = TYPES[dtype.type].reductions;
    if (reductions & 1U << redop)
        return OST_OK;
    if (ost_dtype_reduces_only_on_devices(dtype, redop))
        return ost_fail(error, OST_ERR_VALUE,
                        "%s cannot be reduced with %s here, but only by a collective on CUDA "
                        "tensors; convert it to a wider type",
                        ost_dtype_name(dtype).text, ost_redop_name(redop));
    ost_error_set(error, OST_ERR_VALUE, "%s cannot be reduced with %s; it has",
                  ost_dtype_name(dtype).text, ost_redop_name(redop));
    const char *separator = " only ";
    for (ost_redop other = 0; other < OST_REDOP_COUNT; other++) {
        if (reductions & 1U << other) {
            ost_error_append(error, "%s%s", separator, ost_redop_name(other));
            const unsigned rest = reductions >> (other + 1U);
            separator = rest & (rest - 1) ? ", " : " and ";
        }
    }
    if (!reductions)
        ost_error_append(error, " no reductions, so convert it to a type that has");
    return OST_ERR_VALUE;
}
