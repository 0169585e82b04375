#include "backends/nccl/teardown.h"

#include <stdlib.h>

#include "backends/nccl/comparison.h"
#include "base/thread.h"

/* A teardown can wait for peers, or for a live CUDA graph, for ever. */
static const int64_t SETTLE_LIMIT = 3 * OST_SECOND;
/* A thread that stays inside NCCL this long is blocked there, and only an abort frees it. */
static const int64_t CALL_LIMIT = 500 * OST_MILLISECOND;
/* A call may outlast a revoke, if it also waits for another communicator or has missed the signal.
 */
static const int64_t REVOKE_LIMIT = 10 * OST_SECOND;

/* The low half counts the teardowns that are worth waiting for. One that has outlasted a wait is
 * not: it belongs to an earlier round, and the high half counts the rounds. */
static _Atomic uint64_t teardowns;

/* Whether every other thread has left NCCL within `limit`. Whoever takes the lock afterwards sees
 * `closed` and stays out. */
static bool await_callers(ost_transport *transport, int64_t limit)
{
    for (const int64_t give_up = ost_now() + limit;
         pthread_mutex_trylock(&transport->call_lock) != 0; ost_sleep(OST_NCCL_POLL))
        if (ost_now() > give_up)
            return false;
    pthread_mutex_unlock(&transport->call_lock);
    return true;
}

/* ncclCommAbort frees a communicator even under a blocking call, so that call is ended first. But
 * after a revoke it no longer waits for graphs, which use the communicator when they are destroyed.
 * With graphs, that same wait gives the call time to return. */
static void end_blocked_call(ost_transport *transport)
{
    if (!ost_nccl.ncclCommRevoke || transport->has_graphs)
        return;
    ost_nccl.ncclCommRevoke(transport->comm, 0);
    await_callers(transport, REVOKE_LIMIT);
}

static void end_comm(ost_transport *transport)
{
    /* An aborted kernel goes on sending, so peers must learn of the failure before they finish. */
    if (transport->must_abort)
        ost_sleep(transport->failure_latency);
    /* Destroying a communicator that has failed leaves the thread's NCCL state corrupt. */
    ncclResult_t state = OST_NCCL_IN_PROGRESS;
    if (!await_callers(transport, CALL_LIMIT))
        end_blocked_call(transport);
    else if (!transport->must_abort && !transport->faulted)
        ost_nccl.ncclCommGetAsyncError(transport->comm, &state);
    if (state == OST_NCCL_SUCCESS)
        ost_nccl.ncclCommDestroy(transport->comm);
    else
        ost_nccl.ncclCommAbort(transport->comm);
}

void ost_nccl_end_comm(ost_transport *transport)
{
    if (atomic_exchange(&transport->is_ending, true)) {
        while (!transport->ended)
            ost_sleep(OST_NCCL_POLL);
        return;
    }
    if (transport->comm)
        end_comm(transport);
    transport->ended = true;
}

static bool is_in_use(const ost_nccl_work *work)
{
    const ost_nccl_work_state state = work->state;
    return state == OST_NCCL_WORK_ACCEPTED ||
           (state == OST_NCCL_WORK_RUNNING &&
            ost_cuda.cuEventQuery(work->done) == OST_CU_ERROR_NOT_READY);
}

static void free_work_items(ost_nccl_work *work)
{
    for (ost_nccl_work *next; work; work = next) {
        next = work->next;
        if (work->ready)
            ost_cuda.cuEventDestroy_v2(work->ready);
        if (work->done)
            ost_cuda.cuEventDestroy_v2(work->done);
        free(work);
    }
}

static void uncount_teardown(unsigned round)
{
    uint64_t seen = teardowns;
    while (seen >> 32U == round && !atomic_compare_exchange_weak(&teardowns, &seen, seen - 1))
        continue;
}

void ost_nccl_registration_forget(ost_nccl_registration **place)
{
    ost_nccl_registration *ended = *place;
    *place = ended->next;
    if (ended->release)
        ended->release(ended->context);
    free(ended);
}

static void *tear_down(void *argument)
{
    ost_transport *transport = argument;
    ost_cuda_enter(transport->context);
    ost_cuda_begin_relaxed();
    ost_nccl_end_comm(transport);
    for (ost_nccl_work *work = transport->oldest; work; work = work->next) {
        while (is_in_use(work))
            ost_sleep(10 * OST_NCCL_POLL);
        /* After a failed launch, no event shows when the device has finished with a digest. */
        if (work->state == OST_NCCL_WORK_RUNNING)
            ost_nccl_comparison_drop(work);
        ost_request_release(work->request, OST_HELD_BY_BACKEND);
    }
    while (transport->registrations)
        ost_nccl_registration_forget(&transport->registrations);
    free_work_items(transport->oldest);
    free_work_items(transport->spare);
    if (transport->own_stream)
        ost_cuda.cuStreamDestroy_v2(transport->own_stream);
    uncount_teardown(transport->teardown_generation);
    free(transport);
    return NULL;
}

void ost_nccl_release(ost_transport *transport)
{
    if (--transport->references == 0)
        tear_down(transport);
}

static void *abort_and_release(void *argument)
{
    ost_transport *transport = argument;
    ost_cuda_enter(transport->context);
    ost_cuda_begin_relaxed();
    ost_nccl_end_comm(transport);
    ost_nccl_release(transport);
    return NULL;
}

bool ost_nccl_start_abort(ost_transport *transport)
{
    transport->must_abort = transport->faulted = transport->closed = true;
    transport->references++;
    ost_error error;
    if (ost_thread_start(NULL, "ost-nccl-close", abort_and_release, transport, &error) == OST_OK)
        return true;
    transport->references--;
    return false;
}

void ost_nccl_close(ost_transport *transport, bool abort)
{
    if (abort)
        ost_nccl_publish_abort(transport);
    if (abort && transport->nccl_only)
        ost_nccl_comparison_poison(transport);
    transport->shared = NULL;
    transport->must_abort |= abort;
    transport->closed = true;
    /* The connecting thread keeps the teardown from starting, and may wait for a peer that has
     * gone. */
    if (transport->is_in_handshake)
        ost_nccl_start_abort(transport);
    /* Nobody waits for this teardown: the initialisation may be blocked on a member that never
     * comes. */
    transport->teardown_generation = transport->nccl_only && transport->initialising
                                         ? (unsigned)(teardowns >> 32U) - 1
                                         : (unsigned)(teardowns++ >> 32U);
    if (--transport->references > 0)
        return;
    /* If no thread can be started, leaking the communicator is better than blocking here. */
    ost_error error;
    if (ost_thread_start(NULL, "ost-nccl-close", tear_down, transport, &error) != OST_OK)
        uncount_teardown(transport->teardown_generation);
}

static bool has_settled(void *give_up)
{
    uint64_t seen = teardowns;
    return (uint32_t)seen == 0 ||
           (ost_now() > *(int64_t *)give_up &&
            atomic_compare_exchange_strong(&teardowns, &seen, ((seen >> 32U) + 1) << 32U));
}

bool ost_nccl_await_teardown(ost_waiter *waiter)
{
    return ost_waiter_poll(waiter, has_settled, &(int64_t){ost_now() + SETTLE_LIMIT});
}
