#include "comm/any_source.h"

#include "comm/connect.h"
#include "comm/queue.h"
#include "comm/route.h"
#include "comm/strategy_check.h"

static ost_status connect_pair(ost_link *pair, const ost_request *request, int32_t member,
                               ost_error *error)
{
    ost_op op = request->op;
    op.root = member;
    OST_TRY(ost_connect_on_demand(pair, &op, error));
    if (pair->backend->objects_only)
        return ost_route_refuse_tensors(pair->comm->job, error);
    return pair->transport ? ost_strategies_compare(pair, request, error) : OST_OK;
}

/* Sets `has_sent` if the member has a send that no earlier receive is waiting for. */
static ost_status probe(ost_link *link, const ost_request *request, int32_t member, bool *has_sent,
                        ost_error *error)
{
    ost_link *pair;
    OST_TRY(ost_link_find_pair(request, member, &pair, error));
    if (!pair->transport && !link->has_left[member])
        OST_TRY(connect_pair(pair, request, member, error));
    /* Whoever drives the receive has to poll if one pair needs that. */
    if (pair->transport && pair->backend->needs_polling)
        link->backend = pair->backend;
    *has_sent =
        pair->transport && !pair->lanes[1].head && pair->backend->has_message(pair->transport);
    return OST_OK;
}

/* The search starts behind the last sender, so that a busy one cannot starve the others. */
static ost_status find_sender(ost_link *link, ost_request *request, ost_error *error)
{
    for (int32_t i = 0; i < link->size; i++) {
        const int32_t member = (link->next_source + i) % link->size;
        bool has_sent;
        OST_TRY(probe(link, request, member, &has_sent, error));
        if (has_sent) {
            request->op.root = member;
            link->next_source = member + 1;
            break;
        }
    }
    return OST_OK;
}

ost_step ost_any_source_advance(ost_link *link, ost_error *error)
{
    ost_lane *lane = &link->lanes[1];
    ost_request *request = lane->head;
    if (request->op.root == OST_ANY_SOURCE && find_sender(link, request, error) != OST_OK)
        return OST_STEP_FAILED;
    if (request->op.root == OST_ANY_SOURCE)
        return OST_STEP_BLOCKED;
    ost_link *pair;
    if (ost_link_find_pair(request, request->op.root, &pair, error) != OST_OK)
        return OST_STEP_FAILED;
    lane->head = request->next;
    ost_link_push(pair, request);
    if (OST_CHECKS_ENABLED)
        ost_record_call_posted(pair, request);
    /* Its waiter may be asleep, and no peer has a reason to ring again. */
    ost_bell_ring(link->comm->job->bell);
    return OST_STEP_ADVANCED;
}
