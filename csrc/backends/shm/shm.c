/* The backend's table of functions. */
#include "backends/shm/shm.h"

#include <stdlib.h>

#include "backends/shm/ring.h"
#include "backends/shm/rounds.h"

/* A pair uses the two ring ends; a whole group uses the rounds. */
struct ost_transport {
    ost_shm_ring_end outgoing, incoming;
    ost_shm_rounds rounds;
    int32_t partner; /* the other member of a pair, or -1 */
};

static size_t shared_bytes(int32_t size, bool pairwise)
{
    return pairwise ? (size_t)size * ost_shm_ring_bytes() : ost_shm_rounds_bytes(size);
}

/* Each member writes into the ring at its own position. */
static ost_shm_ring_end ring_end(const ost_transport_params *params, int32_t writer,
                                 int32_t partner)
{
    return (ost_shm_ring_end){.ring = (char *)params->area + (size_t)writer * ost_shm_ring_bytes(),
                              .own_rank = params->members[params->position].rank,
                              .peer = params->members[partner]};
}

static void close_transport(ost_transport *transport, bool abort)
{
    (void)abort;
    ost_shm_ring_free(&transport->outgoing);
    ost_shm_ring_free(&transport->incoming);
    ost_shm_rounds_free(&transport->rounds);
    free(transport);
}

static ost_status open_transport(const ost_transport_params *params, ost_transport **opened,
                                 ost_error *error)
{
    ost_transport *transport = calloc(1, sizeof *transport);
    if (!transport)
        return ost_fail_memory(error);
    transport->partner = params->pairwise ? params->size - 1 - params->position : -1;
    if (params->pairwise) {
        transport->outgoing = ring_end(params, params->position, transport->partner);
        transport->incoming = ring_end(params, transport->partner, transport->partner);
    } else if (ost_shm_rounds_init(&transport->rounds, params, error) != OST_OK) {
        close_transport(transport, true);
        return error->status;
    }
    *opened = transport;
    return OST_OK;
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    switch (request->op.kind) {
    case OST_CONNECT:
        return OST_STEP_FINISHED;
    case OST_SEND:
        return ost_shm_ring_send(&transport->outgoing, request);
    case OST_RECV:
        return ost_shm_ring_receive(&transport->incoming, request, error);
    default:
        return ost_shm_rounds_advance(&transport->rounds, request, error);
    }
}

static bool awaits(const ost_transport *transport, const ost_request *request, int32_t member)
{
    (void)request;
    return transport->partner >= 0 ? member == transport->partner
                                   : ost_shm_rounds_awaits(&transport->rounds, member);
}

static bool has_message(ost_transport *transport)
{
    return ost_shm_ring_is_readable(&transport->incoming);
}

const ost_backend ost_shm_backend = {
    .name = "shm",
    .has_fast_path = true,
    .shared_bytes = shared_bytes,
    .open = open_transport,
    .advance = advance,
    .awaits = awaits,
    .has_message = has_message,
    .close = close_transport,
};
