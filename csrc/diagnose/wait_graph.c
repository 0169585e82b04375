#include "diagnose/wait_graph.h"

#include <stdlib.h>

#include "base/clock.h"
#include "record/fingerprint.h"

/* A program that gives a call a short timeout, and then goes on, is left to do so. */
static const int64_t LONG_WAIT = 2500 * OST_MILLISECOND;

static int32_t find_or_add(ost_wait_graph *survey, ost_peers *peers, int32_t rank, int32_t via)
{
    for (int32_t i = 0; i < survey->rank_count; i++)
        if (survey->ranks[i].rank == rank)
            return i;
    if (survey->rank_count == OST_GRAPH_RANKS)
        return -1;
    survey->ranks[survey->rank_count] =
        (ost_graph_rank){.rank = rank, .record = ost_peers_record(peers, rank), .via = via};
    return survey->rank_count++;
}

static bool is_followed(const ost_stall *stall, int32_t slot, uint32_t slept_on,
                        ost_wait_filter following, int64_t now)
{
    const bool is_slept_on = slept_on >> slot & 1U;
    if (following == OST_FOLLOW_CERTAIN)
        return is_slept_on && now - stall->since >= LONG_WAIT && !stall->all_posted &&
               !stall->spans_hosts;
    return is_slept_on || (stall->is_ordered && slept_on) ||
           (stall->on_device && (!stall->overlaps || following == OST_FOLLOW_DEVICES));
}

/* Returns whether the wait leads anywhere. Its list may be older than a member's arrival. */
static bool follow(ost_wait_graph *survey, ost_peers *peers, ost_graph_wait *wait)
{
    const ost_stall *stall = &wait->stall;
    wait->awaited_count = 0;
    wait->is_complete = stall->absent_count < OST_LISTED_RANKS;
    for (int32_t i = 0; i < stall->absent_count; i++) {
        const ost_record *record = ost_peers_record(peers, stall->absent[i]);
        if (record && !stall->all_posted &&
            ost_record_has_posted(record, stall->tag, stall->members_lane, stall->number))
            continue;
        const int32_t awaited = find_or_add(survey, peers, stall->absent[i], survey->wait_count);
        if (awaited >= 0)
            wait->awaited[wait->awaited_count++] = awaited;
        wait->is_complete &= awaited >= 0;
    }
    return wait->awaited_count > 0 || !wait->is_complete || stall->spans_hosts;
}

static void read_waits(ost_wait_graph *survey, ost_peers *peers, int32_t index,
                       ost_wait_filter following, int64_t now)
{
    ost_graph_rank *each = &survey->ranks[index];
    each->first_wait = survey->wait_count;
    if (!each->record || ost_peers_state(peers, each->rank) != OST_PEER_ALIVE)
        return;
    uint32_t slept_on = 0;
    for (size_t i = 0; i < OST_BLOCKED_THREADS; i++)
        slept_on |= each->record->sleepers[i];
    for (int32_t slot = 0; slot < OST_STALLS && survey->wait_count < OST_GRAPH_WAITS; slot++) {
        ost_graph_wait *wait = &survey->waits[survey->wait_count];
        wait->owner = index;
        wait->slot = slot;
        if (ost_record_read_stall(each->record, slot, now, &wait->stall) &&
            is_followed(&wait->stall, slot, slept_on, following, now) &&
            follow(survey, peers, wait)) {
            survey->wait_count++;
            each->wait_count++;
        }
    }
}

ost_wait_graph *ost_wait_graph_build(ost_peers *peers, const int32_t *ranks, int32_t count,
                                     ost_wait_filter following, int64_t now)
{
    ost_wait_graph *survey = malloc(sizeof *survey);
    if (!survey)
        return NULL;
    survey->rank_count = survey->wait_count = 0;
    for (int32_t i = 0; i < count; i++)
        find_or_add(survey, peers, ranks[i], -1);
    for (int32_t i = 0; following != OST_FOLLOW_NOTHING && i < survey->rank_count; i++)
        read_waits(survey, peers, i, following, now);
    return survey;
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
