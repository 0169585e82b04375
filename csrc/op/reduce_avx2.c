/* The reduction loops for processors with AVX2 and F16C. */
#include "op/reduce.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
#define VECTOR_BYTES 32
#include "op/reduce_loops.h"

INLINE f32s load_float16(const char *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE void store_float16(char *to, f32s values)
{
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE u32s load_uint16(const char *from)
{
    return (u32s)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}

INLINE void store_uint16(char *to, u32s values)
{
    const __m128i low = _mm256_castsi256_si128((__m256i)values);
    const __m128i high = _mm256_extracti128_si256((__m256i)values, 1);
    _mm_storeu_si128((void *)to, _mm_packus_epi32(low, high));
}

TARGET void ost_reduce_avx2(const ost_reduction *reduction)
{
    reduce_any(reduction);
}
#endif
