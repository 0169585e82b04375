#include "backends/gloo/gloo_backend.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "backends/gloo/connection.h"
#include "comm/comm.h"
#include "messaging/schedule.h"

struct ost_transport {
    ost_transport_params params;
    char id[OST_UNIQUE_ID_BYTES];
    ost_transport *on_store;
    bool has_left_store[2]; /* for each lane */

    ost_gloo_connection *connection; /* NULL until a lane has left the store */
    uint64_t *hosts;                 /* each member's, while they are being gathered */
    bool is_ready;
    ost_msg_schedule schedule;
};

static const ost_gloo_binding *gloo;
static const ost_backend *store_backend;

/* The id names Gloo's keys in a store, which may still hold those of an earlier run. */
static ost_status draw_id(const ost_transport_params *params, ost_error *error)
{
    uint64_t id;
    if (getrandom(&id, sizeof id, 0) != sizeof id)
        return ost_fail(error, OST_ERR_BACKEND, "the kernel gives no random numbers");
    snprintf(params->area, OST_UNIQUE_ID_BYTES, "%016" PRIx64, id);
    return OST_OK;
}

static ost_status open_transport(const ost_transport_params *params, ost_transport **opened,
                                 ost_error *error)
{
    ost_transport *transport = calloc(1, sizeof *transport);
    if (!transport)
        return ost_fail_memory(error);
    transport->params = *params;
    /* Gloo ends the process if a message is too long, and does not notice one that is too short. */
    transport->params.check = true;
    memcpy(transport->id, params->area, sizeof transport->id - 1);
    const ost_status status = store_backend->open(params, &transport->on_store, error);
    if (status == OST_OK)
        *opened = transport;
    else
        free(transport);
    return status;
}

static ost_step advance_on_store(ost_transport *transport, ost_request *request, ost_error *error)
{
    const bool needs_gloo = ost_op_has_tensors(&request->op) && !request->compare_only;
    request->compare_only |= needs_gloo;
    const ost_step step = store_backend->advance(transport->on_store, request, error);
    request->compare_only &= !needs_gloo;
    if (step == OST_STEP_BLOCKED && ost_oob_check(transport->params.oob, error) != OST_OK)
        return OST_STEP_FAILED;
    if (step != OST_STEP_FINISHED || !needs_gloo)
        return step;
    transport->has_left_store[request->op.kind == OST_RECV] = true;
    if (!transport->connection && ost_gloo_open(gloo, transport->id, &transport->params,
                                                &transport->connection, error) != OST_OK)
        return OST_STEP_FAILED;
    return OST_STEP_ADVANCED;
}

/* The hierarchical all-reduce needs to know every member's host. */
static ost_step gather_hosts(ost_transport *transport, uint64_t own_host, ost_error *error)
{
    const ost_transport_params *params = &transport->params;
    ost_msg_schedule *schedule = &transport->schedule;
    ost_msg_inflight *inflight = schedule->lanes[0].inflight;
    if (!transport->hosts) {
        if (!(transport->hosts = calloc((size_t)params->size, sizeof *transport->hosts))) {
            ost_error_set(error, OST_ERR_MEMORY, "out of memory");
            return OST_STEP_FAILED;
        }
        transport->hosts[params->position] = own_host;
        if (ost_msg_inflight_all_gather(inflight, (char *)transport->hosts,
                                        sizeof *transport->hosts, error) != OST_OK)
            return OST_STEP_FAILED;
    }
    const ost_step step = ost_msg_inflight_test(inflight, error);
    if (step != OST_STEP_FINISHED)
        return step;
    if (ost_msg_hierarchy_init(&schedule->hierarchy, params, transport->hosts, error) != OST_OK)
        return OST_STEP_FAILED;
    schedule->uses_hierarchy = schedule->hierarchy.is_worthwhile;
    return OST_STEP_FINISHED;
}

static ost_step get_ready(ost_transport *transport, const ost_job *job, ost_error *error)
{
    ost_step step = ost_gloo_test_connected(transport->connection, error);
    for (size_t i = 0; i < OST_LENGTH(transport->schedule.lanes); i++)
        transport->schedule.lanes[i].inflight = ost_gloo_inflight(transport->connection, i);
    if (step == OST_STEP_FINISHED && !transport->params.pairwise)
        step = gather_hosts(transport, job->bootstrap.host, error);
    transport->is_ready = step == OST_STEP_FINISHED;
    return transport->is_ready ? OST_STEP_ADVANCED : step;
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    if (request->op.kind == OST_CONNECT)
        return OST_STEP_FINISHED;
    if (!transport->has_left_store[request->op.kind == OST_RECV])
        return advance_on_store(transport, request, error);
    return transport->is_ready ? ost_msg_advance(&transport->schedule, request, error)
                               : get_ready(transport, request->comm->job, error);
}

static bool has_message(ost_transport *transport)
{
    return transport->has_left_store[1] ? ost_gloo_probe(transport->connection)
                                        : store_backend->has_message(transport->on_store);
}

static void free_transport(void *argument)
{
    ost_transport *transport = argument;
    for (size_t i = 0; i < OST_LENGTH(transport->schedule.lanes); i++)
        if (transport->schedule.lanes[i].request)
            ost_request_release(transport->schedule.lanes[i].request, OST_HELD_BY_BACKEND);
    free(transport->hosts);
    free(transport);
}

static void close_transport(ost_transport *transport, bool abort)
{
    store_backend->close(transport->on_store, abort);
    ost_msg_hierarchy_free(&transport->schedule.hierarchy);
    for (size_t i = 0; i < OST_LENGTH(transport->schedule.lanes); i++) {
        ost_msg_lane *lane = &transport->schedule.lanes[i];
        /* Gloo has none of a comparison's memory, and the caller frees that request at once. */
        if (lane->request && lane->request->compare_only)
            lane->request = NULL;
        if (lane->request)
            lane->request->state |= OST_HELD_BY_BACKEND;
    }
    if (transport->connection)
        ost_gloo_close(transport->connection, free_transport, transport);
    else
        free_transport(transport);
}

const ost_backend *ost_gloo_backend(const ost_gloo_binding *binding, const ost_backend *store)
{
    static const ost_backend BACKEND = {
        .name = "gloo",
        .needs_oob = true,
        .prepare = draw_id,
        .open = open_transport,
        .advance = advance,
        .has_message = has_message,
        .close = close_transport,
        .await_teardown = ost_gloo_await_teardown,
    };
    gloo = binding;
    store_backend = store;
    return &BACKEND;
}
