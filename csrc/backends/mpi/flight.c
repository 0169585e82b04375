#include "backends/mpi/flight.h"

#include <stdlib.h>

enum { POLLS_AFTER_CANCELLING = 100 };

static ost_status grow(ost_mpi_flight *flight, ost_error *error)
{
    const int capacity = 2 * (flight->capacity + 1);
    ost_mpi_pending *grown = realloc(flight->pending, (size_t)capacity * sizeof *grown);
    if (!grown)
        return ost_fail_memory(error);
    flight->pending = grown;
    flight->capacity = capacity;
    return OST_OK;
}

ost_status ost_mpi_flight_add(ost_mpi_flight *flight, const ost_mpi_call *call, ost_error *error)
{
    if (flight->started == flight->capacity)
        OST_TRY(grow(flight, error));
    ost_mpi_pending *added = &flight->pending[flight->started];
    added->sender = call->kind == OST_MPI_RECV ? call->peer : -1;
    added->expected = call->count;
    OST_TRY(ost_mpi_check(ost_mpi->start(call, flight->comm, &added->request),
                          "to start the operation", error));
    flight->started++;
    return OST_OK;
}

static int32_t position_of(const ost_mpi_flight *flight, int32_t peer)
{
    return flight->team ? flight->team[peer] : peer;
}

ost_status ost_mpi_flight_send(ost_mpi_flight *flight, const void *data, size_t bytes, int32_t to,
                               int tag, ost_error *error)
{
    const ost_mpi_call call = {.kind = OST_MPI_SEND,
                               .input = data,
                               .count = (int)bytes,
                               .peer = position_of(flight, to),
                               .tag = tag};
    return ost_mpi_flight_add(flight, &call, error);
}

ost_status ost_mpi_flight_receive(ost_mpi_flight *flight, void *data, size_t bytes, int32_t from,
                                  int tag, ost_error *error)
{
    const ost_mpi_call call = {.kind = OST_MPI_RECV,
                               .output = data,
                               .count = (int)bytes,
                               .peer = position_of(flight, from),
                               .tag = tag};
    return ost_mpi_flight_add(flight, &call, error);
}

static void fail_on_size(const ost_transport_params *params, const ost_mpi_pending *receive,
                         int received, ost_error *error)
{
    const int32_t sender = params->members[receive->sender].rank;
    const int32_t receiver = params->members[params->position].rank;
    ost_error_set(error, OST_ERR_MISMATCH,
                  "the members made different calls, and without check=False they would say how: "
                  "rank %d sent %d bytes where rank %d expected %d",
                  sender, received, receiver, receive->expected);
    ost_error_blame(error, sender < receiver ? sender : receiver);
    ost_error_blame(error, sender < receiver ? receiver : sender);
}

ost_step ost_mpi_flight_test(ost_mpi_flight *flight, ost_error *error)
{
    const int before = flight->finished;
    while (flight->finished < flight->started) {
        const ost_mpi_pending *oldest = &flight->pending[flight->finished];
        bool finished;
        int received = oldest->expected;
        const int code =
            ost_mpi->test(oldest->request, &finished, oldest->sender >= 0 ? &received : NULL);
        if (code == 0 && !finished)
            return flight->finished > before ? OST_STEP_ADVANCED : OST_STEP_BLOCKED;
        flight->finished++;
        if (ost_mpi_check(code, "during the operation", error) != OST_OK)
            return OST_STEP_FAILED;
        if (received != oldest->expected) {
            fail_on_size(flight->params, oldest, received, error);
            return OST_STEP_FAILED;
        }
    }
    flight->started = flight->finished = 0;
    return OST_STEP_FINISHED;
}

ost_status ost_mpi_flight_reserve(ost_mpi_flight *flight, size_t bytes, ost_error *error)
{
    if (bytes <= flight->scratch_bytes)
        return OST_OK;
    char *grown = realloc(flight->scratch, bytes);
    if (!grown)
        return ost_fail_memory(error);
    flight->scratch = grown;
    flight->scratch_bytes = bytes;
    return OST_OK;
}

bool ost_mpi_flight_end(ost_mpi_flight *flight)
{
    bool all_finished = true;
    for (int i = flight->finished; i < flight->started; i++) {
        const ost_mpi_pending *each = &flight->pending[i];
        if (each->sender >= 0)
            ost_mpi->cancel(each->request);
        bool finished = false;
        for (int polls = 0; !finished && polls < POLLS_AFTER_CANCELLING; polls++)
            if (ost_mpi->test(each->request, &finished, NULL) != 0)
                finished = true;
        all_finished &= finished;
    }
    free(flight->pending);
    if (all_finished)
        free(flight->scratch);
    return all_finished;
}
