/* The backend's table of functions. */
#include "backends/shm/shm.h"

#include <stdlib.h>

#include "backends/shm/ring.h"
#include "backends/shm/rounds.h"

/* A pair uses the rings; a whole group uses the rounds. */
struct ost_transport {
    ost_shm_rings rings;
    ost_shm_rounds rounds;
    int32_t partner; /* the other member of a pair, or -1 */
};

static size_t shared_bytes(int32_t size, bool pairwise)
{
    return pairwise ? ost_shm_rings_bytes(size) : ost_shm_rounds_bytes(size);
}

static void close_transport(ost_transport *transport, bool abort)
{
    (void)abort;
    ost_shm_ring_free(&transport->rings.outgoing);
    ost_shm_ring_free(&transport->rings.incoming);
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
        ost_shm_rings_init(&transport->rings, params);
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
        return ost_shm_ring_send(&transport->rings.outgoing, request);
    case OST_RECV:
        return ost_shm_ring_receive(&transport->rings.incoming, request, error);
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
    return ost_shm_ring_is_readable(&transport->rings.incoming);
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
