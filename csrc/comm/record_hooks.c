#include "comm/record_hooks.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/hash.h"
#include "comm/recorder.h"

/* Looking up the members' arrivals adds less than a hundredth to a call of so many ticks. */
static const int64_t SLOW_CALL_TICKS = 200000, TICKS_PER_MEMBER = 20000;

#define OUT_OF_LINE __attribute__((noinline))
#define SET(field, value) atomic_store_explicit(&(field), (value), memory_order_release)

void ost_name_group(const ost_comm *comm, const ost_request *request, char name[OST_LABEL_BYTES])
{
    *name = '\0';
    if (request && *request->group_name)
        ost_text_append(name, OST_LABEL_BYTES, "%s", request->group_name);
    else
        ost_ranks_describe(&comm->members, name, OST_LABEL_BYTES);
}

void ost_record_link_opened(ost_link *link, const ost_request *request)
{
    const ost_member *members = link->members;
    const int32_t size = link->size;
    ost_link_description description = {.pairwise = link->pairwise,
                                        .on_device = link->backend->on_device,
                                        .tag = link->tag,
                                        .epoch = link->comm->epoch,
                                        .size = size,
                                        .step = size > 1 ? members[1].rank - members[0].rank : 0};
    for (int32_t i = 0; i < size; i++) {
        if (i < (int32_t)OST_LENGTH(description.ranks))
            description.ranks[i] = members[i].rank;
        if (i > 0 && members[i].rank - members[i - 1].rank != description.step)
            description.step = 0;
    }
    ost_name_group(link->comm, request, description.label);
    link->record = link->comm->job->record;
    link->slot = ost_record_register_link(link->record, &description);
    link->serial = description.serial;
}

void ost_record_link_closed(ost_link *link)
{
    if (link->slot)
        ost_record_unregister_link(link->record, link->slot);
    link->slot = NULL;
}

/* Every call pays for this and for ost_record_call_ended, so both keep their rarer work out of
 * line. */
static inline void enter(ost_request *request, const ost_link *link, const ost_call *call,
                         bool receives)
{
    ost_record *record = link->record;
    const int64_t now = request->posted_at = ost_ticks();
    const uint64_t ordinal = request->ordinal = ++record->posted, number = request->number;
    ost_call_entry *entry = &record->ring[ordinal % OST_RECORDED_CALLS];
    SET(entry->ordinal, 0);
    SET(entry->began_at, now);
    SET(entry->ended_at, 0);
    SET(entry->number, number);
    SET(entry->link, link->serial);
    SET(entry->flags, (uint32_t)link->tag << OST_RECORDED_FLAG_BITS |
                          (receives ? OST_RECORDED_RECEIVE : 0U) |
                          (request->compare_only ? OST_RECORDED_CHECK : 0U));
    for (size_t i = 0; i < OST_LENGTH(entry->call); i++) {
        uint64_t word;
        memcpy(&word, (const char *)call + i * sizeof word, sizeof word);
        SET(entry->call[i], word);
    }
    SET(record->sites[ordinal % OST_RECORDED_CALLS], request->site);
    SET(entry->ordinal, ordinal);
    SET(link->slot->calls[receives], number);
}

OUT_OF_LINE static void enter_transfer(ost_request *request, const ost_link *link)
{
    const ost_call call = ost_call_as_made(&request->op);
    enter(request, link, &call, request->op.kind == OST_RECV);
}

void ost_record_call_posted(const ost_link *link, ost_request *request)
{
    if (request->call.method == OST_SEND)
        enter_transfer(request, link);
    else
        enter(request, link, &request->call, false);
}

static void add_late_arrivals(const ost_link *link, const ost_request *request)
{
    ost_comm *comm = link->comm;
    ost_totals *totals = &comm->totals;
    if (!totals->waited_for &&
        !(totals->waited_for = calloc((size_t)comm->members.size, sizeof *totals->waited_for)))
        return;
    for (int32_t member = 0; member < link->size; member++) {
        const ost_record *theirs = ost_peers_record(comm->peers, link->members[member].rank);
        if (!theirs || member == link->position)
            continue;
        const int64_t arrival = ost_record_find_arrival(
            theirs, link->tag, ost_request_peer_lane(request), request->number);
        if (arrival > request->posted_at)
            totals->waited_for[link->pairwise ? request->op.root : member] +=
                arrival - request->posted_at;
    }
}

OUT_OF_LINE static void update_totals(const ost_link *link, const ost_request *request,
                                      int64_t taken)
{
    ost_comm *comm = link->comm;
    if (!request->compare_only) {
        comm->totals.calls++;
        comm->totals.bytes += ost_op_count_elements(&request->op) * request->op.dtype.size;
    }
    const uint64_t unrecovered_failure = link->record->unrecovered_failure;
    if (unrecovered_failure && request->ordinal >= unrecovered_failure)
        link->record->unrecovered_failure = 0;
    if (taken > SLOW_CALL_TICKS + link->size * TICKS_PER_MEMBER && comm->peers)
        add_late_arrivals(link, request);
}

void ost_record_call_ended(const ost_link *link, const ost_request *request)
{
    /* Reading the clock would add a twentieth to such a call. */
    const int64_t now = request->finished_at_once ? request->posted_at + 1 : ost_ticks();
    const int64_t taken = now - request->posted_at;
    const bool has_failed = ost_request_has_failed(request);
    /* Of ranks that are terminated together, the first to go is not at fault. */
    if (has_failed && link->record->is_terminated)
        return;
    ost_call_entry *entry = &link->record->ring[request->ordinal % OST_RECORDED_CALLS];
    if (entry->ordinal == request->ordinal) {
        if (has_failed)
            entry->flags |= OST_RECORDED_FAILED;
        SET(entry->ended_at, now);
    }
    if (has_failed)
        return;
    ost_totals *totals = &link->comm->totals;
    totals->time += taken;
    if (request->op.kind != OST_ALL_REDUCE || request->compare_only || taken > SLOW_CALL_TICKS ||
        link->record->unrecovered_failure) {
        update_totals(link, request, taken);
        return;
    }
    totals->calls++;
    totals->bytes += (uint64_t)request->call.count * request->call.element_size;
}

static uint64_t identify(const ost_comm *comm)
{
    return ost_hash_add(comm->id, comm->epoch);
}

static void record_failure(const ost_comm *comm)
{
    const ost_recorded_failure failure = {
        .site = comm->failure_site, .communicator = identify(comm), .error = comm->failure};
    ost_record_failure(comm->job->record, &failure);
}

void ost_record_comm_failed(ost_comm *comm, const ost_request *request)
{
    ost_failure_site *site = &comm->failure_site;
    site->at = ost_now();
    ost_name_group(comm, request, site->label);
    if (request && (site->number = request->number))
        site->call = ost_call_as_made(&request->op);
    record_failure(comm);
    ost_recorder_note_failure(comm->job);
}

void ost_record_failure_raised(const ost_comm *comm)
{
    if (ost_job_is_inherited(comm->job))
        return;
    comm->job->record->failure_raised = identify(comm);
    record_failure(comm);
}
