#include "comm/ordering.h"

#include "comm/route.h"

static ost_order_queue *queue_of(const ost_request *request)
{
    return &request->comm->job->order_queues[request->backend->on_device];
}

/* Until its members' hosts are known a group may be inter-node, so a queued request can stop
 * counting. */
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
    ost_order_queue *queue = queue_of(request);
    pthread_mutex_lock(&queue->lock);
    request->is_ordered = true;
    request->awaits_order = queue->last != NULL;
    request->later = NULL;
    request->earlier = queue->last;
    *(queue->last ? &queue->last->later : &queue->first) = request;
    queue->last = request;
    pthread_mutex_unlock(&queue->lock);
}

void ost_ordering_publish_waiting(const ost_request *request, bool is_waiting)
{
    request->lane->link->counters.awaiting_order = is_waiting ? request->number : 0;
}

void ost_ordering_dequeue(ost_request *request, bool has_ended)
{
    ost_order_queue *queue = queue_of(request);
    ost_bell *bell = request->comm->job->bell;
    request->is_ordered = request->awaits_order = false;
    if (has_ended || request->lane->head == request)
        ost_ordering_publish_waiting(request, false);
    pthread_mutex_lock(&queue->lock);
    const bool is_awaited = request->later != NULL;
    *(request->earlier ? &request->earlier->later : &queue->first) = request->later;
    *(request->later ? &request->later->earlier : &queue->last) = request->earlier;
    request->earlier = request->later = NULL;
    if (has_ended)
        ost_request_release(request, OST_HELD_BY_QUEUE);
    pthread_mutex_unlock(&queue->lock);
    if (is_awaited)
        ost_bell_ring(bell);
}

ost_lane *ost_ordering_find_front(const ost_request *request)
{
    ost_order_queue *queue = queue_of(request);
    pthread_mutex_lock(&queue->lock);
    const ost_request *front = counts(request) ? queue->first : request;
    while (front != request && !counts(front))
        front = front->later;
    ost_lane *lane = front == request ? NULL : front->lane;
    if (lane)
        ost_comm_retain(front->comm);
    pthread_mutex_unlock(&queue->lock);
    return lane;
}

const ost_request *ost_ordering_lock_earlier(const ost_request *request)
{
    ost_order_queue *queue = queue_of(request);
    for (;;) {
        pthread_mutex_lock(&queue->lock);
        const ost_request *earlier = request->earlier;
        ost_comm *comm = earlier ? earlier->comm : NULL;
        if (comm)
            ost_comm_retain(comm);
        pthread_mutex_unlock(&queue->lock);
        if (!comm)
            return NULL;
        ost_comm_lock(comm);
        pthread_mutex_lock(&queue->lock);
        const bool has_stayed = request->earlier == earlier;
        pthread_mutex_unlock(&queue->lock);
        if (has_stayed)
            return earlier;
        ost_comm_unlock(comm);
        ost_comm_release(comm);
    }
}
