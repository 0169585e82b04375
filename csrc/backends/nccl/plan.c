#include "backends/nccl/plan.h"

#include <stdlib.h>

#include "device/driver.h"

static const ncclDataType_t TYPES[OST_TYPE_COUNT] = {
    [OST_INT8] = OST_NCCL_INT8,       [OST_UINT8] = OST_NCCL_UINT8,
    [OST_INT32] = OST_NCCL_INT32,     [OST_UINT32] = OST_NCCL_UINT32,
    [OST_INT64] = OST_NCCL_INT64,     [OST_UINT64] = OST_NCCL_UINT64,
    [OST_FLOAT16] = OST_NCCL_FLOAT16, [OST_BFLOAT16] = OST_NCCL_BFLOAT16,
    [OST_FLOAT32] = OST_NCCL_FLOAT32, [OST_FLOAT64] = OST_NCCL_FLOAT64,
};

static const ncclRedOp_t REDOPS[OST_REDOP_COUNT] = {
    [OST_SUM] = OST_NCCL_SUM,   [OST_MAX] = OST_NCCL_MAX, [OST_MIN] = OST_NCCL_MIN,
    [OST_PROD] = OST_NCCL_PROD, [OST_AVG] = OST_NCCL_AVG,
};

static ost_status copy_own_part(const ost_op *op, CUstream stream, ost_error *error)
{
    if (!ost_op_sends(op, op->position) || !ost_op_receives(op, op->position))
        return OST_OK;
    const ost_part sent = ost_op_sent(op, op->position);
    return ost_cuda_copy(ost_op_received(op, op->position).data, sent.data,
                         sent.count * op->dtype.size, stream, error);
}

/* An empty call is left out, on both sides: NCCL would connect for an empty send. */
static void add(ost_nccl_plan *plan, ost_kind kind, int root, const char *send, char *recv,
                size_t count)
{
    if (count > 0)
        plan->calls[plan->count++] =
            (ost_nccl_call){kind, root, send, recv, count * plan->op->dtype.size};
}

static ost_status make_room(ost_nccl_plan *plan, size_t calls, ost_error *error)
{
    plan->calls = malloc(calls * sizeof *plan->calls);
    return plan->calls ? OST_OK : ost_fail_memory(error);
}

/* For a side whose parts, if it has any, are equal. */
static bool is_one_block(const ost_span *span, const ost_op *op)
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
static void plan_native_transfers(ost_nccl_plan *plan)
{
    const ost_op *op = plan->op;
    const ost_span *send = ost_op_sends(op, op->position) ? &op->send : &op->recv;
    const ost_span *recv = ost_op_receives(op, op->position) ? &op->recv : &op->send;
    add(plan, op->kind, op->root, start_of(send), start_of(recv), ost_op_count(op));
}

/* Gather, scatter and all-to-all. */
static ost_status plan_transfers(ost_nccl_plan *plan, CUstream stream, ost_error *error)
{
    const ost_op *op = plan->op;
    if (ost_nccl.has_plain_transfers && !op->uneven && is_one_block(&op->send, op) &&
        is_one_block(&op->recv, op)) {
        plan_native_transfers(plan);
        return OST_OK;
    }
    OST_TRY(make_room(plan, 2 * (size_t)op->size, error));
    for (int32_t member = 0; member < op->size; member++) {
        if (member == op->position)
            continue;
        const ost_part sent = ost_op_sent(op, member), received = ost_op_received(op, member);
        if (ost_op_receives(op, member))
            add(plan, OST_SEND, member, sent.data, NULL, sent.count);
        if (ost_op_sends(op, member))
            add(plan, OST_RECV, member, NULL, received.data, received.count);
    }
    return copy_own_part(op, stream, error);
}

/* An uneven all-gather is a broadcast from each member; an uneven reduce-scatter, a reduce to each.
 */
static ost_status plan_uneven(ost_nccl_plan *plan, ost_error *error)
{
    const ost_op *op = plan->op;
    OST_TRY(make_room(plan, (size_t)op->size, error));
    for (int32_t member = 0; member < op->size; member++) {
        const bool own = member == op->position;
        const ost_part sent = ost_op_sent(op, member), received = ost_op_received(op, member);
        if (op->kind == OST_ALL_GATHER)
            add(plan, OST_BROADCAST, member, own ? sent.data : received.data, received.data,
                received.count);
        else
            add(plan, OST_REDUCE, member, sent.data, own ? received.data : NULL, sent.count);
    }
    return OST_OK;
}

static ost_status plan_even(ost_nccl_plan *plan, CUstream stream, ost_error *error)
{
    const ost_op *op = plan->op;
    const bool gathers = op->kind == OST_ALL_GATHER;
    const size_t count = ost_op_count(op), bytes = count * op->dtype.size;
    const ost_span *whole = gathers ? &op->recv : &op->send;
    char *joined = start_of(whole);
    if (count > 0 && !is_one_block(whole, op)) {
        CUdeviceptr scratch;
        OST_TRY(OST_CUDA(error, cuMemAllocAsync, &scratch, bytes * (size_t)op->size, stream));
        joined = plan->scratch = (char *)scratch;
        for (int32_t member = 0; !gathers && member < op->size; member++)
            OST_TRY(ost_cuda_copy(joined + (size_t)member * bytes, ost_op_sent(op, member).data,
                                  bytes, stream, error));
    }
    add(plan, op->kind, 0, gathers ? op->send.data : joined, gathers ? joined : op->recv.data,
        count);
    return OST_OK;
}

ost_status ost_nccl_plan_begin(ost_nccl_plan *plan, const ost_op *op, int partner, CUstream stream,
                               ost_error *error)
{
    *plan = (ost_nccl_plan){.op = op, .calls = &plan->only};
    if (ost_rules[op->kind].pairwise) {
        add(plan, op->kind, partner, op->send.data, op->recv.data, ost_op_count(op));
        return OST_OK;
    }
    if (op->size == 1)
        return copy_own_part(op, stream, error);
    if (ost_nccl_needs_widening(op))
        OST_TRY(ost_nccl_average_begin(&plan->average, op, stream, error));
    if (plan->average)
        op = plan->op = &plan->average->sum;
    switch (op->kind) {
    case OST_ALL_GATHER:
    case OST_REDUCE_SCATTER:
        return op->uneven ? plan_uneven(plan, error) : plan_even(plan, stream, error);
    case OST_BROADCAST: {
        char *tensor = op->position == op->root ? op->send.data : op->recv.data;
        add(plan, op->kind, op->root, tensor, tensor, ost_op_count(op));
        return OST_OK;
    }
    case OST_ALL_REDUCE:
    case OST_REDUCE:
        add(plan, op->kind, op->root, op->send.data, op->recv.data, op->send.count);
        return OST_OK;
    default:
        return plan_transfers(plan, stream, error);
    }
}

static ost_status empty_scratch(const ost_nccl_plan *plan, CUstream stream, ost_error *error)
{
    const ost_op *op = plan->op;
    const size_t bytes = ost_op_count(op) * op->dtype.size;
    for (int32_t member = 0; op->kind == OST_ALL_GATHER && member < op->size; member++)
        OST_TRY(ost_cuda_copy(ost_op_received(op, member).data,
                              plan->scratch + (size_t)member * bytes, bytes, stream, error));
    return OST_OK;
}

ost_status ost_nccl_plan_finish(ost_nccl_plan *plan, CUstream stream, ost_error *error)
{
    if (plan->calls != &plan->only)
        free(plan->calls);
    if (plan->average)
        return ost_nccl_average_finish(plan->average, stream, error);
    if (!plan->scratch)
        return OST_OK;
    const ost_status status = empty_scratch(plan, stream, error);
    const CUresult freed = ost_cuda.cuMemFreeAsync((uintptr_t)plan->scratch, stream);
    return status == OST_OK ? ost_cuda_check(freed, "cuMemFreeAsync", error) : status;
}

static ncclResult_t issue(const ost_nccl_call *call, ost_dtype scalar, ncclRedOp_t redop,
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

ncclResult_t ost_nccl_plan_issue(const ost_nccl_plan *plan, ncclComm_t comm, CUstream stream)
{
    /* Data that is only moved travels as bytes, so every element type can be. */
    const ost_op *op = plan->op;
    const ost_dtype scalar =
        ost_rules[op->kind].reduces ? ost_dtype_scalar(op->dtype) : ost_dtype_of(OST_UINT8);
    for (size_t i = 0; i < plan->count; i++) {
        const ncclResult_t result = issue(&plan->calls[i], scalar, REDOPS[op->redop], comm, stream);
        if (result != OST_NCCL_SUCCESS && result != OST_NCCL_IN_PROGRESS)
            return result;
    }
    return OST_NCCL_SUCCESS;
}

ncclResult_t ost_nccl_issue_words(const ost_nccl_call *call, ncclComm_t comm, CUstream stream)
{
    return issue(call, ost_dtype_of(OST_UINT64), OST_NCCL_SUM, comm, stream);
}
