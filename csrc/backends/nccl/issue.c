/* Puts accepted requests on their streams, as one NCCL group.
 *
 * The first call of a kind and size may make NCCL connect, which blocks until the peers call too.
 * Such calls are issued from a helper thread, so that Ctrl-C and the timeout still work. */
#include <stdlib.h>
#include <string.h>

#include "backends/nccl/transport.h"
#include "core/thread.h"

typedef enum { ISSUING, ISSUED, ABANDONED } errand_state;

/* A launch that a helper thread issues. Whichever thread is done with it last frees it. */
typedef struct {
    _Atomic errand_state state;
    ost_status status;
    ost_error error;
    ost_nccl_ticket *first;
} errand;

/* Below, `all` is the first of the tickets that are launched together. */

/* Their transports in order of address, which is the order in which they are locked. */
static ost_transport *transport_after(const ost_nccl_ticket *all, const ost_transport *previous)
{
    ost_transport *next = NULL;
    for (const ost_nccl_ticket *ticket = all; ticket; ticket = ticket->companion) {
        ost_transport *each = ticket->transport;
        if ((uintptr_t)each > (uintptr_t)previous && (!next || (uintptr_t)each < (uintptr_t)next))
            next = each;
    }
    return next;
}

static void unlock_before(const ost_nccl_ticket *all, const ost_transport *end)
{
    for (ost_transport *each = transport_after(all, NULL); each != end;
         each = transport_after(all, each))
        pthread_mutex_unlock(&each->calls);
}

static bool try_to_lock(const ost_nccl_ticket *all)
{
    for (ost_transport *each = NULL; (each = transport_after(all, each));) {
        if (pthread_mutex_trylock(&each->calls) != 0) {
            unlock_before(all, each);
            return false;
        }
    }
    return true;
}

static uint64_t *warmth_of(ost_transport *transport, const ost_nccl_call *call)
{
    return ost_rules[call->kind].pairwise
               ? &transport->warm_peers[call->root][call->kind == OST_RECV]
               : &transport->warm_collectives[call->kind];
}

/* Whether every call is like one made before. With `mark`, they are from now on. */
static bool is_warm(const ost_nccl_ticket *all, bool mark)
{
    bool warm = true;
    for (const ost_nccl_ticket *ticket = all; ticket; ticket = ticket->companion) {
        for (size_t k = 0; k < ticket->plan.count; k++) {
            const ost_nccl_call *call = &ticket->plan.calls[k];
            const uint64_t size_class = UINT64_C(1) << (unsigned)__builtin_clzll(call->bytes);
            uint64_t *warmth = warmth_of(ticket->transport, call);
            warm &= (*warmth & size_class) != 0;
            *warmth |= mark ? size_class : 0;
        }
    }
    return warm;
}

/* Needs the locks. Always in a group, so that the one call that can block is the last, and an
 * abort that comes meanwhile frees no communicator that is still to be used. */
static ost_status issue(const ost_nccl_ticket *all, ost_error *error)
{
    const char *action = "to start the operation";
    size_t calls = 0;
    for (const ost_nccl_ticket *ticket = all; ticket; ticket = ticket->companion) {
        if (ticket->transport->closed)
            return ost_fail(error, OST_ERR_BACKEND, "another group in the batch has failed");
        calls += ticket->plan.count;
    }
    if (calls == 0)
        return OST_OK;
    OST_TRY(ost_nccl_check(ost_nccl.ncclGroupStart(), action, error));
    ost_status status = OST_OK;
    for (const ost_nccl_ticket *ticket = all; ticket && status == OST_OK;
         ticket = ticket->companion) {
        CUcontext context = ticket->transport->context, previous = ost_cuda_enter(context);
        status = ost_nccl_check(
            ost_nccl_plan_issue(&ticket->plan, ticket->transport->comm, ticket->stream), action,
            error);
        ost_cuda_leave(context, previous);
    }
    const ncclResult_t ended = ost_nccl.ncclGroupEnd();
    OST_TRY(status);
    OST_TRY(ost_nccl_check(ended, action, error));
    /* A non-blocking communicator's kernels are not on their streams yet. */
    for (ost_transport *each = NULL;
         ended == OST_NCCL_IN_PROGRESS && (each = transport_after(all, each));)
        OST_TRY(ost_nccl_await_call(each, action, error));
    return OST_OK;
}

static ost_status make_event(CUevent *event, ost_error *error)
{
    return *event ? OST_OK : OST_CUDA(error, cuEventCreate, event, OST_CU_EVENT_DISABLE_TIMING);
}

/* Chooses the stream and queues what precedes the calls. Needs the context. */
static ost_status begin(ost_nccl_ticket *ticket, ost_error *error)
{
    const ost_request *request = ticket->request;
    const ost_transport *transport = ticket->transport;
    CUstreamCaptureStatus capture;
    OST_TRY(OST_CUDA(error, cuStreamIsCapturing, request->stream, &capture));
    OST_TRY(make_event(&ticket->done, error));
    ticket->captured = capture != OST_CU_STREAM_CAPTURE_STATUS_NONE;
    CUstream stream = request->stream;
    /* A helper thread cannot name the caller's per-thread stream. */
    if ((request->overlaps && !ticket->captured) || (uintptr_t)stream == OST_CU_STREAM_PER_THREAD) {
        stream = transport->own_stream;
        OST_TRY(make_event(&ticket->ready, error));
        OST_TRY(OST_CUDA(error, cuEventRecord, ticket->ready, request->stream));
        OST_TRY(OST_CUDA(error, cuStreamWaitEvent, stream, ticket->ready, 0));
    }
    ticket->stream = stream;
    return ost_nccl_plan_begin(&ticket->plan, &request->op,
                               transport->size - 1 - transport->position, stream, error);
}

/* Queues what follows the calls, and says what the ticket has become. Needs the context. */
static ost_status finish(ost_nccl_ticket *ticket, ost_ticket_state *state, ost_error *error)
{
    const ost_request *request = ticket->request;
    const bool joins =
        ticket->stream != request->stream && (!request->overlaps || ticket->captured);
    OST_TRY(ost_nccl_plan_finish(&ticket->plan, ticket->stream, error));
    if (joins || !ticket->captured)
        OST_TRY(OST_CUDA(error, cuEventRecord, ticket->done, ticket->stream));
    *state = ticket->captured ? OST_TICKET_CAPTURED : OST_TICKET_RUNNING;
    return joins ? OST_CUDA(error, cuStreamWaitEvent, request->stream, ticket->done, 0) : OST_OK;
}

/* Hands the tickets over; the transports may be freed at once. After a failure they stay held until
 * the device is done, but never count as finished. */
static ost_status land(ost_nccl_ticket *all, ost_status status, ost_error *error)
{
    for (ost_nccl_ticket *ticket = all, *next; ticket; ticket = next) {
        next = ticket->companion;
        CUcontext context = ticket->transport->context, previous = ost_cuda_enter(context);
        ost_ticket_state state = OST_TICKET_VOID;
        ost_error later;
        const ost_status finished =
            ticket->plan.op ? finish(ticket, &state, status == OST_OK ? error : &later) : OST_OK;
        status = status == OST_OK ? finished : status;
        ost_cuda_leave(context, previous);
        if (status != OST_OK)
            ticket->request->state |= OST_REQUEST_FAILED;
        ticket->state = state;
    }
    return status;
}

static void *run_errand(void *argument)
{
    errand *task = argument;
    ost_nccl_ticket *all = task->first;
    ost_cuda_enter(all->transport->context);
    ost_cuda_begin_relaxed();
    for (ost_transport *each = NULL; (each = transport_after(all, each));)
        pthread_mutex_lock(&each->calls);
    is_warm(all, true);
    task->status = issue(all, &task->error);
    unlock_before(all, NULL);
    if (atomic_exchange(&task->state, ISSUED) == ABANDONED) {
        land(all, OST_ERR_INTERRUPTED, &task->error);
        free(task);
    }
    return NULL;
}

static bool is_over(void *subject)
{
    const errand *task = subject;
    for (const ost_nccl_ticket *ticket = task->first; ticket; ticket = ticket->companion)
        if (ost_request_has_failed(ticket->request))
            return true;
    return task->state == ISSUED;
}

static ost_status launch_by_helper(ost_nccl_ticket *all, ost_waiter *waiter, ost_error *error)
{
    errand *task = calloc(1, sizeof *task);
    if (!task)
        return land(all, ost_fail_memory(error), error);
    task->first = all;
    ost_status status = ost_thread_start(NULL, "ost-nccl-start", run_errand, task, error);
    if (status == OST_OK) {
        ost_waiter_poll(waiter, is_over, task);
        if (atomic_exchange(&task->state, ABANDONED) == ISSUING)
            return ost_fail(error, OST_ERR_INTERRUPTED,
                            "the operation was given up while NCCL was connecting");
        if ((status = task->status) != OST_OK)
            *error = task->error;
    }
    free(task);
    return land(all, status, error);
}

static ost_status launch_all(ost_nccl_ticket *all, ost_waiter *waiter, ost_error *error)
{
    ost_status status = OST_OK;
    for (ost_nccl_ticket *ticket = all; ticket && status == OST_OK; ticket = ticket->companion) {
        CUcontext context = ticket->transport->context, previous = ost_cuda_enter(context);
        status = begin(ticket, error);
        ost_cuda_leave(context, previous);
    }
    if (status != OST_OK)
        return land(all, status, error);
    if (!try_to_lock(all))
        return launch_by_helper(all, waiter, error);
    const bool warm = is_warm(all, false);
    if (warm)
        status = issue(all, error);
    unlock_before(all, NULL);
    return warm ? land(all, status, error) : launch_by_helper(all, waiter, error);
}

ost_status ost_nccl_launch(ost_request *const *requests, size_t count, ost_waiter *waiter,
                           ost_error *error)
{
    /* Even a warm call blocks when the device's queue is full. */
    waiter->step_aside(waiter);
    ost_nccl_ticket *all = requests[0]->ticket;
    for (size_t i = 0; i < count; i++)
        ((ost_nccl_ticket *)requests[i]->ticket)->companion =
            i + 1 < count ? requests[i + 1]->ticket : NULL;
    CUcontext context = all->transport->context, previous = ost_cuda_enter(context);
    const ost_status status = launch_all(all, waiter, error);
    ost_cuda_leave(context, previous);
    return status;
}
