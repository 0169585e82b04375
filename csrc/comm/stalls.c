#include "comm/stalls.h"

#include <stdio.h>

#include "base/clock.h"
#include "comm/record_hooks.h"
#include "diagnose/deadlock.h"

static const int64_t PUBLISH_AFTER = 20 * OST_MILLISECOND;
static const int64_t REPUBLISH_INTERVAL = 200 * OST_MILLISECOND;
static const int64_t SEARCH_INTERVAL = 500 * OST_MILLISECOND;
/* By then a certain deadlock has failed its calls. */
static const int64_t SUSPECT_AFTER = 4 * OST_SECOND;

static ost_stall_slot *take_slot(ost_record *record)
{
    for (int32_t slot = 0; slot < OST_STALLS; slot++)
        if (!record->stalls[slot].is_taken &&
            !atomic_exchange(&record->stalls[slot].is_taken, true))
            return &record->stalls[slot];
    return NULL;
}

static void add_absent(ost_stall *stall, int32_t rank)
{
    if (stall->absent_count < OST_LISTED_RANKS)
        stall->absent[stall->absent_count++] = rank;
}

static void list_absent_members(const ost_link *link, const ost_request *request, ost_stall *stall)
{
    for (int32_t member = 0; member < link->size; member++) {
        const int32_t rank = link->members[member].rank;
        const ost_record *record = ost_peers_record(link->comm->peers, rank);
        if (!record && link->kind != OST_LINK_SHM) {
            stall->spans_hosts = true;
        } else if (record &&
                   (member == link->position ||
                    ost_record_has_posted(record, stall->tag, stall->peer_lane, stall->number))) {
            const uint64_t posted = record->posted;
            stall->latest = posted > stall->latest ? posted : stall->latest;
            stall->present++;
        } else if (!ost_shm_rendezvous_was_left_by(&link->shm_rendezvous, member)) {
            add_absent(stall, rank);
        }
    }
    stall->all_posted = stall->absent_count == 0;
    for (int32_t member = 0; stall->all_posted && link->kind == OST_LINK_SHM && member < link->size;
         member++)
        if (ost_link_awaits(link, request, member))
            add_absent(stall, link->members[member].rank);
}

/* A send that is posted, though its pair may still be connecting, will finish the receive. */
static void list_possible_senders(const ost_link *link, ost_stall *stall)
{
    const ost_comm *comm = link->comm;
    stall->from_any = true;
    stall->needs_everyone = false;
    stall->present = 1;
    stall->latest = link->record->posted;
    for (int32_t member = 0; member < link->size; member++) {
        if (member == link->position || link->has_left[member])
            continue;
        const int32_t rank = link->members[member].rank;
        const ost_record *record = ost_peers_record(comm->peers, rank);
        const ost_link *pair = comm->cpu_routes.pairs[member];
        if (!record && pair->kind != OST_LINK_SHM)
            stall->spans_hosts = true;
        else
            add_absent(stall, rank);
        stall->all_posted |=
            record && ost_record_has_posted(record, pair->tag, false, pair->counters.calls[1] + 1);
    }
}

/* The call that closes a cycle looks for it, so an older stall need look only now and then. */
static void print_suspected_deadlock(ost_lane *lane, int64_t now)
{
    const ost_comm *comm = lane->link->comm;
    const int64_t waited = now - lane->head->stalled_since;
    if (waited < SUSPECT_AFTER || now < lane->suspect_at)
        return;
    lane->suspect_at = now + waited / 4;
    ost_error suspicion;
    if (ost_deadlock_suspect(comm->peers, comm->job->settings.rank, now, &suspicion))
        fprintf(stderr,
                "orthostrat: suspected %s. The ranks go on waiting until their timeout, since "
                "some thread of theirs may yet make the missing call.\n",
                suspicion.message);
}

bool ost_stall_publish(ost_lane *lane, const ost_root_cause *root_cause, int64_t now)
{
    const ost_link *link = lane->link;
    const ost_request *request = lane->head;
    if (!link->comm->peers || now - request->stalled_since < PUBLISH_AFTER)
        return false;
    const bool is_due = root_cause || now >= lane->republish_at;
    if (is_due && !lane->stall)
        lane->stall = take_slot(link->comm->job->record);
    if (is_due)
        lane->republish_at = now + REPUBLISH_INTERVAL;
    if (is_due && lane->stall) {
        ost_stall stall = {.since = request->stalled_since,
                           .tag = link->tag,
                           .number = request->number,
                           .strategy = request->strategy,
                           .site = request->site,
                           .peer_lane = ost_request_peer_lane(request),
                           .pairwise = link->pairwise,
                           .on_device = link->backend->on_device,
                           .overlaps = request->overlaps,
                           .is_ordered = request->is_ordered,
                           .is_attended = link->comm->is_attended,
                           .needs_everyone = !link->transport || (link->kind == OST_LINK_SHM &&
                                                                  !link->backend->on_device),
                           .size = link->size};
        if (link->kind == OST_LINK_ANY_SOURCE)
            list_possible_senders(link, &stall);
        else
            list_absent_members(link, request, &stall);
        ost_name_group(link->comm, request, stall.group);
        ost_op_describe(&request->op, stall.call, sizeof stall.call);
        if (root_cause)
            stall.root_cause = *root_cause;
        ost_seqlock_write(&lane->stall->stall, &stall);
    }
    if (lane->stall) {
        lane->stall->looked_at = now;
        print_suspected_deadlock(lane, now);
    }
    return is_due;
}

void ost_stall_clear(ost_lane *lane)
{
    lane->stall->looked_at = 0;
    lane->stall->is_taken = false;
    lane->stall = NULL;
    lane->republish_at = lane->suspect_at = 0;
}

static bool is_regrouping(const ost_record *record)
{
    return record->regrouping_began > record->regrouping_ended;
}

/* A rank that regroups can fail only the groups that it has made, and this may be a newer one. */
static ost_status find_regrouping_member(const ost_link *link, const ost_stall *stall,
                                         ost_error *cause)
{
    for (int32_t i = 0; !is_regrouping(link->record) && i < stall->absent_count; i++) {
        const ost_record *theirs = ost_peers_record(link->comm->peers, stall->absent[i]);
        /* It may only be slow to leave a regrouping that this rank has finished. */
        if (theirs && is_regrouping(theirs) &&
            theirs->regrouping_began > link->record->regrouping_ended &&
            ost_peers_state(link->comm->peers, stall->absent[i]) == OST_PEER_ALIVE &&
            ost_seqlock_read(&theirs->regrouping, cause))
            return cause->status;
    }
    return OST_OK;
}

ost_status ost_stall_check(const ost_lane *lane, ost_error *cause)
{
    const ost_stall_slot *slot = lane->stall;
    if (!slot)
        return OST_OK;
    if (slot->deadlocked_since != lane->head->stalled_since)
        return find_regrouping_member(lane->link, &slot->stall.value, cause);
    const ost_record *detector = ost_peers_record(lane->link->comm->peers, slot->detected_by);
    return detector && ost_seqlock_read(&detector->deadlock, cause) ? cause->status : OST_OK;
}

void ost_blocked_thread_publish(ost_blocked_thread *blocked, ost_request *const *requests,
                                size_t count)
{
    const ost_job *job = requests[0]->comm->job;
    ost_record *record = job->record;
    if (!job->peers)
        return;
    uint32_t stalls = OST_THREAD_BLOCKED;
    for (size_t i = 0; i < count; i++) {
        ost_comm *comm = requests[i]->comm;
        ost_comm_lock(comm);
        if (comm->job == job && ost_request_is_queued(requests[i]) && requests[i]->lane->stall)
            stalls |= 1U << (requests[i]->lane->stall - record->stalls);
        ost_comm_unlock(comm);
    }
    for (size_t i = 0; !blocked->shown && i < OST_BLOCKED_THREADS; i++)
        if (atomic_compare_exchange_strong(&record->blocked_threads[i], &(uint32_t){0},
                                           OST_THREAD_BLOCKED))
            blocked->shown = &record->blocked_threads[i];
    if (blocked->shown)
        *blocked->shown = stalls;
    const int64_t now = ost_now();
    if (now >= blocked->next_search) {
        ost_deadlock_search(job->peers, job->settings.rank, now);
        blocked->next_search = now + SEARCH_INTERVAL;
    }
}

void ost_blocked_thread_clear(ost_blocked_thread *blocked)
{
    *blocked->shown = 0;
    blocked->shown = NULL;
}
