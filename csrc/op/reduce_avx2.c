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

INLINE u32s join_halves(u32s low, u32s high)
{
    return (u32s)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa);
}

TARGET void ost_reduce_avx2(const ost_reduction *reduction, size_t at)
{
    reduce_any(reduction, at);
}
#endif
