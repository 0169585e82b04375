#include "core/opening.h"

#include <string.h>

#include "core/comparison.h"
#include "core/route.h"

void ost_opening_begin(ost_link *link)
{
    const ost_job *job = link->comm->job;
    const ost_meeting *meeting = &link->meeting;
    link->kind = meeting->size == 1           ? OST_LINK_MET
                 : job->settings.introduction ? OST_LINK_INTRODUCED
                 : job->office                ? OST_LINK_UNPLACED
                                              : OST_LINK_MET;
    if (link->kind != OST_LINK_UNPLACED)
        return;
    link->gathering = (ost_gathering){.office = job->office,
                                      .subject = link->subject,
                                      .number = meeting->number,
                                      .size = meeting->size,
                                      .position = meeting->position,
                                      .members = link->members};
    link->presence.subject = link->subject;
    ost_office_list(job->office, &link->presence);
}

static ost_status place(ost_link *link, const ost_op *op, ost_error *error)
{
    const ost_spread spread = ost_route_spread(link->comm, op);
    if (spread == OST_SPREAD_UNKNOWN)
        return OST_OK;
    if (!link->backend->launch)
        link->backend = ost_route_on_host(link->comm, op);
    if (spread == OST_SPREAD_HOSTS || link->backend->always_apart)
        link->kind = OST_LINK_GATHERED;
    else if (link->meeting.size <= OST_MAX_HOST_RANKS)
        link->kind = OST_LINK_MET;
    else
        return ost_fail(error, OST_ERR_BACKEND, "one host can hold at most %d ranks",
                        OST_MAX_HOST_RANKS);
    return OST_OK;
}

static ost_venue venue_of(const ost_link *link)
{
    const ost_job *job = link->comm->job;
    return (ost_venue){.size = link->meeting.size,
                       .position = link->meeting.position,
                       .pairwise = link->pairwise,
                       .apart = link->kind != OST_LINK_MET,
                       .office = link->kind == OST_LINK_GATHERED ? link->gathering.office : NULL,
                       .token = link->gathering.token,
                       .check = job->settings.check,
                       .members = link->members,
                       .meeting = &link->meeting,
                       .hosts = job->peering.always_far ? NULL : job->hosts,
                       .area = link->meeting.area,
                       .device = link->comm->device,
                       .options = link->comm->has_options ? link->comm->options : NULL};
}

/* Of the link's area. The histories follow. */
static size_t backends_bytes(const ost_link *link)
{
    const ost_backend *backend = link->backend;
    const size_t bytes =
        backend->shared_bytes ? backend->shared_bytes(link->meeting.size, link->pairwise) : 0;
    return bytes - bytes % OST_INTRODUCTION_BYTES + OST_INTRODUCTION_BYTES;
}

static void attach_histories(ost_link *link)
{
    ost_comparison_attach(link, (char *)link->meeting.area + backends_bytes(link));
}

static ost_status prepare(const ost_link *link, ost_error *error)
{
    const ost_venue venue = venue_of(link);
    return venue.area && link->backend->prepare ? link->backend->prepare(&venue, error) : OST_OK;
}

static ost_status meet(ost_link *link, bool *complete, ost_error *error)
{
    if (link->meeting.position == 0 && !link->meeting.area) {
        OST_TRY(ost_meeting_host(&link->meeting, error));
        if (link->meeting.area)
            attach_histories(link);
        OST_TRY(prepare(link, error));
    }
    return ost_meeting_advance(&link->meeting, complete, error);
}

static ost_status come_together_apart(ost_link *link, bool *complete, ost_error *error)
{
    ost_meeting *meeting = &link->meeting;
    if (!meeting->area)
        OST_TRY(ost_meeting_forgo(meeting, error));
    if (link->kind == OST_LINK_INTRODUCED) {
        memcpy(meeting->area, link->comm->job->introduction, OST_INTRODUCTION_BYTES);
        *complete = true;
        return OST_OK;
    }
    link->gathering.last_failed = ost_peers_find_last_failure(meeting->peers, meeting->group);
    *complete = ost_gathering_advance(&link->gathering, meeting->area);
    if (*complete && meeting->position == 0) {
        OST_TRY(prepare(link, error));
        ost_gathering_introduce(&link->gathering, meeting->area);
    }
    return OST_OK;
}

ost_status ost_opening_advance(ost_link *link, const ost_op *op, ost_error *error)
{
    if (link->kind == OST_LINK_UNPLACED)
        OST_TRY(place(link, op, error));
    if (link->kind == OST_LINK_UNPLACED)
        return OST_OK;
    link->meeting.area_bytes = backends_bytes(link) + ost_comparison_bytes(link);
    bool complete;
    OST_TRY(link->kind == OST_LINK_MET ? meet(link, &complete, error)
                                       : come_together_apart(link, &complete, error));
    if (!complete)
        return OST_OK;
    attach_histories(link);
    const ost_venue venue = venue_of(link);
    return link->backend->open(&venue, &link->transport, error);
}

void ost_opening_end(ost_link *link, const ost_error *cause)
{
    ost_meeting_leave(&link->meeting, cause);
    if (!link->gathering.office)
        return;
    ost_office_unlist(link->gathering.office, &link->presence);
    const uint64_t calls[] = {link->presence.calls[0], link->presence.calls[1]};
    if (!cause && link->transport)
        ost_gathering_leave(&link->gathering, calls);
}
