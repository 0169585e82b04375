#include "backends/mpi/inflight.h"

#include <stdlib.h>

enum { POLLS_AFTER_CANCELLING = 100 };

static ost_status grow(ost_mpi_inflight *inflight, ost_error *error)
{
    const int capacity = 2 * (inflight->capacity + 1);
    ost_mpi_pending *grown = realloc(inflight->pending, (size_t)capacity * sizeof *grown);
    if (!grown)
        return ost_fail_memory(error);
    inflight->pending = grown;
    inflight->capacity = capacity;
    return OST_OK;
}

ost_status ost_mpi_inflight_add(ost_mpi_inflight *inflight, const ost_mpi_call *call,
                                ost_error *error)
{
    if (inflight->started == inflight->capacity)
        OST_TRY(grow(inflight, error));
    ost_mpi_pending *added = &inflight->pending[inflight->started];
    added->sender = call->kind == OST_MPI_RECV ? call->peer : -1;
    added->expected = call->count;
    OST_TRY(ost_mpi_check(ost_mpi->start(call, inflight->comm, &added->request),
                          "to start the operation", error));
    inflight->started++;
    return OST_OK;
}

static int32_t position_of(const ost_mpi_inflight *inflight, int32_t peer)
{
    return inflight->participants ? inflight->participants[peer] : peer;
}

ost_status ost_mpi_inflight_send(ost_mpi_inflight *inflight, const void *data, size_t bytes,
                                 int32_t to, int tag, ost_error *error)
{
    const ost_mpi_call call = {.kind = OST_MPI_SEND,
                               .input = data,
                               .count = (int)bytes,
                               .peer = position_of(inflight, to),
                               .tag = tag};
    return ost_mpi_inflight_add(inflight, &call, error);
}

ost_status ost_mpi_inflight_receive(ost_mpi_inflight *inflight, void *data, size_t bytes,
                                    int32_t from, int tag, ost_error *error)
{
    const ost_mpi_call call = {.kind = OST_MPI_RECV,
                               .output = data,
                               .count = (int)bytes,
                               .peer = position_of(inflight, from),
                               .tag = tag};
    return ost_mpi_inflight_add(inflight, &call, error);
}

static void fail_on_size(const ost_transport_params *params, const ost_mpi_pending *receive,
                         int received, ost_error *error)
{
    const int32_t sender = params->members[receive->sender].rank;
    const int32_t receiver = params->members[params->position].rank;
    ost_error_set(error, OST_ERR_MISMATCH,
                  OST_MPI_UNCHECKED_MISMATCH "rank %d sent %d bytes where rank %d expected %d",
                  sender, received, receiver, receive->expected);
    ost_error_blame(error, sender < receiver ? sender : receiver);
    ost_error_blame(error, sender < receiver ? receiver : sender);
}

ost_step ost_mpi_inflight_test(ost_mpi_inflight *inflight, ost_error *error)
{
    const int before = inflight->finished;
    while (inflight->finished < inflight->started) {
        const ost_mpi_pending *oldest = &inflight->pending[inflight->finished];
        bool finished;
        int received = oldest->expected;
        const int code =
            ost_mpi->test(oldest->request, &finished, oldest->sender >= 0 ? &received : NULL);
        if (code == 0 && !finished)
            return inflight->finished > before ? OST_STEP_ADVANCED : OST_STEP_BLOCKED;
        inflight->finished++;
        if (ost_mpi_check(code, "during the operation", error) != OST_OK)
            return OST_STEP_FAILED;
        if (received != oldest->expected) {
            fail_on_size(inflight->params, oldest, received, error);
            return OST_STEP_FAILED;
        }
    }
    inflight->started = inflight->finished = 0;
    return OST_STEP_FINISHED;
}

ost_status ost_mpi_inflight_reserve(ost_mpi_inflight *inflight, size_t bytes, ost_error *error)
{
    if (bytes <= inflight->scratch_bytes)
        return OST_OK;
    char *grown = realloc(inflight->scratch, bytes);
    if (!grown)
        return ost_fail_memory(error);
    inflight->scratch = grown;
    inflight->scratch_bytes = bytes;
    return OST_OK;
}

bool ost_mpi_inflight_cancel(ost_mpi_inflight *inflight)
{
    bool all_finished = true;
    for (int i = inflight->finished; i < inflight->started; i++) {
        const ost_mpi_pending *each = &inflight->pending[i];
        if (each->sender >= 0)
            ost_mpi->cancel(each->request);
        bool finished = false;
        for (int polls = 0; !finished && polls < POLLS_AFTER_CANCELLING; polls++)
            if (ost_mpi->test(each->request, &finished, NULL) != 0)
                finished = true;
        all_finished &= finished;
    }
    free(inflight->pending);
    if (all_finished)
        free(inflight->scratch);
    return all_finished;
}
