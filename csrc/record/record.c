#include "record/record.h"

#include <unistd.h>

#include "base/clock.h"

/* A running rank polls its stalls ten times as often. */
static const int64_t STALE = 500 * OST_MILLISECOND;
enum { BEING_LISTED = 1, ARRIVALS_SEARCHED = 64 };

void ost_record_open(ost_record *record, uint64_t job, int32_t rank, int32_t size)
{
    ost_identity identity = {
        .job = job, .rank = rank, .size = size, .pid = getpid(), .joined_at = ost_moment_now()};
    gethostname(identity.host, sizeof identity.host - 1);
    ost_seqlock_write(&record->identity, &identity);
}

/* Slots are used round-robin, so that a closed link stays listed for as long as possible. */
ost_link_slot *ost_record_register_link(ost_record *record, ost_link_description *description)
{
    for (int tries = 0; tries < OST_LISTED_LINKS; tries++) {
        const uint32_t serial = ++record->links_listed, place = serial % OST_LISTED_LINKS;
        uint64_t vacant = 0;
        if (place == 0 ||
            !atomic_compare_exchange_strong(&record->open_tags[place], &vacant, BEING_LISTED))
            continue;
        ost_link_slot *slot = &record->links[place];
        slot->calls[0] = slot->calls[1] = 0;
        description->serial = serial;
        ost_seqlock_write(&slot->description, description);
        record->open_tags[place] = description->tag;
        return slot;
    }
    description->serial = 0;
    record->links_unlisted++;
    return record->links;
}

void ost_record_unregister_link(ost_record *record, const ost_link_slot *slot)
{
    if (slot == record->links)
        record->links_unlisted--;
    else
        record->open_tags[slot - record->links] = 0;
}

void ost_record_failure(ost_record *record, const ost_recorded_failure *failure)
{
    if (record->is_terminated)
        return;
    if (!record->unrecovered_failure)
        ost_seqlock_write(&record->failure, failure);
    record->unrecovered_failure = 1 + record->posted;
}

ost_tick_scale ost_record_scale(const ost_record *record)
{
    ost_identity identity = {0};
    ost_seqlock_read(&record->identity, &identity);
    return ost_tick_scale_since(identity.joined_at);
}

bool ost_record_has_posted(const ost_record *record, uint64_t tag, bool lane, uint64_t number)
{
    const uint32_t listed = record->links_listed;
    for (uint32_t place = 1; place <= listed && place < OST_LISTED_LINKS; place++)
        if (record->open_tags[place] == tag)
            return record->links[place].calls[lane] >= number;
    return record->links_unlisted > 0;
}

bool ost_record_read_call(const ost_record *record, uint64_t ordinal, ost_recorded_call *call)
{
    const ost_call_entry *entry = &record->ring[ordinal % OST_RECORDED_CALLS];
    if (ordinal == 0 || entry->ordinal != ordinal)
        return false;
    call->began_at = entry->began_at;
    call->ended_at = entry->ended_at;
    call->number = entry->number;
    call->link = entry->link;
    call->flags = entry->flags;
    call->site = record->sites[ordinal % OST_RECORDED_CALLS];
    const uint64_t words[] = {entry->call[0], entry->call[1], entry->call[2]};
    memcpy(&call->call, words, sizeof words);
    return entry->ordinal == ordinal;
}

bool ost_record_read_link(const ost_record *record, uint32_t serial, ost_link_description *link)
{
    return ost_seqlock_read(&record->links[serial % OST_LISTED_LINKS].description, link) &&
           link->serial == serial;
}

uint32_t ost_record_find_link(const ost_record *record, uint64_t tag, uint64_t epoch)
{
    const uint32_t last = record->links_listed;
    ost_link_description link;
    for (uint32_t serial = last; serial > 0 && last - serial < OST_LISTED_LINKS; serial--)
        if (ost_seqlock_read(&record->links[serial % OST_LISTED_LINKS].description, &link) &&
            link.tag == tag && link.epoch == epoch)
            return link.serial;
    return 0;
}

bool ost_record_read_stack(const ost_record *record, ost_stack *stack)
{
    const ost_tick_scale scale = ost_record_scale(record);
    ost_recorded_call last;
    return ost_stack_read(&record->stack, stack) &&
           (!ost_record_read_call(record, record->posted, &last) ||
            ost_ticks_to_time(&scale, last.began_at) < stack->taken_at);
}

int64_t ost_record_find_arrival(const ost_record *record, uint64_t tag, bool lane, uint64_t number)
{
    const uint32_t due = (uint32_t)tag << OST_RECORDED_FLAG_BITS | lane;
    const uint32_t ignored = OST_RECORDED_CHECK | OST_RECORDED_FAILED;
    const uint64_t last = record->posted;
    for (uint64_t ordinal = last; ordinal > 0 && last - ordinal < ARRIVALS_SEARCHED; ordinal--) {
        ost_recorded_call call;
        if (ost_record_read_call(record, ordinal, &call) && call.number == number &&
            (call.flags & ~ignored) == due)
            return call.began_at;
    }
    return 0;
}

bool ost_record_read_stall(const ost_record *record, int32_t slot, int64_t now, ost_stall *stall)
{
    const ost_stall_slot *place = &record->stalls[slot];
    const int64_t looked_at = place->looked_at;
    return looked_at && now - looked_at < STALE && ost_seqlock_read(&place->stall, stall);
}
