#include "comm/ordering.h"

#include "base/clock.h"
#include "comm/failure.h"
#include "comm/liveness.h"
#include "comm/remote_query.h"
#include "comm/route.h"
#include "comm/submit.h"

static ost_order_queue *line_of(const ost_request *request)
{
    return &request->comm->job->lines[request->backend->on_device];
}

/* Until its members' hosts are known a group may span them, so it can stop counting in the line. */
static bool counts(const ost_request *request)
{
    return request->ordering == OST_ORDER_ALWAYS || request->comm->locality != OST_NODE_LOCAL;
}

void ost_ordering_enqueue(ost_request *request)
{
    const ost_op *op = &request->op;
    if (ost_rules[op->kind].pairwise || op->kind == OST_CONNECT || op->size == 1 ||
        (request->ordering == OST_ORDER_INTER_NODE &&
         ost_route_locality(request->comm, op) == OST_NODE_LOCAL))
        return;
    ost_order_queue *line = line_of(request);
    pthread_mutex_lock(&line->lock);
    request->is_ordered = true;
    request->awaits_order = line->last != NULL;
    request->later = NULL;
    request->earlier = line->last;
    *(line->last ? &line->last->later : &line->first) = request;
    line->last = request;
    pthread_mutex_unlock(&line->lock);
}

/* Members on other hosts must blame this rank for a call that it has made but holds back. */
static void hold_back(const ost_request *request, bool held)
{
    request->lane->link->counters.awaiting_order = held ? request->number : 0;
}

void ost_ordering_dequeue(ost_request *request)
{
    ost_order_queue *line = line_of(request);
    pthread_mutex_lock(&line->lock);
    const bool is_awaited = request->later != NULL;
    *(request->earlier ? &request->earlier->later : &line->first) = request->later;
    *(request->later ? &request->later->earlier : &line->last) = request->earlier;
    request->earlier = request->later = NULL;
    pthread_mutex_unlock(&line->lock);
    request->is_ordered = request->awaits_order = false;
    if (request->lane->head == request)
        hold_back(request, false);
    if (is_awaited)
        ost_bell_ring(request->comm->job->bell);
}

/* The lane of the request at the front, with a reference to its communicator; NULL if `request`
 * need not wait. */
static ost_lane *find_front(const ost_request *request)
{
    ost_order_queue *line = line_of(request);
    pthread_mutex_lock(&line->lock);
    const ost_request *front = counts(request) ? line->first : request;
    while (front != request && !counts(front))
        front = front->later;
    ost_lane *lane = front == request ? NULL : front->lane;
    if (lane)
        ost_comm_retain(front->comm);
    pthread_mutex_unlock(&line->lock);
    return lane;
}

/* Waiting for a second communicator's lock could deadlock, and whoever has it drives the lane. */
static bool try_to_lock(ost_comm *comm)
{
    return comm->contenders == 0 && pthread_mutex_trylock(&comm->lock) == 0;
}

static void describe(const ost_request *front, int64_t waited, ost_error *cause)
{
    const ost_comm *comm = front->comm;
    char call[192] = "", members[128] = "";
    ost_op_describe(&front->op, call, sizeof call);
    ost_ranks_describe(&comm->members, members, sizeof members);
    ost_error_set(cause, OST_ERR_TIMEOUT,
                  "timed out: under communi_parallel_mode, rank %d waited %g s for its turn behind "
                  "%s on group %s%s%s",
                  comm->job->settings.rank, (double)waited / (double)OST_SECOND, call,
                  front->group_name, *front->group_name ? " " : "", members);
    ost_link_blame_awaited(front->lane->link, front, cause);
    if (cause->culprit_count > 0) {
        ost_error_append(cause, ", which waits for ");
        ost_error_append_culprits(cause);
        ost_remote_query_explain_timeout(front, cause);
    }
}

/* Needs the front's lock too. */
static ost_step inspect(ost_request *request, ost_lane *front, int64_t now, ost_error *cause)
{
    if (!request->stalled_since)
        request->stalled_since = now;
    if (front->head->stalled_since > request->stalled_since)
        request->stalled_since = front->head->stalled_since;
    if (!ost_liveness_is_overdue(front->head, request->stalled_since + request->timeout, now))
        return OST_STEP_BLOCKED;
    describe(front->head, request->timeout, cause);
    /* The answers would be stale by the time the front is overdue itself. */
    ost_probe_free(&front->probe);
    return OST_STEP_FAILED;
}

ost_step ost_ordering_await(ost_request *request, int64_t now, ost_error *cause)
{
    ost_lane *front = find_front(request);
    request->awaits_order = front != NULL;
    hold_back(request, request->awaits_order);
    if (!front)
        return OST_STEP_FINISHED;
    ost_comm *comm = front->link->comm;
    ost_step step = OST_STEP_BLOCKED;
    if (try_to_lock(comm)) {
        if (!front->head || ost_lane_drive(front, now))
            step = OST_STEP_ADVANCED;
        else if (now)
            step = inspect(request, front, now, cause);
        ost_comm_unlock(comm);
    }
    ost_comm_release(comm);
    return step;
}

bool ost_ordering_describe_timeout(const ost_request *request, int64_t waited, ost_error *cause)
{
    const ost_lane *front = find_front(request);
    if (!front)
        return false;
    ost_comm *comm = front->link->comm;
    bool described = false;
    if (try_to_lock(comm)) {
        described = front->head != NULL;
        if (described)
            describe(front->head, waited, cause);
        ost_comm_unlock(comm);
    }
    ost_comm_release(comm);
    return described;
}

/* The request before this one, whose communicator is then locked and retained; or NULL. */
static const ost_request *lock_earlier(const ost_request *request)
{
    ost_order_queue *line = line_of(request);
    for (;;) {
        pthread_mutex_lock(&line->lock);
        const ost_request *earlier = request->earlier;
        ost_comm *comm = earlier ? earlier->comm : NULL;
        if (comm)
            ost_comm_retain(comm);
        pthread_mutex_unlock(&line->lock);
        if (!comm)
            return NULL;
        ost_comm_lock(comm);
        pthread_mutex_lock(&line->lock);
        const bool has_stayed = request->earlier == earlier;
        pthread_mutex_unlock(&line->lock);
        if (has_stayed)
            return earlier;
        ost_comm_unlock(comm);
        ost_comm_release(comm);
    }
}

/* The watchdog ends a wait that lasts: whichever request it fails leaves the line. */
static bool has_followed(void *tag)
{
    ost_request *request = tag;
    const ost_request *earlier = lock_earlier(request);
    if (!earlier)
        return true;
    ost_comm *comm = earlier->comm;
    ost_error error;
    const ost_step step = request->backend->follow(request, earlier, &error);
    ost_comm_unlock(comm);
    ost_comm_release(comm);
    if (step == OST_STEP_FAILED) {
        ost_comm_lock(request->comm);
        ost_failure_declare(request->comm, request, &error);
        ost_comm_unlock(request->comm);
    }
    return step != OST_STEP_BLOCKED;
}

void ost_ordering_follow(ost_request *request, ost_waiter *waiter)
{
    if (!ost_waiter_poll(waiter, has_followed, request))
        ost_cancel(request, "was interrupted");
}
