#include "backends/nccl/enqueue.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "backends/nccl/streams.h"
#include "base/clock.h"
#include "base/thread.h"

/* The watchdog holds a transport's lock for far less time. A thread that holds it longer is
 * connecting. */
static const int64_t LOCK_TIMEOUT = 200 * OST_MICROSECOND;

typedef enum { ENQUEUING, ENQUEUED, FAILED, ABANDONED } helper_state;

/* A launch whose calls a helper thread makes. The caller completes and frees it once it is
 * ENQUEUED, and the helper does once it is ABANDONED. */
typedef struct {
    _Atomic helper_state state;
    ost_status status;
    ost_error error;
    ost_nccl_work *batch;
} helper_launch;

/* An order of transports that peers agree on. Locks are taken and kernels launched in this order,
 * which NCCL asks for in case the device runs kernels one at a time. */
static bool precedes(const ost_transport *one, const ost_transport *other)
{
    const int order = memcmp(&one->id, &other->id, sizeof one->id);
    return order ? order < 0 : (uintptr_t)one < (uintptr_t)other;
}

/* Links the requests' work items, sorted by transport. Keeps their order within each transport. */
static ost_nccl_work *link_batch(ost_request *const *requests, size_t count)
{
    ost_nccl_work *batch = NULL;
    while (count-- > 0) {
        ost_nccl_work *work = requests[count]->backend_data, **place = &batch;
        while (*place && precedes((*place)->transport, work->transport))
            place = &(*place)->next_in_batch;
        work->next_in_batch = *place;
        *place = work;
    }
    return batch;
}

static void unlock_before(const ost_nccl_work *batch, const ost_nccl_work *end)
{
    for (const ost_nccl_work *each = batch; each != end; each = ost_nccl_next_transport(each))
        pthread_mutex_unlock(&each->transport->call_lock);
}

static bool lock_with_timeout(pthread_mutex_t *lock)
{
    for (int64_t give_up = 0; pthread_mutex_trylock(lock) != 0; sched_yield()) {
        const int64_t now = ost_now();
        give_up = give_up ? give_up : now + LOCK_TIMEOUT;
        if (now > give_up)
            return false;
    }
    return true;
}

static bool try_to_lock(const ost_nccl_work *batch)
{
    for (const ost_nccl_work *each = batch; each; each = ost_nccl_next_transport(each)) {
        if (!lock_with_timeout(&each->transport->call_lock)) {
            unlock_before(batch, each);
            return false;
        }
    }
    return true;
}

static bool is_size_connected(uint64_t *size_classes, const ost_nccl_call *call, bool mark)
{
    const uint64_t size_class = UINT64_C(1) << (unsigned)__builtin_clzll(call->bytes);
    const bool connected = (*size_classes & size_class) != 0;
    *size_classes |= mark ? size_class : 0;
    return connected;
}

static bool is_call_connected(const ost_nccl_work *work, const ost_nccl_call *call, bool mark)
{
    ost_transport *transport = work->transport;
    if (ost_rules[call->kind].pairwise)
        return is_size_connected(&transport->peers[call->root].connected[call->kind == OST_RECV],
                                 call, mark);
    if (call->kind < OST_LENGTH(transport->connected_collectives))
        return is_size_connected(&transport->connected_collectives[call->kind], call, mark);
    /* NCCL's gather, scatter and all-to-all connect as their sends and receives would. */
    const ost_op *op = work->call_list.op;
    bool connected = true;
    for (int32_t peer = 0; peer < op->size; peer++) {
        if (peer != op->position && ost_op_sends(op, op->position) && ost_op_receives(op, peer))
            connected &= is_size_connected(&transport->peers[peer].connected[0], call, mark);
        if (peer != op->position && ost_op_receives(op, op->position) && ost_op_sends(op, peer))
            connected &= is_size_connected(&transport->peers[peer].connected[1], call, mark);
    }
    return connected;
}

/* Whether every call is like one made before, so that NCCL need not connect for it. With `mark`,
 * the calls are also recorded as made. */
static bool is_batch_connected(const ost_nccl_work *batch, bool mark)
{
    bool connected = true;
    for (const ost_nccl_work *work = batch; work; work = work->next_in_batch) {
        for (size_t k = 0; k < work->call_list.count; k++)
            connected &= is_call_connected(work, &work->call_list.calls[k], mark);
        if (work->compares)
            connected &= is_call_connected(work, &work->comparison, mark);
    }
    return connected;
}

/* Each part is a separate NCCL launch; see comparison.h. */
typedef enum { DATA, COMPARISON } launch_part;

static ncclResult_t enqueue_work(const ost_nccl_work *work, launch_part part)
{
    ncclComm_t comm = work->transport->comm;
    if (part == DATA)
        return ost_nccl_calls_enqueue(&work->call_list, comm, work->stream);
    return work->compares ? ost_nccl_enqueue_words(&work->comparison, comm, work->stream)
                          : OST_NCCL_SUCCESS;
}

/* Always in a group, so that the one call that can block is the last, and an abort that comes
 * meanwhile frees no communicator that is still to be used. */
static ost_status enqueue_group(const ost_nccl_work *batch, launch_part part, ost_error *error)
{
    const char *action = "to start the operation";
    OST_TRY(ost_nccl_check(ost_nccl.ncclGroupStart(), action, error));
    ost_status status = OST_OK;
    for (const ost_nccl_work *work = batch; work && status == OST_OK; work = work->next_in_batch) {
        CUcontext context = work->transport->context, previous = ost_cuda_enter(context);
        status = ost_nccl_check_on(work->transport, enqueue_work(work, part), action, error);
        ost_cuda_leave(context, previous);
    }
    const ncclResult_t ended = ost_nccl.ncclGroupEnd();
    OST_TRY(status);
    OST_TRY(ost_nccl_next_transport(batch)
                ? ost_nccl_check_remote(ended, action, error)
                : ost_nccl_check_on(batch->transport, ended, action, error));
    /* A non-blocking communicator's kernels are not on their streams yet. */
    for (const ost_nccl_work *each = batch; each && ended == OST_NCCL_IN_PROGRESS;
         each = ost_nccl_next_transport(each))
        if (each->transport->comm)
            OST_TRY(ost_nccl_await_call(each->transport, action, error));
    return OST_OK;
}

static ost_status enqueue_part(const ost_nccl_work *batch, launch_part part, ost_error *error)
{
    size_t calls = 0;
    for (const ost_nccl_work *work = batch; work; work = work->next_in_batch) {
        if (work->transport->closed)
            return ost_fail(error, OST_ERR_BACKEND,
                            "this group, or another in the batch, has failed");
        calls += part == DATA ? work->call_list.count : work->compares;
    }
    return calls > 0 ? enqueue_group(batch, part, error) : OST_OK;
}

/* Needs every transport's `call_lock`. */
static ost_status enqueue(const ost_nccl_work *batch, ost_error *error)
{
    ost_status status = enqueue_part(batch, DATA, error);
    if (status == OST_OK)
        status = enqueue_part(batch, COMPARISON, error);
    /* When it fails to connect, NCCL also tells earlier kernels to quit. */
    for (const ost_nccl_work *work = batch; work && status != OST_OK; work = work->next_in_batch)
        work->transport->faulted = true;
    return status;
}

static void *run_helper(void *argument)
{
    helper_launch *task = argument;
    ost_nccl_work *batch = task->batch;
    ost_cuda_enter(batch->transport->context);
    ost_cuda_begin_relaxed();
    for (const ost_nccl_work *each = batch; each; each = ost_nccl_next_transport(each))
        pthread_mutex_lock(&each->transport->call_lock);
    is_batch_connected(batch, true);
    const ost_status status = task->status = enqueue(batch, &task->error);
    unlock_before(batch, NULL);
    helper_state expected = ENQUEUING;
    if (atomic_compare_exchange_strong(&task->state, &expected,
                                       status == OST_OK ? ENQUEUED : FAILED) &&
        status == OST_OK)
        return NULL;
    /* The caller fails every transport. This thread stays until they have ended, since older
     * versions of NCCL keep an unfinished call's state in the thread that made it. */
    for (const ost_nccl_work *each = batch; each; each = ost_nccl_next_transport(each))
        while (task->state != ABANDONED || !each->transport->ended)
            ost_sleep(OST_MILLISECOND);
    ost_nccl_batch_complete(batch, OST_ERR_INTERRUPTED, &task->error);
    free(task);
    return NULL;
}

static bool is_over(void *argument)
{
    const helper_launch *task = argument;
    for (const ost_nccl_work *work = task->batch; work; work = work->next_in_batch)
        if (ost_request_has_failed(work->request))
            return true;
    return task->state != ENQUEUING;
}

static ost_status launch_by_helper(ost_nccl_work *batch, ost_waiter *waiter, ost_error *error)
{
    helper_launch *task = calloc(1, sizeof *task);
    if (!task)
        return ost_nccl_batch_complete(batch, ost_fail_memory(error), error);
    task->batch = batch;
    ost_status status = ost_nccl_batch_use_own_streams(batch, error);
    if (status == OST_OK)
        status = ost_thread_start(NULL, "ost-nccl-start", run_helper, task, error);
    if (status == OST_OK) {
        const bool interrupted = !ost_waiter_poll(waiter, is_over, task);
        if (!interrupted && task->state == FAILED) {
            status = task->status;
            *error = task->error;
            task->state = ABANDONED;
            return status;
        }
        const bool enqueued = atomic_exchange(&task->state, ABANDONED) == ENQUEUED;
        if (interrupted || !enqueued)
            status = ost_fail(error, OST_ERR_INTERRUPTED,
                              "the operation was given up while NCCL was connecting");
        if (!enqueued)
            return status;
    }
    free(task);
    return ost_nccl_batch_complete(batch, status, error);
}

static ost_status launch_batch(ost_nccl_work *batch, ost_waiter *waiter, ost_error *error)
{
    ost_status status = ost_nccl_batch_begin(batch, error);
    if (status != OST_OK)
        return ost_nccl_batch_complete(batch, status, error);
    if (!try_to_lock(batch))
        return launch_by_helper(batch, waiter, error);
    const bool connected = is_batch_connected(batch, false);
    if (connected)
        status = enqueue(batch, error);
    unlock_before(batch, NULL);
    return connected ? ost_nccl_batch_complete(batch, status, error)
                     : launch_by_helper(batch, waiter, error);
}

/* Gives the watchdog the grace period to fail a request with the name of a lost peer. */
static void await_lost_peer(ost_request *const *requests, size_t count)
{
    for (const int64_t give_up = ost_now() + OST_NCCL_GRACE_PERIOD; ost_now() < give_up;
         ost_sleep(OST_MILLISECOND))
        for (size_t i = 0; i < count; i++)
            if (ost_request_has_failed(requests[i]))
                return;
}

ost_status ost_nccl_launch(ost_request *const *requests, size_t count, ost_waiter *waiter,
                           ost_error *error)
{
    /* Even a call that need not connect blocks when the device's queue is full. */
    waiter->on_slow_call(waiter);
    ost_nccl_work *batch = link_batch(requests, count);
    CUcontext context = batch->transport->context, previous = ost_cuda_enter(context);
    const ost_status status = launch_batch(batch, waiter, error);
    ost_cuda_leave(context, previous);
    if (status == OST_ERR_PEER_LOST)
        await_lost_peer(requests, count);
    return status == OST_OK ? OST_OK : error->status;
}
