#include "comm/link.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "comm/comparison.h"
#include "comm/connect.h"
#include "comm/failure.h"
#include "comm/ordering.h"
#include "comm/record_hooks.h"
#include "comm/stalls.h"
#include "comm/unhandled.h"
#include "comm/verify.h"
#include "record/fingerprint.h"

static ost_status make_link(const ost_request *request, bool pairwise, ost_link **made,
                            ost_error *error)
{
    ost_comm *comm = request->comm;
    const ost_op *op = &request->op;
    const int32_t low = op->root < op->position ? op->root : op->position;
    const int32_t high = op->root + op->position - low;
    const int32_t size = !pairwise ? op->size : low == high ? 1 : 2;
    if (size > 1 && !comm->job->settings.unique_id && !comm->job->peers)
        return ost_fail(error, OST_ERR_BACKEND, "%s", comm->job->limitation);
    ost_link *link = calloc(1, sizeof *link + (size_t)size * sizeof *link->members);
    if (!link)
        return ost_fail_memory(error);
    for (int32_t i = 0; i < size; i++)
        link->members[i].rank = ost_ranks_at(&comm->members, !pairwise ? i : i ? high : low);
    const char *name = request->backend->name;
    link->shm_rendezvous = (ost_shm_rendezvous){
        .peers = comm->job->peers,
        .tag = ost_hash_add(comm->id, ost_hash_bytes(name, strlen(name)) + pairwise),
        .group = comm->id,
        .number = comm->number,
        .size = size,
        .position = pairwise ? op->position != low : op->position,
        .members = link->members,
    };
    link->members[link->shm_rendezvous.position].bell = comm->job->bell;
    link->comm = comm;
    link->backend = request->backend;
    link->pairwise = pairwise;
    link->tag = link->shm_rendezvous.tag;
    for (int32_t i = 0; pairwise && i < size; i++)
        link->tag = ost_hash_add(link->tag, (uint64_t)link->members[i].rank);
    ost_record_link_opened(link, request);
    ost_unhandled_note_connection(comm->id, link->backend->on_device);
    ost_connect_begin(link);
    link->lanes[0].link = link->lanes[1].link = link;
    link->next = comm->links;
    *made = comm->links = link;
    if (!comm->connected)
        ost_comm_retain(comm);
    comm->connected = true;
    return OST_OK;
}

static bool belongs_to_a_pair(const ost_request *request)
{
    const ost_op *op = &request->op;
    /* By method: a pair is connected by an OST_CONNECT that stands in for a send or receive. An
     * introduction serves only the link of all members, but a rank needs none to itself. */
    return ost_rules[op->method].pairwise &&
           (!request->comm->job->settings.unique_id || op->root == op->position);
}

ost_status ost_link_find(const ost_request *request, ost_link **found, ost_error *error)
{
    ost_comm *comm = request->comm;
    ost_routes *routes = request->backend->on_device ? &comm->device_routes : &comm->host_routes;
    ost_link **place = &routes->whole;
    const bool pairwise = belongs_to_a_pair(request);
    if (pairwise) {
        if (!routes->pairs && !(routes->pairs = calloc((size_t)request->op.size, sizeof(void *))))
            return ost_fail_memory(error);
        place = &routes->pairs[request->op.root];
    }
    if (!*place)
        OST_TRY(make_link(request, pairwise, place, error));
    *found = *place;
    return OST_OK;
}

static inline void enqueue(ost_link *link, ost_request *request)
{
    ost_lane *lane = &link->lanes[request->op.kind == OST_RECV];
    request->lane = lane;
    request->next = NULL;
    if (OST_CHECKS_ENABLED)
        request->call = ost_call_of(&request->op);
    _Atomic uint64_t *calls = &link->counters.calls[request->op.kind == OST_RECV];
    request->number = request->op.kind == OST_CONNECT ? 0 : *calls + 1;
    if (request->number)
        atomic_store_explicit(calls, request->number, memory_order_relaxed);
    request->begun = false;
    request->stalled_since = 0;
    /* Nobody else can see the request yet, and the lock guards writes to the count. */
    atomic_store_explicit(&request->state, request->state | OST_HELD_BY_QUEUE,
                          memory_order_relaxed);
    atomic_store_explicit(&link->comm->pending, link->comm->pending + 1, memory_order_relaxed);
    *(lane->head ? &lane->tail->next : &lane->head) = request;
    lane->tail = request;
}

void ost_link_append(ost_link *link, ost_request *request)
{
    enqueue(link, request);
    if (OST_CHECKS_ENABLED && request->number)
        ost_record_call_posted(link, request);
    if (request->ordering != OST_ORDER_NEVER)
        ost_ordering_enqueue(request);
}

static void pop(ost_lane *lane)
{
    ost_comm *comm = lane->link->comm;
    ost_request *request = lane->head;
    if (request->is_ordered)
        ost_ordering_dequeue(request);
    if (lane->stall)
        ost_stall_clear(lane);
    if (OST_CHECKS_ENABLED && request->number)
        ost_record_call_ended(lane->link, request);
    lane->head = request->next;
    atomic_store_explicit(&comm->pending, comm->pending - 1, memory_order_relaxed);
    ost_request_release(request, OST_HELD_BY_QUEUE);
    if (lane->waiters > 0)
        ost_bell_ring(comm->job->bell);
}

static ost_step advance(ost_link *link, ost_request *request, ost_error *error)
{
    if (link->transport) {
        const ost_step step = link->backend->advance(link->transport, request, error);
        return step == OST_STEP_BLOCKED && request->agreement != OST_CALLS_AGREE
                   ? ost_comparison_resolve(request, error)
                   : step;
    }
    if (ost_connect_advance(link, &request->op, error) != OST_OK)
        return OST_STEP_FAILED;
    if (!link->transport)
        return OST_STEP_BLOCKED;
    /* One rank's dp group can be another's tp group, and would give wrong numbers. */
    request->stalled_since = 0;
    return ost_strategies_compare(link, request, error) == OST_OK ? OST_STEP_ADVANCED
                                                                  : OST_STEP_FAILED;
}

static bool await_turn(ost_link *link, ost_request *request, int64_t now)
{
    if (now && ost_failure_propagate_any(link->comm, link, request))
        return true;
    ost_error cause;
    const ost_step step = ost_ordering_await(request, now, &cause);
    if (step == OST_STEP_BLOCKED)
        return false;
    request->stalled_since = 0;
    if (step == OST_STEP_FAILED)
        ost_failure_declare(link->comm, request, &cause);
    return true;
}

bool ost_lane_drive(ost_lane *lane, int64_t now)
{
    ost_link *link = lane->link;
    ost_request *request = lane->head;
    if (!request)
        return false;
    if (!request->begun && ost_failure_propagate(link, request))
        return true;
    if (request->awaits_order && link->transport)
        return await_turn(link, request, now);
    /* The look is repeated until the members have met, and once after: only then is it sure that
     * those who came are not here for the next communicator. */
    request->begun = link->transport != NULL;
    ost_error cause;
    ost_step step = advance(link, request, &cause);
    /* Look once more after finding trouble: what a peer did before it went must still count. */
    if (step == OST_STEP_BLOCKED && now &&
        ost_failure_inspect(link, request, now, &cause) != OST_OK &&
        (step = advance(link, request, &cause)) == OST_STEP_BLOCKED) {
        if (ost_failure_propagate_any(link->comm, link, request))
            return true;
        step = OST_STEP_FAILED;
    }
    if (step == OST_STEP_BLOCKED)
        return false;
    request->stalled_since = 0;
    if (step == OST_STEP_FAILED) {
        /* A member that named the call first has closed its history, but has sent its verdict. */
        if (request->agreement == OST_CALLS_AGREE ||
            !ost_failure_propagate_any(link->comm, link, request))
            ost_failure_declare(link->comm, request, &cause);
        return true;
    }
    if (lane->probe.replies)
        ost_probe_free(&lane->probe);
    if (step == OST_STEP_ADVANCED) {
        if (lane->stall)
            ost_stall_clear(lane);
    } else {
        link->ready = true;
        if (request->captured)
            link->replay_timeout = request->timeout;
        pop(lane);
    }
    return true;
}

enum { FAST_PATH_BYTES = 16 << 10, INSTANT_BYTES = 64, INSTANT_POLLS = 8 };

/* Of one part. Where a rank has both sides, they are equal. */
static size_t bytes_of(const ost_op *op)
{
    return (op->send.count | op->recv.count) * op->dtype.size;
}

static bool fits_fast_path(const ost_link *link, const ost_request *request)
{
    const ost_op *op = &request->op;
    return link->backend->has_fast_path && link->ready && link->transport &&
           link->comm->pending == 0 && request->ordering != OST_ORDER_ALWAYS &&
           op->kind != OST_CONNECT && !op->send.parts && !op->recv.parts &&
           bytes_of(op) <= FAST_PATH_BYTES && !ost_failure_has_remote_report(link);
}

bool ost_link_fast_path(ost_link *link, ost_request *request, int polls)
{
    if (!fits_fast_path(link, request))
        return false;
    enqueue(link, request);
    request->begun = request->on_fast_path = true;
    ost_error cause;
    ost_step step = link->backend->advance(link->transport, request, &cause);
    /* Only now, while what that step wrote is on its way to the peers. */
    if (OST_CHECKS_ENABLED)
        ost_record_call_posted(link, request);
    int polled = 0;
    while (step == OST_STEP_ADVANCED || (step == OST_STEP_BLOCKED && polled++ < polls)) {
        if (step == OST_STEP_BLOCKED)
            ost_relax();
        step = link->backend->advance(link->transport, request, &cause);
    }
    request->finished_at_once = step == OST_STEP_FINISHED && polled <= INSTANT_POLLS &&
                                bytes_of(&request->op) <= INSTANT_BYTES;
    if (step == OST_STEP_FAILED)
        ost_failure_declare(link->comm, request, &cause);
    else if (step == OST_STEP_FINISHED)
        pop(request->lane);
    return true;
}

bool ost_link_awaits(const ost_link *link, const ost_request *request, int32_t member)
{
    if (link->kind == OST_LINK_UNIQUE_ID || member == link->shm_rendezvous.position)
        return false;
    if (ost_link_uses_oob(link)) {
        const uint8_t *replies = request->lane->probe.replies;
        return replies ? replies[member] != OST_REPLY_POSTED : link->shm_rendezvous.size == 2;
    }
    return link->transport ? link->backend->awaits(link->transport, request, member)
                           : ost_shm_rendezvous_awaits(&link->shm_rendezvous, member);
}

void ost_links_drive(ost_comm *comm)
{
    for (ost_link *link = comm->links; link; link = link->next)
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
            while (ost_lane_drive(&link->lanes[i], ost_now()))
                continue;
}

const ost_request *ost_links_find_request(const ost_comm *comm)
{
    for (const ost_link *link = comm->links; link; link = link->next)
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
            if (link->lanes[i].head)
                return link->lanes[i].head;
    return NULL;
}

static void close_link(ost_link *link, const ost_error *cause)
{
    ost_disconnect(link, cause);
    /* Marked first: aborting lets a device's stream run on, and whoever sees that must also see
     * the failure. */
    for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
        for (ost_request *request = link->lanes[i].head; request; request = request->next)
            request->state |= OST_REQUEST_FAILED;
    if (link->transport)
        link->backend->close(link->transport, cause != NULL);
    link->transport = NULL;
    link->replay_timeout = 0;
    /* A lost peer, or a regrouping, says nothing about the calls that had finished. */
    if ((!cause || cause->status == OST_ERR_PEER_LOST) && !link->comm->job->stopped)
        ost_verify_keep(link, !cause);
    link->histories = NULL;
    ost_shm_rendezvous_free(&link->shm_rendezvous);
    for (size_t i = 0; i < OST_LENGTH(link->lanes); i++) {
        ost_probe_free(&link->lanes[i].probe);
        while (link->lanes[i].head)
            pop(&link->lanes[i]);
    }
    ost_record_link_closed(link);
}

void ost_links_close(ost_comm *comm, const ost_error *cause)
{
    for (ost_link *link = comm->links; link; link = link->next)
        close_link(link, cause);
    if (comm->connected)
        comm->references--;
    comm->connected = false;
}
