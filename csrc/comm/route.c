#include "comm/route.h"

#include "base/clock.h"

static ost_locality locate(const ost_job *job, int32_t rank)
{
    const uint64_t own = job->bootstrap.host;
    if (job->hosts)
        return job->hosts[rank] == own ? OST_NODE_LOCAL : OST_INTER_NODE;
    if (ost_peers_bell(job->peers, rank))
        return OST_NODE_LOCAL;
    uint64_t host;
    if (ost_oob_find_host(job->oob, rank, &host))
        return host == own ? OST_NODE_LOCAL : OST_INTER_NODE;
    /* This host's launcher may have seen it exit. */
    return ost_peers_state(job->peers, rank) == OST_PEER_UNSEEN ? OST_LOCALITY_UNKNOWN
                                                                : OST_NODE_LOCAL;
}

/* Asks one rank at a time, and stops at the first that is elsewhere. */
static ost_locality locate_members(ost_comm *comm, int32_t *last_asked)
{
    ost_locality locality = comm->locality;
    if (locality != OST_LOCALITY_UNKNOWN)
        return locality;
    locality = OST_NODE_LOCAL;
    for (int32_t i = 0; comm->job->oob && locality == OST_NODE_LOCAL && i < comm->members.size; i++)
        locality = locate(comm->job, *last_asked = ost_ranks_at(&comm->members, i));
    if (locality != OST_LOCALITY_UNKNOWN)
        comm->locality = locality;
    return locality;
}

ost_locality ost_route_locality(ost_comm *comm, const ost_op *op)
{
    if (comm->job->oob && comm->locality != OST_NODE_LOCAL && ost_rules[op->method].pairwise &&
        op->root != OST_ANY_SOURCE)
        return locate(comm->job, ost_ranks_at(&comm->members, op->root));
    return locate_members(comm, &(int32_t){0});
}

static const ost_backend *backend_for(const ost_job *job, ost_locality locality)
{
    if (locality == OST_INTER_NODE || job->bootstrap.never_shm)
        return job->bootstrap.inter_node_backend;
    return locality == OST_NODE_LOCAL ? job->settings.cpu_backend : NULL;
}

const ost_backend *ost_route_cpu_backend(ost_comm *comm, const ost_op *op)
{
    return backend_for(comm->job, ost_route_locality(comm, op));
}

typedef struct {
    ost_comm *comm;
    int64_t deadline;
    int32_t awaited;
    ost_error *error;
} search;

static bool is_over(void *context)
{
    search *state = context;
    return locate_members(state->comm, &state->awaited) != OST_LOCALITY_UNKNOWN ||
           ost_now() > state->deadline ||
           ost_oob_check(state->comm->job->oob, state->error) != OST_OK;
}

ost_status ost_route_await(ost_comm *comm, int64_t timeout, ost_waiter *waiter,
                           const ost_backend **backend, ost_error *error)
{
    search state = {.comm = comm, .deadline = ost_now() + timeout, .error = error};
    if (!ost_waiter_poll(waiter, is_over, &state))
        return ost_fail(error, OST_ERR_INTERRUPTED, "the wait was interrupted");
    if ((*backend = backend_for(comm->job, comm->locality)))
        return OST_OK;
    OST_TRY(ost_oob_check(comm->job->oob, error));
    ost_error_set(error, OST_ERR_TIMEOUT, "timed out: rank %d has not joined the job after %g s",
                  state.awaited, (double)timeout / (double)OST_SECOND);
    ost_error_blame(error, state.awaited);
    return OST_ERR_TIMEOUT;
}

ost_status ost_route_refuse_tensors(const ost_job *job, ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND, "%s", job->unsupported_message);
}
