#include "backends/mpi/mpi_backend.h"

#include <stdlib.h>

#include "backends/mpi/communicators.h"
#include "backends/mpi/requests.h"
#include "base/thread.h"
#include "messaging/schedule.h"

struct ost_transport {
    ost_transport_params params;
    ost_msg_schedule schedule;
    ost_mpi_requests requests[2];

    /* Making a communicator blocks, so a helper thread does it, which the caller can abandon. */
    _Atomic int references; /* the core, and that thread until it has set its results */
    ost_mpi_comm *comm;
    int code;
};

static _Atomic size_t unfinished;

bool ost_mpi_has_unfinished_work(void)
{
    return unfinished > 0;
}

static void release(ost_transport *transport)
{
    if (--transport->references > 0)
        return;
    ost_mpi_comm_retire(transport->comm);
    free(transport);
}

static void *make_comm(void *argument)
{
    ost_transport *transport = argument;
    /* Only some members may have been given backend="mpi", so they vote on the hierarchy. */
    transport->code = ost_mpi_comm_connect(transport->comm, &transport->schedule.uses_hierarchy);
    unfinished--;
    release(transport);
    return NULL;
}

static ost_status init_hierarchy(ost_msg_hierarchy *hierarchy, const ost_transport_params *params,
                                 ost_error *error)
{
    if (!params->hosts || params->pairwise)
        return OST_OK;
    uint64_t *hosts = calloc((size_t)params->size, sizeof *hosts);
    if (!hosts)
        return ost_fail_memory(error);
    for (int32_t member = 0; member < params->size; member++)
        hosts[member] = params->hosts[params->members[member].rank];
    const ost_status status = ost_msg_hierarchy_init(hierarchy, params, hosts, error);
    free(hosts);
    return status;
}

static ost_status open_transport(const ost_transport_params *params, ost_transport **opened,
                                 ost_error *error)
{
    ost_transport *transport = calloc(1, sizeof *transport);
    if (!transport || !(transport->comm = ost_mpi_comm_new(params))) {
        free(transport);
        return ost_fail_memory(error);
    }
    transport->params = *params;
    transport->references = 2;
    unfinished++;
    ost_msg_schedule *schedule = &transport->schedule;
    for (size_t i = 0; i < OST_LENGTH(schedule->lanes); i++) {
        transport->requests[i] = (ost_mpi_requests){
            .inflight = {.library = &ost_mpi_library, .params = &transport->params},
            .comm = &transport->comm->handle};
        schedule->lanes[i].inflight = &transport->requests[i].inflight;
    }
    ost_status status = init_hierarchy(&schedule->hierarchy, params, error);
    schedule->uses_hierarchy = schedule->hierarchy.is_worthwhile;
    if (status == OST_OK)
        status = ost_thread_start(NULL, "ost-mpi-init", make_comm, transport, error);
    if (status == OST_OK) {
        *opened = transport;
    } else {
        unfinished--;
        ost_msg_hierarchy_free(&transport->schedule.hierarchy);
        ost_mpi_comm_retire(transport->comm);
        free(transport);
    }
    return status;
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    if (transport->references > 1)
        return OST_STEP_BLOCKED;
    if (ost_mpi_check(transport->code, "to make a communicator", error) != OST_OK)
        return OST_STEP_FAILED;
    return request->op.kind == OST_CONNECT ? OST_STEP_FINISHED
                                           : ost_msg_advance(&transport->schedule, request, error);
}

static void close_transport(ost_transport *transport, bool abort)
{
    (void)abort;
    bool is_held = false;
    transport->comm->digest = transport->schedule.uncompared;
    for (size_t i = 0; i < OST_LENGTH(transport->requests); i++) {
        const ost_msg_lane *lane = &transport->schedule.lanes[i];
        transport->comm->is_busy |= lane->request != NULL;
        if (!ost_mpi_requests_cancel(&transport->requests[i])) {
            lane->request->state |= OST_HELD_BY_BACKEND;
            is_held = true;
            unfinished++;
        }
    }
    ost_msg_hierarchy_free(&transport->schedule.hierarchy);
    if (is_held) /* The transport is never freed: MPI may still use the digest. */
        ost_mpi_comm_retire(transport->comm);
    else
        release(transport);
}

/* A send begins with its call. After an error of MPI's, the receive goes ahead and reports it. */
static bool has_message(ost_transport *transport)
{
    if (transport->references > 1)
        return false;
    bool found = false;
    const int partner = 1 - transport->params.position;
    return transport->code != 0 ||
           ost_mpi->probe(transport->comm->handle, partner, OST_MSG_TAG_SEND, &found) != 0 || found;
}

const ost_backend ost_mpi_backend = {
    .name = "mpi",
    .needs_oob = true,
    .needs_polling = true,
    .open = open_transport,
    .advance = advance,
    .has_message = has_message,
    .close = close_transport,
};
