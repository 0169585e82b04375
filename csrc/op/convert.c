#include "op/convert.h"

#include <fenv.h>

#include "op/reduce.h"

/* Values pass through a block of floats that stays in the first-level cache. Each loop over it is
 * free of branches, so that the compiler vectorises it. */
enum { BLOCK = 1024 };

/* Float32 bit patterns. */
static const uint32_t SIGN = 0x80000000U, INFINITE = 0x7f800000U;
static const uint32_t HALF_OVERFLOWS = 0x47800000U, HALF_IS_NORMAL = 0x38800000U;
static const uint32_t ONE_HALF = 0x3f000000U, BIAS_DIFFERENCE = 0x38000000U;

static inline uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t choose(bool condition, uint32_t a, uint32_t b)
{
    return b ^ ((a ^ b) & -(uint32_t)condition);
}

static inline float from_float16(uint32_t half)
{
    const uint32_t magnitude = half & 0x7fffU;
    const uint32_t finite = choose(magnitude < 0x400U, bits_of((float)(int)magnitude * 0x1p-24F),
                                   (magnitude << 13U) + BIAS_DIFFERENCE);
    return float_of(finite | choose(magnitude >= 0x7c00U, INFINITE, 0) | (half << 16U & SIGN));
}

static inline uint16_t to_float16(float value)
{
    const uint32_t magnitude = bits_of(value) & ~SIGN;
    const uint32_t normal = (magnitude - BIAS_DIFFERENCE + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
    /* Adding 0.5 makes the processor round to a multiple of 2^-24, the subnormal step. */
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - ONE_HALF;
    const uint32_t finite = choose(magnitude < HALF_IS_NORMAL, subnormal, normal);
    const uint32_t beyond = choose(magnitude > INFINITE, 0x7e00U, 0x7c00U);
    return (uint16_t)(choose(magnitude < HALF_OVERFLOWS, finite, beyond) |
                      (bits_of(value) & SIGN) >> 16U);
}

static inline float from_bfloat16(uint32_t half)
{
    return float_of(half << 16U);
}

static inline uint16_t to_bfloat16(float value)
{
    const uint32_t bits = bits_of(value), rounded = bits + 0x7fffU + (bits >> 16U & 1U);
    return (uint16_t)(choose((bits & ~SIGN) > INFINITE, bits | 0x400000U, rounded) >> 16U);
}

#define LOAD(type, convert)                                    \
    for (size_t i = 0; i < count; i++) {                       \
        type value;                                            \
        memcpy(&value, from + i * sizeof value, sizeof value); \
        block[i] = convert(value);                             \
    }

#define STORE(type, convert)                                 \
    for (size_t i = 0; i < count; i++) {                     \
        const type value = convert(block[i]);                \
        memcpy(to + i * sizeof value, &value, sizeof value); \
    }

static void load_floats(float *restrict block, const char *from, size_t count, ost_type type)
{
    if (type == OST_FLOAT16)
        LOAD(uint16_t, from_float16)
    else if (type == OST_BFLOAT16)
        LOAD(uint16_t, from_bfloat16)
    else
        memcpy(block, from, count * sizeof *block);
}

static void store_floats(char *to, const float *restrict block, size_t count, ost_type type)
{
    if (type == OST_FLOAT16)
        STORE(uint16_t, to_float16)
    else if (type == OST_BFLOAT16)
        STORE(uint16_t, to_bfloat16)
    else
        memcpy(to, block, count * sizeof *block);
}

static void convert_as_floats(ost_conversion conversion, int32_t divisor)
{
    float block[BLOCK];
    load_floats(block, conversion.from, conversion.count, conversion.from_type);
    if (divisor != 1)
        for (size_t i = 0; i < conversion.count; i++)
            block[i] /= (float)divisor;
    store_floats(conversion.to, block, conversion.count, conversion.to_type);
}

static void convert_as_doubles(ost_conversion conversion, int32_t divisor)
{
    float narrow[BLOCK];
    double wide[BLOCK];
    if (conversion.from_type == OST_FLOAT64) {
        memcpy(wide, conversion.from, conversion.count * sizeof *wide);
    } else {
        load_floats(narrow, conversion.from, conversion.count, conversion.from_type);
        for (size_t i = 0; i < conversion.count; i++)
            wide[i] = narrow[i];
    }
    if (divisor != 1)
        for (size_t i = 0; i < conversion.count; i++)
            wide[i] /= divisor;
    if (conversion.to_type == OST_FLOAT64) {
        memcpy(conversion.to, wide, conversion.count * sizeof *wide);
    } else {
        for (size_t i = 0; i < conversion.count; i++)
            narrow[i] = (float)wide[i];
        store_floats(conversion.to, narrow, conversion.count, conversion.to_type);
    }
}

static void convert(const ost_conversion *conversion, int32_t divisor)
{
    const size_t to_size = ost_dtype_of(conversion->to_type).size;
    const size_t from_size = ost_dtype_of(conversion->from_type).size;
    for (size_t at = 0; at < conversion->count; at += BLOCK) {
        ost_conversion block = *conversion;
        block.to += at * to_size;
        block.from += at * from_size;
        block.count = conversion->count - at < BLOCK ? conversion->count - at : BLOCK;
        if (conversion->to_type == OST_FLOAT64 || conversion->from_type == OST_FLOAT64)
            convert_as_doubles(block, divisor);
        else
            convert_as_floats(block, divisor);
    }
}

void ost_convert_all(const ost_conversion *conversions, size_t count, int32_t divisor)
{
    /* A framework may have turned on flush-to-zero, and in one rank only. */
    fenv_t mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    for (const ost_conversion *conversion = conversions; conversion < conversions + count;
         conversion++) {
        const size_t bytes = conversion->count * ost_dtype_of(conversion->to_type).size;
        if (bytes == 0)
            continue;
        if (!conversion->from)
            memset(conversion->to, 0, bytes);
        else if (conversion->to_type == conversion->from_type && divisor == 1)
            ost_copy(conversion->to, conversion->from, bytes);
        else
            convert(conversion, divisor);
    }
    fesetenv(&mode);
}
