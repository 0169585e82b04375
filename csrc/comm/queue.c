#include "comm/queue.h"

#include "comm/connect.h"
#include "comm/lane_summary.h"

void ost_link_append(ost_link *link, ost_request *request)
{
    ost_link_enqueue(link, request);
    if (OST_CHECKS_ENABLED && request->number)
        ost_record_call_posted(link, request);
    if (request->ordering != OST_ORDER_NEVER)
        ost_ordering_enqueue(request);
}

static void close_link(ost_link *link, const ost_error *cause)
{
    ost_disconnect(link, cause);
    /* Marked first: aborting lets a device's stream run on, and whoever sees that must also see
     * the failure. */
    for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
        for (ost_request *request = link->lanes[i].head; request; request = request->next)
            request->state |= OST_REQUEST_FAILED;
    if (link->transport)
        link->backend->close(link->transport, cause != NULL);
    link->transport = NULL;
    link->replay_timeout = 0;
    /* A lost peer, or a regrouping, says nothing about the calls that had finished. */
    if ((!cause || cause->status == OST_ERR_PEER_LOST) && !link->comm->job->stopped)
        ost_link_keep_summaries(link, !cause);
    link->histories = NULL;
    ost_shm_rendezvous_free(&link->shm_rendezvous);
    for (size_t i = 0; i < OST_LENGTH(link->lanes); i++) {
        ost_probe_free(&link->lanes[i].probe);
        while (link->lanes[i].head)
            ost_lane_pop(&link->lanes[i]);
    }
    ost_record_link_closed(link);
}

void ost_links_close(ost_comm *comm, const ost_error *cause)
{
    for (ost_link *link = comm->links; link; link = link->next)
        close_link(link, cause);
    if (comm->connected)
        comm->references--;
    comm->connected = false;
}
