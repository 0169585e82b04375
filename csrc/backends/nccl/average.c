#include "backends/nccl/average.h"

#include <stdlib.h>

static int32_t count_parts(const ost_op *op)
{
    return ost_rules[op->kind].send.parted ? op->size : 1;
}

static size_t count_input(const ost_op *op)
{
    size_t total = 0;
    for (int32_t part = 0; part < count_parts(op); part++)
        total += ost_op_send_part(op, part).count;
    return total;
}

/* Lays the parts end to end in the scratch. */
static void describe_sum(ost_nccl_average *average, ost_cuda_words words)
{
    const ost_op *op = average->op;
    char *next = average->scratch;
    for (int32_t part = 0; part < count_parts(op); part++) {
        const size_t count = ost_op_send_part(op, part).count;
        average->parts[part] = (ost_part){next, count * words.count};
        next += count * words.bytes;
    }
    const bool parted = ost_rules[op->kind].send.parted;
    const ost_part own = average->parts[parted ? op->position : 0];
    const ost_span whole = {.data = own.data, .count = own.count};
    average->sum = *op;
    average->sum.redop = OST_SUM;
    average->sum.dtype = ost_dtype_of(words.type);
    average->sum.send = parted ? (ost_span){.parts = average->parts} : whole;
    average->sum.recv = ost_op_receives(op, op->position) ? whole : (ost_span){0};
}

/* One launch for each run of parts that lie end to end. */
static ost_status widen(const ost_nccl_average *average, CUstream stream, ost_error *error)
{
    const ost_op *op = average->op;
    for (int32_t part = 0; part < count_parts(op);) {
        char *words = average->parts[part].data;
        ost_part run = ost_op_send_part(op, part);
        for (part++; part < count_parts(op); part++) {
            const ost_part next = ost_op_send_part(op, part);
            if ((uintptr_t)next.data != (uintptr_t)run.data + run.count * op->dtype.size)
                break;
            run.count += next.count;
        }
        OST_TRY(ost_cuda_widen(op, run, words, stream, error));
    }
    return OST_OK;
}

size_t ost_nccl_average_scratch_bytes(const ost_op *op)
{
    return count_input(op) * ost_cuda_words_of(op->dtype.type).bytes;
}

ost_status ost_nccl_average_begin(ost_nccl_average **begun, const ost_op *op, char *scratch,
                                  CUstream stream, ost_error *error)
{
    if (count_input(op) == 0)
        return OST_OK;
    ost_nccl_average *average =
        calloc(1, sizeof *average + (size_t)count_parts(op) * sizeof *average->parts);
    if (!average)
        return ost_fail_memory(error);
    average->op = op;
    average->scratch = scratch;
    describe_sum(average, ost_cuda_words_of(op->dtype.type));
    const ost_status status = widen(average, stream, error);
    if (status == OST_OK)
        *begun = average;
    else
        free(average);
    return status;
}

ost_status ost_nccl_average_finish(ost_nccl_average *average, CUstream stream, ost_error *error)
{
    const ost_op *op = average->op;
    const ost_status status = ost_cuda_narrow(op, ost_op_recv_part(op, op->position),
                                              average->sum.recv.data, stream, error);
    free(average);
    return status;
}
