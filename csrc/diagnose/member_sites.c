#include "diagnose/member_sites.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/hash.h"
#include "diagnose/parting.h"

/* Every rank of a large job may do this at once, so it reads only some members and groups. */
enum { MOST_MEMBERS = 32, MOST_CULPRITS = 4, MOST_LINKS = 32, SITES_SHOWN = 4 };
static const int64_t LONGEST_WAIT = 100 * OST_MILLISECOND;

typedef struct {
    int32_t rank;
    const ost_record *record;
    uint32_t serial; /* of the link, in that record */
} member;

/* The members of a link that are on this host, in the order of their ranks. */
typedef struct {
    ost_link_description link;
    int32_t count;
    member members[MOST_MEMBERS];
} sample;

/* The ranks that a sample must have, if they are members: this rank, and the first culprits. */
typedef struct {
    ost_peers *peers;
    int32_t count, ranks[1 + MOST_CULPRITS];
} suspects;

static void add_member(sample *group, ost_peers *peers, int32_t rank)
{
    int32_t place = 0;
    while (place < group->count && group->members[place].rank < rank)
        place++;
    const ost_record *record = ost_peers_record(peers, rank);
    if (!record || (place < group->count && group->members[place].rank == rank))
        return;
    const uint32_t serial = ost_record_find_link(record, group->link.tag, group->link.epoch);
    if (!serial)
        return;
    memmove(&group->members[place + 1], &group->members[place],
            (size_t)(group->count++ - place) * sizeof(member));
    group->members[place] = (member){rank, record, serial};
}

static void find_members(sample *group, const suspects *first)
{
    const ost_link_description *link = &group->link;
    group->count = 0;
    for (int32_t i = 0; i < first->count; i++)
        add_member(group, first->peers, first->ranks[i]);
    const int32_t listed = link->step ? link->size : (int32_t)OST_LENGTH(link->ranks);
    for (int32_t i = 0; i < link->size && i < listed && group->count < MOST_MEMBERS; i++)
        add_member(group, first->peers,
                   link->step ? link->ranks[0] + i * link->step : link->ranks[i]);
}

/* Steps `ordinal` back to the member's previous call in that lane, and reads that call. */
static bool read_previous(const member *whose, bool lane, uint64_t *ordinal,
                          ost_recorded_call *call)
{
    while (ost_record_read_call(whose->record, --*ordinal, call))
        if (call->link == whose->serial && (call->flags & OST_RECORDED_RECEIVE) == lane)
            return true;
    return false;
}

/* The newest call may be half written. */
static uint64_t after_last_call(const ost_record *record)
{
    const uint64_t last = record->posted;
    return last + (last == 0 || ost_record_read_call(record, last, &(ost_recorded_call){0}));
}

static bool read_numbered(const member *whose, bool lane, uint64_t number, ost_recorded_call *call)
{
    for (uint64_t ordinal = after_last_call(whose->record);
         read_previous(whose, lane, &ordinal, call) && call->number >= number;)
        if (call->number == number)
            return true;
    return false;
}

static bool lane_of(const sample *group, const member *whose, int32_t own, bool own_lane)
{
    return group->link.pairwise && (whose->rank == own) == own_lane;
}

/* The fast path records a call just after it has shown the call to its peers. */
static void await_recording(const sample *group, int32_t own, const ost_own_call *call)
{
    const int64_t deadline = ost_now() + LONGEST_WAIT;
    for (const member *each = group->members; each < group->members + group->count; each++) {
        const ost_link_slot *slot = &each->record->links[each->serial % OST_LISTED_LINKS];
        while (slot->calls[lane_of(group, each, own, call->lane)] + 1 == call->number &&
               ost_now() < deadline)
            ost_sleep(OST_MILLISECOND / 10);
    }
}

/* The members' sites in one call. A hash is 0 if the member has not made the call. */
typedef struct {
    ost_site sites[MOST_MEMBERS];
    uint64_t hashes[MOST_MEMBERS];
    int32_t distinct;
    int64_t began_at; /* in ticks, on any member */
} call_sites;

static int32_t find_first_at(const call_sites *found, uint64_t hash)
{
    int32_t first = 0;
    while (found->hashes[first] != hash)
        first++;
    return first;
}

static call_sites read_sites(const sample *group, int32_t own, bool own_lane, uint64_t number)
{
    call_sites found = {0};
    for (int32_t i = 0; i < group->count; i++) {
        const member *each = &group->members[i];
        ost_recorded_call call;
        if (!read_numbered(each, lane_of(group, each, own, own_lane), number, &call) ||
            !(found.hashes[i] = ost_site_hash(&each->record->lines, call.site)))
            continue;
        found.sites[i] = call.site;
        found.began_at = call.began_at;
        found.distinct += find_first_at(&found, found.hashes[i]) == i;
    }
    return found;
}

/* Appends "rank 0 was at train.py:12, and ranks 1, 2 were at train.py:14". */
static void append_sites(const sample *group, const call_sites *found, ost_error *error)
{
    for (int32_t i = 0, shown = 0; i < group->count && shown < SITES_SHOWN; i++) {
        if (!found->hashes[i] || find_first_at(found, found->hashes[i]) < i)
            continue;
        ost_error there;
        ost_error_set(&there, OST_OK, "%s", shown++ ? ", and " : "");
        for (int32_t k = i; k < group->count; k++)
            if (found->hashes[k] == found->hashes[i])
                ost_error_blame(&there, group->members[k].rank);
        ost_error_append_culprits(&there);
        ost_error_append(error, "%s %s", there.message, there.culprit_count > 1 ? "were" : "was");
        ost_site_describe(&group->members[i].record->lines, found->sites[i], " at ", error->message,
                          sizeof error->message);
    }
    if (group->count < group->link.size)
        ost_error_append(error, " (%d of the %d members were looked at)", group->count,
                         group->link.size);
}

static ost_call_series read_series(const member *whose, ost_call_key keys[OST_RECORDED_CALLS])
{
    ost_call_series series = {.first = 1};
    ost_recorded_call call;
    for (uint64_t ordinal = after_last_call(whose->record);
         series.count < OST_RECORDED_CALLS && read_previous(whose, false, &ordinal, &call) &&
         (series.count == 0 || call.number + 1 == series.first);) {
        /* Shapes may rightly differ. */
        call.call.shape = call.call.flags = 0;
        keys[OST_RECORDED_CALLS - ++series.count] =
            (ost_call_key){.site = ost_site_hash(&whose->record->lines, call.site),
                           .signature = ost_hash_bytes((char *)&call.call, sizeof call.call)};
        series.first = call.number;
    }
    series.calls = keys + OST_RECORDED_CALLS - series.count;
    return series;
}

typedef struct {
    size_t link_count;
    uint64_t links[MOST_LINKS]; /* those that have been searched */
    ost_call_key keys[MOST_MEMBERS][OST_RECORDED_CALLS];
    /* The earliest so far; `number` is 0 while there is none. */
    ost_parting parting;
    sample group;
    call_sites sites;
} parting_search;

static void search_link(parting_search *search, const suspects *first,
                        const ost_link_description *link)
{
    const uint64_t id = ost_hash_add(link->tag, link->epoch);
    for (size_t i = 0; i < search->link_count; i++)
        if (search->links[i] == id)
            return;
    search->links[search->link_count++] = id;
    sample group = {.link = *link};
    find_members(&group, first);
    ost_call_series series[MOST_MEMBERS];
    for (int32_t i = 0; i < group.count; i++)
        series[i] = read_series(&group.members[i], search->keys[i]);
    ost_parting parting;
    if (!ost_parting_find(series, (size_t)group.count, &parting))
        return;
    const call_sites sites = read_sites(&group, -1, false, parting.number);
    if (sites.distinct > 1 &&
        (!search->parting.number || sites.began_at < search->sites.began_at)) {
        search->parting = parting;
        search->group = group;
        search->sites = sites;
    }
}

/* A closed link counts only for another rank, whose call on it has failed with none finished
 * since. */
static void search_links(parting_search *search, const suspects *first, int32_t index)
{
    const ost_record *record = ost_peers_record(first->peers, first->ranks[index]);
    if (!record)
        return;
    bool has_recovered = index == 0;
    bool is_seen[OST_LISTED_LINKS] = {0};
    ost_recorded_call call;
    for (uint64_t ordinal = after_last_call(record);
         search->link_count < MOST_LINKS && ost_record_read_call(record, --ordinal, &call);) {
        const uint32_t place = call.link % OST_LISTED_LINKS;
        const bool has_failed = call.flags & OST_RECORDED_FAILED;
        has_recovered |= call.ended_at && !has_failed;
        ost_link_description link;
        if (!is_seen[place] && ost_record_read_link(record, call.link, &link) && !link.pairwise &&
            ((has_failed && !has_recovered) || record->open_tags[place] == link.tag))
            search_link(search, first, &link);
        is_seen[place] = true;
    }
}

static void append_parting(const parting_search *search, ost_error *error)
{
    ost_error_append(error, "; the members' lines parted at call %" PRIu64 "%s on %s",
                     search->parting.number, search->parting.may_be_earlier ? " or before" : "",
                     search->group.link.label);
    ost_error_append(error, " and never rejoined: ");
    append_sites(&search->group, &search->sites, error);
}

void ost_member_sites_explain(ost_peers *peers, int32_t own, const ost_own_call *call,
                              ost_error *error)
{
    suspects first = {.peers = peers, .count = 1, .ranks = {own}};
    for (int32_t i = 0; i < error->culprit_count && i < MOST_CULPRITS; i++)
        first.ranks[first.count++] = error->culprits[i];
    sample group = {0};
    if (call->number && ost_record_read_link(ost_peers_record(peers, own), call->link, &group.link))
        find_members(&group, &first);
    if (call->was_compared)
        await_recording(&group, own, call);
    const call_sites sites = read_sites(&group, own, call->lane, call->number);

    parting_search *search = calloc(1, sizeof *search);
    for (int32_t i = 0; search && i < first.count; i++)
        search_links(search, &first, i);
    const bool has_parted = search && search->parting.number;
    const bool parted_there = has_parted && search->parting.number == call->number &&
                              search->group.link.tag == group.link.tag;
    if (sites.distinct > call->is_named && !parted_there) {
        ost_error_append(error, "; in call %" PRIu64 ", ", call->number);
        append_sites(&group, &sites, error);
    }
    if (has_parted)
        append_parting(search, error);
    free(search);
}
