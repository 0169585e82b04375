#include "backends/nccl/streams.h"

#include "backends/nccl/comparison.h"
#include "comm/comm.h"
#include "op/call.h"

/* Runs one step for each ticket, in its device's context. */
typedef ost_status (*ticket_step)(ost_nccl_ticket *ticket, const ost_nccl_ticket *all,
                                  ost_error *error);

static inline ost_status for_each(ost_nccl_ticket *all, ticket_step step, ost_error *error)
{
    for (ost_nccl_ticket *ticket = all; ticket; ticket = ticket->companion) {
        CUcontext context = ticket->transport->context, previous = ost_cuda_enter(context);
        const ost_status status = step(ticket, all, error);
        ost_cuda_leave(context, previous);
        OST_TRY(status);
    }
    return OST_OK;
}

static ost_status make_event(CUevent *event, ost_error *error)
{
    return *event ? OST_OK : OST_CUDA(error, cuEventCreate, event, OST_CU_EVENT_DISABLE_TIMING);
}

static ost_status move_to_own_stream(ost_nccl_ticket *ticket, const ost_nccl_ticket *all,
                                     ost_error *error)
{
    (void)all;
    CUstream own = ticket->transport->own_stream;
    if (ticket->stream == own)
        return OST_OK;
    OST_TRY(make_event(&ticket->ready, error));
    OST_TRY(OST_CUDA(error, cuEventRecord, ticket->ready, ticket->stream));
    OST_TRY(OST_CUDA(error, cuStreamWaitEvent, own, ticket->ready, 0));
    ticket->stream = own;
    return OST_OK;
}

static bool is_with_itself(const ost_transport *transport)
{
    return transport->pairwise && transport->size == 1;
}

static ost_status choose_stream(ost_nccl_ticket *ticket, const ost_nccl_ticket *all,
                                ost_error *error)
{
    ost_request *request = ticket->request;
    ticket->stream = request->stream;
    OST_TRY(ost_cuda_is_capturing(ticket->stream, &request->captured, error));
    OST_TRY(make_event(&ticket->done, error));
    /* NCCL fuses a group's calls per communicator only. On one stream, the kernels of two
     * communicators would run in turn, and each could wait for the peer's other one. */
    const bool has_company = ost_nccl_next_transport(all) != NULL;
    /* A non-blocking communicator launches from its own thread, whose per-thread stream differs. */
    const bool moves = (request->overlaps && !request->captured) || has_company ||
                       is_with_itself(ticket->transport) ||
                       (uintptr_t)ticket->stream == OST_CU_STREAM_PER_THREAD;
    return moves ? move_to_own_stream(ticket, all, error) : OST_OK;
}

/* A rank's message to itself is a copy. The core has seen to it that its send is in the launch. */
static ost_status copy_from_itself(const ost_nccl_ticket *receiver, const ost_nccl_ticket *sender,
                                   ost_error *error)
{
    const ost_request *recv = receiver->request;
    while (sender->transport != receiver->transport || sender->request->op.kind != OST_SEND ||
           sender->request->number != recv->number)
        sender = sender->companion;
    const ost_op *send = &sender->request->op;
    const ost_call sent = ost_call_of(send), expected = ost_call_of(&recv->op);
    const int32_t rank = recv->comm->job->settings.rank;
    OST_TRY(ost_transfer_compare((ost_shown_call){.rank = rank, .call = &sent},
                                 (ost_shown_call){.rank = rank, .call = &expected}, error));
    return ost_cuda_copy(recv->op.recv.data, send->send.data, send->send.count * send->dtype.size,
                         receiver->stream, error);
}

static ost_status plan(ost_nccl_ticket *ticket, const ost_nccl_ticket *all, ost_error *error)
{
    const ost_transport *transport = ticket->transport;
    const ost_op *op = &ticket->request->op;
    const int partner = transport->pairwise ? 1 - transport->position : op->root;
    OST_TRY(ost_nccl_comparison_plan(ticket, error));
    if (!is_with_itself(transport))
        return ost_nccl_plan_begin(&ticket->plan, op, partner, ticket->stream, error);
    ticket->plan = (ost_nccl_plan){.op = op};
    return op->kind == OST_RECV ? copy_from_itself(ticket, all, error) : OST_OK;
}

ost_status ost_nccl_stage(ost_nccl_ticket *all, ost_error *error)
{
    OST_TRY(for_each(all, choose_stream, error));
    return for_each(all, plan, error);
}

ost_status ost_nccl_divert(ost_nccl_ticket *all, ost_error *error)
{
    return for_each(all, move_to_own_stream, error);
}

/* Says what the ticket has become. Without `rejoin`, the caller's stream is left alone. */
static ost_status finish(ost_nccl_ticket *ticket, bool rejoin, ost_ticket_state *state,
                         ost_error *error)
{
    const ost_request *request = ticket->request;
    rejoin =
        rejoin && ticket->stream != request->stream && (!request->overlaps || request->captured);
    OST_TRY(ost_nccl_plan_finish(&ticket->plan, ticket->stream, error));
    if (rejoin || !request->captured)
        OST_TRY(OST_CUDA(error, cuEventRecord, ticket->done, ticket->stream));
    *state = request->captured ? OST_TICKET_CAPTURED : OST_TICKET_RUNNING;
    return rejoin ? OST_CUDA(error, cuStreamWaitEvent, request->stream, ticket->done, 0) : OST_OK;
}

ost_status ost_nccl_land(ost_nccl_ticket *all, ost_status status, ost_error *error)
{
    for (ost_nccl_ticket *ticket = all, *next; ticket; ticket = next) {
        next = ticket->companion;
        CUcontext context = ticket->transport->context, previous = ost_cuda_enter(context);
        ost_ticket_state state = OST_TICKET_VOID;
        ost_error later;
        if (status == OST_OK)
            status = finish(ticket, true, &state, error);
        else if (ticket->plan.op)
            finish(ticket, false, &state, &later);
        ost_cuda_leave(context, previous);
        if (status != OST_OK)
            ticket->transport->faulted = true;
        ticket->state = state;
    }
    return status;
}

/* A captured request is part of its stream, so another stream follows it by following that. */
static ost_status follow_capture(CUstream captured, CUstream stream, ost_error *error)
{
    bool capturing = false;
    if (stream != captured)
        OST_TRY(ost_cuda_is_capturing(captured, &capturing, error));
    if (!capturing)
        return OST_OK;
    CUevent event = NULL;
    OST_TRY(make_event(&event, error));
    ost_status status = OST_CUDA(error, cuEventRecord, event, captured);
    if (status == OST_OK)
        status = OST_CUDA(error, cuStreamWaitEvent, stream, event, 0);
    ost_cuda.cuEventDestroy_v2(event);
    return status;
}

static ost_status follow_ticket(const ost_nccl_ticket *ticket, CUstream stream, ost_error *error)
{
    bool capturing;
    OST_TRY(ost_cuda_is_capturing(stream, &capturing, error));
    if (!capturing)
        return OST_CUDA(error, cuStreamWaitEvent, stream, ticket->done, 0);
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const CUresult result = ost_cuda.cuEventQuery(ticket->done);
    ost_cuda_end_relaxed(mode);
    if (result == OST_CU_ERROR_NOT_READY)
        return ost_fail(error, OST_ERR_VALUE,
                        "a CUDA graph cannot wait for an operation that began outside its capture; "
                        "call synchronize() on the task before capturing");
    return ost_cuda_check(result, "cuEventQuery", error);
}

ost_step ost_nccl_follow(const ost_request *request, const ost_request *earlier, ost_error *error)
{
    const ost_nccl_ticket *ticket = request->backend_data, *before = earlier->backend_data;
    if (before->state != OST_TICKET_RUNNING)
        return OST_STEP_BLOCKED;
    /* A request that runs beside the caller's stream must not hold that stream up. */
    CUstream stream = request->overlaps ? ticket->transport->own_stream : request->stream;
    CUcontext context = ticket->transport->context, previous = ost_cuda_enter(context);
    bool capturing;
    ost_status status = ost_cuda_is_capturing(request->stream, &capturing, error);
    if (status == OST_OK && !capturing)
        status = OST_CUDA(error, cuStreamWaitEvent, stream, before->done, 0);
    ost_cuda_leave(context, previous);
    return status == OST_OK ? OST_STEP_FINISHED : OST_STEP_FAILED;
}

ost_status ost_nccl_order(const ost_request *request, void *stream, ost_error *error)
{
    const ost_nccl_ticket *ticket = request->backend_data;
    if (!request->captured && ticket->state != OST_TICKET_RUNNING)
        return OST_OK;
    CUcontext context;
    OST_TRY(ost_cuda_context(request->op.device, &context, error));
    CUcontext previous = ost_cuda_enter(context);
    const ost_status status = request->captured ? follow_capture(request->stream, stream, error)
                                                : follow_ticket(ticket, stream, error);
    ost_cuda_leave(context, previous);
    return status;
}
