#include "diagnose/deadlock.h"

#include <stdlib.h>

#include "base/clock.h"
#include "diagnose/cycles.h"
#include "diagnose/root_cause.h"

static bool cannot_finish(const ost_wait_graph *survey, const ost_graph_wait *wait)
{
    if (!ost_cycle_holds(survey, wait))
        return false;
    /* A library may need only some members, so it could be waiting for a slow one alone. */
    for (int32_t i = 0; !wait->stall.needs_everyone && i < wait->awaited_count; i++)
        if (!wait->is_complete || !survey->ranks[wait->awaited[i]].is_stuck)
            return false;
    return true;
}

static bool are_all_threads_held(const ost_wait_graph *survey, const ost_graph_rank *each)
{
    uint32_t stalls = 0;
    for (int32_t w = each->first_wait; w < each->first_wait + each->wait_count; w++)
        if (cannot_finish(survey, &survey->waits[w]))
            stalls |= 1U << survey->waits[w].slot;
    int32_t held = 0;
    for (size_t i = 0; stalls && i < OST_BLOCKED_THREADS; i++)
        held += (each->record->sleepers[i] & stalls) != 0;
    return held > 0 && held >= each->record->threads;
}

/* A survey in which the ranks of a deadlock that includes `own` are marked, or NULL. */
static ost_wait_graph *find(ost_peers *peers, int32_t own, int64_t now)
{
    ost_wait_graph *survey = ost_wait_graph_build(peers, &own, 1, OST_FOLLOW_CERTAIN, now);
    if (!survey)
        return NULL;
    for (int32_t i = 0; i < survey->rank_count; i++)
        survey->ranks[i].is_stuck = true;
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (int32_t i = survey->rank_count; i-- > 0;) {
            ost_graph_rank *each = &survey->ranks[i];
            if (each->is_stuck && !are_all_threads_held(survey, each)) {
                each->is_stuck = false;
                has_changed = true;
            }
        }
    }
    if (ost_cycles_isolate(survey) && survey->ranks[0].is_stuck)
        return survey;
    free(survey);
    return NULL;
}

static bool have_posted_nothing(const ost_wait_graph *survey, const uint64_t *posted)
{
    for (int32_t i = 0; i < survey->rank_count; i++)
        if (survey->ranks[i].is_stuck && survey->ranks[i].record->posted != posted[i])
            return false;
    return true;
}

/* A survey is not taken in an instant, so it counts only if a second agrees and nobody has moved.
 */
static bool is_confirmed(const ost_wait_graph *survey, ost_peers *peers, int32_t own)
{
    uint64_t posted[OST_GRAPH_RANKS] = {0};
    for (int32_t i = 0; i < survey->rank_count; i++)
        posted[i] = survey->ranks[i].is_stuck ? survey->ranks[i].record->posted : 0;
    ost_wait_graph *second = find(peers, own, ost_now());
    const bool confirmed = second && have_posted_nothing(survey, posted);
    free(second);
    return confirmed;
}

static void word(ost_wait_graph *survey, ost_peers *peers, int32_t own, ost_error *verdict)
{
    ost_error_set(verdict, OST_ERR_TIMEOUT, "deadlock: ");
    ost_cycle_describe(survey, peers, own, verdict->message, sizeof verdict->message);
    if (ost_root_cause_blame_cycles(survey, peers, own, verdict)) {
        ost_error_append(verdict, "; the likely cause is ");
        ost_error_append_culprits(verdict);
    }
}

static ost_stall_slot *slot_of(const ost_wait_graph *survey, const ost_graph_wait *wait)
{
    return &survey->ranks[wait->owner].record->stalls[wait->slot];
}

static bool is_judged_already(const ost_wait_graph *survey)
{
    for (int32_t w = 0; w < survey->wait_count; w++)
        if (slot_of(survey, &survey->waits[w])->condemned == survey->waits[w].stall.since)
            return true;
    return false;
}

void ost_deadlock_search(ost_peers *peers, int32_t own, int64_t now)
{
    ost_wait_graph *survey = find(peers, own, now);
    if (survey && is_confirmed(survey, peers, own) && !is_judged_already(survey)) {
        ost_error verdict;
        word(survey, peers, own, &verdict);
        ost_seqlock_write(&survey->ranks[0].record->deadlock, &verdict);
        for (int32_t w = 0; w < survey->wait_count; w++) {
            const ost_graph_wait *wait = &survey->waits[w];
            if (!ost_cycle_holds(survey, wait))
                continue;
            ost_stall_slot *slot = slot_of(survey, wait);
            slot->judge = own;
            slot->condemned = wait->stall.since;
        }
        for (int32_t i = 0; i < survey->rank_count; i++)
            if (survey->ranks[i].is_stuck)
                ost_bell_ring(ost_peers_bell(peers, survey->ranks[i].rank));
    }
    free(survey);
}
