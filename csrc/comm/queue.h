/* The queues of requests on a link's lanes. Everything here needs the communicator's lock. */
#ifndef OST_COMM_QUEUE_H
#define OST_COMM_QUEUE_H

#include "comm/link.h"
#include "comm/ordering.h"
#include "comm/record_hooks.h"
#include "comm/stalls.h"

/* Numbers the request and puts it at the end of its lane on that link. */
static inline void ost_link_push(ost_link *link, ost_request *request)
{
    ost_lane *lane = &link->lanes[request->op.kind == OST_RECV];
    request->lane = lane;
    request->next = NULL;
    _Atomic uint64_t *calls = &link->counters.calls[request->op.kind == OST_RECV];
    const bool is_counted = request->op.kind != OST_CONNECT && link->kind != OST_LINK_ANY_SOURCE;
    request->number = is_counted ? *calls + 1 : 0;
    if (is_counted)
        atomic_store_explicit(calls, request->number, memory_order_relaxed);
    request->begun = false;
    request->stalled_since = 0;
    *(lane->head ? &lane->tail->next : &lane->head) = request;
    lane->tail = request;
}

/* ost_link_push for a new request. Inline, like ost_lane_pop, for the fast path. */
static inline void ost_link_enqueue(ost_link *link, ost_request *request)
{
    if (OST_CHECKS_ENABLED)
        request->call = ost_call_of(&request->op);
    /* Nobody else can see the request yet, and the lock guards writes to the count. */
    atomic_store_explicit(&request->state, request->state | OST_HELD_BY_QUEUE,
                          memory_order_relaxed);
    atomic_store_explicit(&link->comm->pending, link->comm->pending + 1, memory_order_relaxed);
    ost_link_push(link, request);
    request->first_lane = request->lane;
}

/* Releases the lane's oldest request, which has finished or failed. */
static inline void ost_lane_pop(ost_lane *lane)
{
    ost_comm *comm = lane->link->comm;
    ost_request *request = lane->head;
    const ost_lane *first_lane = request->first_lane;
    if (lane->stall)
        ost_stall_clear(lane);
    if (OST_CHECKS_ENABLED && request->number)
        ost_record_call_ended(lane->link, request);
    lane->head = request->next;
    atomic_store_explicit(&comm->pending, comm->pending - 1, memory_order_relaxed);
    if (request->is_ordered)
        ost_ordering_dequeue(request, true);
    else
        ost_request_release(request, OST_HELD_BY_QUEUE);
    if (lane->waiters > 0 || first_lane->waiters > 0)
        ost_bell_ring(comm->job->bell);
}

/* ost_link_enqueue, which also enters the call in the flight record and in the cross-group order.
 */
void ost_link_append(ost_link *link, ost_request *request);

/* Closes every link, and passes `cause`, which may be NULL, on to the peers. Pending requests fail.
 * The caller must hold a reference to `comm`. */
void ost_links_close(ost_comm *comm, const ost_error *cause);

#endif
