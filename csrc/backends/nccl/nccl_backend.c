/* The backend's table of functions, and the polling of requests that are in flight. */
#include "backends/nccl/nccl_backend.h"

#include <stdlib.h>

#include "backends/nccl/backstop.h"
#include "backends/nccl/comparison.h"
#include "backends/nccl/enqueue.h"
#include "backends/nccl/streams.h"
#include "backends/nccl/teardown.h"
#include "device/scratch.h"

static size_t shared_bytes(int32_t size, bool pairwise)
{
    (void)pairwise;
    return sizeof(ost_nccl_shared) + (size_t)size * sizeof(ost_nccl_counters);
}

static ost_nccl_counters *own_counters(const ost_transport *transport)
{
    return &transport->shared->of[transport->position];
}

static ost_status allocate_scratch(ost_request *request, size_t bytes, ost_error *error)
{
    return ost_cuda_scratch_allocate(request->op.device, bytes, &request->scratch, request->stream,
                                     error);
}

static void free_scratch(ost_request *request)
{
    ost_cuda_scratch_free(request->op.device, request->scratch, request->stream, OST_OK,
                          &(ost_error){0});
}

static ost_status accept(ost_transport *transport, ost_request *request, ost_error *error)
{
    ost_nccl_work *work = transport->spare ? transport->spare : calloc(1, sizeof *work);
    if (!work)
        return ost_fail_memory(error);
    transport->spare = work;
    work->transport = transport;
    work->request = request;
    OST_TRY(ost_nccl_comparison_schedule(work, error));
    transport->spare = work->next;
    work->next = NULL;
    work->call_list.op = NULL;
    atomic_store_explicit(&work->state, OST_NCCL_WORK_ACCEPTED, memory_order_relaxed);
    *(transport->oldest ? &transport->newest->next : &transport->oldest) = work;
    transport->newest = work;
    request->backend_data = work;
    request->state |= OST_HELD_BY_BACKEND;
    atomic_store_explicit(&transport->timeout, request->timeout, memory_order_relaxed);
    atomic_store_explicit(&own_counters(transport)->accepted[request->op.kind == OST_RECV],
                          request->number, memory_order_relaxed);
    return OST_OK;
}

static void retire(ost_transport *transport, ost_nccl_work *work)
{
    /* Nearly always the oldest: only a pair's sends and receives can overtake each other. */
    ost_nccl_work **place = &transport->oldest, *before = NULL;
    for (; *place != work; place = &before->next)
        before = *place;
    *place = work->next;
    if (transport->newest == work)
        transport->newest = before;
    work->next = transport->spare;
    transport->spare = work;
    ost_request *request = work->request;
    own_counters(transport)->finished[request->op.kind == OST_RECV] = request->number;
    ost_request_release(request, OST_HELD_BY_BACKEND);
}

/* Skipped while another thread is inside NCCL. The next poll catches up. */
static ost_status check_comm(ost_transport *transport, ost_error *error)
{
    if (!transport->comm || pthread_mutex_trylock(&transport->call_lock) != 0)
        return OST_OK;
    ncclResult_t state = OST_NCCL_SUCCESS;
    const ncclResult_t asked = transport->closed
                                   ? OST_NCCL_SUCCESS
                                   : ost_nccl.ncclCommGetAsyncError(transport->comm, &state);
    const ost_status status =
        ost_nccl_check_on(transport, asked ? asked : state, "during the operation", error);
    pthread_mutex_unlock(&transport->call_lock);
    return status;
}

/* Fails with `fault`, whose status is `status`. If a peer may have caused it, this first stays
 * blocked for the grace period, while the core looks for lost peers. */
static ost_step report_fault(ost_transport *transport, ost_status status, ost_error *error)
{
    const int64_t now = ost_now();
    transport->faulted = true;
    if (!transport->report_fault_at)
        transport->report_fault_at =
            now +
            (status == OST_ERR_PEER_LOST ? OST_NCCL_GRACE_PERIOD + transport->failure_latency : 0);
    if (now < transport->report_fault_at)
        return OST_STEP_BLOCKED;
    *error = transport->fault;
    return OST_STEP_FAILED;
}

/* `done` may be NULL. */
static ost_status query(ost_transport *transport, CUevent done, bool *fired, ost_error *error)
{
    ost_nccl_driver_call_begin(transport);
    const ost_cuda_scope scope = ost_cuda_scope_enter(transport->context);
    const CUresult result = done ? ost_cuda.cuEventQuery(done) : OST_CU_SUCCESS;
    /* NCCL is asked after the event, since a kernel that NCCL gave up on also fires its event. */
    const ost_status status = ost_cuda_scope_leave(&scope, check_comm(transport, error));
    ost_nccl_driver_call_end(transport);
    *fired = result == OST_CU_SUCCESS;
    return status != OST_OK || result == OST_CU_ERROR_NOT_READY
               ? status
               : ost_cuda_check(result, "cuEventQuery", error);
}

/* An aborted kernel stops waiting but goes on sending, so its peers may finish with garbage. */
static bool was_aborted_by_a_peer(const ost_transport *transport, const ost_request *request)
{
    const ost_nccl_shared *shared = transport->shared;
    for (int32_t member = 0; shared->any_aborted && member < transport->size; member++)
        if (shared->of[member].aborted &&
            shared->of[member].finished[ost_request_peer_lane(request)] < request->number)
            return true;
    return false;
}

static bool was_aborted_by_the_backstop(const ost_transport *transport, ost_error *error)
{
    if (!transport->aborted_after)
        return false;
    ost_nccl_backstop_explain(transport, error);
    return true;
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    const ost_nccl_state connection = transport->state;
    if (connection == OST_NCCL_CONNECTING)
        return OST_STEP_BLOCKED;
    if (connection == OST_NCCL_BROKEN || transport->report_fault_at)
        return report_fault(transport, transport->outcome, error);
    if (request->op.kind == OST_CONNECT) {
        own_counters(transport)->connected = true;
        return ost_nccl_backstop_add(transport, request->comm, error) == OST_OK ? OST_STEP_FINISHED
                                                                                : OST_STEP_FAILED;
    }
    ost_nccl_work *work = request->backend_data;
    const ost_nccl_work_state state = work->state;
    bool finished = state == OST_NCCL_WORK_CAPTURED;
    const ost_status status = state == OST_NCCL_WORK_RUNNING && !transport->faulted
                                  ? query(transport, work->done, &finished, &transport->fault)
                                  : OST_OK;
    if (was_aborted_by_the_backstop(transport, error))
        return OST_STEP_FAILED;
    if (status != OST_OK)
        return report_fault(transport, status, error);
    /* The thread whose launch failed, or the peer that aborted, is about to fail the communicator
     * with the reason. */
    if (!finished || transport->faulted || was_aborted_by_a_peer(transport, request))
        return OST_STEP_BLOCKED;
    if (work->comparison.recv)
        request->agreement = ost_nccl_comparison_read(work);
    else if (request->compares_on_cpu)
        request->agreement = OST_CALLS_MAY_DIFFER;
    if (request->agreement != OST_CALLS_AGREE)
        return OST_STEP_BLOCKED;
    retire(transport, work);
    return OST_STEP_FINISHED;
}

static ost_step check_async_error(ost_transport *transport, ost_error *error)
{
    bool fired;
    const ost_status status = transport->report_fault_at
                                  ? transport->fault.status
                                  : query(transport, NULL, &fired, &transport->fault);
    if (was_aborted_by_the_backstop(transport, error))
        return OST_STEP_FAILED;
    return status == OST_OK ? OST_STEP_BLOCKED : report_fault(transport, status, error);
}

static bool awaits(const ost_transport *transport, const ost_request *request, int32_t member)
{
    const ost_nccl_counters *counters = transport->shared->of;
    if (member == transport->position)
        return false;
    if (request->op.kind == OST_CONNECT)
        return !counters[member].connected;
    const bool lane = ost_request_peer_lane(request);
    /* The fault may belong to any request that is in flight. */
    if (transport->faulted)
        return counters[member].finished[lane] <
               own_counters(transport)->accepted[request->op.kind == OST_RECV];
    /* The members that have not made the call are to blame. If all have made it, the members that
     * have not finished it are. */
    for (int32_t other = 0; other < transport->size; other++)
        if (other != transport->position && counters[other].accepted[lane] < request->number)
            return counters[member].accepted[lane] < request->number;
    return counters[member].finished[lane] < request->number;
}

static void close_transport(ost_transport *transport, bool abort)
{
    ost_nccl_backstop_remove(transport);
    ost_nccl_close(transport, abort);
}

const ost_backend ost_nccl_backend = {
    .on_device = true,
    .name = "nccl",
    .shared_bytes = shared_bytes,
    .prepare = ost_nccl_prepare,
    .offer_id = ost_nccl_offer_id,
    .open = ost_nccl_open,
    .advance = advance,
    .awaits = awaits,
    .close = close_transport,
    .scratch_bytes = ost_nccl_scratch_bytes,
    .allocate_scratch = allocate_scratch,
    .free_scratch = free_scratch,
    .accept = accept,
    .launch = ost_nccl_launch,
    .make_stream_wait = ost_nccl_order,
    .order_after = ost_nccl_follow,
    .check_async_error = check_async_error,
    .await_teardown = ost_nccl_await_teardown,
};
