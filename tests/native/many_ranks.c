/* Many ranks in one process, for test_rendezvous_scale.py. Each has a host to itself, so this
 * stands in for bootstrap/peers.c; all else is the product's. */
#include <stdlib.h>

#include "backends/store/store.h"
#include "bootstrap/oob_thread.h"
#include "comm/drive.h"
#include "comm/lifecycle.h"
#include "comm/link.h"
#include "comm/submit.h"

struct ost_peers {
    int32_t rank;
    ost_bell bell;
};

ost_status ost_peers_open(ost_peers **opened, const ost_peers_settings *settings, ost_error *error)
{
    if (!(*opened = calloc(1, sizeof **opened)))
        return ost_fail_memory(error);
    (*opened)->rank = settings->rank;
    return OST_OK;
}

ost_bell *ost_peers_bell(const ost_peers *peers, int32_t rank)
{
    return rank == peers->rank ? (ost_bell *)&peers->bell : NULL;
}

ost_crowding *ost_peers_crowding(ost_peers *peers)
{
    static ost_crowding crowding;
    (void)peers;
    return &crowding;
}

/* One for all, to save memory. Nothing here reads it. */
ost_record *ost_peers_record(const ost_peers *peers, int32_t rank)
{
    static ost_record record;
    return rank == peers->rank ? &record : NULL;
}

ost_peer_state ost_peers_state(ost_peers *peers, int32_t rank)
{
    return rank == peers->rank ? OST_PEER_ALIVE : OST_PEER_UNSEEN;
}

uint64_t ost_peers_last_epoch(ost_peers *peers, uint64_t group)
{
    (void)peers, (void)group;
    return 0;
}

uint64_t ost_peers_last_failed_epoch(ost_peers *peers, uint64_t group)
{
    return ost_peers_last_epoch(peers, group);
}

uint64_t ost_peers_count_reports(const ost_peers *peers)
{
    (void)peers;
    return 0;
}

static ost_error error;

ost_job *start_rank(int32_t rank, int32_t size, uint64_t address)
{
    const ost_job_settings settings = {.rank = rank, .size = size};
    const ost_bootstrap_params params = {.socket_prefix = "",
                                         .host = (uint64_t)rank,
                                         .unsupported_message = "",
                                         .address = address,
                                         .inter_node_backend = &ost_store_backend};
    ost_job *job;
    return ost_job_start(&job, &settings, &error) || ost_job_join(job, &params, &error) ? NULL
                                                                                        : job;
}

ost_request *post_barrier(ost_job *job, int32_t first, int32_t stride, int32_t count)
{
    const ost_ranks members = ost_ranks_strided(first, &(ost_stride){count, stride}, 1);
    ost_comm *comm;
    if (ost_comm_acquire(job, ost_comm_id(job, &members, "", 0), &members, &comm, &error))
        return NULL;
    ost_request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    ost_request_init(request);
    request->op = (ost_op){.kind = OST_BARRIER,
                           .method = OST_BARRIER,
                           .size = count,
                           .position = comm->position,
                           .device = OST_CPU};
    request->comm = comm;
    request->backend = &ost_store_backend;
    request->group_name = "";
    return ost_post(request, &error) ? NULL : request;
}

/* Lets the rank and its OOB thread take one step. Returns how many calls are pending, or -1. */
int step_rank(ost_job *job, ost_request **requests, int count, ost_store_transport *transport,
              int64_t now)
{
    int pending = 0;
    for (int i = 0; i < count; i++) {
        while (ost_lane_drive(requests[i]->lane, 0))
            continue;
        if (ost_request_has_failed(requests[i]))
            return -1;
        pending += ost_request_is_queued(requests[i]);
    }
    return ost_oob_progress(job->oob, transport, now, &error) ? -1 : pending;
}

ost_status receive(ost_job *job, const char *message, size_t length)
{
    return ost_oob_receive(job->oob, message, length, &error);
}
