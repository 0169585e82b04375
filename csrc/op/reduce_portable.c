/* The reduction loops for any processor. */
#define TARGET
#define VECTOR_BYTES 16
#include "op/reduce_loops.h"

#ifdef __aarch64__
#include <arm_neon.h>

/* Every 64-bit Arm processor has these conversions. */
INLINE f32s load_float16(const char *from)
{
    float16x4_t halves;
    memcpy(&halves, from, sizeof halves);
    return (f32s)vcvt_f32_f16(halves);
}

INLINE void store_float16(char *to, f32s values)
{
    const float16x4_t halves = vcvt_f16_f32((float32x4_t)values);
    memcpy(to, &halves, sizeof halves);
}
#else
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

/* Float32 bit patterns. */
#define SIGN 0x80000000U
#define INFINITE 0x7f800000U
#define HALF_OVERFLOWS 0x47800000U /* 2^16 */
#define HALF_IS_NORMAL 0x38800000U /* 2^-14 */
#define ONE_HALF 0x3f000000U
#define BIAS_DIFFERENCE 0x38000000U /* 127 - 15, as an exponent */

INLINE u32s load_uint16(const char *from)
{
    halves values;
    memcpy(&values, from, sizeof values);
    return __builtin_convertvector(values, u32s);
}

INLINE void store_uint16(char *to, u32s values)
{
    const halves low = __builtin_convertvector(values, halves);
    memcpy(to, &low, sizeof low);
}

INLINE f32s load_float16(const char *from)
{
    const u32s half = load_uint16(from), magnitude = half & 0x7fffU;
    const u32s normal = (magnitude << 13U) + BIAS_DIFFERENCE;
    const u32s subnormal = (u32s)(__builtin_convertvector((i32s)magnitude, f32s) * 0x1p-24F);
    const u32s finite = choose((u32s)(magnitude < 0x400U), subnormal, normal);
    return (f32s)(finite | ((u32s)(magnitude >= 0x7c00U) & INFINITE) | (half << 16U & SIGN));
}

INLINE void store_float16(char *to, f32s values)
{
    const u32s magnitude = (u32s)values & ~SIGN;
    const u32s normal = (magnitude - BIAS_DIFFERENCE + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
    /* Adding 0.5 makes the processor round to a multiple of 2^-24, the subnormal step. */
    const u32s subnormal = (u32s)((f32s)magnitude + 0.5F) - ONE_HALF;
    const u32s finite = choose((u32s)(magnitude < HALF_IS_NORMAL), subnormal, normal);
    const u32s payload = (u32s)(magnitude > INFINITE) & (0x200U | (magnitude >> 13U & 0x3ffU));
    const u32s half = choose((u32s)(magnitude < HALF_OVERFLOWS), finite, payload | 0x7c00U);
    store_uint16(to, half | ((u32s)values & SIGN) >> 16U);
}
#endif

INLINE u32s join_halves(u32s low, u32s high)
{
    return (low & ~HIGH_HALF) | (high & HIGH_HALF);
}

void ost_reduce_portable(const ost_reduction *reduction, size_t at)
{
    reduce_any(reduction, at);
}
