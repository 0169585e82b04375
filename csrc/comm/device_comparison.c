#include "comm/device_comparison.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/hash.h"
#include "comm/remote_query.h"

/* The longest that a certain mismatch stays unreported for want of its details. */
static const int64_t WAIT_FOR_DETAILS = 5 * OST_SECOND;

struct ost_histories {
    uint64_t key;
    ost_history of[]; /* for each member that shares it, and each of its lanes */
};

static int32_t count_lanes(const ost_link *link)
{
    return link->pairwise ? 2 : 1;
}

size_t ost_comparison_bytes(const ost_link *link)
{
    if (!link->backend->on_device || !link->comm->job->settings.check || link->size == 1 ||
        link->kind == OST_LINK_NO_RENDEZVOUS || link->comm->is_control)
        return 0;
    const int32_t sharers = link->kind == OST_LINK_SHM ? link->size : 1;
    return sizeof(ost_histories) + (size_t)(sharers * count_lanes(link)) * sizeof(ost_history);
}

static ost_history *history_of(const ost_link *link, int32_t member, bool receives)
{
    const int32_t sharer = link->kind == OST_LINK_SHM ? member : 0;
    return &link->histories->of[sharer * count_lanes(link) + receives];
}

void ost_comparison_attach(ost_link *link, void *area)
{
    if (ost_comparison_bytes(link) == 0)
        return;
    link->histories = area;
    for (int32_t lane = 0; lane < count_lanes(link); lane++)
        link->counters.histories[lane] = history_of(link, link->position, lane);
    link->caller = pthread_self();
    if (link->kind != OST_LINK_SHM)
        link->histories->key = link->store_rendezvous.session_id;
    else if (!link->histories->key)
        link->histories->key = ost_hash_add(link->tag, (uint64_t)ost_now()) | 1U;
}

static bool is_of_receives(const ost_lane *lane)
{
    return lane == &lane->link->lanes[1];
}

ost_history *ost_comparison_history(const ost_lane *lane)
{
    const ost_link *link = lane->link;
    if (!link->histories || (is_of_receives(lane) && !link->pairwise))
        return NULL;
    return history_of(link, link->position, is_of_receives(lane));
}

uint64_t ost_comparison_key(const ost_lane *lane)
{
    const ost_link *link = lane->link;
    const bool second_sends = link->pairwise && link->position != is_of_receives(lane);
    return ost_hash_add(link->histories->key, second_sends);
}

static uint64_t tag_of_excerpts(const ost_link *link)
{
    return ost_session_tag(link->store_rendezvous.session_id, 0);
}

static void send_excerpt(const ost_link *link, uint64_t number)
{
    const int32_t own = link->position;
    ost_excerpt excerpt;
    ost_history_read(history_of(link, own, false), number, link->members[own].rank, false,
                     &excerpt);
    const ost_oob_header header = {.tag = tag_of_excerpts(link), .values[2] = number};
    ost_oob_send(link->store_rendezvous.oob, link->members[1 - own].rank, header, &excerpt,
                 sizeof excerpt);
}

void ost_comparison_add(ost_link *link, ost_request *request)
{
    if (!link->histories)
        return;
    ost_lane *lane = request->lane;
    request->digest = ost_digest_of(&request->op, &request->call, link->tag + request->number);
    ost_digest_add(&lane->total, request->digest);
    ost_history_add(ost_comparison_history(lane),
                    &(ost_history_entry){request->call, lane->total.calls});
    if (!request->overlaps)
        lane->last_blocking = request->number;
    link->caller = pthread_self();
    if (!link->pairwise || !ost_is_comparison_due(request->number, true))
        return;
    request->compares_on_cpu = is_of_receives(lane);
    if (!is_of_receives(lane) && link->kind != OST_LINK_SHM)
        send_excerpt(link, request->number);
}

/* Compares the receives up to `number` with the excerpts that their sender has written. */
static ost_status read_excerpts(ost_lane *lane, uint64_t number, ost_error *cause)
{
    const ost_link *link = lane->link;
    const int32_t own = link->position;
    for (ost_oob_message *message;
         (message =
              ost_oob_take_below(link->store_rendezvous.oob, tag_of_excerpts(link), number + 1));) {
        ost_excerpt both[2] = {0};
        if (message->body_bytes == sizeof *both)
            memcpy(both, message->body, sizeof *both);
        free(message);
        if (!ost_excerpt_is_valid(both))
            continue;
        both[0].rank = link->members[1 - own].rank;
        ost_history_read(ost_comparison_history(lane), both[0].last, link->members[own].rank, true,
                         &both[1]);
        if (ost_excerpts_compare(both, 2, cause) == OST_ERR_MISMATCH)
            return OST_ERR_MISMATCH;
        lane->matched = both[0].last;
    }
    return OST_OK;
}

/* Returns the members' excerpts, to be freed, or NULL if they cannot be had. */
static ost_excerpt *collect_excerpts(const ost_lane *lane, uint64_t number)
{
    const ost_link *link = lane->link;
    const ost_excerpt *answers = lane->probe.excerpts;
    const int32_t size = link->size;
    ost_excerpt *excerpts =
        link->kind == OST_LINK_SHM || answers ? malloc((size_t)size * sizeof *excerpts) : NULL;
    for (int32_t member = 0; excerpts && member < size; member++) {
        const bool is_own = member == link->position;
        const bool receives = link->pairwise && is_own == is_of_receives(lane);
        if (is_own || link->kind == OST_LINK_SHM)
            ost_history_read(history_of(link, member, receives), number, link->members[member].rank,
                             receives, &excerpts[member]);
        else
            excerpts[member] = answers[member];
    }
    return excerpts;
}

ost_status ost_comparison_inspect(ost_lane *lane, uint64_t number, ost_error *cause)
{
    if (is_of_receives(lane) && ost_comparison_history(lane) && lane->link->kind != OST_LINK_SHM)
        OST_TRY(read_excerpts(lane, number, cause));
    ost_excerpt *excerpts = number > lane->matched && ost_comparison_history(lane)
                                ? collect_excerpts(lane, number)
                                : NULL;
    if (!excerpts)
        return OST_OK;
    const int32_t size = lane->link->size;
    ost_error found;
    const ost_status status = ost_excerpts_compare(excerpts, size, &found);
    bool is_whole = status == OST_OK;
    for (int32_t member = 0; member < size; member++)
        is_whole &= excerpts[member].last == number;
    lane->matched = is_whole ? number : lane->matched;
    free(excerpts);
    if (status != OST_ERR_MISMATCH)
        return OST_OK;
    *cause = found;
    return status;
}

ost_status ost_comparison_inspect_all(ost_comm *comm, ost_error *cause)
{
    for (ost_link *link = comm->links; link; link = link->next) {
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++) {
            const ost_history *history = ost_comparison_history(&link->lanes[i]);
            if (history)
                OST_TRY(ost_comparison_inspect(&link->lanes[i], history->count, cause));
        }
    }
    return OST_OK;
}

ost_status ost_comparison_explain(const ost_request *request, ost_error *cause)
{
    OST_TRY(ost_comparison_inspect(request->lane, request->number, cause));
    if (request->agreement != OST_CALLS_DIFFER)
        return OST_OK;
    const ost_link *link = request->lane->link;
    ost_error_set(cause, OST_ERR_MISMATCH, "the members disagree on this call%s",
                  link->histories ? " or an earlier one, and check=True would say how"
                                  : " or a send before it, or one of them has aborted it");
    for (int32_t member = 0; link->histories && member < link->size; member++)
        ost_error_blame(cause, link->members[member].rank);
    cause->is_late = true;
    return OST_ERR_MISMATCH;
}

/* A sender's excerpt takes a while through the store. Receives go on meanwhile, for one interval at
 * most. */
static bool awaits_excerpt(const ost_request *request, ost_error *cause)
{
    const ost_lane *lane = request->lane;
    return lane->link->pairwise && lane->link->kind != OST_LINK_SHM &&
           request->number >= lane->matched + OST_COMPARISON_INTERVAL &&
           ost_oob_check(lane->link->store_rendezvous.oob, cause) == OST_OK;
}

/* Every member has just run the call, so one that sent no history is slow to reply, or has already
 * failed the group and its report is on the way. Either will name the call. */
static bool awaits_details(const ost_request *request, int64_t now)
{
    const ost_link *link = request->lane->link;
    const ost_excerpt *excerpts = request->lane->probe.excerpts;
    if (request->agreement != OST_CALLS_DIFFER || !link->histories || !ost_link_uses_oob(link) ||
        now - request->mismatch_suspected_at > WAIT_FOR_DETAILS)
        return false;
    for (int32_t member = 0; member < link->size; member++)
        if (member != link->position && (!excerpts || excerpts[member].last == 0))
            return true;
    return false;
}

ost_step ost_comparison_resolve(ost_request *request, ost_error *cause)
{
    const ost_link *link = request->lane->link;
    /* OST_CALLS_MAY_DIFFER can come up at every comparison of a correct program, so only one member
     * probes for it. */
    const bool asks =
        request->agreement == OST_CALLS_DIFFER || (!link->pairwise && link->position == 0);
    const int64_t now = ost_now();
    if (!request->mismatch_suspected_at) {
        request->mismatch_suspected_at = now;
        /* Replies from before the members made this call would not hold it. */
        if (request->agreement == OST_CALLS_DIFFER)
            ost_probe_free(&request->lane->probe);
    }
    if (asks && !ost_remote_query_probe(request, request->mismatch_suspected_at, false, now))
        return OST_STEP_BLOCKED;
    if (awaits_details(request, now))
        return OST_STEP_BLOCKED;
    if (ost_comparison_explain(request, cause) != OST_OK)
        return OST_STEP_FAILED;
    if (awaits_excerpt(request, cause))
        return OST_STEP_BLOCKED;
    request->agreement = OST_CALLS_AGREE;
    request->compares_on_cpu = false;
    return OST_STEP_ADVANCED;
}
