#include "diagnose/cycles.h"

enum { STEPS_SHOWN = 6 };

static int32_t count_stuck(const ost_wait_graph *graph, const ost_graph_wait *wait)
{
    int32_t count = 0;
    for (int32_t i = 0; i < wait->awaited_count; i++)
        count += graph->ranks[wait->awaited[i]].is_stuck;
    return count;
}

bool ost_cycle_holds(const ost_wait_graph *graph, const ost_graph_wait *wait)
{
    return graph->ranks[wait->owner].is_stuck && count_stuck(graph, wait) > 0;
}

bool ost_cycles_isolate(ost_wait_graph *graph)
{
    for (;;) {
        bool waits[OST_GRAPH_RANKS] = {0}, is_awaited[OST_GRAPH_RANKS] = {0};
        for (const ost_graph_wait *each = graph->waits; each < graph->waits + graph->wait_count;
             each++) {
            if (!ost_cycle_holds(graph, each))
                continue;
            waits[each->owner] = true;
            for (int32_t i = 0; i < each->awaited_count; i++)
                is_awaited[each->awaited[i]] = true;
        }
        bool has_changed = false, remain = false;
        for (int32_t i = 0; i < graph->rank_count; i++) {
            const bool stays = waits[i] && is_awaited[i];
            has_changed |= graph->ranks[i].is_stuck != stays;
            remain |= graph->ranks[i].is_stuck = stays;
        }
        if (!has_changed)
            return remain;
    }
}

/* The evidence that the absent members of one call are the ones at fault. */
typedef struct {
    bool frees_all; /* no cycle would be left, had they come */
    int32_t count;
    uint64_t latest;
    int32_t present;
    bool pairwise;
} evidence;

static evidence weigh(ost_wait_graph *graph, const ost_graph_wait *wait)
{
    evidence found = {.count = count_stuck(graph, wait),
                      .latest = wait->stall.latest,
                      .present = wait->stall.present,
                      .pairwise = wait->stall.pairwise};
    bool was_stuck[OST_GRAPH_RANKS];
    for (int32_t i = 0; i < graph->rank_count; i++)
        was_stuck[i] = graph->ranks[i].is_stuck;
    for (int32_t i = 0; i < wait->awaited_count; i++)
        graph->ranks[wait->awaited[i]].is_stuck = false;
    found.frees_all = !ost_cycles_isolate(graph);
    for (int32_t i = 0; i < graph->rank_count; i++)
        graph->ranks[i].is_stuck = was_stuck[i];
    return found;
}

/* Above 0 if `a` is the likelier cause. A fault in few ranks is likelier than one in many. And as
 * the ranks run one program, the call that comes first in it is the one that was missed. */
static int compare(evidence a, evidence b, bool by_order)
{
    if (a.frees_all != b.frees_all)
        return a.frees_all ? 1 : -1;
    if (a.count != b.count)
        return a.count < b.count ? 1 : -1;
    if (by_order && a.latest != b.latest)
        return a.latest < b.latest ? 1 : -1;
    /* Members that have no part in a transfer come to the next collective whoever is right. */
    return a.pairwise == b.pairwise ? a.present - b.present : 0;
}

bool ost_cycles_blame(ost_wait_graph *graph, ost_error *error)
{
    /* How many calls one stage of a pipeline has made says nothing about another's. */
    bool by_order = false;
    for (int32_t w = 0; w < graph->wait_count; w++)
        by_order |= ost_cycle_holds(graph, &graph->waits[w]) && !graph->waits[w].stall.pairwise;
    bool is_blamed[OST_GRAPH_RANKS] = {0}, is_clear = true;
    evidence best = {.count = INT32_MAX};
    for (int32_t w = 0; w < graph->wait_count; w++) {
        const ost_graph_wait *wait = &graph->waits[w];
        if (!ost_cycle_holds(graph, wait))
            continue;
        const evidence found = weigh(graph, wait);
        const int order = compare(found, best, by_order);
        if (order < 0)
            continue;
        if (order > 0)
            memset(is_blamed, 0, sizeof is_blamed);
        best = found;
        for (int32_t i = 0; i < wait->awaited_count; i++)
            is_blamed[wait->awaited[i]] |= graph->ranks[wait->awaited[i]].is_stuck;
        /* With one rank on each side, either may be at fault. */
        is_blamed[wait->owner] |= found.present == 1;
        is_clear = (order > 0 || is_clear) && found.present > 1;
    }
    for (int32_t i = 0; i < graph->rank_count; i++)
        if (is_blamed[i])
            ost_error_blame(error, graph->ranks[i].rank);
    ost_error_sort_culprits(error);
    return is_clear;
}

/* A stuck rank's first wait that holds, and the first stuck rank that it awaits. */
static const ost_graph_wait *step(const ost_wait_graph *graph, int32_t *at)
{
    const ost_graph_wait *wait = &graph->waits[graph->ranks[*at].first_wait];
    while (!ost_cycle_holds(graph, wait))
        wait++;
    const int32_t *awaited = wait->awaited;
    while (!graph->ranks[*awaited].is_stuck)
        awaited++;
    *at = *awaited;
    return wait;
}

void ost_cycle_describe(const ost_wait_graph *graph, ost_peers *peers, int32_t own, char *text,
                        size_t capacity)
{
    int32_t start = 0;
    while (!graph->ranks[start].is_stuck)
        start++;
    for (bool is_seen[OST_GRAPH_RANKS] = {0}; !is_seen[start]; step(graph, &start))
        is_seen[start] = true;
    ost_describe_rank(peers, own, graph->ranks[start].rank, text, capacity);
    for (int32_t at = start, steps = 0; steps == 0 || at != start; steps++) {
        const ost_graph_wait *wait = step(graph, &at);
        if (steps >= STEPS_SHOWN) {
            ost_text_append(text, capacity, ", and so on back to rank %d",
                            graph->ranks[start].rank);
            return;
        }
        ost_text_append(text, capacity, "%s waits in %s on %s", steps ? ", which" : "",
                        wait->stall.call, wait->stall.group);
        ost_site_describe(&graph->ranks[wait->owner].record->lines, wait->stall.site, " at ", text,
                          capacity);
        ost_text_append(text, capacity, " for ");
        if (at == start)
            ost_text_append(text, capacity, "rank %d", graph->ranks[at].rank);
        else
            ost_describe_rank(peers, own, graph->ranks[at].rank, text, capacity);
    }
}
