/* An integer average as a sum of wider words, since NCCL's own average adds in the element type and
 * wraps. */
#ifndef OST_BACKENDS_NCCL_AVERAGE_H
#define OST_BACKENDS_NCCL_AVERAGE_H

#include "device/average_kernels.h"

typedef struct {
    const ost_op *op;
    ost_op sum; /* what NCCL runs instead: the same operation, in place in the scratch */
    char *scratch;
    ost_part parts[];
} ost_nccl_average;

static inline bool ost_nccl_needs_widening(const ost_op *op)
{
    return op->redop == OST_AVG && ost_cuda_words_of(op->dtype.type).count > 0;
}

size_t ost_nccl_average_scratch_bytes(const ost_op *op);

/* These two need the device's context current. */

/* Queues the widening of the input. Leaves `*begun` alone on failure, or if the input is empty. */
OST_CHECKED ost_status ost_nccl_average_begin(ost_nccl_average **begun, const ost_op *op,
                                              char *scratch, CUstream stream, ost_error *error);
/* Queues the division of the sum into the output, and frees `average`. */
OST_CHECKED ost_status ost_nccl_average_finish(ost_nccl_average *average, CUstream stream,
                                               ost_error *error);

#endif
