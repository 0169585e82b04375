#include "diagnose/wait_graph.h"

#include <stdlib.h>

#include "base/clock.h"
#include "record/fingerprint.h"

/* A shorter wait is not called a deadlock: the program may have set a short timeout, and may go on
 * after it. */
static const int64_t LONG_WAIT = 2500 * OST_MILLISECOND;
/* Long enough for the search for certain deadlocks to come first. */
static const int64_t SUSPECT_WAIT = 3500 * OST_MILLISECOND;

static int32_t find_or_add(ost_wait_graph *graph, ost_peers *peers, int32_t rank, int32_t via)
{
    for (int32_t i = 0; i < graph->rank_count; i++)
        if (graph->ranks[i].rank == rank)
            return i;
    if (graph->rank_count == OST_GRAPH_RANKS)
        return -1;
    graph->ranks[graph->rank_count] =
        (ost_graph_rank){.rank = rank, .record = ost_peers_record(peers, rank), .via = via};
    return graph->rank_count++;
}

static bool is_followed(const ost_stall *stall, int32_t slot, uint32_t awaited_stalls,
                        ost_wait_filter filter, int64_t now)
{
    const bool has_waiter = awaited_stalls >> slot & 1U;
    if (filter == OST_WAITS_CERTAIN)
        return has_waiter && now - stall->since >= LONG_WAIT && !stall->all_posted &&
               !stall->spans_hosts;
    if (filter == OST_WAITS_SUSPECT)
        return (has_waiter || (stall->on_device && !stall->overlaps)) &&
               now - stall->since >= SUSPECT_WAIT && !stall->all_posted &&
               !(stall->spans_hosts && stall->from_any) && !stall->is_attended;
    return has_waiter || (stall->is_ordered && awaited_stalls) ||
           (stall->on_device && (!stall->overlaps || filter == OST_WAITS_WITH_DEVICES));
}

/* Returns whether the wait leads anywhere. Its list may be older than a member's arrival. */
static bool follow(ost_wait_graph *graph, ost_peers *peers, ost_graph_wait *wait)
{
    const ost_stall *stall = &wait->stall;
    wait->awaited_count = 0;
    wait->is_complete = stall->absent_count < OST_LISTED_RANKS;
    for (int32_t i = 0; i < stall->absent_count; i++) {
        const ost_record *record = ost_peers_record(peers, stall->absent[i]);
        if (record && !stall->all_posted && !stall->from_any &&
            ost_record_has_posted(record, stall->tag, stall->peer_lane, stall->number))
            continue;
        const int32_t awaited = find_or_add(graph, peers, stall->absent[i], graph->wait_count);
        if (awaited >= 0)
            wait->awaited[wait->awaited_count++] = awaited;
        wait->is_complete &= awaited >= 0;
    }
    return wait->awaited_count > 0 || !wait->is_complete || stall->spans_hosts;
}

static void read_waits(ost_wait_graph *graph, ost_peers *peers, int32_t index,
                       ost_wait_filter filter, int64_t now)
{
    ost_graph_rank *each = &graph->ranks[index];
    each->first_wait = graph->wait_count;
    if (!each->record || ost_peers_state(peers, each->rank) != OST_PEER_ALIVE)
        return;
    uint32_t awaited_stalls = 0;
    for (size_t i = 0; i < OST_BLOCKED_THREADS; i++)
        awaited_stalls |= each->record->blocked_threads[i];
    for (int32_t slot = 0; slot < OST_STALLS && graph->wait_count < OST_GRAPH_WAITS; slot++) {
        ost_graph_wait *wait = &graph->waits[graph->wait_count];
        wait->owner = index;
        wait->slot = slot;
        if (ost_record_read_stall(each->record, slot, now, &wait->stall) &&
            is_followed(&wait->stall, slot, awaited_stalls, filter, now) &&
            follow(graph, peers, wait)) {
            graph->wait_count++;
            each->wait_count++;
        }
    }
}

ost_wait_graph *ost_wait_graph_build(ost_peers *peers, const int32_t *ranks, int32_t count,
                                     ost_wait_filter filter, int64_t now)
{
    ost_wait_graph *graph = malloc(sizeof *graph);
    if (!graph)
        return NULL;
    graph->rank_count = graph->wait_count = 0;
    for (int32_t i = 0; i < count; i++)
        find_or_add(graph, peers, ranks[i], -1);
    for (int32_t i = 0; filter != OST_WAITS_NONE && i < graph->rank_count; i++)
        read_waits(graph, peers, i, filter, now);
    return graph;
}

bool ost_describe_rank(ost_peers *peers, int32_t own, int32_t rank, char *text, size_t capacity)
{
    const ost_record *theirs = ost_peers_record(peers, rank);
    char details[192] = "";
    if (!theirs || !ost_fingerprint_describe_rank(theirs, rank, details, sizeof details))
        ost_fingerprint_describe_rank(ost_peers_record(peers, own), rank, details, sizeof details);
    ost_identity identity;
    if (theirs && ost_seqlock_read(&theirs->identity, &identity))
        ost_text_append(details, sizeof details, "%spid %d on %s", *details ? ", " : "",
                        identity.pid, identity.host);
    ost_text_append(text, capacity, *details ? "rank %d (%s)" : "rank %d%s", rank, details);
    return *details != '\0';
}
