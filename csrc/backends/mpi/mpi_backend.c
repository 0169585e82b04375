#include "backends/mpi/mpi_backend.h"

#include <stdlib.h>

#include "backends/mpi/levels.h"
#include "base/thread.h"

typedef enum { SUMMARISING, COMPARING, WORKING } phase;

/* The oldest request of a lane. */
typedef struct {
    ost_request *request; /* NULL between requests */
    phase phase;
    ost_mpi_cursor cursor;
    ost_mpi_flight flight;
} run;

struct ost_transport {
    ost_transport_params params;
    run runs[2];
    ost_mpi_levels levels;
    ost_digest summary;
    ost_op summarising;

    /* Making a communicator blocks, so a thread does it, and can be walked away from. */
    _Atomic int holders; /* the core, and that thread until it has set its results */
    ost_mpi_handle world, comm;
    int32_t wants_levels; /* this member, and then all of them */
    int code, size, tag;
    int ranks[];
};

static _Atomic size_t unfinished;

bool ost_mpi_has_unfinished_work(void)
{
    return unfinished > 0;
}

static void *make_comm(void *argument)
{
    ost_transport *transport = argument;
    transport->code = ost_mpi->create(transport->world, transport->ranks, transport->size,
                                      transport->tag, &transport->comm);
    /* backend="mpi" may have reached only some members. Two never have two levels. */
    if (transport->code == 0 && transport->size > 2)
        transport->code = ost_mpi->find_least(transport->comm, &transport->wants_levels);
    unfinished--;
    if (--transport->holders == 0)
        free(transport);
    return NULL;
}

static ost_status open_transport(const ost_transport_params *params, ost_transport **opened,
                                 ost_error *error)
{
    ost_transport *transport = calloc(1, sizeof *transport + (size_t)params->size * sizeof(int));
    if (!transport)
        return ost_fail_memory(error);
    transport->params = *params;
    transport->holders = 2;
    transport->world = ost_mpi_constant.world;
    transport->size = params->size;
    /* Communicators that are made at the same time must differ in it. Tag 0 is for letters. */
    transport->tag = 1 + (int)((params->session_id >> 1U) % (uint64_t)ost_mpi_constant.highest_tag);
    for (int32_t member = 0; member < params->size; member++)
        transport->ranks[member] = params->members[member].rank;
    unfinished++;
    ost_status status = ost_mpi_levels_init(&transport->levels, params, error);
    transport->wants_levels = transport->levels.are_worthwhile;
    if (status == OST_OK)
        status = ost_thread_start(NULL, "ost-mpi-init", make_comm, transport, error);
    if (status == OST_OK) {
        *opened = transport;
    } else {
        unfinished--;
        ost_mpi_levels_free(&transport->levels);
        free(transport);
    }
    return status;
}

static bool takes_levels(const ost_transport *transport, const ost_op *op)
{
    return transport->wants_levels && ost_mpi_levels_suit(&transport->levels, op);
}

static phase begin(ost_transport *transport, const ost_request *request)
{
    /* A pair always compares. That costs it one small message, and if its other half never comes,
     * nothing is left in flight. */
    if (transport->params.pairwise)
        return COMPARING;
    if (!transport->params.check)
        return WORKING;
    transport->summarising = ost_mpi_summarise(request, &transport->summary);
    return SUMMARISING;
}

static ost_step advance_phase(ost_transport *transport, run *lane, ost_error *error)
{
    const ost_op *op = lane->phase == SUMMARISING ? &transport->summarising : &lane->request->op;
    if (lane->phase == COMPARING)
        return ost_mpi_run(ost_mpi_compare, &lane->flight, op, &lane->cursor, error);
    if (takes_levels(transport, op))
        return ost_mpi_levels_advance(&transport->levels, &lane->flight, op, error);
    const bool swaps = lane->phase == SUMMARISING && op->size == 2;
    return ost_mpi_run(swaps ? ost_mpi_reduce_by_swapping : ost_mpi_choose(op), &lane->flight, op,
                       &lane->cursor, error);
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    if (transport->holders > 1)
        return OST_STEP_BLOCKED;
    if (ost_mpi_check(transport->code, "to make a communicator", error) != OST_OK)
        return OST_STEP_FAILED;
    if (request->op.kind == OST_CONNECT)
        return OST_STEP_FINISHED;
    run *lane = &transport->runs[request->op.kind == OST_RECV];
    if (!lane->request) {
        lane->request = request;
        lane->phase = begin(transport, request);
        lane->flight.params = &transport->params;
        lane->flight.comm = transport->comm;
    }
    const ost_step step = advance_phase(transport, lane, error);
    if (step != OST_STEP_FINISHED)
        return step;
    lane->cursor = (ost_mpi_cursor){0};
    if (lane->phase == SUMMARISING && ost_digest_agreement(transport->summary) != OST_CALLS_AGREE) {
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
    for (size_t i = 0; i < OST_LENGTH(transport->runs); i++) {
        if (!ost_mpi_flight_end(&transport->runs[i].flight)) {
            transport->runs[i].request->state |= OST_HELD_BY_DEVICE;
            transport->holders++; /* for good: MPI may still use `summary` */
            unfinished++;
        }
    }
    ost_mpi_levels_free(&transport->levels);
    /* The communicator is never freed. A member may have begun a call that this one has not, and
     * its messages would go to whichever communicator MPI made next. */
    (void)abort;
    if (--transport->holders == 0)
        free(transport);
}

const ost_backend ost_mpi_backend = {
    .name = "mpi",
    .needs_oob = true,
    .needs_polling = true,
    .open = open_transport,
    .advance = advance,
    .close = close_transport,
};
