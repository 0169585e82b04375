#include "backends/mpi/requests.h"

#include <stdlib.h>

enum { POLLS_AFTER_CANCELLING = 100 };

static ost_status grow(ost_mpi_requests *requests, ost_error *error)
{
    const int capacity = 2 * (requests->capacity + 1);
    ost_mpi_pending *grown = realloc(requests->pending, (size_t)capacity * sizeof *grown);
    if (!grown)
        return ost_fail_memory(error);
    requests->pending = grown;
    requests->capacity = capacity;
    return OST_OK;
}

static ost_status start(ost_msg_inflight *inflight, const ost_msg_call *call, ost_error *error)
{
    ost_mpi_requests *requests = (ost_mpi_requests *)inflight;
    if (inflight->started == requests->capacity)
        OST_TRY(grow(requests, error));
    ost_mpi_pending *added = &requests->pending[inflight->started];
    added->sender = call->kind == OST_MSG_RECV ? call->peer : -1;
    added->expected = call->count;
    return ost_mpi_check(ost_mpi->start(call, *requests->comm, &added->request),
                         "to start the operation", error);
}

static void fail_on_size(const ost_transport_params *params, const ost_mpi_pending *receive,
                         int received, ost_error *error)
{
    const int32_t sender = params->members[receive->sender].rank;
    const int32_t receiver = params->members[params->position].rank;
    ost_error_set(error, OST_ERR_MISMATCH,
                  OST_MSG_UNCHECKED_MISMATCH "rank %d sent %d bytes where rank %d expected %d",
                  sender, received, receiver, receive->expected);
    ost_error_blame(error, sender < receiver ? sender : receiver);
    ost_error_blame(error, sender < receiver ? receiver : sender);
}

static ost_step test(ost_msg_inflight *inflight, ost_error *error)
{
    ost_mpi_requests *requests = (ost_mpi_requests *)inflight;
    const int before = requests->finished;
    while (requests->finished < inflight->started) {
        const ost_mpi_pending *oldest = &requests->pending[requests->finished];
        bool finished;
        int received = oldest->expected;
        const int code =
            ost_mpi->test(oldest->request, &finished, oldest->sender >= 0 ? &received : NULL);
        if (code == 0 && !finished)
            return requests->finished > before ? OST_STEP_ADVANCED : OST_STEP_BLOCKED;
        requests->finished++;
        if (ost_mpi_check(code, "during the operation", error) != OST_OK)
            return OST_STEP_FAILED;
        if (received != oldest->expected) {
            fail_on_size(inflight->params, oldest, received, error);
            return OST_STEP_FAILED;
        }
    }
    requests->finished = 0;
    return OST_STEP_FINISHED;
}

static bool reduces(ost_type type, ost_redop redop)
{
    return ost_mpi_constant.types[type] && ost_mpi_constant.redops[redop];
}

static ost_status progress(ost_msg_inflight *inflight, ost_error *error)
{
    const ost_mpi_handle comm = *((ost_mpi_requests *)inflight)->comm;
    return ost_mpi_check(ost_mpi->probe(comm, 0, OST_MSG_TAG_UNUSED, &(bool){0}),
                         "during the operation", error);
}

const ost_msg_library ost_mpi_library = {
    .has_collectives = true,
    /* Open MPI sends this much over TCP without first asking the receiver. */
    .eager_bytes = (size_t)63 << 10U,
    .start = start,
    .test = test,
    .reduces = reduces,
    .progress = progress,
};

bool ost_mpi_requests_cancel(ost_mpi_requests *requests)
{
    const ost_msg_inflight *inflight = &requests->inflight;
    bool all_finished = true;
    for (int i = requests->finished; i < inflight->started; i++) {
        const ost_mpi_pending *each = &requests->pending[i];
        if (each->sender >= 0)
            ost_mpi->cancel(each->request);
        bool finished = false;
        for (int polls = 0; !finished && polls < POLLS_AFTER_CANCELLING; polls++)
            if (ost_mpi->test(each->request, &finished, NULL) != 0)
                finished = true;
        all_finished &= finished;
    }
    free(requests->pending);
    if (all_finished)
        free(inflight->scratch);
    return all_finished;
}
