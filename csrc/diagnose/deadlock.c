#include "diagnose/deadlock.h"

#include <stdlib.h>

#include "base/clock.h"
#include "diagnose/cycles.h"
#include "diagnose/member_sites.h"
#include "diagnose/root_cause.h"

static bool cannot_finish(const ost_wait_graph *graph, const ost_graph_wait *wait)
{
    if (!ost_cycle_holds(graph, wait))
        return false;
    /* A library may need only some members, so it could be waiting for a slow one alone. */
    for (int32_t i = 0; !wait->stall.needs_everyone && i < wait->awaited_count; i++)
        if (!wait->is_complete || !graph->ranks[wait->awaited[i]].is_stuck)
            return false;
    return true;
}

/* For a suspicion, one wait that cannot finish is enough. For certainty, each thread needs one. */
static bool is_held(const ost_wait_graph *graph, const ost_graph_rank *each, ost_wait_filter filter)
{
    uint32_t stalls = 0;
    for (int32_t w = each->first_wait; w < each->first_wait + each->wait_count; w++)
        if (cannot_finish(graph, &graph->waits[w]))
            stalls |= 1U << graph->waits[w].slot;
    if (filter == OST_WAITS_SUSPECT)
        return stalls != 0;
    int32_t held = 0;
    for (size_t i = 0; stalls && i < OST_BLOCKED_THREADS; i++)
        held += (each->record->blocked_threads[i] & stalls) != 0;
    return held > 0 && held >= each->record->threads;
}

/* A graph in which the ranks of a deadlock that includes `own` are marked, or NULL. */
static ost_wait_graph *find(ost_peers *peers, int32_t own, ost_wait_filter filter, int64_t now)
{
    ost_wait_graph *graph = ost_wait_graph_build(peers, &own, 1, filter, now);
    if (!graph)
        return NULL;
    for (int32_t i = 0; i < graph->rank_count; i++)
        graph->ranks[i].is_stuck = true;
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (int32_t i = graph->rank_count; i-- > 0;) {
            ost_graph_rank *each = &graph->ranks[i];
            if (each->is_stuck && !is_held(graph, each, filter)) {
                each->is_stuck = false;
                has_changed = true;
            }
        }
    }
    if (ost_cycles_isolate(graph) && graph->ranks[0].is_stuck)
        return graph;
    free(graph);
    return NULL;
}

static bool have_posted_nothing(const ost_wait_graph *graph, const uint64_t *posted)
{
    for (int32_t i = 0; i < graph->rank_count; i++)
        if (graph->ranks[i].is_stuck && graph->ranks[i].record->posted != posted[i])
            return false;
    return true;
}

/* A graph is not read atomically, so it counts only if a second one agrees and no rank has posted a
 * call in between. */
static bool is_confirmed(const ost_wait_graph *graph, ost_peers *peers, int32_t own)
{
    uint64_t posted[OST_GRAPH_RANKS] = {0};
    for (int32_t i = 0; i < graph->rank_count; i++)
        posted[i] = graph->ranks[i].is_stuck ? graph->ranks[i].record->posted : 0;
    ost_wait_graph *second = find(peers, own, OST_WAITS_CERTAIN, ost_now());
    const bool confirmed = second && have_posted_nothing(graph, posted);
    free(second);
    return confirmed;
}

static void describe_deadlock(ost_wait_graph *graph, ost_peers *peers, int32_t own,
                              ost_error *deadlock)
{
    ost_error_set(deadlock, OST_ERR_TIMEOUT, "deadlock: ");
    ost_cycle_describe(graph, peers, own, deadlock->message, sizeof deadlock->message);
    if (ost_root_cause_blame_cycles(graph, peers, own, deadlock)) {
        ost_error_append(deadlock, "; the likely cause is ");
        ost_error_append_culprits(deadlock);
    }
}

static ost_stall_slot *slot_of(const ost_wait_graph *graph, const ost_graph_wait *wait)
{
    return &graph->ranks[wait->owner].record->stalls[wait->slot];
}

static bool is_reported_already(const ost_wait_graph *graph)
{
    for (int32_t w = 0; w < graph->wait_count; w++)
        if (slot_of(graph, &graph->waits[w])->deadlocked_since == graph->waits[w].stall.since)
            return true;
    return false;
}

void ost_deadlock_search(ost_peers *peers, int32_t own, int64_t now)
{
    ost_wait_graph *graph = find(peers, own, OST_WAITS_CERTAIN, now);
    if (graph && is_confirmed(graph, peers, own) && !is_reported_already(graph)) {
        ost_error deadlock;
        describe_deadlock(graph, peers, own, &deadlock);
        ost_seqlock_write(&graph->ranks[0].record->deadlock, &deadlock);
        for (int32_t w = 0; w < graph->wait_count; w++) {
            const ost_graph_wait *wait = &graph->waits[w];
            if (!ost_cycle_holds(graph, wait))
                continue;
            ost_stall_slot *slot = slot_of(graph, wait);
            slot->detected_by = own;
            slot->deadlocked_since = wait->stall.since;
        }
        for (int32_t i = 0; i < graph->rank_count; i++)
            if (graph->ranks[i].is_stuck)
                ost_bell_ring(ost_peers_bell(peers, graph->ranks[i].rank));
    }
    free(graph);
}

/* Every rank of the cycle chooses the same wait: the oldest of the lowest rank. */
static bool claim_suspicion(const ost_wait_graph *graph)
{
    const ost_graph_wait *chosen = NULL;
    for (const ost_graph_wait *each = graph->waits; each < graph->waits + graph->wait_count; each++)
        if (ost_cycle_holds(graph, each) &&
            (!chosen || graph->ranks[each->owner].rank < graph->ranks[chosen->owner].rank ||
             (each->owner == chosen->owner && each->stall.since < chosen->stall.since)))
            chosen = each;
    return chosen && atomic_exchange(&slot_of(graph, chosen)->suspected_since,
                                     chosen->stall.since) != chosen->stall.since;
}

bool ost_deadlock_suspect(ost_peers *peers, int32_t own, int64_t now, ost_error *suspicion)
{
    ost_wait_graph *graph = find(peers, own, OST_WAITS_SUSPECT, now);
    const bool is_new = graph && !is_reported_already(graph) && claim_suspicion(graph);
    if (is_new) {
        describe_deadlock(graph, peers, own, suspicion);
        ost_member_sites_explain(peers, own, &(ost_own_call){0}, suspicion);
    }
    free(graph);
    return is_new;
}
