/* The backend's table of functions, and the phases of a request. */
#include "backends/mpi/mpi_backend.h"

#include <stdlib.h>

#include "backends/mpi/communicators.h"
#include "backends/mpi/hierarchical.h"
#include "base/thread.h"

typedef enum { SUMMING_DIGESTS, COMPARING, WORKING } phase;

/* The state of a lane's oldest request. */
typedef struct {
    ost_request *request; /* NULL between requests */
    phase phase;
    ost_mpi_cursor cursor;
    ost_mpi_inflight inflight;
} lane_state;

struct ost_transport {
    ost_transport_params params;
    lane_state lanes[2];
    ost_mpi_hierarchy hierarchy;
    ost_digest digest;
    ost_op digest_op;

    /* Making a communicator blocks, so a helper thread does it, which the caller can abandon. */
    _Atomic int references; /* the core, and that thread until it has set its results */
    ost_mpi_comm *comm;
    /* This member's wish, and then that of all. Only some may have been given backend="mpi". */
    bool wants_hierarchy;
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
    transport->code = ost_mpi_comm_connect(transport->comm, &transport->wants_hierarchy);
    unfinished--;
    release(transport);
    return NULL;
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
    ost_status status = ost_mpi_hierarchy_init(&transport->hierarchy, params, error);
    transport->wants_hierarchy = transport->hierarchy.is_worthwhile;
    if (status == OST_OK)
        status = ost_thread_start(NULL, "ost-mpi-init", make_comm, transport, error);
    if (status == OST_OK) {
        *opened = transport;
    } else {
        unfinished--;
        ost_mpi_hierarchy_free(&transport->hierarchy);
        ost_mpi_comm_retire(transport->comm);
        free(transport);
    }
    return status;
}

static bool is_hierarchical(const ost_transport *transport, const ost_op *op)
{
    return transport->wants_hierarchy && ost_mpi_hierarchy_suits(&transport->hierarchy, op);
}

static phase begin(ost_transport *transport, const ost_request *request)
{
    /* A pair always compares its calls. That costs one small message, and if the peer never makes
     * the matching call, nothing is left in flight. */
    if (transport->params.pairwise)
        return COMPARING;
    transport->digest_op = ost_mpi_digest_op(request, &transport->digest);
    if (transport->params.check)
        return SUMMING_DIGESTS;
    transport->comm->digest += transport->digest.calls;
    return WORKING;
}

static ost_step advance_phase(ost_transport *transport, lane_state *lane, ost_error *error)
{
    const ost_op *op = lane->phase == SUMMING_DIGESTS ? &transport->digest_op : &lane->request->op;
    if (lane->phase == COMPARING)
        return ost_mpi_run(ost_mpi_compare, &lane->inflight, op, &lane->cursor, error);
    if (is_hierarchical(transport, op))
        return ost_mpi_hierarchy_advance(&transport->hierarchy, &lane->inflight, op, error);
    const bool swaps = lane->phase == SUMMING_DIGESTS && op->size == 2;
    return ost_mpi_run(swaps ? ost_mpi_reduce_by_swapping : ost_mpi_choose(op), &lane->inflight, op,
                       &lane->cursor, error);
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    if (transport->references > 1)
        return OST_STEP_BLOCKED;
    if (ost_mpi_check(transport->code, "to make a communicator", error) != OST_OK)
        return OST_STEP_FAILED;
    if (request->op.kind == OST_CONNECT)
        return OST_STEP_FINISHED;
    lane_state *lane = &transport->lanes[request->op.kind == OST_RECV];
    if (!lane->request) {
        lane->request = request;
        lane->phase = begin(transport, request);
        lane->inflight.params = &transport->params;
        lane->inflight.comm = transport->comm->handle;
    }
    const ost_step step = advance_phase(transport, lane, error);
    if (step != OST_STEP_FINISHED)
        return step;
    lane->cursor = (ost_mpi_cursor){0};
    if (lane->phase == SUMMING_DIGESTS &&
        ost_digest_agreement(transport->digest) != OST_CALLS_AGREE) {
        lane->phase = COMPARING;
        return OST_STEP_ADVANCED;
    }
    /* A comparison is a barrier too. */
    if (lane->phase != WORKING && !request->compare_only && request->op.kind != OST_BARRIER) {
        lane->phase = WORKING;
        return OST_STEP_ADVANCED;
    }
    lane->request = NULL;
    return OST_STEP_FINISHED;
}

static void close_transport(ost_transport *transport, bool abort)
{
    (void)abort;
    bool is_held = false;
    for (size_t i = 0; i < OST_LENGTH(transport->lanes); i++) {
        lane_state *lane = &transport->lanes[i];
        transport->comm->is_busy |= lane->request != NULL;
        if (!ost_mpi_inflight_cancel(&lane->inflight)) {
            lane->request->state |= OST_HELD_BY_BACKEND;
            is_held = true;
            unfinished++;
        }
    }
    ost_mpi_hierarchy_free(&transport->hierarchy);
    if (is_held) /* The transport is never freed: MPI may still use `digest`. */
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
           ost_mpi->probe(transport->comm->handle, partner, OST_MPI_TAG_SEND, &found) != 0 || found;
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
