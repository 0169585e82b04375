#include "op/copying.h"

#include "op/reduce.h"

enum { LINE = 64, AHEAD = 1024 };

void ost_copy_out_and_in(char *out, char *buffer, const char *in, size_t bytes)
{
    size_t at = 0;
    for (; at + LINE <= bytes; at += LINE) {
        __builtin_prefetch(in + at + AHEAD);
        memcpy(out + at, buffer + at, LINE);
        memcpy(buffer + at, in + at, LINE);
    }
    memcpy(out + at, buffer + at, bytes - at);
    memcpy(buffer + at, in + at, bytes - at);
}

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#include <emmintrin.h>

enum { WORTH_A_FENCE = 1024 };

void ost_copy_past_caches(char *to, const char *from, size_t bytes)
{
    if (bytes < WORTH_A_FENCE || to == from) {
        ost_copy(to, from, bytes);
        return;
    }
    /* Only whole lines: a partial one would have to be merged in memory. */
    size_t at = -(uintptr_t)to % LINE;
    memcpy(to, from, at);
    for (; at + LINE <= bytes; at += LINE) {
#pragma GCC unroll 4
        for (size_t i = 0; i < LINE; i += sizeof(__m128i))
            _mm_stream_si128((void *)(to + at + i), _mm_loadu_si128((const void *)(from + at + i)));
    }
    memcpy(to + at, from + at, bytes - at);
    _mm_sfence();
}
#else
void ost_copy_past_caches(char *to, const char *from, size_t bytes)
{
    ost_copy(to, from, bytes);
}
#endif
