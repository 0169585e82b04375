#include "backends/nccl/calls.h"

#include <stdlib.h>

#include "device/copies.h"

static const ncclDataType_t TYPES[OST_TYPE_COUNT] = {
    [OST_INT8] = OST_NCCL_INT8,
    [OST_UINT8] = OST_NCCL_UINT8,
    [OST_INT32] = OST_NCCL_INT32,
    [OST_UINT32] = OST_NCCL_UINT32,
    [OST_INT64] = OST_NCCL_INT64,
    [OST_UINT64] = OST_NCCL_UINT64,
    [OST_FLOAT16] = OST_NCCL_FLOAT16,
    [OST_BFLOAT16] = OST_NCCL_BFLOAT16,
    [OST_FLOAT32] = OST_NCCL_FLOAT32,
    [OST_FLOAT64] = OST_NCCL_FLOAT64,
    [OST_FLOAT8_E4M3FN] = OST_NCCL_FLOAT8_E4M3,
    [OST_FLOAT8_E5M2] = OST_NCCL_FLOAT8_E5M2,
};

/* The only bitwise reductions that pass validation are band and bor on bools. */
static const ncclRedOp_t REDOPS[OST_REDOP_COUNT] = {
    [OST_SUM] = OST_NCCL_SUM,   [OST_MAX] = OST_NCCL_MAX, [OST_MIN] = OST_NCCL_MIN,
    [OST_PROD] = OST_NCCL_PROD, [OST_AVG] = OST_NCCL_AVG, [OST_BAND] = OST_NCCL_MIN,
    [OST_BOR] = OST_NCCL_MAX,
};

static ost_status copy_own_part(const ost_op *op, CUstream stream, ost_error *error)
{
    if (!ost_op_sends(op, op->position) || !ost_op_receives(op, op->position))
        return OST_OK;
    const ost_part sent = ost_op_send_part(op, op->position);
    return ost_cuda_copy(ost_op_recv_part(op, op->position).data, sent.data,
                         sent.count * op->dtype.size, stream, error);
}

/* An empty call is left out, on both sides: NCCL would connect for an empty send. */
static void add(ost_nccl_call_list *list, ost_kind kind, int root, const char *send, char *recv,
                size_t count)
{
    if (count > 0)
        list->calls[list->count++] =
            (ost_nccl_call){kind, root, send, recv, count * list->op->dtype.size};
}

static ost_status reserve(ost_nccl_call_list *list, size_t calls, ost_error *error)
{
    list->calls = malloc(calls * sizeof *list->calls);
    return list->calls ? OST_OK : ost_fail_memory(error);
}

/* Whether an input or output is contiguous. Its parts, if it has any, must be equal. */
static bool is_contiguous(const ost_span *span, const ost_op *op)
{
    for (int32_t member = 1; span->parts && member < op->size; member++) {
        const ost_part before = span->parts[member - 1];
        if ((uintptr_t)span->parts[member].data !=
            (uintptr_t)before.data + before.count * op->dtype.size)
            return false;
    }
    return true;
}

static char *start_of(const ost_span *span)
{
    return span->parts ? span->parts[0].data : span->data;
}

/* NCCL_CHECK_POINTERS wants device memory even for the side that only the root uses. */
static void add_native_transfer(ost_nccl_call_list *list)
{
    const ost_op *op = list->op;
    const ost_span *send = ost_op_sends(op, op->position) ? &op->send : &op->recv;
    const ost_span *recv = ost_op_receives(op, op->position) ? &op->recv : &op->send;
    add(list, op->kind, op->root, start_of(send), start_of(recv), ost_op_count(op));
}

/* Gather, scatter and all-to-all. */
static ost_status add_transfers(ost_nccl_call_list *list, CUstream stream, ost_error *error)
{
    const ost_op *op = list->op;
    if (ost_nccl.has_native_transfers && !op->uneven && is_contiguous(&op->send, op) &&
        is_contiguous(&op->recv, op)) {
        add_native_transfer(list);
        return OST_OK;
    }
    OST_TRY(reserve(list, 2 * (size_t)op->size, error));
    for (int32_t member = 0; member < op->size; member++) {
        if (member == op->position)
            continue;
        const ost_part sent = ost_op_send_part(op, member), received = ost_op_recv_part(op, member);
        if (ost_op_receives(op, member))
            add(list, OST_SEND, member, sent.data, NULL, sent.count);
        if (ost_op_sends(op, member))
            add(list, OST_RECV, member, NULL, received.data, received.count);
    }
    return copy_own_part(op, stream, error);
}

/* An uneven all-gather is a broadcast from each member; an uneven reduce-scatter, a reduce to each.
 */
static ost_status add_uneven(ost_nccl_call_list *list, ost_error *error)
{
    const ost_op *op = list->op;
    OST_TRY(reserve(list, (size_t)op->size, error));
    for (int32_t member = 0; member < op->size; member++) {
        const bool own = member == op->position;
        const ost_part sent = ost_op_send_part(op, member), received = ost_op_recv_part(op, member);
        if (op->kind == OST_ALL_GATHER)
            add(list, OST_BROADCAST, member, own ? sent.data : received.data, received.data,
                received.count);
        else
            add(list, OST_REDUCE, member, sent.data, own ? received.data : NULL, sent.count);
    }
    return OST_OK;
}

size_t ost_nccl_scratch_bytes(const ost_op *op)
{
    if (op->size == 1)
        return 0;
    if (ost_nccl_needs_widening(op))
        return ost_nccl_average_scratch_bytes(op);
    if ((op->kind != OST_ALL_GATHER && op->kind != OST_REDUCE_SCATTER) || op->uneven ||
        is_contiguous(op->kind == OST_ALL_GATHER ? &op->recv : &op->send, op))
        return 0;
    return ost_op_count(op) * op->dtype.size * (size_t)op->size;
}

static ost_status add_even(ost_nccl_call_list *list, char *scratch, CUstream stream,
                           ost_error *error)
{
    const ost_op *op = list->op;
    const bool gathers = op->kind == OST_ALL_GATHER;
    const size_t count = ost_op_count(op), bytes = count * op->dtype.size;
    const ost_span *whole = gathers ? &op->recv : &op->send;
    char *joined = start_of(whole);
    if (count > 0 && !is_contiguous(whole, op)) {
        joined = list->joined = scratch;
        for (int32_t member = 0; !gathers && member < op->size; member++)
            OST_TRY(ost_cuda_copy(joined + (size_t)member * bytes,
                                  ost_op_send_part(op, member).data, bytes, stream, error));
    }
    add(list, op->kind, 0, gathers ? op->send.data : joined, gathers ? joined : op->recv.data,
        count);
    return OST_OK;
}

ost_status ost_nccl_calls_begin(ost_nccl_call_list *list, const ost_op *op, int partner,
                                char *scratch, CUstream stream, ost_error *error)
{
    *list = (ost_nccl_call_list){.op = op, .calls = &list->only};
    if (ost_rules[op->kind].pairwise) {
        add(list, op->kind, partner, op->send.data, op->recv.data, ost_op_count(op));
        return OST_OK;
    }
    if (op->size == 1)
        return copy_own_part(op, stream, error);
    if (ost_nccl_needs_widening(op))
        OST_TRY(ost_nccl_average_begin(&list->average, op, scratch, stream, error));
    if (list->average)
        op = list->op = &list->average->sum;
    switch (op->kind) {
    case OST_ALL_GATHER:
    case OST_REDUCE_SCATTER:
        return op->uneven ? add_uneven(list, error) : add_even(list, scratch, stream, error);
    case OST_BROADCAST: {
        char *tensor = op->position == op->root ? op->send.data : op->recv.data;
        add(list, op->kind, op->root, tensor, tensor, ost_op_count(op));
        return OST_OK;
    }
    case OST_ALL_REDUCE:
    case OST_REDUCE:
        add(list, op->kind, op->root, op->send.data, op->recv.data, op->send.count);
        return OST_OK;
    default:
        return add_transfers(list, stream, error);
    }
}

static ost_status copy_out_of_scratch(const ost_nccl_call_list *list, CUstream stream,
                                      ost_error *error)
{
    const ost_op *op = list->op;
    const size_t bytes = ost_op_count(op) * op->dtype.size;
    for (int32_t member = 0; op->kind == OST_ALL_GATHER && member < op->size; member++)
        OST_TRY(ost_cuda_copy(ost_op_recv_part(op, member).data,
                              list->joined + (size_t)member * bytes, bytes, stream, error));
    return OST_OK;
}

ost_status ost_nccl_calls_finish(ost_nccl_call_list *list, CUstream stream, ost_error *error)
{
    if (list->calls != &list->only)
        free(list->calls);
    if (list->average)
        return ost_nccl_average_finish(list->average, stream, error);
    return list->joined ? copy_out_of_scratch(list, stream, error) : OST_OK;
}

static ncclResult_t enqueue_call(const ost_nccl_call *call, ost_dtype scalar, ncclRedOp_t redop,
                                 ncclComm_t comm, CUstream stream)
{
    const size_t count = call->bytes / scalar.size;
    const ncclDataType_t type = TYPES[scalar.type];
    switch (call->kind) {
    case OST_ALL_REDUCE:
        return ost_nccl.ncclAllReduce(call->send, call->recv, count, type, redop, comm, stream);
    case OST_BROADCAST:
        return ost_nccl.ncclBroadcast(call->send, call->recv, count, type, call->root, comm,
                                      stream);
    case OST_REDUCE:
        return ost_nccl.ncclReduce(call->send, call->recv, count, type, redop, call->root, comm,
                                   stream);
    case OST_ALL_GATHER:
        return ost_nccl.ncclAllGather(call->send, call->recv, count, type, comm, stream);
    case OST_REDUCE_SCATTER:
        return ost_nccl.ncclReduceScatter(call->send, call->recv, count, type, redop, comm, stream);
    case OST_ALL_TO_ALL:
        return ost_nccl.ncclAlltoAll(call->send, call->recv, count, type, comm, stream);
    case OST_GATHER:
        return ost_nccl.ncclGather(call->send, call->recv, count, type, call->root, comm, stream);
    case OST_SCATTER:
        return ost_nccl.ncclScatter(call->send, call->recv, count, type, call->root, comm, stream);
    case OST_SEND:
        return ost_nccl.ncclSend(call->send, count, type, call->root, comm, stream);
    default:
        return ost_nccl.ncclRecv(call->recv, count, type, call->root, comm, stream);
    }
}

static ncclResult_t enqueue_all(const ost_nccl_call_list *list, ncclRedOp_t redop, ncclComm_t comm,
                                CUstream stream)
{
    /* Data that is not reduced travels as bytes, so any element type works. */
    const ost_op *op = list->op;
    const ost_dtype scalar =
        ost_rules[op->kind].reduces ? ost_dtype_scalar(op->dtype) : ost_dtype_of(OST_UINT8);
    for (size_t i = 0; i < list->count; i++) {
        const ncclResult_t result = enqueue_call(&list->calls[i], scalar, redop, comm, stream);
        if (result != OST_NCCL_SUCCESS && result != OST_NCCL_IN_PROGRESS)
            return result;
    }
    return OST_NCCL_SUCCESS;
}

ncclResult_t ost_nccl_calls_enqueue(const ost_nccl_call_list *list, ncclComm_t comm,
                                    CUstream stream)
{
    const ost_op *op = list->op;
    if (!op->premultiplied || list->count == 0)
        return enqueue_all(list, REDOPS[op->redop], comm, stream);
    ncclRedOp_t redop;
    ncclResult_t result = ost_nccl.ncclRedOpCreatePreMulSum(
        &redop, (void *)op->factor, TYPES[op->dtype.type], OST_NCCL_SCALAR_ON_HOST, comm);
    if (result != OST_NCCL_SUCCESS)
        return result;
    result = enqueue_all(list, redop, comm, stream);
    /* Each call has copied the operator, so it need not outlive the group. */
    const ncclResult_t destroyed = ost_nccl.ncclRedOpDestroy(redop, comm);
    return result == OST_NCCL_SUCCESS ? destroyed : result;
}

ncclResult_t ost_nccl_enqueue_words(const ost_nccl_call *call, ncclComm_t comm, CUstream stream)
{
    return enqueue_call(call, ost_dtype_of(OST_UINT64), OST_NCCL_SUM, comm, stream);
}
