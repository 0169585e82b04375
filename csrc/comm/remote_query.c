#include "comm/remote_query.h"

#include "base/clock.h"
#include "comm/record_hooks.h"
#include "comm/stalls.h"
#include "diagnose/root_cause.h"

static const int64_t LONGEST_QUERY = 2 * OST_SECOND, QUERY_LIFETIME = OST_SECOND;
enum { MESSAGES_PER_QUERY = 8 };

static ost_chain_query query_of(const ost_comm *comm, bool queries_remote)
{
    const ost_job *job = comm->job;
    return (ost_chain_query){.peers = job->peers,
                             .oob = job->oob,
                             .own = job->settings.rank,
                             .queries_remote = queries_remote};
}

static void follow_chain(const ost_request *request, ost_root_cause *root_cause)
{
    const ost_chain_query query = query_of(request->comm, true);
    ost_error missing = {0};
    ost_link_blame_awaited(request->lane->link, request, &missing);
    ost_root_cause_find(&query, &missing, root_cause);
}

/* A receive from any source cannot use a status probe, whose replies would bring the root causes of
 * the members on other hosts. So it asks for those, and returns whether they have had time to
 * arrive. */
static bool query_possible_senders(ost_link *link, int64_t now)
{
    const ost_job *job = link->comm->job;
    if (!job->oob)
        return true;
    const int64_t round_trip = QUERY_LIFETIME / 4 + 2 * ost_oob_latency(job->oob);
    const bool is_due = !link->queried_at || now - link->queried_at > LONGEST_QUERY + round_trip;
    bool has_remote = false;
    for (int32_t member = 0; member < link->size; member++) {
        const int32_t rank = link->members[member].rank;
        if (link->has_left[member] || ost_peers_record(job->peers, rank))
            continue;
        has_remote = true;
        if (is_due)
            ost_oob_query_root_cause(job->oob, rank);
    }
    if (is_due)
        link->queried_at = now;
    return !has_remote || now - link->queried_at >= round_trip;
}

bool ost_remote_query_probe(const ost_request *request, int64_t due_at, bool is_urgent, int64_t now)
{
    ost_link *link = request->lane->link;
    if (link->kind == OST_LINK_ANY_SOURCE)
        return query_possible_senders(link, now);
    const ost_overdue_call call = {.rendezvous = &link->store_rendezvous,
                                   .counters = &link->counters,
                                   .lane = ost_request_peer_lane(request),
                                   .number = request->number,
                                   .due_at = due_at,
                                   .is_urgent = is_urgent};
    return !ost_link_uses_oob(link) || ost_probe_advance(&request->lane->probe, &call, now);
}

bool ost_remote_query_publish_stall(const ost_request *request, int64_t due_at, int64_t now)
{
    ost_lane *lane = request->lane;
    const ost_job *job = request->comm->job;
    if (!ost_link_uses_oob(lane->link) && !(lane->link->kind == OST_LINK_ANY_SOURCE && job->oob))
        return ost_stall_publish(lane, NULL, now);
    if (now - job->record->asked_at > QUERY_LIFETIME + 4 * ost_oob_latency(job->oob)) {
        /* The replies would be stale by the time this call is overdue itself. */
        if (now < due_at && lane->probe.is_urgent)
            ost_probe_free(&lane->probe);
        return ost_stall_publish(lane, NULL, now);
    }
    if (!ost_remote_query_probe(request, due_at, true, now))
        return ost_stall_publish(lane, NULL, now);
    ost_root_cause root_cause;
    follow_chain(request, &root_cause);
    if (root_cause.culprit_count == 0)
        ost_text_append(root_cause.description, sizeof root_cause.description,
                        "nobody that it knows of");
    return ost_stall_publish(lane, &root_cause, now);
}

bool ost_remote_query_is_pending(const ost_request *request, int64_t due_at, int64_t now)
{
    const ost_oob *oob = request->comm->job->oob;
    if (!oob || !request->comm->peers ||
        now > due_at + LONGEST_QUERY + MESSAGES_PER_QUERY * ost_oob_latency(oob))
        return false;
    ost_root_cause root_cause;
    follow_chain(request, &root_cause);
    return root_cause.is_unfinished;
}

bool ost_wait_chain_awaits_stacks(const ost_request *request, int64_t due_at, int64_t now)
{
    if (!request->comm->peers || now > due_at + OST_SECOND)
        return false;
    ost_error missing = {0};
    ost_link_blame_awaited(request->lane->link, request, &missing);
    return ost_root_cause_ask_for_stacks(request->comm->peers, missing.culprits,
                                         missing.culprit_count, due_at);
}

static bool blames(const ost_error *error, int32_t rank)
{
    for (int32_t i = 0; i < error->culprit_count; i++)
        if (error->culprits[i] == rank)
            return true;
    return false;
}

/* A chain that ends at this rank, or at all the missing ranks and more, has gone round a cycle that
 * is too recent to be published, or that crosses hosts. */
static bool has_looped(const ost_error *missing, const ost_error *ends, int32_t own)
{
    bool has_all = true;
    for (int32_t i = 0; has_all && i < missing->culprit_count; i++)
        has_all = blames(ends, missing->culprits[i]);
    return has_all || blames(ends, own);
}

void ost_wait_chain_explain_timeout(const ost_request *request, ost_error *error)
{
    const ost_comm *comm = request->comm;
    if (!comm->peers || error->culprit_count == 0)
        return;
    const ost_chain_query query = query_of(comm, false);
    const ost_error before = *error;
    ost_root_cause root_cause;
    ost_root_cause_find(&query, error, &root_cause);
    char group[OST_LABEL_BYTES];
    ost_name_group(comm, request, group);
    if (root_cause.has_details)
        ost_error_append(error, "; rank %d waits on %s for %s", query.own, group,
                         root_cause.description);
    if (!root_cause.is_cycle && has_looped(&before, error, query.own)) {
        error->culprit_count = before.culprit_count;
        memcpy(error->culprits, before.culprits, sizeof error->culprits);
    }
}

void ost_wait_chain_explain_loss(const ost_comm *comm, ost_error *error)
{
    if (!comm->peers)
        return;
    ost_chain_query query = query_of(comm, false);
    query.are_gone = true;
    ost_root_cause root_cause;
    ost_root_cause_find(&query, error, &root_cause);
    if (root_cause.has_details)
        ost_error_append(error, "; that is %s", root_cause.description);
}
