/* The back end's table, and the watch over what is in flight. */
#include "backends/nccl/nccl_backend.h"

#include <stdlib.h>

#include "backends/nccl/transport.h"

static size_t shared_bytes(int32_t size, bool pairwise)
{
    (void)pairwise;
    return sizeof(ost_nccl_shared) + (size_t)size * sizeof(ost_nccl_tally);
}

static ost_status prepare(const ost_venue *venue, ost_error *error)
{
    if (!ost_nccl_needs_comm(venue->size, venue->pairwise))
        return OST_OK;
    ost_nccl_shared *shared = venue->area;
    return ost_nccl_check(ost_nccl.ncclGetUniqueId(&shared->id), "to make a unique id", error);
}

static ost_nccl_tally *own_tally(const ost_transport *transport)
{
    return &transport->shared->of[transport->position];
}

static ost_status accept(ost_transport *transport, ost_request *request, ost_error *error)
{
    ost_nccl_ticket *ticket = transport->spare ? transport->spare : calloc(1, sizeof *ticket);
    if (!ticket)
        return ost_fail_memory(error);
    transport->spare = ticket->next;
    ticket->next = NULL;
    ticket->transport = transport;
    ticket->request = request;
    ticket->plan.op = NULL;
    atomic_store_explicit(&ticket->state, OST_TICKET_ACCEPTED, memory_order_relaxed);
    *(transport->oldest ? &transport->newest->next : &transport->oldest) = ticket;
    transport->newest = ticket;
    request->ticket = ticket;
    request->state |= OST_HELD_BY_DEVICE;
    atomic_store_explicit(&own_tally(transport)->accepted[request->op.kind == OST_RECV],
                          request->number, memory_order_relaxed);
    return OST_OK;
}

static void retire(ost_transport *transport, ost_nccl_ticket *ticket)
{
    /* Nearly always the oldest: only a pair's sends and receives can overtake each other. */
    ost_nccl_ticket **place = &transport->oldest, *before = NULL;
    for (; *place != ticket; place = &before->next)
        before = *place;
    *place = ticket->next;
    if (transport->newest == ticket)
        transport->newest = before;
    ticket->next = transport->spare;
    transport->spare = ticket;
    ost_request *request = ticket->request;
    own_tally(transport)->finished[request->op.kind == OST_RECV] = request->number;
    ost_request_release(request, OST_HELD_BY_DEVICE);
}

/* Skipped while another thread is inside NCCL; the next look will do. */
static ost_status check_comm(ost_transport *transport, ost_error *error)
{
    if (!transport->comm || pthread_mutex_trylock(&transport->calls) != 0)
        return OST_OK;
    ncclResult_t state = OST_NCCL_SUCCESS;
    const ncclResult_t asked = ost_nccl.ncclCommGetAsyncError(transport->comm, &state);
    const ost_status status = ost_nccl_check(asked ? asked : state, "during the operation", error);
    pthread_mutex_unlock(&transport->calls);
    return status;
}

static ost_step query(ost_transport *transport, const ost_nccl_ticket *ticket, ost_error *error)
{
    CUcontext previous = ost_cuda_enter(transport->context);
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const CUresult result = ost_cuda.cuEventQuery(ticket->done);
    /* Asked second: a kernel that NCCL gave up on also fires its event. */
    ost_status status = check_comm(transport, error);
    ost_cuda_end_relaxed(mode);
    ost_cuda_leave(transport->context, previous);
    if (status == OST_OK && result != OST_CU_ERROR_NOT_READY)
        status = ost_cuda_check(result, "cuEventQuery", error);
    return status != OST_OK           ? OST_STEP_FAILED
           : result == OST_CU_SUCCESS ? OST_STEP_FINISHED
                                      : OST_STEP_BLOCKED;
}

static ost_step advance_connection(ost_transport *transport, ost_error *error)
{
    const ost_nccl_state state = transport->state;
    if (state == OST_NCCL_CONNECTING)
        return OST_STEP_BLOCKED;
    if (state == OST_NCCL_BROKEN) {
        *error = transport->fault;
        return OST_STEP_FAILED;
    }
    own_tally(transport)->connected = true;
    return OST_STEP_FINISHED;
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    if (request->op.kind == OST_CONNECT)
        return advance_connection(transport, error);
    ost_nccl_ticket *ticket = request->ticket;
    const ost_ticket_state state = ticket->state;
    /* After a failed launch, the launching thread is about to fail the communicator. */
    if (state == OST_TICKET_ACCEPTED || ost_request_has_failed(request))
        return OST_STEP_BLOCKED;
    const ost_step step =
        state == OST_TICKET_RUNNING ? query(transport, ticket, error) : OST_STEP_FINISHED;
    if (step == OST_STEP_FINISHED)
        retire(transport, ticket);
    return step;
}

static bool awaits(const ost_transport *transport, const ost_request *request, int32_t member)
{
    const ost_nccl_tally *tallies = transport->shared->of;
    if (member == transport->position)
        return false;
    if (request->op.kind == OST_CONNECT)
        return !tallies[member].connected;
    /* A send meets the peer's lane of receives; all else meets its first lane. */
    const bool lane = request->op.kind == OST_SEND;
    /* Those who have not called are to blame. If all have, so is anyone who has not finished. */
    for (int32_t other = 0; other < transport->size; other++)
        if (other != transport->position && tallies[other].accepted[lane] < request->number)
            return tallies[member].accepted[lane] < request->number;
    return tallies[member].finished[lane] < request->number;
}

static ost_status order(ost_transport *transport, const ost_request *request, void *stream,
                        ost_error *error)
{
    const ost_nccl_ticket *ticket = request->ticket;
    if (ticket->state != OST_TICKET_RUNNING)
        return OST_OK;
    CUcontext previous = ost_cuda_enter(transport->context);
    const ost_status status = OST_CUDA(error, cuStreamWaitEvent, stream, ticket->done, 0);
    ost_cuda_leave(transport->context, previous);
    return status;
}

const ost_backend ost_nccl_backend = {
    .name = "nccl",
    .shared_bytes = shared_bytes,
    .prepare = prepare,
    .open = ost_nccl_open,
    .advance = advance,
    .awaits = awaits,
    .close = ost_nccl_close,
    .accept = accept,
    .launch = ost_nccl_launch,
    .order = order,
    .settle = ost_nccl_settle,
};
