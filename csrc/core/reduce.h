/* Element-wise reduction of host memory. */
#ifndef OST_CORE_REDUCE_H
#define OST_CORE_REDUCE_H

#include "core/dtype.h"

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
 * same on every processor. 16-bit floats are accumulated in float32 and rounded once. An integer
 * average is exact, truncated toward zero; integer sums and products wrap. */
void ost_reduce(const ost_reduction *reduction);

/* Chooses the fastest loops that this processor has, or the portable ones, and names them.
 * Until it is called the portable ones are used. */
const char *ost_reduce_choose(bool portable);

/* The loops that ost_reduce chooses among. They lack integer averages. */
void ost_reduce_portable(const ost_reduction *reduction);
void ost_reduce_avx2(const ost_reduction *reduction);

#endif
