#include "comm/connect.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "comm/device_comparison.h"
#include "comm/route.h"

static ost_status choose_transport_kind(ost_link *link, const ost_op *op, ost_error *error)
{
    const ost_locality locality = ost_route_locality(link->comm, op);
    if (locality == OST_LOCALITY_UNKNOWN)
        return OST_OK;
    if (!link->backend->on_device)
        link->backend = ost_route_cpu_backend(link->comm, op);
    if (locality == OST_INTER_NODE || link->backend->needs_oob)
        link->kind = OST_LINK_OOB;
    else if (link->size <= OST_MAX_HOST_RANKS)
        link->kind = OST_LINK_SHM;
    else
        return ost_fail(error, OST_ERR_BACKEND, "one host can hold at most %d ranks",
                        OST_MAX_HOST_RANKS);
    return OST_OK;
}

static int32_t find_sender(const ost_link *link)
{
    for (int32_t member = 0; link->pairwise && member < link->size; member++)
        if (link->members[member].rank == link->comm->sender)
            return member;
    return -1;
}

static ost_transport_params params_of(const ost_link *link)
{
    const ost_request *first = link->lanes[!link->lanes[0].head].head;
    const ost_job *job = link->comm->job;
    return (ost_transport_params){.size = link->size,
                                  .position = link->position,
                                  .pairwise = link->pairwise,
                                  .sender = find_sender(link),
                                  .name = first ? first->group_name : "",
                                  .no_shared_memory = link->kind != OST_LINK_SHM,
                                  .oob = link->kind == OST_LINK_OOB ? link->store_rendezvous.oob
                                                                    : NULL,
                                  .session_id = link->store_rendezvous.session_id,
                                  .check = job->settings.check && !link->comm->is_control,
                                  .members = link->members,
                                  .shm_rendezvous = &link->shm_rendezvous,
                                  .hosts = job->bootstrap.never_shm ? NULL : job->hosts,
                                  .area = link->shm_rendezvous.area,
                                  .ids = link->store_rendezvous.ids,
                                  .id_count = link->store_rendezvous.id_count,
                                  .device = link->comm->device,
                                  .options = link->comm->has_options ? link->comm->options : NULL};
}

/* The backend's share of the link's area. It begins with the unique id, if the backend has one, and
 * the histories follow it. */
static size_t backend_area_bytes(const ost_link *link)
{
    const ost_backend *backend = link->backend;
    const size_t bytes =
        backend->shared_bytes ? backend->shared_bytes(link->size, link->pairwise) : 0;
    return bytes - bytes % OST_UNIQUE_ID_BYTES + OST_UNIQUE_ID_BYTES;
}

static void attach_histories(ost_link *link)
{
    ost_comparison_attach(link, (char *)link->shm_rendezvous.area + backend_area_bytes(link));
}

static ost_status prepare(const ost_link *link, ost_error *error)
{
    const ost_transport_params params = params_of(link);
    return params.area && link->backend->prepare ? link->backend->prepare(&params, error) : OST_OK;
}

static ost_status rendezvous_in_shm(ost_link *link, bool *complete, ost_error *error)
{
    if (link->position == 0 && !link->shm_rendezvous.area) {
        OST_TRY(ost_shm_rendezvous_create(&link->shm_rendezvous, error));
        if (link->shm_rendezvous.area)
            attach_histories(link);
        OST_TRY(prepare(link, error));
    }
    return ost_shm_rendezvous_advance(&link->shm_rendezvous, complete, error);
}

static bool offer_id(const ost_link *link, char id[OST_UNIQUE_ID_BYTES])
{
    if (!link->backend->offer_id || link->position == 0 || link->store_rendezvous.written)
        return false;
    const ost_transport_params params = params_of(link);
    return link->backend->offer_id(&params, id);
}

static ost_status rendezvous_without_shm(ost_link *link, bool *complete, ost_error *error)
{
    ost_shm_rendezvous *shm_rendezvous = &link->shm_rendezvous;
    if (!shm_rendezvous->area)
        OST_TRY(ost_shm_rendezvous_create_private(shm_rendezvous, error));
    if (link->kind == OST_LINK_NO_RENDEZVOUS) {
        memcpy(shm_rendezvous->area, link->comm->job->unique_id, OST_UNIQUE_ID_BYTES);
        *complete = true;
        return OST_OK;
    }
    link->store_rendezvous.last_failed =
        ost_peers_last_failed_epoch(shm_rendezvous->peers, shm_rendezvous->group);
    char id[OST_UNIQUE_ID_BYTES];
    *complete = ost_store_rendezvous_advance(&link->store_rendezvous,
                                             offer_id(link, id) ? id : NULL, shm_rendezvous->area);
    if (*complete && shm_rendezvous->position == 0) {
        OST_TRY(prepare(link, error));
        ost_store_rendezvous_complete(&link->store_rendezvous, shm_rendezvous->area);
    }
    return OST_OK;
}

/* In a store rendezvous the first member waits in silence. A receive from any source would never
 * learn of its send, so it announces that in a message of its own. */

static uint64_t announcement_tag(const ost_link *link)
{
    return ost_hash_add(link->tag, OST_SEND);
}

static void announce_send(ost_link *link, const ost_op *op)
{
    if (link->kind != OST_LINK_OOB || link->position != 0 || op->kind != OST_SEND ||
        link->backend->on_device || link->has_announced_send)
        return;
    ost_oob_send(link->store_rendezvous.oob, link->members[1].rank,
                 (ost_oob_header){.tag = announcement_tag(link)}, NULL, 0);
    link->has_announced_send = true;
}

static bool take_announcement(const ost_link *link)
{
    if (link->kind != OST_LINK_OOB || !link->pairwise || link->position == 0)
        return false;
    ost_oob_message *message = ost_oob_take(link->store_rendezvous.oob, announcement_tag(link));
    const bool found = message != NULL;
    free(message);
    return found;
}

ost_status ost_connect_advance(ost_link *link, const ost_op *op, ost_error *error)
{
    if (link->kind == OST_LINK_UNDECIDED)
        OST_TRY(choose_transport_kind(link, op, error));
    if (link->kind == OST_LINK_UNDECIDED)
        return OST_OK;
    link->shm_rendezvous.area_bytes = backend_area_bytes(link) + ost_comparison_bytes(link);
    bool complete;
    OST_TRY(link->kind == OST_LINK_SHM ? rendezvous_in_shm(link, &complete, error)
                                       : rendezvous_without_shm(link, &complete, error));
    if (!complete) {
        announce_send(link, op);
        return OST_OK;
    }
    attach_histories(link);
    const ost_transport_params params = params_of(link);
    return link->backend->open(&params, &link->transport, error);
}

/* Whether the next step of a pair's rendezvous costs little, or the peer is known to want it. In
 * shared memory, the costly step is making the segment. In a store rendezvous it is the second
 * member's arrival, after which the first would block in the library until both are there. */
static bool is_in_demand(const ost_link *link)
{
    if (link->kind == OST_LINK_OOB)
        return link->position == 0 || link->store_rendezvous.written || take_announcement(link);
    const ost_shm_rendezvous *rendezvous = &link->shm_rendezvous;
    if (link->kind == OST_LINK_UNDECIDED || link->size == 1)
        return false;
    return link->position == 1 || rendezvous->area || rendezvous->next_refused ||
           ost_peers_peek(rendezvous->peers, link->members[1].rank,
                          &(ost_control_message){.tag = rendezvous->tag});
}

ost_status ost_connect_on_demand(ost_link *link, const ost_op *op, ost_error *error)
{
    if (link->kind == OST_LINK_UNDECIDED)
        OST_TRY(choose_transport_kind(link, op, error));
    return is_in_demand(link) ? ost_connect_advance(link, op, error) : OST_OK;
}

void ost_disconnect(ost_link *link, const ost_error *cause)
{
    ost_shm_rendezvous_leave(&link->shm_rendezvous, cause);
    if (!link->store_rendezvous.oob)
        return;
    free(link->store_rendezvous.ids);
    link->store_rendezvous.ids = NULL;
    take_announcement(link);
    ost_oob_unregister_counters(link->store_rendezvous.oob, &link->counters);
    const uint64_t calls[] = {link->counters.calls[0], link->counters.calls[1]};
    if (!cause && link->transport)
        ost_store_rendezvous_leave(&link->store_rendezvous, calls);
}
