#include "backends/nccl/backstop.h"

#include "backends/nccl/comparison.h"
#include "backends/nccl/teardown.h"
#include "base/thread.h"
#include "comm/failure.h"
#include "device/memory.h"

/* Time is counted in these steps, so that it does not pass while the process is stopped. */
static const int64_t TICK = 100 * OST_MILLISECOND;
/* Added to a timeout, since a busy machine can also hold a thread up in a call. */
static const int64_t MARGIN = 2 * OST_SECOND;

/* A guarded transport cannot be closed while this is held. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ost_transport *guarded;
static bool is_running;

static bool has_requests(const ost_transport *transport)
{
    const ost_nccl_counters *own = &transport->shared->of[transport->position];
    return own->accepted[0] > own->finished[0] || own->accepted[1] > own->finished[1];
}

static bool is_in_flight(const ost_transport *transport)
{
    return transport->has_graphs || has_requests(transport);
}

static bool is_in_driver(const ost_transport *transport)
{
    return transport->driver_calls % 2 == 1;
}

void ost_nccl_driver_call_end(ost_transport *transport)
{
    transport->driver_calls++;
    /* The backstop may be reading the work items on the strength of this thread's lock. */
    if (transport->aborted_after) {
        pthread_mutex_lock(&lock);
        pthread_mutex_unlock(&lock);
    }
}

static void poison_digests(const ost_transport *transport)
{
    if (is_in_driver(transport)) {
        ost_nccl_comparison_poison(transport);
    } else if (pthread_mutex_trylock(&transport->owner->lock) == 0) {
        ost_nccl_comparison_poison(transport);
        ost_comm_unlock(transport->owner);
    }
}

void ost_nccl_backstop_explain(const ost_transport *transport, ost_error *error)
{
    ost_error_set(error, OST_ERR_TIMEOUT,
                  "timed out: on rank %d, a call to the CUDA driver has not returned for %g s, so "
                  "every operation in flight there was aborted; one of them may wait for a member "
                  "that never came",
                  transport->owner->job->settings.rank,
                  (double)transport->aborted_after / (double)OST_SECOND);
}

/* The peers are warned first, as an aborted kernel goes on sending. The core fails the communicator
 * when the driver lets it go on. */
static void abort_transport(ost_transport *transport, int64_t blocked_for)
{
    transport->aborted_after = blocked_for;
    ost_error cause;
    ost_nccl_backstop_explain(transport, &cause);
    ost_failure_announce(transport->owner, &cause);
    ost_nccl_publish_abort(transport);
    if (transport->nccl_only)
        poison_digests(transport);
    ost_nccl_start_abort(transport);
}

static void inspect(void)
{
    int64_t blocked_for = 0, timeout = 0;
    for (ost_transport *each = guarded; each; each = each->next_guarded) {
        const unsigned calls = each->driver_calls;
        const bool is_blocked = calls % 2 == 1 && calls == each->driver_calls_seen;
        each->driver_calls_seen = calls;
        each->blocked_for = is_blocked ? each->blocked_for + TICK : 0;
        if (each->blocked_for > blocked_for)
            blocked_for = each->blocked_for;
        if (is_in_flight(each) && each->timeout > timeout)
            timeout = each->timeout;
    }
    for (ost_transport *each = guarded; each && blocked_for - MARGIN >= timeout;
         each = each->next_guarded)
        if (is_in_flight(each) && !each->is_ending)
            abort_transport(each, blocked_for);
}

static void *run(void *unused)
{
    for (bool goes_on = true; goes_on;) {
        ost_sleep(TICK);
        pthread_mutex_lock(&lock);
        inspect();
        goes_on = is_running = guarded != NULL;
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

static bool is_device_idle(void)
{
    bool is_idle = true;
    pthread_mutex_lock(&lock);
    for (const ost_transport *each = guarded; each; each = each->next_guarded)
        is_idle &= !has_requests(each);
    pthread_mutex_unlock(&lock);
    return is_idle;
}

ost_status ost_nccl_backstop_add(ost_transport *transport, ost_comm *owner, ost_error *error)
{
    if (transport->owner)
        return OST_OK;
    ost_cuda_set_idle_test(is_device_idle);
    pthread_mutex_lock(&lock);
    const ost_status status =
        is_running ? OST_OK : ost_thread_start(NULL, "ost-nccl-guard", run, NULL, error);
    if ((is_running = status == OST_OK)) {
        transport->owner = owner;
        transport->next_guarded = guarded;
        guarded = transport;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

void ost_nccl_backstop_remove(const ost_transport *transport)
{
    if (!transport->owner)
        return;
    pthread_mutex_lock(&lock);
    ost_transport **place = &guarded;
    while (*place != transport)
        place = &(*place)->next_guarded;
    *place = transport->next_guarded;
    pthread_mutex_unlock(&lock);
}
