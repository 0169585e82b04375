/* The reduction loops, written once on the compiler's vector types.
 *
 * The including file first defines TARGET (the attribute that selects its instructions) and
 * VECTOR_BYTES, and afterwards the three functions declared below. Every function is inlined
 * with a constant type and operator, which leaves one plain loop for each pair. With ONLY_BLOCKS,
 * the loops stop before the last bytes that do not fill UNROLL vectors. */
#ifndef OST_OP_REDUCE_LOOPS_H
#define OST_OP_REDUCE_LOOPS_H

#include <string.h>

#include "op/reduce.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define VECTOR __attribute__((vector_size(VECTOR_BYTES)))

typedef int8_t i8s VECTOR;
typedef uint8_t u8s VECTOR;
typedef int16_t i16s VECTOR;
typedef uint16_t u16s VECTOR;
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
/* In each lane, the low 16 bits of `low` and the high 16 bits of `high`. */
INLINE u32s join_halves(u32s low, u32s high);

enum { UNROLL = 4 };
#define HIGH_HALF 0xffff0000U

INLINE size_t step_bytes(ost_type type)
{
    return type == OST_FLOAT16 ? VECTOR_BYTES / 2 : VECTOR_BYTES;
}

INLINE lanes choose(lanes mask, lanes a, lanes b)
{
    return (a & mask) | (b & ~mask);
}

INLINE lanes load(ost_type type, const char *from)
{
    if (type == OST_FLOAT16)
        return (lanes)load_float16(from);
    lanes values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE bool selects(ost_redop redop)
{
    return redop == OST_MAX || redop == OST_MIN;
}

INLINE void store(ost_type type, char *to, lanes values)
{
    if (type == OST_FLOAT16)
        store_float16(to, (f32s)values);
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

/* Of two NaNs, x86 keeps the first. A compiler would swap the operands in some loops only. */
#if defined __x86_64__ && !defined IN_ORDER
#if VECTOR_BYTES > 16 || defined __AVX__
#define IN_ORDER(instruction, a, b) \
    __asm__("v" instruction " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b))
#else
#define IN_ORDER(instruction, a, b) __asm__(instruction " %1, %0" : "+x"(a) : "x"(b))
#endif
#endif

INLINE lanes add_or_multiply(ost_type type, ost_redop redop, lanes a, lanes b)
{
#ifdef __x86_64__
    if (type == OST_FLOAT64 && redop == OST_PROD)
        IN_ORDER("mulpd", a, b);
    else if (type == OST_FLOAT64)
        IN_ORDER("addpd", a, b);
    else if (redop == OST_PROD)
        IN_ORDER("mulps", a, b);
    else
        IN_ORDER("addps", a, b);
    return a;
#else
    if (type == OST_FLOAT64)
        return (lanes)(redop == OST_PROD ? (f64s)a * (f64s)b : (f64s)a + (f64s)b);
    return (lanes)(redop == OST_PROD ? (f32s)a * (f32s)b : (f32s)a + (f32s)b);
#endif
}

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
    default:
        return add_or_multiply(type, redop, a, b);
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

/* A partial result. A vector of bfloat16 becomes two of float32, its even and its odd elements, as
 * that moves nothing between lanes. Other types use only `even`. */
typedef struct {
    lanes even, odd;
} partial;

INLINE partial widen(ost_type type, lanes values)
{
    return (partial){type == OST_BFLOAT16 ? values << 16U : values, values & HIGH_HALF};
}

INLINE partial accumulate(ost_type type, ost_redop redop, partial total, lanes values)
{
    const partial next = widen(type, values);
    total.even = combine(type, redop, total.even, next.even);
    if (type == OST_BFLOAT16)
        total.odd = combine(OST_FLOAT32, redop, total.odd, next.odd);
    return total;
}

/* Rounds bfloat16 to nearest, ties to even. The NaN of a sum or a product came from the inputs or
 * is the processor's default one, so its low half is zero and it stays as it is. */
INLINE lanes narrow(ost_type type, ost_redop redop, partial total, int32_t count)
{
    const lanes even = finish(type, redop, total.even, count);
    if (type != OST_BFLOAT16)
        return even;
    const lanes odd = finish(OST_FLOAT32, redop, total.odd, count);
    const u16s kept = (u16s)join_halves(even >> 16U, odd);
    if (selects(redop))
        return (lanes)kept; /* Rounding would carry out of a NaN of all ones. */
    const u16s dropped = (u16s)join_halves(even, odd << 16U);
    const i16s above_half = (i16s)((dropped | (kept & 1U)) ^ 0x8000U) > 0;
    return (lanes)(kept - (u16s)above_half);
}

/* Reduces `vectors` whole vectors that start at byte `at`. */
INLINE void reduce_block(ost_type type, ost_redop redop, const ost_reduction *reduction, size_t at,
                         size_t vectors)
{
    const size_t step = step_bytes(type);
    partial totals[UNROLL];
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++)
        totals[v] = widen(type, load(type, reduction->inputs[0] + at + v * step));
    for (int32_t i = 1; i < reduction->input_count; i++) {
        const char *input = reduction->inputs[i] + at;
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++)
            totals[v] = accumulate(type, redop, totals[v], load(type, input + v * step));
    }
    lanes results[UNROLL];
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++) {
        results[v] = narrow(type, redop, totals[v], reduction->input_count);
        store(type, reduction->output + at + v * step, results[v]);
    }
    if (!reduction->second_output)
        return;
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; v++)
        store(type, reduction->second_output + at + v * step, results[v]);
}

/* Intel's processors fetch ahead for loads, but hardly for stores. There, an output that is in
 * memory or that another core has read is written up to 1.6 times as fast if it is prefetched.
 * AMD's gain nothing, and lose between cores that share no cache. */
INLINE bool prefetches_output(void)
{
#ifdef __x86_64__
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

INLINE size_t reduce_blocks(ost_type type, ost_redop redop, const ost_reduction *reduction,
                            size_t at)
{
    enum { LINE = 64, AHEAD = 1024 };
    const size_t block = UNROLL * step_bytes(type);
    const size_t prefetch_end = prefetches_output() ? reduction->bytes : 0;
    for (; at + block <= reduction->bytes; at += block) {
        if (at + AHEAD + block <= prefetch_end) {
#pragma GCC unroll 4
            for (size_t line = 0; line < block; line += LINE)
                ost_prefetch_for_write(reduction->output + at + AHEAD + line);
        }
        reduce_block(type, redop, reduction, at, UNROLL);
    }
    return at;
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
    partial total = widen(type, load_tail(type, reduction->inputs[0] + at, bytes));
    for (int32_t i = 1; i < reduction->input_count; i++)
        total = accumulate(type, redop, total, load_tail(type, reduction->inputs[i] + at, bytes));
    char padded[VECTOR_BYTES];
    store(type, padded, narrow(type, redop, total, reduction->input_count));
    memcpy(reduction->output + at, padded, bytes);
    if (reduction->second_output)
        memcpy(reduction->second_output + at, padded, bytes);
}

INLINE void reduce_as(ost_type type, ost_redop redop, const ost_reduction *given, size_t at)
{
    /* A local copy, so that the compiler need not reread it after every store. */
    const ost_reduction reduction = *given;
    if (type >= OST_FLOAT16 && (redop == OST_SUM || redop == OST_AVG) &&
        reduction.input_count == 2) {
        /* As a constant, the commonest count leaves no inner loop, and no division. */
        ost_reduction pair = reduction;
        pair.input_count = 2;
        pair.inputs = (const char *[]){reduction.inputs[0], reduction.inputs[1]};
        at = reduce_blocks(type, redop, &pair, at);
    }
#ifdef ONLY_BLOCKS
    reduce_blocks(type, redop, &reduction, at);
#else
    at = reduce_blocks(type, redop, &reduction, at);
    const size_t step = step_bytes(type);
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
#endif
}

INLINE void reduce_type(ost_type type, const ost_reduction *reduction, size_t at)
{
    if (reduction->redop == OST_SUM)
        reduce_as(type, OST_SUM, reduction, at);
    else if (reduction->redop == OST_MAX)
        reduce_as(type, OST_MAX, reduction, at);
    else if (reduction->redop == OST_MIN)
        reduce_as(type, OST_MIN, reduction, at);
    else if (reduction->redop == OST_PROD)
        reduce_as(type, OST_PROD, reduction, at);
    else if (type >= OST_FLOAT16)
        reduce_as(type, OST_AVG, reduction, at);
}

#define REDUCE_CASE(type)                 \
    case type:                            \
        reduce_type(type, reduction, at); \
        break

INLINE void reduce_floats(const ost_reduction *reduction, size_t at)
{
    switch (reduction->scalar) {
        REDUCE_CASE(OST_FLOAT16);
        REDUCE_CASE(OST_BFLOAT16);
        REDUCE_CASE(OST_FLOAT32);
        REDUCE_CASE(OST_FLOAT64);
    default:
        break;
    }
}

/* The width of the elements does not matter, so one loop serves every type. */
INLINE void reduce_bits(const ost_reduction *reduction, size_t at)
{
    if (reduction->redop == OST_BAND)
        reduce_as(OST_UINT8, OST_BAND, reduction, at);
    else if (reduction->redop == OST_BOR)
        reduce_as(OST_UINT8, OST_BOR, reduction, at);
    else
        reduce_as(OST_UINT8, OST_BXOR, reduction, at);
}

/* Reduces from byte `at` on. */
INLINE void reduce_any(const ost_reduction *reduction, size_t at)
{
    if (ost_redop_is_bitwise(reduction->redop)) {
        reduce_bits(reduction, at);
        return;
    }
    switch (reduction->scalar) {
        REDUCE_CASE(OST_INT8);
        REDUCE_CASE(OST_UINT8);
        REDUCE_CASE(OST_INT32);
        REDUCE_CASE(OST_UINT32);
        REDUCE_CASE(OST_INT64);
        REDUCE_CASE(OST_UINT64);
    default:
        reduce_floats(reduction, at);
    }
}

#endif
