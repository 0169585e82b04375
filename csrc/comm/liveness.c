#include "comm/liveness.h"

#include "base/clock.h"
#include "comm/remote_query.h"
#include "comm/stalls.h"
#include "comm/strategy_check.h"

/* Without shared memory nothing shows whether a dead member had done its part. After this long, its
 * data would have arrived. */
static const int64_t DEATH_GRACE = 200 * OST_MILLISECOND;
static const int64_t SLOWEST_STORE = 3 * OST_SECOND;
static const char CLOSED[] = "closed the group, or shut down,";

_Atomic int64_t ost_longest_timeout = INT64_MAX;

static ost_peer_state state_of(const ost_link *link, int32_t member)
{
    const int32_t rank = link->members[member].rank;
    if (member == link->position)
        return OST_PEER_ALIVE;
    /* Checking a rank that is not connected takes a system call, and on such a link most are
     * not. */
    if (link->kind != OST_LINK_SHM && !ost_peers_bell(link->comm->job->peers, rank))
        return OST_PEER_UNSEEN;
    return ost_peers_state(link->comm->job->peers, rank);
}

/* These two say how an awaited member was lost, or give NULL if it may still come. */

static const char *describe_node_local_loss(const ost_link *link, int32_t member, bool awaited)
{
    /* A death fails a group's rendezvous, even if the dead member had arrived. */
    if (!awaited && link->shm_rendezvous.control && (link->transport || link->pairwise))
        return NULL;
    const ost_peer_state state = state_of(link, member);
    if (state == OST_PEER_DIED)
        return "died";
    if (state == OST_PEER_EXITED_UNSEEN)
        return "exited";
    if (awaited && state == OST_PEER_SHUT_DOWN)
        return "exited or shut down";
    /* A member may finish the rendezvous, and close, before this rank has read its hello. */
    if (!awaited || !link->transport ||
        !ost_shm_rendezvous_was_left_by(&link->shm_rendezvous, member))
        return NULL;
    return CLOSED;
}

static const char *describe_inter_node_loss(ost_link *link, int32_t member, int64_t waited)
{
    const ost_peer_state state = state_of(link, member);
    if (state == OST_PEER_DIED && waited >= DEATH_GRACE)
        return "died";
    if (link->transport || member == link->position)
        return NULL;
    ost_store_rendezvous *store_rendezvous = &link->store_rendezvous;
    const int32_t rank = link->members[member].rank;
    /* A rank sends its disconnect message only to ranks that it has heard from. */
    const bool is_silent = link->position == 0 || (link->pairwise && !store_rendezvous->written);
    if (is_silent && state == OST_PEER_UNSEEN && waited >= DEATH_GRACE)
        ost_oob_find_host(store_rendezvous->oob, rank, &(uint64_t){0});
    const bool has_disconnected = ost_oob_peer_has_left(store_rendezvous->oob, rank);
    if (!has_disconnected && state != OST_PEER_SHUT_DOWN)
        return NULL;
    /* The member may have got the unique id, and left, while this rank's copy is still on its way.
     * That cannot be so on the first member, nor once the first member's disconnect has arrived,
     * which follows its other messages. */
    if (!store_rendezvous->peer_left_at)
        store_rendezvous->peer_left_at = ost_now();
    const int64_t longest_delay = SLOWEST_STORE + 2 * ost_oob_latency(store_rendezvous->oob) +
                                  10 * OST_MILLISECOND * store_rendezvous->size;
    const bool is_lost = store_rendezvous->position == 0 || (member == 0 && has_disconnected) ||
                         ost_now() - store_rendezvous->peer_left_at > longest_delay;
    return is_lost ? "exited or shut down" : NULL;
}

/* The same for a member that a receive from any source awaits. */
static const char *describe_lost_source(const ost_link *link, int32_t source, int64_t waited)
{
    ost_link *pair = link->comm->cpu_routes.pairs[source];
    const int32_t member = 1 - pair->position;
    if (pair->kind == OST_LINK_SHM)
        return describe_node_local_loss(pair, member, true);
    const uint64_t next = pair->counters.calls[1] + 1;
    return ost_store_rendezvous_find_departed(&pair->store_rendezvous, false, next) == member
               ? CLOSED
               : describe_inter_node_loss(pair, member, waited);
}

static bool is_named_behind(const ost_request *request, int32_t source)
{
    while (request && request->op.root != source)
        request = request->next;
    return request != NULL;
}

/* A receive from any source fails once every other member is lost, or one that a receive behind it
 * names. */
static ost_status find_lost_sources(ost_link *link, const ost_request *request, int64_t waited,
                                    ost_error *cause)
{
    const int32_t own = link->comm->job->settings.rank;
    bool can_receive = false;
    for (int32_t source = 0; source < link->size; source++) {
        if (source == link->position)
            continue;
        const char *loss = describe_lost_source(link, source, waited);
        link->has_left[source] = loss != NULL;
        can_receive |= !loss;
        if (loss && is_named_behind(request, source)) {
            const int32_t rank = link->members[source].rank;
            ost_error_set(cause, OST_ERR_PEER_LOST,
                          "rank %d %s while rank %d was waiting for it in a later receive", rank,
                          loss, own);
            ost_error_blame(cause, rank);
            ost_wait_chain_explain_loss(link->comm, cause);
            return OST_ERR_PEER_LOST;
        }
    }
    if (can_receive)
        return OST_OK;
    ost_error_set(cause, OST_ERR_PEER_LOST, "no member is left that could send to rank %d: ", own);
    for (int32_t source = 0; source < link->size; source++)
        if (source != link->position)
            ost_error_blame(cause, link->members[source].rank);
    ost_error_append_culprits(cause);
    ost_error_append(cause, " closed the group, exited or died");
    ost_wait_chain_explain_loss(link->comm, cause);
    return OST_ERR_PEER_LOST;
}

static ost_status find_lost_members(ost_link *link, const ost_request *request, int64_t waited,
                                    ost_error *cause)
{
    if (link->kind == OST_LINK_ANY_SOURCE)
        return find_lost_sources(link, request, waited, cause);
    const int32_t departed = ost_store_rendezvous_find_departed(
        &link->store_rendezvous, ost_request_peer_lane(request), request->number);
    ost_status status = OST_OK;
    for (int32_t member = 0; member < link->size; member++) {
        const char *loss =
            member == departed ? CLOSED
            : link->kind == OST_LINK_SHM
                ? describe_node_local_loss(link, member, ost_link_awaits(link, request, member))
                : describe_inter_node_loss(link, member, waited);
        if (!loss)
            continue;
        const int32_t rank = link->members[member].rank;
        if (status == OST_OK)
            status = ost_fail(cause, OST_ERR_PEER_LOST, "rank %d %s", rank, loss);
        else
            ost_error_append(cause, " and rank %d %s", rank, loss);
        ost_error_blame(cause, rank);
    }
    if (status == OST_OK)
        return OST_OK;
    ost_error_append(cause, " while rank %d was waiting", link->comm->job->settings.rank);
    ost_strategies_hint(link, request, cause);
    ost_wait_chain_explain_loss(link->comm, cause);
    return status;
}

static void explain_no_reply(const ost_link *link, const ost_request *request, ost_error *cause)
{
    if (link->kind == OST_LINK_SHM && link->comm->peers &&
        ost_peers_explain_delay(link->comm->peers, cause))
        return;
    const uint8_t *replies = request->lane->probe.replies;
    for (int32_t member = 0; member < link->size; member++) {
        const int32_t rank = link->members[member].rank;
        if (replies && replies[member] == OST_REPLY_NONE) {
            ost_error_append(cause,
                             "; rank %d does not answer: it has not joined the job, is gone, or "
                             "is cut off",
                             rank);
            return;
        }
        if (link->kind == OST_LINK_SHM && ost_link_awaits(link, request, member) &&
            state_of(link, member) == OST_PEER_UNSEEN) {
            ost_error_append(cause, "; rank %d has not joined the job on this host%s", rank,
                             link->store_rendezvous.oob ? ""
                                                        : " (across hosts, set ORTHOSTRAT_STORE)");
            return;
        }
    }
}

void ost_liveness_describe_timeout(const ost_link *link, const ost_request *request, int64_t waited,
                                   ost_error *cause)
{
    ost_error_set(cause, OST_ERR_TIMEOUT, "timed out: rank %d waited %g s for ",
                  link->comm->job->settings.rank, (double)waited / (double)OST_SECOND);
    ost_link_blame_awaited(link, request, cause);
    if (link->kind == OST_LINK_ANY_SOURCE && cause->culprit_count > 1)
        ost_error_append(cause, "any of ");
    if (cause->culprit_count > 0)
        ost_error_append_culprits(cause);
    else if (link->kind == OST_LINK_SHM || request->lane->probe.replies)
        ost_error_append(cause, "%s, though no member is missing", link->backend->name);
    else if (link->kind == OST_LINK_NO_RENDEZVOUS)
        ost_error_append(cause,
                         "%s, which cannot tell whether a member is late, gone or in another call",
                         link->backend->name);
    else
        ost_error_append(cause, "the other members");
    if (link->pairwise)
        ost_error_append(cause, request->op.kind == OST_RECV ? " to send" : " to receive");
    explain_no_reply(link, request, cause);
    if (request->is_ordered)
        ost_error_append(cause, "; under this communi_parallel_mode, ranks must call their groups "
                                "in the same order");
    ost_strategies_hint(link, request, cause);
    ost_wait_chain_explain_timeout(request, cause);
}

bool ost_liveness_is_overdue(const ost_request *request, int64_t due_at, int64_t now)
{
    return now >= due_at && ost_remote_query_probe(request, due_at, false, now);
}

ost_status ost_liveness_inspect(ost_link *link, const ost_request *request, int64_t now,
                                ost_error *cause)
{
    const int64_t longest = ost_longest_timeout;
    const int64_t timeout = request->timeout < longest ? request->timeout : longest;
    const int64_t due_at = request->stalled_since + timeout;
    if (link->kind != OST_LINK_NO_RENDEZVOUS) {
        if (link->size > 1 && !link->transport)
            OST_TRY(ost_peers_check(link->comm->job->peers, cause));
        /* A transport that needs no more OOB messages outlives the store. */
        if (ost_link_uses_oob(link) && (!link->transport || link->backend->objects_only))
            OST_TRY(ost_oob_check(link->store_rendezvous.oob, cause));
        OST_TRY(ost_stall_check(request->lane, cause));
        const bool is_lost =
            find_lost_members(link, request, now - request->stalled_since, cause) != OST_OK;
        if (ost_remote_query_publish_stall(request, due_at, now) || is_lost || now >= due_at)
            OST_TRY(ost_strategies_compare(link, request, cause));
        if (is_lost)
            return OST_ERR_PEER_LOST;
    }
    if (now < due_at)
        return OST_OK;
    const bool awaits_stacks = ost_wait_chain_awaits_stacks(request, due_at, now);
    if (!ost_liveness_is_overdue(request, due_at, now) || awaits_stacks ||
        ost_remote_query_is_pending(request, due_at, now))
        return OST_OK;
    ost_liveness_describe_timeout(link, request, timeout, cause);
    return OST_ERR_TIMEOUT;
}

/* A member that left in good order may have done its part of a replay that is still running. */
ost_status ost_liveness_check_graphs(ost_link *link, int64_t now, ost_error *cause)
{
    for (int32_t member = 0; link->kind != OST_LINK_NO_RENDEZVOUS && member < link->size;
         member++) {
        const ost_peer_state state = state_of(link, member);
        if (state <= OST_PEER_ALIVE &&
            !ost_shm_rendezvous_was_left_by(&link->shm_rendezvous, member))
            continue;
        link->peer_lost_at = link->peer_lost_at ? link->peer_lost_at : now;
        if (state != OST_PEER_DIED && now - link->peer_lost_at < link->replay_timeout)
            continue;
        const int32_t rank = link->members[member].rank;
        ost_error_set(cause, OST_ERR_PEER_LOST, "rank %d %s", rank,
                      state == OST_PEER_DIED ? "died" : "closed the group, or exited");
        ost_error_blame(cause, rank);
        return OST_ERR_PEER_LOST;
    }
    return OST_OK;
}
