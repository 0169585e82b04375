/* NCCL's arithmetic: each step is rounded to, or wraps in, the element type. */
#include "library.h"

#include <math.h>

typedef struct {
    size_t size;
    bool is_signed;
    int fraction_bits, bias; /* 0 for integers */
    unsigned largest;        /* the bits of the largest finite value, for the short floats */
} format;

static const format formats[] = {
    [ncclInt8] = {.size = 1, .is_signed = true},
    [ncclUint8] = {.size = 1},
    [ncclInt32] = {.size = 4, .is_signed = true},
    [ncclUint32] = {.size = 4},
    [ncclInt64] = {.size = 8, .is_signed = true},
    [ncclUint64] = {.size = 8},
    [ncclFloat16] = {.size = 2, .fraction_bits = 10, .bias = 15, .largest = 0x7bff},
    [ncclFloat32] = {.size = 4, .fraction_bits = 23},
    [ncclFloat64] = {.size = 8, .fraction_bits = 52},
    [ncclBfloat16] = {.size = 2, .fraction_bits = 7, .bias = 127, .largest = 0x7f7f},
    [ncclFloat8e4m3] = {.size = 1, .fraction_bits = 3, .bias = 7, .largest = 0x7e},
    [ncclFloat8e5m2] = {.size = 1, .fraction_bits = 2, .bias = 15, .largest = 0x7b},
};

size_t type_size(ncclDataType_t type)
{
    return formats[type].size;
}

static uint64_t sign_bit(const format *type)
{
    return type->size == 1   ? 0x80
           : type->size == 2 ? 0x8000
           : type->size == 4 ? 0x80000000
                             : (uint64_t)1 << 63U;
}

typedef union {
    uint64_t bits;
    float narrow;
    double wide;
} number;

static double power_of_two(int exponent)
{
    return (number){(uint64_t)(exponent + 1023) << 52U}.wide;
}

static double decode(const format *type, uint64_t bits)
{
    if (type->size >= 4)
        return type->size == 4 ? (number){bits}.narrow : (number){bits}.wide;
    const uint64_t magnitude = bits & (sign_bit(type) - 1),
                   one = 1U << (unsigned)type->fraction_bits;
    const int exponent = (int)(magnitude >> (unsigned)type->fraction_bits);
    double value;
    if (magnitude > type->largest)
        value = magnitude % one ? NAN : INFINITY;
    else
        value = (double)(magnitude % one + (exponent ? one : 0)) *
                power_of_two((exponent ? exponent : 1) - type->bias - type->fraction_bits);
    return bits & sign_bit(type) ? -value : value;
}

/* Rounds to nearest even. The 8-bit types saturate, as CUDA's conversions do. */
static uint64_t encode(const format *type, double value)
{
    if (type->size >= 4) {
        number result = {.wide = value};
        if (type->size == 4)
            result.narrow = (float)value;
        return type->size == 4 ? (uint32_t)result.bits : result.bits;
    }
    if (isnan(value))
        return sign_bit(type) - 1;
    const uint64_t limit = type->largest + (type->size == 2),
                   sign = signbit(value) ? sign_bit(type) : 0;
    if (isinf(value) || value == 0)
        return sign | (value == 0 ? 0 : limit);
    const int own = (int)((number){.wide = fabs(value)}.bits >> 52U) - 1023;
    const int exponent = own > 1 - type->bias ? own : 1 - type->bias;
    const uint64_t steps =
        (uint64_t)rint(fabs(value) * power_of_two(type->fraction_bits - exponent));
    const uint64_t magnitude =
        ((uint64_t)(exponent + type->bias - 1) << (unsigned)type->fraction_bits) + steps;
    return sign | (magnitude < limit ? magnitude : limit);
}

/* Like CUDA's, this minimum and maximum drop a NaN. */
static uint64_t float_step(const format *type, ncclRedOp_t reduction, uint64_t left, uint64_t right)
{
    const double a = decode(type, left), b = decode(type, right);
    return encode(type, reduction == ncclProd  ? a * b
                        : reduction == ncclMax ? fmax(a, b)
                        : reduction == ncclMin ? fmin(a, b)
                                               : a + b);
}

static uint64_t integer_step(const format *type, ncclRedOp_t reduction, uint64_t a, uint64_t b)
{
    const uint64_t flip = type->is_signed ? sign_bit(type) : 0, mask = sign_bit(type) * 2 - 1;
    if (reduction == ncclMax || reduction == ncclMin)
        return ((a ^ flip) > (b ^ flip)) == (reduction == ncclMax) ? a : b;
    return (reduction == ncclProd ? a * b : a + b) & mask;
}

static uint64_t divide_toward_zero(const format *type, uint64_t sum, uint64_t ranks)
{
    const bool negative = type->is_signed && (sum & sign_bit(type));
    return negative ? -((sign_bit(type) * 2 - sum) / ranks) : sum / ranks;
}

static void reduce_as(const format *type, const signature *call, const char *const *inputs,
                      int ranks, char *output)
{
    const bool floating = type->fraction_bits > 0,
               average = call->reduction == ncclAvg && ranks > 1;
    const uint64_t share = floating ? encode(type, 1.0 / ranks) : 0;
    for (size_t offset = 0; offset < call->count * type->size; offset += type->size) {
        uint64_t total = 0;
        for (int rank = 0; rank < ranks; rank++) {
            uint64_t value = 0; /* little-endian, like every CUDA host */
            memcpy(&value, inputs[rank] + offset, type->size);
            if (average && floating)
                value = float_step(type, ncclProd, value, share);
            if (!rank)
                total = value;
            else if (floating)
                total = float_step(type, call->reduction, total, value);
            else
                total = integer_step(type, call->reduction, total, value);
        }
        if (average && !floating)
            total = divide_toward_zero(type, total, (uint64_t)ranks);
        memcpy(output + offset, &total, type->size);
    }
}

/* Tests reduce large tensors in these types, so each gets a loop compiled for it alone. */
__attribute__((flatten)) void reduce(const signature *call, const char *const *inputs, int ranks,
                                     char *output)
{
    if (call->type == ncclFloat32)
        reduce_as(&formats[ncclFloat32], call, inputs, ranks, output);
    else if (call->type == ncclFloat64)
        reduce_as(&formats[ncclFloat64], call, inputs, ranks, output);
    else if (call->type == ncclInt32)
        reduce_as(&formats[ncclInt32], call, inputs, ranks, output);
    else if (call->type == ncclInt64)
        reduce_as(&formats[ncclInt64], call, inputs, ranks, output);
    else if (call->type == ncclFloat16)
        reduce_as(&formats[ncclFloat16], call, inputs, ranks, output);
    else if (call->type == ncclBfloat16)
        reduce_as(&formats[ncclBfloat16], call, inputs, ranks, output);
    else
        reduce_as(&formats[call->type], call, inputs, ranks, output);
}
