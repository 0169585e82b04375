#include "diagnose/root_cause.h"

#include <stdlib.h>

#include "base/clock.h"
#include "diagnose/cycles.h"

enum { STEPS_SHOWN = 6 };

#define DESCRIBE(root_cause, ...)      \
    ((root_cause)->has_details = true, \
     ost_text_append((root_cause)->description, sizeof(root_cause)->description, __VA_ARGS__))

static void describe_rank(const ost_chain_query *query, int32_t rank, ost_root_cause *root_cause)
{
    root_cause->has_details |= ost_describe_rank(
        query->peers, query->own, rank, root_cause->description, sizeof root_cause->description);
}

static void blame_all(const int32_t *ranks, int32_t count, ost_error *error)
{
    for (int32_t i = 0; i < count; i++)
        ost_error_blame(error, ranks[i]);
}

static void take_culprits(const ost_error *error, ost_root_cause *root_cause)
{
    root_cause->culprit_count =
        error->culprit_count < OST_LISTED_RANKS ? error->culprit_count : OST_LISTED_RANKS;
    memcpy(root_cause->culprits, error->culprits,
           (size_t)root_cause->culprit_count * sizeof *root_cause->culprits);
}

/* Reads a failure that other ranks caused, after which this rank has finished no call. A failure
 * that `own` has raised too does not explain why the rank is absent now. */
static bool read_earlier_failure(ost_peers *peers, int32_t own, const ost_graph_rank *each,
                                 ost_recorded_failure *failure)
{
    if (!each->record || !each->record->unrecovered_failure ||
        !ost_seqlock_read(&each->record->failure, failure) || failure->error.culprit_count == 0 ||
        failure->error.status == OST_ERR_INTERRUPTED)
        return false;
    return each->rank == own ||
           ost_peers_record(peers, own)->failure_raised != failure->communicator;
}

static void describe_earlier_failure(const ost_chain_query *query, int32_t rank,
                                     const ost_recorded_failure *failure,
                                     ost_root_cause *root_cause)
{
    const ost_error *error = &failure->error;
    take_culprits(error, root_cause);
    DESCRIBE(root_cause, ", which %s on %s",
             error->status == OST_ERR_MISMATCH  ? "met a mismatch"
             : error->status == OST_ERR_TIMEOUT ? "timed out"
                                                : "failed",
             failure->site.label);
    const int32_t other = error->culprits[error->culprit_count > 1 && error->culprits[0] == rank];
    if (other == rank)
        return;
    DESCRIBE(root_cause, error->status == OST_ERR_MISMATCH ? " with " : " because of ");
    describe_rank(query, other, root_cause);
    if (ost_peers_record(query->peers, other) &&
        ost_peers_state(query->peers, other) == OST_PEER_DIED)
        DESCRIBE(root_cause, ", which died");
}

static double seconds_since(int64_t time)
{
    return (double)(ost_now() - time) / (double)OST_SECOND;
}

static bool is_polling(const ost_record *record)
{
    ost_stall stall;
    for (int32_t slot = 0; slot < OST_STALLS; slot++)
        if (ost_record_read_stall(record, slot, ost_now(), &stall))
            return true;
    return false;
}

static bool has_blocked_thread(const ost_record *record)
{
    for (size_t i = 0; i < OST_BLOCKED_THREADS; i++)
        if (record->blocked_threads[i])
            return true;
    return false;
}

static void describe_site(const ost_record *record, ost_site site, ost_root_cause *root_cause)
{
    ost_site_describe(&record->lines, site, " at ", root_cause->description,
                      sizeof root_cause->description);
}

static void describe_stack(const ost_record *record, ost_root_cause *root_cause)
{
    ost_stack stack;
    if (ost_stack_is_overdue(&record->stack)) {
        DESCRIBE(
            root_cause,
            "; it gives no stack, so it is stopped, starved, or in native code that holds the GIL");
    } else if (ost_record_read_stack(record, &stack)) {
        char text[OST_STACK_TEXT_BYTES] = "";
        ost_stack_describe(&stack, text, sizeof text);
        DESCRIBE(root_cause, "; it is now at %s", text);
    }
}

static void describe_activity(const ost_record *record, ost_root_cause *root_cause)
{
    ost_identity identity;
    ost_recorded_call last;
    if (!ost_record_read_call(record, record->posted, &last)) {
        if (ost_seqlock_read(&record->identity, &identity))
            DESCRIBE(root_cause,
                     ", which has been outside any call for %.1f s, ever since it joined",
                     seconds_since(identity.joined_at.time));
        describe_stack(record, root_cause);
        return;
    }
    const ost_tick_scale scale = ost_record_scale(record);
    const bool runs = is_polling(record);
    const bool is_inside = has_blocked_thread(record) || (!last.ended_at && !runs);
    DESCRIBE(
        root_cause,
        !is_inside ? ", which has been outside any call for %.1f s, since "
        : runs     ? ", which has been busy for %.1f s in "
                   : ", which seems to be stopped or starved, %.1f s into ",
        seconds_since(ost_ticks_to_time(&scale, last.ended_at ? last.ended_at : last.began_at)));
    ost_call_describe(&last.call, root_cause->description, sizeof root_cause->description);
    ost_link_description link;
    if (ost_record_read_link(record, last.link, &link))
        DESCRIBE(root_cause, " on %s", link.label);
    describe_site(record, last.site, root_cause);
    /* Its last call may be an asynchronous one that has only just been posted. */
    if (!has_blocked_thread(record) && (!is_inside || !ost_stack_is_overdue(&record->stack)))
        describe_stack(record, root_cause);
}

/* For a rank whose wait spans hosts, and is not known to await anyone on this one. */
static void describe_inter_node_wait(const ost_chain_query *query, const ost_graph_rank *each,
                                     const ost_stall *stall, ost_root_cause *root_cause)
{
    const uint32_t *later = stall->root_cause.crossings;
    root_cause->crossings[0] = (uint32_t)each->rank + 1;
    size_t count = 0;
    while (count + 1 < OST_LISTED_RANKS && later[count] && later[count] != *root_cause->crossings)
        count++;
    DESCRIBE(root_cause, ", which waits on %s", stall->group);
    describe_site(each->record, stall->site, root_cause);
    /* The rest of such a chain would only repeat it. */
    if (count > 0 && later[count] == *root_cause->crossings) {
        DESCRIBE(root_cause, " in a deadlock between hosts, with rank %u", later[0] - 1);
        for (size_t i = 1; i < count; i++)
            DESCRIBE(root_cause, " and rank %u", later[i] - 1);
    } else {
        memcpy(root_cause->crossings + 1, later, count * sizeof *later);
        DESCRIBE(root_cause, " for %s",
                 stall->root_cause.culprit_count ? stall->root_cause.description
                                                 : "members on other hosts");
    }
    root_cause->is_unfinished = stall->root_cause.is_unfinished || !*stall->root_cause.description;
    if (root_cause->is_unfinished && query->queries_remote)
        each->record->asked_at = ost_now();
    if (stall->root_cause.culprit_count) {
        root_cause->culprit_count = stall->root_cause.culprit_count;
        memcpy(root_cause->culprits, stall->root_cause.culprits, sizeof root_cause->culprits);
    }
}

/* False if the chain goes on within the graph. */
static bool find_end(const ost_chain_query *query, const ost_wait_graph *graph,
                     const ost_graph_rank *each, ost_root_cause *root_cause)
{
    for (int32_t w = each->first_wait; w < each->first_wait + each->wait_count; w++)
        if (graph->waits[w].awaited_count > 0 || !graph->waits[w].is_complete)
            return false;
    if (!each->record && query->oob &&
        ost_oob_find_root_cause(query->oob, each->rank, root_cause) &&
        (!query->are_gone || root_cause->is_leaving))
        return true;
    *root_cause = (ost_root_cause){.culprit_count = 1, .culprits = {each->rank}};
    describe_rank(query, each->rank, root_cause);
    if (!each->record)
        return true;
    const ost_peer_state state = ost_peers_state(query->peers, each->rank);
    ost_recorded_failure failure;
    if (each->wait_count > 0)
        describe_inter_node_wait(query, each, &graph->waits[each->first_wait].stall, root_cause);
    else if (read_earlier_failure(query->peers, query->own, each, &failure))
        describe_earlier_failure(query, each->rank, &failure, root_cause);
    else if (!query->are_gone && state != OST_PEER_ALIVE)
        DESCRIBE(root_cause,
                 state == OST_PEER_DIED ? ", which died" : ", which has exited or shut down");
    else if (!query->are_gone)
        describe_activity(each->record, root_cause);
    return true;
}

/* Describes the ranks of the chain before its `end`. */
static void describe_chain(const ost_wait_graph *graph, int32_t end, ost_root_cause *root_cause)
{
    int32_t way[OST_GRAPH_RANKS], steps = 0;
    for (int32_t at = end; graph->ranks[at].via >= 0; at = graph->waits[way[steps++]].owner)
        way[steps] = graph->ranks[at].via;
    for (int32_t described = 0; described < steps; described++) {
        const ost_graph_wait *wait = &graph->waits[way[steps - 1 - described]];
        if (described < STEPS_SHOWN || described == steps - 1) {
            const ost_graph_rank *owner = &graph->ranks[wait->owner];
            DESCRIBE(root_cause, "rank %d, which waits on %s", owner->rank, wait->stall.group);
            describe_site(owner->record, wait->stall.site, root_cause);
            DESCRIBE(root_cause, " for ");
        } else if (described == STEPS_SHOWN) {
            DESCRIBE(root_cause, "others, and in the end for ");
        }
    }
}

/* Blames the ends that are final, or if there are none, those that are still being looked into. */
static bool blame_ends(const ost_chain_query *query, const ost_wait_graph *graph, ost_error *error,
                       ost_root_cause *root_cause)
{
    int32_t described = -1;
    ost_root_cause end;
    ost_chain_query narrowed = *query;
    for (int32_t i = 0; i < graph->rank_count; i++) {
        if (!find_end(&narrowed, graph, &graph->ranks[i], &end))
            continue;
        /* One unfinished chain is queried at a time, or every group of a large job would send
         * queries. */
        if (end.is_unfinished && narrowed.queries_remote && !graph->ranks[i].record)
            ost_oob_query_root_cause(query->oob, graph->ranks[i].rank);
        narrowed.queries_remote &= !end.is_unfinished;
        if (described < 0 || (root_cause->is_unfinished && !end.is_unfinished)) {
            *root_cause = (ost_root_cause){.is_unfinished = end.is_unfinished};
            describe_chain(graph, described = i, root_cause);
            ost_text_append(root_cause->description, sizeof root_cause->description, "%s",
                            end.description);
            root_cause->has_details |= end.has_details;
            memcpy(root_cause->crossings, end.crossings, sizeof end.crossings);
            error->culprit_count = 0;
        }
        if (end.is_unfinished == root_cause->is_unfinished)
            blame_all(end.culprits, end.culprit_count, error);
        ost_error_sort_culprits(error);
    }
    return described >= 0;
}

bool ost_root_cause_blame_cycles(ost_wait_graph *graph, ost_peers *peers, int32_t own,
                                 ost_error *error)
{
    ost_recorded_failure failure;
    for (int32_t i = 0; i < graph->rank_count; i++) {
        if (!graph->ranks[i].is_stuck ||
            !read_earlier_failure(peers, own, &graph->ranks[i], &failure))
            continue;
        blame_all(failure.error.culprits, failure.error.culprit_count, error);
        return true;
    }
    return ost_cycles_blame(graph, error);
}

/* A rank in the cycle keeps blaming those who are missing, unless the evidence points at fewer. */
static void blame_cycles(const ost_chain_query *query, ost_wait_graph *graph, ost_error *error,
                         ost_root_cause *root_cause)
{
    for (int32_t i = 0; i < graph->rank_count; i++)
        graph->ranks[i].is_stuck = true;
    if (!ost_cycles_isolate(graph))
        return;
    root_cause->is_cycle = true;
    DESCRIBE(root_cause, "rank %d, and there is a cycle: ", graph->ranks[0].rank);
    ost_cycle_describe(graph, query->peers, query->own, root_cause->description,
                       sizeof root_cause->description);
    bool is_in_it = false;
    for (int32_t i = 0; i < graph->rank_count; i++)
        is_in_it |= graph->ranks[i].is_stuck && graph->ranks[i].rank == query->own;
    ost_error found = {0};
    if (ost_root_cause_blame_cycles(graph, query->peers, query->own, &found) &&
        (!is_in_it || found.culprit_count < error->culprit_count)) {
        error->culprit_count = 0;
        blame_all(found.culprits, found.culprit_count, error);
    }
}

void ost_root_cause_find(const ost_chain_query *query, ost_error *error, ost_root_cause *root_cause)
{
    *root_cause = (ost_root_cause){0};
    const ost_error missing = *error;
    for (ost_wait_filter filter = query->are_gone ? OST_WAITS_NONE : OST_WAITS_WITH_DEVICES;;
         filter = OST_WAITS_BLOCKING) {
        ost_wait_graph *graph = ost_wait_graph_build(query->peers, missing.culprits,
                                                     missing.culprit_count, filter, ost_now());
        const bool has_ends = graph && blame_ends(query, graph, error, root_cause);
        if (has_ends && graph->wait_count == 0 && missing.culprit_count > OST_GRAPH_RANKS)
            blame_all(missing.culprits + OST_GRAPH_RANKS, missing.culprit_count - OST_GRAPH_RANKS,
                      error);
        if (graph && !has_ends && filter == OST_WAITS_BLOCKING)
            blame_cycles(query, graph, error, root_cause);
        free(graph);
        if (has_ends || filter != OST_WAITS_WITH_DEVICES)
            break;
    }
    take_culprits(error, root_cause);
}

bool ost_root_cause_ask_for_stacks(ost_peers *peers, const int32_t *ranks, int32_t count,
                                   int64_t since)
{
    ost_wait_graph *graph =
        ost_wait_graph_build(peers, ranks, count, OST_WAITS_WITH_DEVICES, ost_now());
    bool is_pending = false;
    for (int32_t i = 0; graph && i < graph->rank_count; i++) {
        const ost_graph_rank *each = &graph->ranks[i];
        if (each->record && each->wait_count == 0 && !has_blocked_thread(each->record) &&
            ost_peers_state(peers, each->rank) == OST_PEER_ALIVE)
            is_pending |= ost_stack_ask(&each->record->stack, since);
    }
    free(graph);
    return is_pending;
}

void ost_root_cause_of_self(const ost_chain_query *query, ost_root_cause *root_cause)
{
    ost_error start = {.culprit_count = 1, .culprits = {query->own}};
    ost_root_cause_find(query, &start, root_cause);
    root_cause->is_leaving = query->are_gone;
    ost_strategy_position place;
    if (ost_seqlock_read(&ost_peers_record(query->peers, query->own)->place, &place)) {
        root_cause->strategy = place.fingerprint.hash;
        root_cause->strategy_span = place.fingerprint.span;
        memcpy(root_cause->strategy_text, place.fingerprint.text, sizeof root_cause->strategy_text);
    }
}
