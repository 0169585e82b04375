#include "op/reduce.h"

#include <stdatomic.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#else
#include <fenv.h>
#endif

static void (*_Atomic vector_loops)(const ost_reduction *, size_t) = ost_reduce_portable;

#ifdef __x86_64__
/* A framework may have turned on flush-to-zero, and in one rank only. */
static void reduce_in_default_mode(const ost_reduction *reduction)
{
    const unsigned default_mode = _MM_MASK_MASK, mode = _mm_getcsr();
    const bool differs = (mode & ~(unsigned)_MM_EXCEPT_MASK) != default_mode;
    if (differs)
        _mm_setcsr(default_mode);
    vector_loops(reduction, 0);
    if (differs)
        _mm_setcsr(mode);
}

static bool has_avx2_and_f16c(void)
{
    unsigned eax, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    return __builtin_cpu_supports("avx2") && (ecx & bit_F16C);
}

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq");
}
#else
static void reduce_in_default_mode(const ost_reduction *reduction)
{
    fenv_t mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    vector_loops(reduction, 0);
    fesetenv(&mode);
}
#endif

size_t ost_reduce_choose(size_t vector_bytes)
{
#ifdef __x86_64__
    if (vector_bytes >= 32 && has_avx2_and_f16c()) {
        const bool is_wider = vector_bytes >= 64 && has_avx512();
        vector_loops = is_wider ? ost_reduce_avx512 : ost_reduce_avx2;
        return is_wider ? 64 : 32;
    }
#endif
    (void)vector_bytes;
    vector_loops = ost_reduce_portable;
    return 16;
}

/* The sum is kept in a wider type: the average of values that fit always fits. */
#define AVERAGE(type, wide)                                          \
    for (size_t at = 0; at < reduction->bytes; at += sizeof(type)) { \
        type value;                                                  \
        wide sum = 0;                                                \
        for (int32_t i = 0; i < reduction->input_count; i++) {       \
            memcpy(&value, reduction->inputs[i] + at, sizeof value); \
            sum += value;                                            \
        }                                                            \
        value = (type)(sum / reduction->input_count);                \
        memcpy(reduction->output + at, &value, sizeof value);        \
    }

static bool average_integers(const ost_reduction *reduction)
{
    switch (reduction->scalar) {
    case OST_INT8:
        AVERAGE(int8_t, int32_t)
        break;
    case OST_UINT8:
        AVERAGE(uint8_t, int32_t)
        break;
    case OST_INT32:
        AVERAGE(int32_t, int64_t)
        break;
    case OST_UINT32:
        AVERAGE(uint32_t, int64_t)
        break;
    case OST_INT64:
        AVERAGE(int64_t, __int128_t)
        break;
    case OST_UINT64:
        AVERAGE(uint64_t, __int128_t)
        break;
    default:
        return false;
    }
    if (reduction->second_output)
        memcpy(reduction->second_output, reduction->output, reduction->bytes);
    return true;
}

void ost_reduce(const ost_reduction *reduction)
{
    if (reduction->redop != OST_AVG || !average_integers(reduction))
        reduce_in_default_mode(reduction);
}
