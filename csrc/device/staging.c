#include "device/staging.h"

#include <stdlib.h>

#include "device/driver.h"
#include "device/scratch.h"

struct ost_cuda_staging {
    ost_op on_host, on_device;
    CUcontext context;
    CUstream stream;
    char *block;      /* the input, then the output */
    ost_part parts[]; /* room for those of both sides */
};

static ost_op barrier_as_all_reduce(ost_op op)
{
    static char nothing;
    op.kind = OST_ALL_REDUCE;
    op.dtype = ost_dtype_of(OST_UINT8);
    op.send = op.recv = (ost_span){.data = &nothing, .count = 1};
    return op;
}

static int32_t count_parts(const ost_op *op, ost_side_rule side)
{
    return side.parted ? op->size : 1;
}

static size_t bytes_of(const ost_op *op, const ost_span *span, ost_side_rule side)
{
    size_t count = 0;
    for (int32_t i = 0; i < count_parts(op, side); i++)
        count += ost_span_part(span, side.parted, i, op->dtype.size).count;
    return count * op->dtype.size;
}

/* Points `span` at `data`, with its parts end to end. */
static void relocate(const ost_op *op, ost_span *span, char *data, ost_part *parts)
{
    if (!span->parts) {
        span->data = span->count ? data : NULL;
        return;
    }
    for (int32_t i = 0; i < op->size; i++) {
        parts[i] = (ost_part){data, span->parts[i].count};
        data += parts[i].count * op->dtype.size;
    }
    span->parts = parts;
}

static ost_status upload(ost_cuda_staging *staging, ost_error *error)
{
    ost_op *op = &staging->on_device;
    const ost_rule *rule = &ost_rules[op->kind];
    const size_t input = bytes_of(op, &op->send, rule->send);
    OST_TRY(OST_CUDA(error, cuStreamCreateWithPriority, &staging->stream,
                     OST_CU_STREAM_NON_BLOCKING, 0));
    OST_TRY(ost_cuda_scratch_allocate(op->device, input + bytes_of(op, &op->recv, rule->recv),
                                      &staging->block, staging->stream, error));
    relocate(op, &op->send, staging->block, staging->parts);
    relocate(op, &op->recv, staging->block + input, staging->parts + op->size);
    for (int32_t i = 0; i < count_parts(op, rule->send); i++) {
        const ost_part from = ost_op_send_part(&staging->on_host, i);
        if (from.count)
            OST_TRY(OST_CUDA(error, cuMemcpyHtoDAsync_v2, (uintptr_t)ost_op_send_part(op, i).data,
                             from.data, from.count * op->dtype.size, staging->stream));
    }
    return OST_OK;
}

ost_status ost_cuda_staging_begin(ost_request *request, int32_t device, ost_cuda_staging **made,
                                  ost_error *error)
{
    const ost_op op =
        request->op.kind == OST_BARRIER ? barrier_as_all_reduce(request->op) : request->op;
    CUcontext context;
    OST_TRY(ost_cuda_context(device, &context, error));
    ost_cuda_staging *staging = *made =
        calloc(1, sizeof *staging + 2 * (size_t)op.size * sizeof *staging->parts);
    if (!staging)
        return ost_fail_memory(error);
    staging->on_host = staging->on_device = op;
    staging->on_device.device = device;
    staging->context = context;
    const ost_cuda_scope scope = ost_cuda_scope_enter(context);
    const ost_status status = ost_cuda_scope_leave(&scope, upload(staging, error));
    request->op = staging->on_device;
    request->stream = staging->stream;
    return status;
}

static ost_status download(const ost_cuda_staging *staging, ost_error *error)
{
    const ost_op *op = &staging->on_device;
    for (int32_t i = 0; i < count_parts(op, ost_rules[op->kind].recv); i++) {
        const ost_part from = ost_op_recv_part(op, i);
        if (from.count)
            OST_TRY(OST_CUDA(error, cuMemcpyDtoHAsync_v2,
                             ost_op_recv_part(&staging->on_host, i).data, (uintptr_t)from.data,
                             from.count * op->dtype.size, staging->stream));
    }
    /* It cannot hang: only copies are left on the stream. */
    return OST_CUDA(error, cuStreamSynchronize, staging->stream);
}

ost_status ost_cuda_staging_fetch(const ost_cuda_staging *staging, ost_error *error)
{
    if (staging->on_host.method == OST_BARRIER)
        return OST_OK;
    const ost_cuda_scope scope = ost_cuda_scope_enter(staging->context);
    return ost_cuda_scope_leave(&scope, download(staging, error));
}

void ost_cuda_staging_free(ost_cuda_staging *staging)
{
    const ost_cuda_scope scope = ost_cuda_scope_enter(staging->context);
    if (staging->block)
        ost_cuda.cuMemFreeAsync((uintptr_t)staging->block, staging->stream);
    if (staging->stream)
        ost_cuda.cuStreamDestroy_v2(staging->stream);
    ost_cuda_scope_leave(&scope, OST_OK);
    free(staging);
}
