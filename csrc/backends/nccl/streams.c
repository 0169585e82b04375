#include "backends/nccl/streams.h"

#include <stdlib.h>

#include "backends/nccl/backstop.h"
#include "backends/nccl/comparison.h"
#include "comm/comm.h"
#include "device/copies.h"
#include "device/graphs.h"
#include "device/scratch.h"
#include "device/streams.h"
#include "op/call.h"

/* A step that for_each runs on each work item, in its device's context. */
typedef ost_status (*work_step)(ost_nccl_work *work, const ost_nccl_work *batch, ost_error *error);

static inline ost_status for_each(ost_nccl_work *batch, work_step step, ost_error *error)
{
    for (ost_nccl_work *work = batch; work; work = work->next_in_batch) {
        CUcontext context = work->transport->context, previous = ost_cuda_enter(context);
        const ost_status status = step(work, batch, error);
        ost_cuda_leave(context, previous);
        OST_TRY(status);
    }
    return OST_OK;
}

static ost_status use_own_stream(ost_nccl_work *work, const ost_nccl_work *batch, ost_error *error)
{
    (void)batch;
    CUstream own = work->transport->own_stream;
    if (work->stream == own)
        return OST_OK;
    OST_TRY(ost_cuda_ensure_event(&work->ready, error));
    OST_TRY(OST_CUDA(error, cuEventRecord, work->ready, work->stream));
    OST_TRY(OST_CUDA(error, cuStreamWaitEvent, own, work->ready, 0));
    work->stream = own;
    return OST_OK;
}

static bool is_with_itself(const ost_transport *transport)
{
    return transport->pairwise && transport->size == 1;
}

static ost_status choose_stream(ost_nccl_work *work, const ost_nccl_work *batch, ost_error *error)
{
    ost_request *request = work->request;
    work->stream = request->stream;
    OST_TRY(ost_cuda_is_capturing(work->stream, &request->captured, error));
    if (request->captured) {
        work->transport->has_graphs = true;
        request->branch.node = NULL;
        request->capturer = pthread_self();
    }
    OST_TRY(ost_cuda_ensure_event(&work->done, error));
    /* NCCL fuses a group's calls per communicator only. On one stream, the kernels of two
     * communicators would run in turn, and each could wait for the peer's other one. */
    const bool has_several_transports = ost_nccl_next_transport(batch) != NULL;
    /* A non-blocking communicator launches from its own thread, whose per-thread stream differs. */
    const bool needs_own_stream = (request->overlaps && !request->captured) ||
                                  has_several_transports || is_with_itself(work->transport) ||
                                  (uintptr_t)work->stream == OST_CU_STREAM_PER_THREAD;
    return needs_own_stream ? use_own_stream(work, batch, error) : OST_OK;
}

/* A rank's message to itself is a copy. The core has ensured that the matching send is in the
 * batch. */
static ost_status copy_from_itself(const ost_nccl_work *receiver, const ost_nccl_work *sender,
                                   ost_error *error)
{
    const ost_request *recv = receiver->request;
    while (sender->transport != receiver->transport || sender->request->op.kind != OST_SEND ||
           sender->request->number != recv->number)
        sender = sender->next_in_batch;
    const ost_op *send = &sender->request->op;
    const ost_call sent = ost_call_of(send), expected = ost_call_of(&recv->op);
    const int32_t rank = recv->comm->job->settings.rank;
    OST_TRY(ost_transfer_compare((ost_member_call){.rank = rank, .call = &sent},
                                 (ost_member_call){.rank = rank, .call = &expected}, error));
    return ost_cuda_copy(recv->op.recv.data, send->send.data, send->send.count * send->dtype.size,
                         receiver->stream, error);
}

static ost_status list_calls(ost_nccl_work *work, const ost_nccl_work *batch, ost_error *error)
{
    const ost_transport *transport = work->transport;
    const ost_op *op = &work->request->op;
    const int partner = transport->pairwise ? 1 - transport->position : op->root;
    OST_TRY(ost_nccl_comparison_begin(work, error));
    work->frees_scratch = work->request->owns_scratch;
    work->request->owns_scratch = false;
    if (!is_with_itself(transport))
        return ost_nccl_calls_begin(&work->call_list, op, partner, work->request->scratch,
                                    work->stream, error);
    work->call_list = (ost_nccl_call_list){.op = op};
    return op->kind == OST_RECV ? copy_from_itself(work, batch, error) : OST_OK;
}

/* Outside a graph, a transport's asynchronous calls share its stream. Inside, each follows the
 * branch of the one before, so that their copies and kernels keep that order too. */
static ost_status follow_last_branch(ost_nccl_work *work, const ost_nccl_work *batch,
                                     ost_error *error)
{
    (void)batch;
    bool follows;
    return ost_cuda_follow_node(work->stream, work->transport->last_branch, &follows, error);
}

/* An asynchronous batch that is captured becomes a branch of the graph, unless it has to run in
 * turn with other groups' calls. */
static ost_status begin_branch(ost_nccl_work *batch, ost_error *error)
{
    CUstream stream = batch->request->stream;
    for (const ost_nccl_work *work = batch; work; work = work->next_in_batch) {
        const ost_request *request = work->request;
        if (request->stream != stream || request->op.device != batch->request->op.device ||
            (request->ordering != OST_ORDER_NEVER && !ost_rules[request->op.kind].pairwise))
            return OST_OK;
    }
    batch->fork = ost_cuda_position_save(stream);
    return for_each(batch, follow_last_branch, error);
}

ost_status ost_nccl_batch_begin(ost_nccl_work *batch, ost_error *error)
{
    OST_TRY(for_each(batch, choose_stream, error));
    if (batch->request->captured && batch->request->overlaps)
        OST_TRY(begin_branch(batch, error));
    return for_each(batch, list_calls, error);
}

ost_status ost_nccl_batch_use_own_streams(ost_nccl_work *batch, ost_error *error)
{
    return for_each(batch, use_own_stream, error);
}

/* Queues the work that follows one item's calls, and sets its new `state`. Without `rejoin`, the
 * caller's stream does not wait for it. */
static ost_status finish(ost_nccl_work *work, bool rejoin, ost_nccl_work_state *state,
                         ost_error *error)
{
    ost_request *request = work->request;
    rejoin = rejoin && work->stream != request->stream && (!request->overlaps || request->captured);
    ost_status status = ost_nccl_calls_finish(&work->call_list, work->stream, error);
    if (work->frees_scratch)
        status = ost_cuda_scratch_free(request->op.device, request->scratch, work->stream, status,
                                       error);
    OST_TRY(status);
    if (request->captured && request->overlaps)
        work->transport->last_branch = request->branch = ost_cuda_last_node(work->stream);
    if (rejoin || !request->captured)
        OST_TRY(OST_CUDA(error, cuEventRecord, work->done, work->stream));
    *state = request->captured ? OST_NCCL_WORK_CAPTURED : OST_NCCL_WORK_RUNNING;
    return rejoin ? OST_CUDA(error, cuStreamWaitEvent, request->stream, work->done, 0) : OST_OK;
}

ost_status ost_nccl_batch_complete(ost_nccl_work *batch, ost_status status, ost_error *error)
{
    ost_cuda_position *fork = batch->fork;
    batch->fork = NULL;
    bool can_rewind = fork != NULL;
    for (ost_nccl_work *work = batch, *next; work; work = next) {
        next = work->next_in_batch;
        CUcontext context = work->transport->context, previous = ost_cuda_enter(context);
        ost_nccl_work_state state = OST_NCCL_WORK_NOT_LAUNCHED;
        ost_error later;
        if (status == OST_OK)
            status = finish(work, true, &state, error);
        else if (work->call_list.op)
            finish(work, false, &state, &later);
        /* A call that `wait` could not find again stays in its stream. */
        can_rewind = can_rewind && status == OST_OK && work->request->branch.node;
        if (can_rewind && !next)
            status = ost_cuda_rewind(work->request->stream, fork, error);
        ost_cuda_leave(context, previous);
        if (status != OST_OK)
            work->transport->faulted = true;
        work->state = state;
    }
    if (fork)
        free(fork);
    return status;
}

/* A stream that is not yet in the capture joins it by waiting for the request's stream. That is
 * also all that it takes for a request with no branch of its own. */
static ost_status follow_capture(const ost_request *request, CUstream stream, ost_error *error)
{
    bool follows, capturing = false;
    OST_TRY(ost_cuda_follow_node(stream, request->branch, &follows, error));
    if (!follows && stream != request->stream)
        OST_TRY(ost_cuda_is_capturing(request->stream, &capturing, error));
    if (!capturing)
        return OST_OK;
    OST_TRY(ost_cuda_wait_for_stream(stream, request->stream, error));
    return ost_cuda_follow_node(stream, request->branch, &follows, error);
}

static ost_status follow_work(const ost_nccl_work *work, CUstream stream, ost_error *error)
{
    bool capturing;
    OST_TRY(ost_cuda_is_capturing(stream, &capturing, error));
    if (!capturing)
        return OST_CUDA(error, cuStreamWaitEvent, stream, work->done, 0);
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const CUresult result = ost_cuda.cuEventQuery(work->done);
    ost_cuda_end_relaxed(mode);
    if (result == OST_CU_ERROR_NOT_READY)
        return ost_fail(error, OST_ERR_VALUE,
                        "a CUDA graph cannot wait for an operation that began outside its capture; "
                        "call synchronize() on the task before capturing");
    return ost_cuda_check(result, "cuEventQuery", error);
}

ost_step ost_nccl_follow(const ost_request *request, const ost_request *earlier, ost_error *error)
{
    const ost_nccl_work *work = request->backend_data, *before = earlier->backend_data;
    if (before->state != OST_NCCL_WORK_RUNNING)
        return OST_STEP_BLOCKED;
    /* A request that runs beside the caller's stream must not hold that stream up. */
    CUstream stream = request->overlaps ? work->transport->own_stream : request->stream;
    ost_nccl_driver_call_begin(before->transport);
    CUcontext context = work->transport->context, previous = ost_cuda_enter(context);
    bool capturing;
    ost_status status = ost_cuda_is_capturing(request->stream, &capturing, error);
    if (status == OST_OK && !capturing)
        status = OST_CUDA(error, cuStreamWaitEvent, stream, before->done, 0);
    ost_cuda_leave(context, previous);
    ost_nccl_driver_call_end(before->transport);
    return status == OST_OK ? OST_STEP_FINISHED : OST_STEP_FAILED;
}

ost_status ost_nccl_order(const ost_request *request, void *stream, ost_error *error)
{
    const ost_nccl_work *work = request->backend_data;
    if (!request->captured && work->state != OST_NCCL_WORK_RUNNING)
        return OST_OK;
    CUcontext context;
    OST_TRY(ost_cuda_context(request->op.device, &context, error));
    CUcontext previous = ost_cuda_enter(context);
    ost_status status;
    if (request->captured) {
        status = follow_capture(request, stream, error);
    } else {
        ost_nccl_driver_call_begin(work->transport);
        status = follow_work(work, stream, error);
        ost_nccl_driver_call_end(work->transport);
    }
    ost_cuda_leave(context, previous);
    return status;
}
