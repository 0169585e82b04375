/* Stands in for the reduction loops, which take a sanitizer half a minute to compile. It reads and
 * writes the same bytes, but knows only copies and sums of int32. */
#include "op/reduce.h"

void ost_reduce_portable(const ost_reduction *reduction, size_t at)
{
    (void)at; /* Only the loops themselves start elsewhere than at 0. */
    if (reduction->input_count == 1)
        memcpy(reduction->output, reduction->inputs[0], reduction->bytes);
    for (size_t i = 0; reduction->input_count > 1 && i < reduction->bytes / sizeof(int32_t); i++) {
        int32_t total = 0;
        for (int32_t input = 0; input < reduction->input_count; input++)
            total += ((const int32_t *)reduction->inputs[input])[i];
        ((int32_t *)reduction->output)[i] = total;
    }
    if (reduction->second_output)
        memcpy(reduction->second_output, reduction->output, reduction->bytes);
}

void ost_reduce_avx2(const ost_reduction *reduction, size_t at)
{
    ost_reduce_portable(reduction, at);
}

void ost_reduce_avx512(const ost_reduction *reduction, size_t at)
{
    ost_reduce_portable(reduction, at);
}
