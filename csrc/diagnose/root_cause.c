#include "diagnose/root_cause.h"

#include <stdlib.h>

#include "base/clock.h"
#include "diagnose/cycles.h"

enum { STEPS_SHOWN = 6 };

#define TELL(lead, ...)          \
    ((lead)->has_details = true, \
     ost_text_append((lead)->description, sizeof(lead)->description, __VA_ARGS__))

static void tell_rank(const ost_chain_query *tracker, int32_t rank, ost_root_cause *lead)
{
    lead->has_details |= ost_describe_rank(tracker->peers, tracker->own, rank, lead->description,
                                           sizeof lead->description);
}

static void blame_all(const int32_t *ranks, int32_t count, ost_error *error)
{
    for (int32_t i = 0; i < count; i++)
        ost_error_blame(error, ranks[i]);
}

static void take_culprits(const ost_error *error, ost_root_cause *lead)
{
    lead->culprit_count =
        error->culprit_count < OST_LISTED_RANKS ? error->culprit_count : OST_LISTED_RANKS;
    memcpy(lead->culprits, error->culprits, (size_t)lead->culprit_count * sizeof *lead->culprits);
}

/* A failure of others' making, after which the rank has finished no call. One that `own` has raised
 * too does not explain why the rank stays away now. */
static bool read_excuse(ost_peers *peers, int32_t own, const ost_graph_rank *each,
                        ost_recorded_failure *failure)
{
    if (!each->record || !each->record->failure_stands ||
        !ost_seqlock_read(&each->record->failure, failure) || failure->error.culprit_count == 0 ||
        failure->error.status == OST_ERR_INTERRUPTED)
        return false;
    return each->rank == own ||
           ost_peers_record(peers, own)->failure_raised != failure->communicator;
}

static void tell_excuse(const ost_chain_query *tracker, int32_t rank,
                        const ost_recorded_failure *failure, ost_root_cause *lead)
{
    const ost_error *error = &failure->error;
    take_culprits(error, lead);
    TELL(lead, ", which %s on %s",
         error->status == OST_ERR_MISMATCH  ? "met a mismatch"
         : error->status == OST_ERR_TIMEOUT ? "timed out"
                                            : "failed",
         failure->label);
    const int32_t other = error->culprits[error->culprit_count > 1 && error->culprits[0] == rank];
    if (other == rank)
        return;
    TELL(lead, error->status == OST_ERR_MISMATCH ? " with " : " because of ");
    tell_rank(tracker, other, lead);
    if (ost_peers_record(tracker->peers, other) &&
        ost_peers_state(tracker->peers, other) == OST_PEER_DIED)
        TELL(lead, ", which died");
}

static double seconds_since(int64_t time)
{
    return (double)(ost_now() - time) / (double)OST_SECOND;
}

static bool is_looked_after(const ost_record *record)
{
    ost_stall stall;
    for (int32_t slot = 0; slot < OST_STALLS; slot++)
        if (ost_record_read_stall(record, slot, ost_now(), &stall))
            return true;
    return false;
}

static bool has_sleeper(const ost_record *record)
{
    for (size_t i = 0; i < OST_BLOCKED_THREADS; i++)
        if (record->sleepers[i])
            return true;
    return false;
}

static void tell_doings(const ost_record *record, ost_root_cause *lead)
{
    ost_identity identity;
    ost_recorded_call last;
    if (!ost_record_read_call(record, record->posted, &last)) {
        if (ost_seqlock_read(&record->identity, &identity))
            TELL(lead, ", which has been outside any call for %.1f s, ever since it joined",
                 seconds_since(identity.joined_at.time));
        return;
    }
    const ost_tick_scale scale = ost_record_scale(record);
    const bool runs = is_looked_after(record);
    const bool is_inside = has_sleeper(record) || (!last.ended_at && !runs);
    TELL(lead,
         !is_inside ? ", which has been outside any call for %.1f s, since "
         : runs     ? ", which has been busy for %.1f s in "
                    : ", which seems to be stopped or starved, %.1f s into ",
         seconds_since(ost_ticks_to_time(&scale, last.ended_at ? last.ended_at : last.began_at)));
    ost_call_describe(&last.call, lead->description, sizeof lead->description);
    ost_link_description link;
    if (ost_record_read_link(record, last.link, &link))
        TELL(lead, " on %s", link.label);
}

/* For a rank whose wait spans hosts, and is not known to await anyone on this one. */
static void lead_afar(const ost_chain_query *tracker, const ost_graph_rank *each,
                      const ost_stall *stall, ost_root_cause *lead)
{
    TELL(lead, ", which waits on %s for %s", stall->group,
         stall->lead.culprit_count ? stall->lead.description : "members on other hosts");
    lead->is_unfinished = stall->lead.is_unfinished || !*stall->lead.description;
    if (lead->is_unfinished && tracker->queries_remote)
        each->record->asked_at = ost_now();
    if (stall->lead.culprit_count) {
        lead->culprit_count = stall->lead.culprit_count;
        memcpy(lead->culprits, stall->lead.culprits, sizeof lead->culprits);
    }
}

/* False if the trail goes on within the survey. */
static bool find_end(const ost_chain_query *tracker, const ost_wait_graph *survey,
                     const ost_graph_rank *each, ost_root_cause *lead)
{
    for (int32_t w = each->first_wait; w < each->first_wait + each->wait_count; w++)
        if (survey->waits[w].awaited_count > 0 || !survey->waits[w].is_complete)
            return false;
    if (!each->record && tracker->oob && ost_oob_find_lead(tracker->oob, each->rank, lead) &&
        (!tracker->are_gone || lead->is_leaving))
        return true;
    *lead = (ost_root_cause){.culprit_count = 1, .culprits = {each->rank}};
    tell_rank(tracker, each->rank, lead);
    if (!each->record)
        return true;
    const ost_peer_state state = ost_peers_state(tracker->peers, each->rank);
    ost_recorded_failure failure;
    if (each->wait_count > 0)
        lead_afar(tracker, each, &survey->waits[each->first_wait].stall, lead);
    else if (read_excuse(tracker->peers, tracker->own, each, &failure))
        tell_excuse(tracker, each->rank, &failure, lead);
    else if (!tracker->are_gone && state != OST_PEER_ALIVE)
        TELL(lead, state == OST_PEER_DIED ? ", which died" : ", which has exited or shut down");
    else if (!tracker->are_gone)
        tell_doings(each->record, lead);
    return true;
}

/* The ranks before the one that the story is about. */
static void tell_way(const ost_wait_graph *survey, int32_t end, ost_root_cause *lead)
{
    int32_t way[OST_GRAPH_RANKS], steps = 0;
    for (int32_t at = end; survey->ranks[at].via >= 0; at = survey->waits[way[steps++]].owner)
        way[steps] = survey->ranks[at].via;
    for (int32_t told = 0; told < steps; told++) {
        const ost_graph_wait *wait = &survey->waits[way[steps - 1 - told]];
        if (told < STEPS_SHOWN || told == steps - 1)
            TELL(lead, "rank %d, which waits on %s for ", survey->ranks[wait->owner].rank,
                 wait->stall.group);
        else if (told == STEPS_SHOWN)
            TELL(lead, "others, and in the end for ");
    }
}

/* Blames the ends that are final, or if there are none, those that are still being looked into. */
static bool blame_ends(const ost_chain_query *tracker, const ost_wait_graph *survey,
                       ost_error *error, ost_root_cause *lead)
{
    int32_t told = -1;
    ost_root_cause end;
    ost_chain_query follower = *tracker;
    for (int32_t i = 0; i < survey->rank_count; i++) {
        if (!find_end(&follower, survey, &survey->ranks[i], &end))
            continue;
        /* One open trail is pursued at a time, or every group of a large job would be asking. */
        if (end.is_unfinished && follower.queries_remote && !survey->ranks[i].record)
            ost_oob_query_root_cause(tracker->oob, survey->ranks[i].rank);
        follower.queries_remote &= !end.is_unfinished;
        if (told < 0 || (lead->is_unfinished && !end.is_unfinished)) {
            *lead = (ost_root_cause){.is_unfinished = end.is_unfinished};
            tell_way(survey, told = i, lead);
            ost_text_append(lead->description, sizeof lead->description, "%s", end.description);
            lead->has_details |= end.has_details;
            error->culprit_count = 0;
        }
        if (end.is_unfinished == lead->is_unfinished)
            blame_all(end.culprits, end.culprit_count, error);
        ost_error_sort_culprits(error);
    }
    return told >= 0;
}

bool ost_root_cause_blame_cycles(ost_wait_graph *survey, ost_peers *peers, int32_t own,
                                 ost_error *error)
{
    ost_recorded_failure failure;
    for (int32_t i = 0; i < survey->rank_count; i++) {
        if (!survey->ranks[i].is_stuck || !read_excuse(peers, own, &survey->ranks[i], &failure))
            continue;
        blame_all(failure.error.culprits, failure.error.culprit_count, error);
        return true;
    }
    return ost_cycles_blame(survey, error);
}

/* A rank in the cycle keeps blaming those who are missing, unless the evidence points at fewer. */
static void blame_cycles(const ost_chain_query *tracker, ost_wait_graph *survey, ost_error *error,
                         ost_root_cause *lead)
{
    for (int32_t i = 0; i < survey->rank_count; i++)
        survey->ranks[i].is_stuck = true;
    if (!ost_cycles_isolate(survey))
        return;
    lead->is_cycle = true;
    TELL(lead, "rank %d, and there is a cycle: ", survey->ranks[0].rank);
    ost_cycle_describe(survey, tracker->peers, tracker->own, lead->description,
                       sizeof lead->description);
    bool is_in_it = false;
    for (int32_t i = 0; i < survey->rank_count; i++)
        is_in_it |= survey->ranks[i].is_stuck && survey->ranks[i].rank == tracker->own;
    ost_error found = {0};
    if (ost_root_cause_blame_cycles(survey, tracker->peers, tracker->own, &found) &&
        (!is_in_it || found.culprit_count < error->culprit_count)) {
        error->culprit_count = 0;
        blame_all(found.culprits, found.culprit_count, error);
    }
}

void ost_root_cause_find(const ost_chain_query *tracker, ost_error *error, ost_root_cause *lead)
{
    *lead = (ost_root_cause){0};
    const ost_error missing = *error;
    for (ost_wait_filter following = tracker->are_gone ? OST_FOLLOW_NOTHING : OST_FOLLOW_DEVICES;;
         following = OST_FOLLOW_BLOCKING) {
        ost_wait_graph *survey = ost_wait_graph_build(tracker->peers, missing.culprits,
                                                      missing.culprit_count, following, ost_now());
        const bool has_ends = survey && blame_ends(tracker, survey, error, lead);
        if (has_ends && survey->wait_count == 0 && missing.culprit_count > OST_GRAPH_RANKS)
            blame_all(missing.culprits + OST_GRAPH_RANKS, missing.culprit_count - OST_GRAPH_RANKS,
                      error);
        if (survey && !has_ends && following == OST_FOLLOW_BLOCKING)
            blame_cycles(tracker, survey, error, lead);
        free(survey);
        if (has_ends || following != OST_FOLLOW_DEVICES)
            break;
    }
    take_culprits(error, lead);
}

void ost_root_cause_of_self(const ost_chain_query *tracker, ost_root_cause *lead)
{
    ost_error start = {.culprit_count = 1, .culprits = {tracker->own}};
    ost_root_cause_find(tracker, &start, lead);
    lead->is_leaving = tracker->are_gone;
    ost_place place;
    if (ost_seqlock_read(&ost_peers_record(tracker->peers, tracker->own)->place, &place)) {
        lead->strategy = place.declaration.hash;
        lead->strategy_span = place.declaration.span;
        memcpy(lead->strategy_text, place.declaration.text, sizeof lead->strategy_text);
    }
}
