/* The reduction loops for processors with AVX-512: only those for whole blocks of floats, since the
 * rest would add much to the build and little to the speed.
 *
 * AVX-512's bfloat16 instructions are not used. Both the conversion and the dot product flush
 * subnormals to zero in every mode, so the result would depend on the processor. */
#include "op/reduce.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq")))
#define VECTOR_BYTES 64
#define ONLY_BLOCKS
#include "op/reduce_loops.h"

INLINE f32s load_float16(const char *from)
{
    __m256i halves;
    memcpy(&halves, from, sizeof halves);
    return _mm512_cvtph_ps(halves);
}

INLINE void store_float16(char *to, f32s values)
{
    const __m256i halves = _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    memcpy(to, &halves, sizeof halves);
}

INLINE u32s join_halves(u32s low, u32s high)
{
    return (low & ~HIGH_HALF) | (high & HIGH_HALF);
}

TARGET void ost_reduce_avx512(const ost_reduction *reduction, size_t at)
{
    if (reduction->scalar >= OST_FLOAT16 && !ost_redop_is_bitwise(reduction->redop)) {
        reduce_floats(reduction, at);
        at = reduction->bytes - (reduction->bytes - at) % (UNROLL * step_bytes(reduction->scalar));
    }
    if (at < reduction->bytes)
        ost_reduce_avx2(reduction, at);
}
#endif
