/* DeepSpeed's all-reduce takes its vector operations from one header for each processor. Its header
 * for x86 needs AVX-512. This one supplies the same operations on AVX2, 16 elements at a time. */
#include <immintrin.h>

#define INLINE static inline __attribute__((always_inline))

struct sixteen_floats {
    __m256 first, second;
};

static int vector_length_in_bytes = 32;

INLINE sixteen_floats add_floats(sixteen_floats a, sixteen_floats b)
{
    return {a.first + b.first, a.second + b.second};
}

INLINE sixteen_floats from_bfloat16(__m256i values)
{
    const __m256i zero = _mm256_setzero_si256();
    return {(__m256)_mm256_unpacklo_epi16(zero, values),
            (__m256)_mm256_unpackhi_epi16(zero, values)};
}

/* Like DeepSpeed's, it rounds to even and gives every NaN the same bits. */
INLINE __m256i round_to_bfloat16(__m256 values)
{
    const __v8su bits = (__v8su)values, rounded = bits + 0x7fffU + (bits >> 16U & 1U);
    return (__m256i)((rounded | (__v8su)(values != values)) >> 16U);
}

INLINE __m256i to_bfloat16(sixteen_floats values)
{
    return _mm256_packus_epi32(round_to_bfloat16(values.first), round_to_bfloat16(values.second));
}

INLINE sixteen_floats from_float16(__m256i values)
{
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(values)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(values, 1))};
}

INLINE __m256i to_float16(sixteen_floats values)
{
    return _mm256_set_m128i(_mm256_cvtps_ph(values.second, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(values.first, _MM_FROUND_TO_NEAREST_INT));
}

#define VLOAD_U8(from) (*(const __m256i_u *)(from))
#define VSTORE_U8(to, values) (*(__m256i_u *)(to) = (__m256i)(values))
#define VLOAD_U16 VLOAD_U8
#define VLOAD_F16 VLOAD_U8
#define VLOAD_F32 (__m256) VLOAD_U8
#define VSTORE_U16 VSTORE_U8
#define VSTORE_F16 VSTORE_U8
#define VSTORE_F32 VSTORE_U8
#define VADD_F32 _mm256_add_ps
#define VADD_F32_2VL add_floats
#define CVT_BF16_TO_FP32 from_bfloat16
#define CVT_FP32_TO_BF16 to_bfloat16
#define CVT_FP16_TO_FP32 from_float16
#define CVT_FP32_TO_FP16 to_float16

/* It calls these before it defines them. */
void reduce_bf16_buffers(int, int, char *, char **);
void reduce_fp16_buffers(int, int, char *, char **);
void reduce_fp32_buffers(int, int, char *, char **);
