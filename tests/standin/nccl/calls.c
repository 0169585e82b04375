/* The communication calls, and the checks on their arguments. */
#include "library.h"

/* How many times `count` elements a buffer holds. */
typedef enum { NONE, ONE, EACH, ONE_AT_ROOT, EACH_AT_ROOT } extent;

static const struct {
    const char *name;
    extent input, output;
} kinds[] = {
    [SEND] = {"ncclSend", ONE, NONE},
    [RECV] = {"ncclRecv", NONE, ONE},
    [ALL_REDUCE] = {"ncclAllReduce", ONE, ONE},
    [BROADCAST] = {"ncclBroadcast", ONE_AT_ROOT, ONE},
    [REDUCE] = {"ncclReduce", ONE, ONE_AT_ROOT},
    [ALL_GATHER] = {"ncclAllGather", ONE, EACH},
    [REDUCE_SCATTER] = {"ncclReduceScatter", EACH, ONE},
    [ALL_TO_ALL] = {"ncclAlltoAll", EACH, EACH},
    [GATHER] = {"ncclGather", ONE, EACH_AT_ROOT},
    [SCATTER] = {"ncclScatter", EACH_AT_ROOT, ONE},
};

const char *op_name(op_kind kind)
{
    return kinds[kind].name;
}

static ncclResult_t find_buffer(const operation *op, const void *pointer, extent shape, bool write,
                                standin_range *range)
{
    const char *name = op_name(op->call.kind);
    const size_t element = type_size(op->call.type);
    size_t parts = shape == EACH || shape == EACH_AT_ROOT ? (size_t)op->comm->size : 1, size;
    if (shape == NONE || (shape >= ONE_AT_ROOT && op->comm->rank != op->call.root))
        parts = 0;
    if (__builtin_mul_overflow(op->call.count, parts * element, &size))
        return refuse(ncclInvalidArgument, "%s: a count of %zu is out of bounds", name,
                      op->call.count);
    if (size && standin_is_pinned(pointer, size)) {
        *range = (standin_range){.user = name, .size = size, .bytes = (char *)pointer};
        return ncclSuccess;
    }
    if (!standin_range_find(name, pointer, size, write, op->comm->device, range))
        return fail(ncclInvalidArgument, "%s: invalid buffer %p", name, pointer);
    if (range->offset % element)
        return refuse(ncclInvalidArgument, "%s: %p is misaligned for its type", name, pointer);
    return ncclSuccess;
}

/* In place, the smaller buffer is this rank's part of the larger. */
static ncclResult_t check_overlap(const operation *op)
{
    const standin_range *small = op->input.size < op->output.size ? &op->input : &op->output;
    const standin_range *large = small == &op->input ? &op->output : &op->input;
    if (!small->size || !small->block || small->block != large->block ||
        small->offset >= large->offset + large->size ||
        large->offset >= small->offset + small->size)
        return ncclSuccess;
    const size_t part = small->size == large->size ? 0 : (size_t)op->comm->rank * small->size;
    if (op->call.kind != ALL_TO_ALL && small->offset == large->offset + part)
        return ncclSuccess;
    return refuse(ncclInvalidArgument, "%s: the buffers overlap, and not in an in-place form",
                  op_name(op->call.kind));
}

static ncclResult_t add_transfer(const operation *op, op_kind kind, int peer)
{
    const size_t size = op->call.count * type_size(op->call.type);
    operation transfer = {.comm = op->comm,
                          .call = {.kind = kind, .type = op->call.type, .count = op->call.count},
                          .peer = peer,
                          .stream = op->stream};
    standin_range *part = kind == SEND ? &transfer.input : &transfer.output;
    *part = kind == SEND ? op->input : op->output;
    const size_t skipped = part->size == size ? 0 : (size_t)peer * size;
    part->offset += skipped;
    part->bytes += skipped;
    part->size = size;
    return group_add(&transfer);
}

/* Up to 2.30 these calls are sends and receives, and can match plain ones. Later versions do not
 * always treat the two alike, so there they are collectives like the rest. */
static ncclResult_t add_as_transfers(const operation *op)
{
    const op_kind kind = op->call.kind;
    for (int peer = 0; peer < op->comm->size; peer++) {
        if (op->input.size && (kind != GATHER || peer == op->call.root))
            STANDIN_TRY(add_transfer(op, SEND, peer));
        if (op->output.size && (kind != SCATTER || peer == op->call.root))
            STANDIN_TRY(add_transfer(op, RECV, peer));
    }
    return ncclSuccess;
}

static ncclResult_t check_and_add(operation *op, const void *input, void *output)
{
    const signature *call = &op->call;
    const communicator *comm = op->comm;
    const char *name = op_name(call->kind);
    if (comm->finalized)
        return refuse(ncclInvalidUsage, "%s: the communicator is finalized", name);
    if (standin_current_device() != comm->device)
        return refuse(ncclUnhandledCudaError, "%s: needs the context of device %d to be current",
                      name, comm->device);
    if (standin_stream_resolve(name, &op->stream))
        return fail(ncclUnhandledCudaError, "%s: invalid stream", name);
    if ((unsigned)call->type > (SINCE(24) ? ncclFloat8e5m2 : ncclBfloat16))
        return refuse(ncclInvalidArgument, "%s: invalid type %d", name, call->type);
    STANDIN_TRY(operator_resolve(op));
    if (call->root < 0 || call->root >= comm->size || op->peer < 0 || op->peer >= comm->size)
        return refuse(ncclInvalidArgument, "%s: invalid root or peer %d among %d ranks", name,
                      call->root + op->peer, comm->size);
    const bool reduces =
        call->kind == ALL_REDUCE || call->kind == REDUCE || call->kind == REDUCE_SCATTER;
    if (reduces && call->type >= ncclFloat8e4m3 && standin_settings.capability &&
        standin_settings.capability < 90)
        return refuse(ncclInvalidArgument,
                      "FP8 reduction support begins with sm90 capable devices.");
    /* An empty collective is dropped, but an empty send or receive must still be matched. */
    if (!call->count && call->kind > RECV)
        return ncclSuccess;
    STANDIN_TRY(find_buffer(op, input, kinds[call->kind].input, false, &op->input));
    STANDIN_TRY(find_buffer(op, output, kinds[call->kind].output, true, &op->output));
    STANDIN_TRY(check_overlap(op));
    const bool reads_more = op->input.size > op->output.size;
    op->registered = registration_find(comm, reads_more ? input : output,
                                       reads_more ? op->input.size : op->output.size);
    if (op->registered && call->kind > RECV)
        op->call.traits |= REGISTERED;
    return call->kind >= ALL_TO_ALL && !SINCE(31) ? add_as_transfers(op) : group_add(op);
}

static ncclResult_t admit(signature call, const void *input, void *output, int peer,
                          ncclComm_t handle, cudaStream_t stream)
{
    const char *name = op_name(call.kind);
    operation op = {.call = call, .peer = peer, .stream = stream};
    ncclResult_t result = library_enter(name);
    STANDIN_TRY(comm_find(name, handle, &op.comm));
    STANDIN_TRY(comm_check_ready(name, op.comm));
    if (!result)
        result = check_and_add(&op, input, output);
    if (result)
        comm_fail(op.comm, result);
    return result;
}

static ncclResult_t enqueue(signature call, const void *input, void *output, int peer,
                            ncclComm_t handle, cudaStream_t stream)
{
    STANDIN_LOCKED;
    group_start();
    return group_end(admit(call, input, output, peer, handle, stream));
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {.kind = SEND, .type = datatype, .count = count};
    return enqueue(call, sendbuff, NULL, peer, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {.kind = RECV, .type = datatype, .count = count};
    return enqueue(call, NULL, recvbuff, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream)
{
    const signature call = {.kind = ALL_REDUCE, .type = datatype, .count = count, .reduction = op};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {.kind = BROADCAST, .type = datatype, .count = count, .root = root};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {
        .kind = REDUCE, .type = datatype, .count = count, .reduction = op, .root = root};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {.kind = ALL_GATHER, .type = datatype, .count = sendcount};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream)
{
    const signature call = {
        .kind = REDUCE_SCATTER, .type = datatype, .count = recvcount, .reduction = op};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}

#if SINCE(28)
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {.kind = ALL_TO_ALL, .type = datatype, .count = count};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {.kind = GATHER, .type = datatype, .count = count, .root = root};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}

ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    const signature call = {.kind = SCATTER, .type = datatype, .count = count, .root = root};
    return enqueue(call, sendbuff, recvbuff, 0, comm, stream);
}
#endif
