#include "comm/link.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "comm/record_hooks.h"
#include "comm/unhandled.h"

static void choose_rendezvous(ost_link *link)
{
    const ost_job *job = link->comm->job;
    link->kind = link->size == 1           ? OST_LINK_SHM
                 : job->settings.unique_id ? OST_LINK_NO_RENDEZVOUS
                 : job->oob                ? OST_LINK_UNDECIDED
                                           : OST_LINK_SHM;
    if (link->kind != OST_LINK_UNDECIDED)
        return;
    link->store_rendezvous = (ost_store_rendezvous){.oob = job->oob,
                                                    .tag = link->tag,
                                                    .epoch = link->comm->epoch,
                                                    .size = link->size,
                                                    .position = link->position,
                                                    .members = link->members};
    link->counters.tag = link->tag;
    ost_oob_register_counters(job->oob, &link->counters);
}

static ost_link *add_link(ost_link *link)
{
    ost_comm *comm = link->comm;
    link->lanes[0].link = link->lanes[1].link = link;
    link->next = comm->links;
    if (!comm->connected)
        ost_comm_retain(comm);
    comm->connected = true;
    return comm->links = link;
}

/* `peer` counts only if the link is `pairwise`. */
static ost_status make_link(const ost_request *request, bool pairwise, int32_t peer,
                            ost_link **made, ost_error *error)
{
    ost_comm *comm = request->comm;
    const ost_op *op = &request->op;
    const int32_t low = peer < op->position ? peer : op->position;
    const int32_t high = peer + op->position - low;
    const int32_t size = !pairwise ? op->size : low == high ? 1 : 2;
    if (size > 1 && !comm->job->settings.unique_id && !comm->job->peers)
        return ost_fail(error, OST_ERR_BACKEND, "%s", comm->job->unsupported_message);
    ost_link *link = calloc(1, sizeof *link + (size_t)size * sizeof *link->members);
    if (!link)
        return ost_fail_memory(error);
    for (int32_t i = 0; i < size; i++)
        link->members[i].rank = ost_ranks_at(&comm->members, !pairwise ? i : i ? high : low);
    link->size = size;
    link->position = pairwise ? op->position != low : op->position;
    const char *name = request->backend->name;
    link->shm_rendezvous = (ost_shm_rendezvous){
        .peers = comm->job->peers,
        .tag = ost_hash_add(comm->id, ost_hash_bytes(name, strlen(name)) + pairwise),
        .group = comm->id,
        .epoch = comm->epoch,
        .size = size,
        .position = link->position,
        .members = link->members,
    };
    link->members[link->position].bell = comm->job->bell;
    link->comm = comm;
    link->backend = request->backend;
    link->pairwise = pairwise;
    link->tag = link->shm_rendezvous.tag;
    for (int32_t i = 0; pairwise && i < size; i++)
        link->tag = ost_hash_add(link->tag, (uint64_t)link->members[i].rank);
    ost_record_link_opened(link, request);
    if (!comm->is_control)
        ost_unhandled_note_connection(comm->id, link->backend->on_device);
    choose_rendezvous(link);
    *made = add_link(link);
    return OST_OK;
}

static ost_status make_any_source_link(const ost_request *request, ost_link **made,
                                       ost_error *error)
{
    ost_comm *comm = request->comm;
    const int32_t size = comm->members.size;
    ost_link *link = calloc(1, sizeof *link + (size_t)size * (sizeof *link->members + 1));
    if (!link)
        return ost_fail_memory(error);
    for (int32_t i = 0; i < size; i++)
        link->members[i].rank = ost_ranks_at(&comm->members, i);
    link->has_left = (bool *)(link->members + size);
    link->size = size;
    link->position = comm->position;
    link->comm = comm;
    link->record = comm->job->record;
    link->backend = request->backend;
    link->pairwise = true;
    link->kind = OST_LINK_ANY_SOURCE;
    *made = add_link(link);
    return OST_OK;
}

static bool belongs_to_a_pair(const ost_request *request)
{
    const ost_op *op = &request->op;
    /* This goes by method, since a pair is connected by an OST_CONNECT that stands in for a send or
     * receive. A job's unique id serves only the link of all members, but a rank needs no id to
     * send to itself. */
    return ost_rules[op->method].pairwise &&
           (!request->comm->job->settings.unique_id || op->root == op->position);
}

static ost_routes *routes_of(const ost_request *request)
{
    ost_comm *comm = request->comm;
    return request->backend->on_device ? &comm->device_routes : &comm->cpu_routes;
}

ost_status ost_link_find_pair(const ost_request *request, int32_t peer, ost_link **found,
                              ost_error *error)
{
    ost_routes *routes = routes_of(request);
    if (!routes->pairs && !(routes->pairs = calloc((size_t)request->op.size, sizeof(void *))))
        return ost_fail_memory(error);
    if (!routes->pairs[peer])
        OST_TRY(make_link(request, true, peer, &routes->pairs[peer], error));
    *found = routes->pairs[peer];
    return OST_OK;
}

static bool waits_for_any_source(const ost_request *request, const ost_routes *routes)
{
    return request->op.kind == OST_RECV &&
           (request->op.root == OST_ANY_SOURCE ||
            (routes->any_source && routes->any_source->lanes[1].head));
}

ost_status ost_link_find(const ost_request *request, ost_link **found, ost_error *error)
{
    ost_routes *routes = routes_of(request);
    if (!belongs_to_a_pair(request)) {
        if (!routes->whole)
            OST_TRY(make_link(request, false, 0, &routes->whole, error));
        *found = routes->whole;
        return OST_OK;
    }
    if (!waits_for_any_source(request, routes))
        return ost_link_find_pair(request, request->op.root, found, error);
    if (!routes->any_source)
        OST_TRY(make_any_source_link(request, &routes->any_source, error));
    *found = routes->any_source;
    return OST_OK;
}

bool ost_comm_has_device_link(ost_comm *comm)
{
    ost_comm_lock(comm);
    const ost_link *link = comm->device_routes.whole;
    const bool is_connected = link && link->ready && link->transport;
    ost_comm_unlock(comm);
    return is_connected;
}

bool ost_link_awaits(const ost_link *link, const ost_request *request, int32_t member)
{
    if (link->kind == OST_LINK_NO_RENDEZVOUS || member == link->position)
        return false;
    if (link->kind == OST_LINK_ANY_SOURCE)
        return !link->has_left[member];
    if (ost_link_uses_oob(link)) {
        const uint8_t *replies = request->lane->probe.replies;
        return replies ? replies[member] != OST_REPLY_POSTED : link->size == 2;
    }
    return link->transport ? link->backend->awaits(link->transport, request, member)
                           : ost_shm_rendezvous_awaits(&link->shm_rendezvous, member);
}

const ost_request *ost_links_find_request(const ost_comm *comm)
{
    const ost_request *found = NULL;
    for (const ost_link *link = comm->links; link; link = link->next) {
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++) {
            const ost_request *oldest = link->lanes[i].head;
            if (!found || (oldest && oldest->agreement == OST_CALLS_DIFFER))
                found = oldest;
        }
    }
    return found;
}

void ost_link_blame_awaited(const ost_link *link, const ost_request *request, ost_error *cause)
{
    for (int32_t member = 0; member < link->size; member++)
        if (ost_link_awaits(link, request, member))
            ost_error_blame(cause, link->members[member].rank);
}
