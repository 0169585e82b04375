/* The reduction loops, written once on the compiler's vector types.
 *
 * The including file first defines TARGET (the attribute that selects its instructions) and
 * VECTOR_BYTES, and afterwards the four conversions declared below. Every function is inlined
 * with a constant type and operator, which leaves one plain loop for each pair. */
#ifndef OST_OP_REDUCE_LOOPS_H
#define OST_OP_REDUCE_LOOPS_H

#include <string.h>

#include "op/reduce.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define VECTOR __attribute__((vector_size(VECTOR_BYTES)))

typedef int8_t i8s VECTOR;
typedef uint8_t u8s VECTOR;
typedef int32_t i32s VECTOR;
typedef uint32_t u32s VECTOR;
typedef int64_t i64s VECTOR;
typedef uint64_t u64s VECTOR;
typedef float f32s VECTOR;
typedef double f64s VECTOR;
typedef u32s lanes; /* a vector of any of these */

/* Each reads or writes VECTOR_BYTES / 2 bytes. */
INLINE f32s load_float16(const char *from);
INLINE void store_float16(char *to, f32s values);
INLINE u32s load_uint16(const char *from);
INLINE void store_uint16(char *to, u32s values);

enum { UNROLL = 4 };

INLINE size_t step_bytes(ost_type type)
{
    return type == OST_FLOAT16 || type == OST_BFLOAT16 ? VECTOR_BYTES / 2 : VECTOR_BYTES;
}

INLINE lanes choose(lanes mask, lanes a, lanes b)
{
    return (a & mask) | (b & ~mask);
}

/* To nearest, ties to even. A NaN here came from bfloat16 inputs or is the processor's default
 * one, so its low half is zero and rounding leaves it a NaN. */
INLINE u32s round_to_bfloat16(u32s bits)
{
    return (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
}

INLINE lanes load(ost_type type, const char *from)
{
    if (type == OST_FLOAT16)
        return (lanes)load_float16(from);
    if (type == OST_BFLOAT16)
        return load_uint16(from) << 16U;
    lanes values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE bool selects(ost_redop redop)
{
    return redop == OST_MAX || redop == OST_MIN;
}

INLINE void store(ost_type type, ost_redop redop, char *to, lanes values)
{
    if (type == OST_FLOAT16)
        store_float16(to, (f32s)values);
    else if (type == OST_BFLOAT16 && selects(redop))
        store_uint16(to, values >> 16U); /* Rounding would carry out of a NaN of all ones. */
    else if (type == OST_BFLOAT16)
        store_uint16(to, round_to_bfloat16(values));
    else
        memcpy(to, &values, sizeof values);
}

/* IEEE 754's maximum and minimum. Of equal values, the one keeps the bits that both have and the
 * other those that either has, so -0 is below +0. A NaN fails every comparison: the maximum then
 * has all bits set, and the minimum at least the NaN's, to which `finish` adds the rest. So neither
 * the order nor the grouping of the inputs changes a bit. */
#define SELECT(floats)                                                                     \
    (redop == OST_MAX                                                                      \
         ? (a | ~(lanes)((floats)a >= (floats)b)) & (b | ~(lanes)((floats)b >= (floats)a)) \
         : (a & ~(lanes)((floats)b < (floats)a)) | (b & ~(lanes)((floats)a < (floats)b)))

/* Signed integers are added and multiplied as unsigned ones, which may wrap. */
#define COMBINE(ordered, arithmetic)                                      \
    (redop == OST_MAX    ? choose((lanes)((ordered)b > (ordered)a), b, a) \
     : redop == OST_MIN  ? choose((lanes)((ordered)b < (ordered)a), b, a) \
     : redop == OST_PROD ? (lanes)((arithmetic)a * (arithmetic)b)         \
                         : (lanes)((arithmetic)a + (arithmetic)b))

INLINE lanes combine(ost_type type, ost_redop redop, lanes a, lanes b)
{
    if (ost_redop_is_bitwise(redop))
        return redop == OST_BAND ? a & b : redop == OST_BOR ? a | b : a ^ b;
    if (type >= OST_FLOAT16 && selects(redop))
        return type == OST_FLOAT64 ? SELECT(f64s) : SELECT(f32s);
    switch (type) {
    case OST_INT8:
        return COMBINE(i8s, u8s);
    case OST_UINT8:
        return COMBINE(u8s, u8s);
    case OST_INT32:
        return COMBINE(i32s, u32s);
    case OST_UINT32:
        return COMBINE(u32s, u32s);
    case OST_INT64:
        return COMBINE(i64s, u64s);
    case OST_UINT64:
        return COMBINE(u64s, u64s);
    case OST_FLOAT64:
        return COMBINE(f64s, f64s);
    default:
        return COMBINE(f32s, f32s);
    }
}

INLINE lanes is_nan(ost_type type, lanes values)
{
    const lanes same = values;
    return type == OST_FLOAT64 ? (lanes)((f64s)values != (f64s)same)
                               : (lanes)((f32s)values != (f32s)same);
}

INLINE lanes finish(ost_type type, ost_redop redop, lanes total, int32_t count)
{
    if (type >= OST_FLOAT16 && redop == OST_MIN)
        return total | is_nan(type, total);
    if (redop != OST_AVG)
        return total;
    return type == OST_FLOAT64 ? (lanes)((f64s)total / (double)count)
                               : (lanes)((f32s)total / (float)count);
}

/* Reduces `vectors` whole vectors that start at byte `at`. */
INLINE void reduce_block(ost_type type, ost_redop redop, const ost_reduction *reduction, size_t at,
                         size_t vectors)
{
    const size_t step = step_bytes(type);
    lanes totals[UNROLL];
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++)
        totals[v] = load(type, reduction->inputs[0] + at + v * step);
    for (int32_t i = 1; i < reduction->input_count; i++) {
        const char *input = reduction->inputs[i] + at;
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++)
            totals[v] = combine(type, redop, totals[v], load(type, input + v * step));
    }
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++) {
        totals[v] = finish(type, redop, totals[v], reduction->input_count);
        store(type, redop, reduction->output + at + v * step, totals[v]);
    }
    if (!reduction->second_output)
        return;
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++)
        store(type, redop, reduction->second_output + at + v * step, totals[v]);
}

INLINE lanes load_tail(ost_type type, const char *from, size_t bytes)
{
    /* For a few scalars, such as a loss or a norm. Reading a vector straight after writing a part
     * of it would stall the processor. */
    if (bytes <= sizeof(uint64_t) && step_bytes(type) == VECTOR_BYTES) {
        uint64_t word = 0;
        memcpy(&word, from, bytes);
        return (lanes)(u64s){word};
    }
    char padded[VECTOR_BYTES] = {0};
    memcpy(padded, from, bytes);
    return load(type, padded);
}

/* Reduces `bytes`, less than one vector, that start at byte `at`. */
INLINE void reduce_tail(ost_type type, ost_redop redop, const ost_reduction *reduction, size_t at,
                        size_t bytes)
{
    lanes total = load_tail(type, reduction->inputs[0] + at, bytes);
    for (int32_t i = 1; i < reduction->input_count; i++)
        total = combine(type, redop, total, load_tail(type, reduction->inputs[i] + at, bytes));
    char padded[VECTOR_BYTES];
    store(type, redop, padded, finish(type, redop, total, reduction->input_count));
    memcpy(reduction->output + at, padded, bytes);
    if (reduction->second_output)
        memcpy(reduction->second_output + at, padded, bytes);
}

INLINE void reduce_as(ost_type type, ost_redop redop, const ost_reduction *given)
{
    /* A local copy, so that the compiler need not reread it after every store. */
    const ost_reduction reduction = *given;
    const size_t step = step_bytes(type);
    size_t at = 0;
    for (; at + UNROLL * step <= reduction.bytes; at += UNROLL * step)
        reduce_block(type, redop, &reduction, at, UNROLL);
    for (; at + step <= reduction.bytes; at += step)
        reduce_block(type, redop, &reduction, at, 1);
    /* As constants, the commonest sizes need no call to memcpy. */
    const size_t rest = reduction.bytes - at;
    if (rest == sizeof(double))
        reduce_tail(type, redop, &reduction, at, sizeof(double));
    else if (rest == sizeof(float))
        reduce_tail(type, redop, &reduction, at, sizeof(float));
    else if (rest)
        reduce_tail(type, redop, &reduction, at, rest);
}

INLINE void reduce_type(ost_type type, const ost_reduction *reduction)
{
    if (reduction->redop == OST_SUM)
        reduce_as(type, OST_SUM, reduction);
    else if (reduction->redop == OST_MAX)
        reduce_as(type, OST_MAX, reduction);
    else if (reduction->redop == OST_MIN)
        reduce_as(type, OST_MIN, reduction);
    else if (reduction->redop == OST_PROD)
        reduce_as(type, OST_PROD, reduction);
    else if (type >= OST_FLOAT16)
        reduce_as(type, OST_AVG, reduction);
}

#define REDUCE_CASE(type)             \
    case type:                        \
        reduce_type(type, reduction); \
        break

/* The width of the elements does not matter, so one loop serves every type. */
INLINE void reduce_bits(const ost_reduction *reduction)
{
    if (reduction->redop == OST_BAND)
        reduce_as(OST_UINT8, OST_BAND, reduction);
    else if (reduction->redop == OST_BOR)
        reduce_as(OST_UINT8, OST_BOR, reduction);
    else
        reduce_as(OST_UINT8, OST_BXOR, reduction);
}

INLINE void reduce_any(const ost_reduction *reduction)
{
    if (ost_redop_is_bitwise(reduction->redop)) {
        reduce_bits(reduction);
        return;
    }
    switch (reduction->scalar) {
        REDUCE_CASE(OST_INT8);
        REDUCE_CASE(OST_UINT8);
        REDUCE_CASE(OST_INT32);
        REDUCE_CASE(OST_UINT32);
        REDUCE_CASE(OST_INT64);
        REDUCE_CASE(OST_UINT64);
        REDUCE_CASE(OST_FLOAT16);
        REDUCE_CASE(OST_BFLOAT16);
        REDUCE_CASE(OST_FLOAT32);
        REDUCE_CASE(OST_FLOAT64);
    default:
        break;
    }
}

#endif
