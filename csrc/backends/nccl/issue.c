/* Issues accepted requests to NCCL, as one group.
 *
 * The first call of a kind and size may make NCCL connect, which blocks until the peers call too.
 * Such calls are issued from a helper thread, so that Ctrl-C and the timeout still work. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "backends/nccl/streams.h"
#include "base/clock.h"
#include "base/thread.h"

/* The watchdog holds a transport's lock for far less. Whoever holds it longer is connecting. */
static const int64_t LOCK_PATIENCE = 200 * OST_MICROSECOND;

typedef enum { ISSUING, ISSUED, REFUSED, ABANDONED } errand_state;

/* A launch that a helper thread issues. It is the caller's to land and free once ISSUED, and the
 * helper's once ABANDONED. */
typedef struct {
    _Atomic errand_state state;
    ost_status status;
    ost_error error;
    ost_nccl_ticket *all;
} errand;

/* An order that peers agree on. Locks are taken in it, and kernels launched in it, which is what
 * NCCL asks for in case the device runs them one at a time. */
static bool precedes(const ost_transport *one, const ost_transport *other)
{
    const int order = memcmp(&one->id, &other->id, sizeof one->id);
    return order ? order < 0 : (uintptr_t)one < (uintptr_t)other;
}

/* Keeps the order within each transport. */
static ost_nccl_ticket *chain(ost_request *const *requests, size_t count)
{
    ost_nccl_ticket *all = NULL;
    while (count-- > 0) {
        ost_nccl_ticket *ticket = requests[count]->backend_data, **place = &all;
        while (*place && precedes((*place)->transport, ticket->transport))
            place = &(*place)->companion;
        ticket->companion = *place;
        *place = ticket;
    }
    return all;
}

static void unlock_before(const ost_nccl_ticket *all, const ost_nccl_ticket *end)
{
    for (const ost_nccl_ticket *each = all; each != end; each = ost_nccl_next_transport(each))
        pthread_mutex_unlock(&each->transport->calls);
}

static bool lock_soon(pthread_mutex_t *lock)
{
    for (int64_t give_up = 0; pthread_mutex_trylock(lock) != 0; sched_yield()) {
        const int64_t now = ost_now();
        give_up = give_up ? give_up : now + LOCK_PATIENCE;
        if (now > give_up)
            return false;
    }
    return true;
}

static bool try_to_lock(const ost_nccl_ticket *all)
{
    for (const ost_nccl_ticket *each = all; each; each = ost_nccl_next_transport(each)) {
        if (!lock_soon(&each->transport->calls)) {
            unlock_before(all, each);
            return false;
        }
    }
    return true;
}

static bool touch(uint64_t *warmth, const ost_nccl_call *call, bool mark)
{
    const uint64_t size_class = UINT64_C(1) << (unsigned)__builtin_clzll(call->bytes);
    const bool warm = (*warmth & size_class) != 0;
    *warmth |= mark ? size_class : 0;
    return warm;
}

static bool is_call_warm(const ost_nccl_ticket *ticket, const ost_nccl_call *call, bool mark)
{
    ost_transport *transport = ticket->transport;
    if (ost_rules[call->kind].pairwise)
        return touch(&transport->peers[call->root].warm[call->kind == OST_RECV], call, mark);
    if (call->kind < OST_LENGTH(transport->warm_collectives))
        return touch(&transport->warm_collectives[call->kind], call, mark);
    /* NCCL's gather, scatter and all-to-all connect as their sends and receives would. */
    const ost_op *op = ticket->plan.op;
    bool warm = true;
    for (int32_t peer = 0; peer < op->size; peer++) {
        if (peer != op->position && ost_op_sends(op, op->position) && ost_op_receives(op, peer))
            warm &= touch(&transport->peers[peer].warm[0], call, mark);
        if (peer != op->position && ost_op_receives(op, op->position) && ost_op_sends(op, peer))
            warm &= touch(&transport->peers[peer].warm[1], call, mark);
    }
    return warm;
}

/* Whether every call is like one made before. With `mark`, they are from now on. */
static bool is_warm(const ost_nccl_ticket *all, bool mark)
{
    bool warm = true;
    for (const ost_nccl_ticket *ticket = all; ticket; ticket = ticket->companion) {
        for (size_t k = 0; k < ticket->plan.count; k++)
            warm &= is_call_warm(ticket, &ticket->plan.calls[k], mark);
        if (ticket->compares)
            warm &= is_call_warm(ticket, &ticket->comparison, mark);
    }
    return warm;
}

/* Each is a launch of its own; see comparison.h. */
typedef enum { DATA, COMPARISON } launch_part;

static ncclResult_t issue_ticket(const ost_nccl_ticket *ticket, launch_part part)
{
    ncclComm_t comm = ticket->transport->comm;
    if (part == DATA)
        return ost_nccl_plan_issue(&ticket->plan, comm, ticket->stream);
    return ticket->compares ? ost_nccl_issue_words(&ticket->comparison, comm, ticket->stream)
                            : OST_NCCL_SUCCESS;
}

/* Always in a group, so that the one call that can block is the last, and an abort that comes
 * meanwhile frees no communicator that is still to be used. */
static ost_status issue_group(const ost_nccl_ticket *all, launch_part part, ost_error *error)
{
    const char *action = "to start the operation";
    OST_TRY(ost_nccl_check(ost_nccl.ncclGroupStart(), action, error));
    ost_status status = OST_OK;
    for (const ost_nccl_ticket *ticket = all; ticket && status == OST_OK;
         ticket = ticket->companion) {
        CUcontext context = ticket->transport->context, previous = ost_cuda_enter(context);
        status = ost_nccl_check_on(ticket->transport, issue_ticket(ticket, part), action, error);
        ost_cuda_leave(context, previous);
    }
    const ncclResult_t ended = ost_nccl.ncclGroupEnd();
    OST_TRY(status);
    OST_TRY(ost_nccl_next_transport(all) ? ost_nccl_check_remote(ended, action, error)
                                         : ost_nccl_check_on(all->transport, ended, action, error));
    /* A non-blocking communicator's kernels are not on their streams yet. */
    for (const ost_nccl_ticket *each = all; each && ended == OST_NCCL_IN_PROGRESS;
         each = ost_nccl_next_transport(each))
        if (each->transport->comm)
            OST_TRY(ost_nccl_await_call(each->transport, action, error));
    return OST_OK;
}

static ost_status issue_part(const ost_nccl_ticket *all, launch_part part, ost_error *error)
{
    size_t calls = 0;
    for (const ost_nccl_ticket *ticket = all; ticket; ticket = ticket->companion) {
        if (ticket->transport->closed)
            return ost_fail(error, OST_ERR_BACKEND, "another group in the batch has failed");
        calls += part == DATA ? ticket->plan.count : ticket->compares;
    }
    return calls > 0 ? issue_group(all, part, error) : OST_OK;
}

/* Needs the locks. */
static ost_status issue(const ost_nccl_ticket *all, ost_error *error)
{
    ost_status status = issue_part(all, DATA, error);
    if (status == OST_OK)
        status = issue_part(all, COMPARISON, error);
    /* When it fails to connect, NCCL also tells earlier kernels to quit. */
    for (const ost_nccl_ticket *ticket = all; ticket && status != OST_OK;
         ticket = ticket->companion)
        ticket->transport->faulted = true;
    return status;
}

static void *run_errand(void *argument)
{
    errand *task = argument;
    ost_nccl_ticket *all = task->all;
    ost_cuda_enter(all->transport->context);
    ost_cuda_begin_relaxed();
    for (const ost_nccl_ticket *each = all; each; each = ost_nccl_next_transport(each))
        pthread_mutex_lock(&each->transport->calls);
    is_warm(all, true);
    const ost_status status = task->status = issue(all, &task->error);
    unlock_before(all, NULL);
    errand_state expected = ISSUING;
    if (atomic_compare_exchange_strong(&task->state, &expected,
                                       status == OST_OK ? ISSUED : REFUSED) &&
        status == OST_OK)
        return NULL;
    /* The caller fails every transport. This thread stays until they have ended, since older
     * versions of NCCL keep an unfinished call's state in the thread that made it. */
    for (const ost_nccl_ticket *each = all; each; each = ost_nccl_next_transport(each))
        while (task->state != ABANDONED || !each->transport->ended)
            ost_sleep(OST_MILLISECOND);
    ost_nccl_land(all, OST_ERR_INTERRUPTED, &task->error);
    free(task);
    return NULL;
}

static bool is_over(void *tag)
{
    const errand *task = tag;
    for (const ost_nccl_ticket *ticket = task->all; ticket; ticket = ticket->companion)
        if (ost_request_has_failed(ticket->request))
            return true;
    return task->state != ISSUING;
}

static ost_status launch_by_helper(ost_nccl_ticket *all, ost_waiter *waiter, ost_error *error)
{
    errand *task = calloc(1, sizeof *task);
    if (!task)
        return ost_nccl_land(all, ost_fail_memory(error), error);
    task->all = all;
    ost_status status = ost_nccl_divert(all, error);
    if (status == OST_OK)
        status = ost_thread_start(NULL, "ost-nccl-start", run_errand, task, error);
    if (status == OST_OK) {
        const bool interrupted = !ost_waiter_poll(waiter, is_over, task);
        if (!interrupted && task->state == REFUSED) {
            status = task->status;
            *error = task->error;
            task->state = ABANDONED;
            return status;
        }
        const bool issued = atomic_exchange(&task->state, ABANDONED) == ISSUED;
        if (interrupted || !issued)
            status = ost_fail(error, OST_ERR_INTERRUPTED,
                              "the operation was given up while NCCL was connecting");
        if (!issued)
            return status;
    }
    free(task);
    return ost_nccl_land(all, status, error);
}

static ost_status launch_all(ost_nccl_ticket *all, ost_waiter *waiter, ost_error *error)
{
    ost_status status = ost_nccl_stage(all, error);
    if (status != OST_OK)
        return ost_nccl_land(all, status, error);
    if (!try_to_lock(all))
        return launch_by_helper(all, waiter, error);
    const bool warm = is_warm(all, false);
    if (warm)
        status = issue(all, error);
    unlock_before(all, NULL);
    return warm ? ost_nccl_land(all, status, error) : launch_by_helper(all, waiter, error);
}

static void let_the_watchdog_explain(ost_request *const *requests, size_t count)
{
    for (const int64_t give_up = ost_now() + OST_NCCL_INQUEST; ost_now() < give_up;
         ost_sleep(OST_MILLISECOND))
        for (size_t i = 0; i < count; i++)
            if (ost_request_has_failed(requests[i]))
                return;
}

ost_status ost_nccl_launch(ost_request *const *requests, size_t count, ost_waiter *waiter,
                           ost_error *error)
{
    /* Even a warm call blocks when the device's queue is full. */
    waiter->on_slow_call(waiter);
    ost_nccl_ticket *all = chain(requests, count);
    CUcontext context = all->transport->context, previous = ost_cuda_enter(context);
    const ost_status status = launch_all(all, waiter, error);
    ost_cuda_leave(context, previous);
    if (status == OST_ERR_PEER_LOST)
        let_the_watchdog_explain(requests, count);
    return status == OST_OK ? OST_OK : error->status;
}
