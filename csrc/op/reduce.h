/* Element-wise reduction and copying of CPU memory. */
#ifndef OST_OP_REDUCE_H
#define OST_OP_REDUCE_H

#include <string.h>

#include "op/dtype.h"

/* The outputs may be inputs too, but may not overlap them otherwise. Nothing need be aligned. */
typedef struct {
    ost_type scalar; /* from ost_dtype_scalar */
    ost_redop redop;
    int32_t input_count;
    const char *const *inputs;
    char *output;
    char *second_output; /* gets the same bytes; may be NULL */
    size_t bytes;
} ost_reduction;

/* Combines the inputs in their order, in the default floating-point mode, so the result is the
 * same on every processor, except that Arm and x86 make different NaNs. 16-bit floats are
 * accumulated in float32 and rounded once. An integer average is exact, truncated toward zero;
 * integer sums and products wrap. A float max or min is a NaN if any input is, and takes -0 to be
 * below +0; its bits depend on no order or grouping.
 */
void ost_reduce(const ost_reduction *reduction);

/* Starts to fetch a cache line that this core is about to write. */
static inline void ost_prefetch_for_write(const void *address)
{
#if defined(__x86_64__)
    __asm__("prefetchw (%0)" : : "r"(address)); /* the builtin needs a flag to mean this */
#else
    __builtin_prefetch(address, 1);
#endif
}

/* For buffers that do not overlap, or are the same. Where glibc's memcpy uses `rep movsb`, AMD's
 * Zen 3 runs it five times slower if the two addresses lie close modulo the page size. */
static inline void ost_copy(char *to, const char *from, size_t bytes)
{
    enum { BELOW_REP_MOVSB = 2048 };
    if (bytes == 0 || to == from)
        return;
    if (bytes <= BELOW_REP_MOVSB)
        memcpy(to, from, bytes);
    else
        ost_reduce(&(ost_reduction){
            .scalar = OST_UINT8, .input_count = 1, .inputs = &from, .output = to, .bytes = bytes});
}

/* Chooses the widest loops that this processor has, up to `vector_bytes`, and returns their width:
 * 64 for AVX-512, 32 for AVX2 or 16 for the portable ones, which are used until it is called. */
size_t ost_reduce_choose(size_t vector_bytes);

/* The loops that ost_reduce chooses among. They start at byte `at`, and lack integer averages. */
void ost_reduce_portable(const ost_reduction *reduction, size_t at);
void ost_reduce_avx2(const ost_reduction *reduction, size_t at);
void ost_reduce_avx512(const ost_reduction *reduction, size_t at);

#endif
