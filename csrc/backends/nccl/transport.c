/* Making a communicator: its unique id, its initialisation and a pair's handshake.
 *
 * The first member makes the unique id in ost_nccl_prepare, at the start of the transport's area.
 * comm/connect.c gets it to the others, through shared memory or the store rendezvous. A group that
 * the user joins by an id has it already. Each member then gives the id to NCCL in make_comm. */
#include "backends/nccl/transport.h"

#include <stdlib.h>
#include <string.h>

#include "backends/nccl/comparison.h"
#include "backends/nccl/nccl_backend.h"
#include "backends/nccl/teardown.h"
#include "base/thread.h"
#include "device/average_kernels.h"
#include "device/streams.h"

_Static_assert(sizeof(ncclUniqueId) == OST_UNIQUE_ID_BYTES, "the core carries a whole unique id");

ost_status ost_nccl_check_on(const ost_transport *transport, ncclResult_t result,
                             const char *action, ost_error *error)
{
    const ost_status status = transport->nccl_only ? ost_nccl_check(result, action, error)
                                                   : ost_nccl_check_remote(result, action, error);
    if (transport->no_shared_memory && result == OST_NCCL_REMOTE_ERROR) {
        error->status = OST_ERR_PEER_LOST;
        ost_error_prepend(error, "a member has gone or cannot be reached: ");
    }
    return status;
}

ost_status ost_nccl_await_call(ost_transport *transport, const char *action, ost_error *error)
{
    ncclResult_t state = OST_NCCL_IN_PROGRESS;
    for (unsigned polls = 0; state == OST_NCCL_IN_PROGRESS; polls++) {
        if (polls > 100)
            ost_sleep(OST_NCCL_POLL);
        if (transport->closed)
            return ost_fail(error, OST_ERR_BACKEND, "the communicator was closed");
        OST_TRY(
            ost_nccl_check(ost_nccl.ncclCommGetAsyncError(transport->comm, &state), action, error));
    }
    OST_TRY(ost_nccl_check_on(transport, state, action, error));
    /* Older versions keep the call's state in this thread until the communicator is next used, and
     * this thread may be gone by then. Any query counts as a use. */
    int size;
    return ost_nccl_check(ost_nccl.ncclCommCount(transport->comm, &size), action, error);
}

ost_status ost_nccl_make_unique_id(char id[OST_UNIQUE_ID_BYTES], ost_error *error)
{
    return ost_nccl_check(ost_nccl.ncclGetUniqueId((ncclUniqueId *)id), "to make a unique id",
                          error);
}

ost_status ost_nccl_prepare(const ost_transport_params *params, ost_error *error)
{
    if (params->size == 1)
        return OST_OK;
    ost_nccl_shared *shared = params->area;
    return ost_nccl_make_unique_id(shared->id.internal, error);
}

/* The process that makes an id serves the members that NCCL assigns to it, one after another. So a
 * large group has several ids, made by members that lie far apart. */
bool ost_nccl_offer_id(const ost_transport_params *params, char id[OST_UNIQUE_ID_BYTES])
{
    const int32_t fewest = (params->size - 1) / OST_MAX_UNIQUE_IDS + 1;
    const int32_t spacing = ost_nccl.ranks_per_id > fewest ? ost_nccl.ranks_per_id : fewest;
    return ost_nccl.ncclCommInitRankScalable && params->position % spacing == 0 &&
           ost_nccl_make_unique_id(id, &(ost_error){0}) == OST_OK;
}

static ncclResult_t init(ost_transport *transport)
{
    if (transport->id_count > 1 && ost_nccl.ncclCommInitRankScalable)
        return ost_nccl.ncclCommInitRankScalable(&transport->comm, transport->size,
                                                 transport->position, transport->id_count,
                                                 transport->ids, &transport->config);
    return ost_nccl.ncclCommInitRankConfig(&transport->comm, transport->size, transport->id,
                                           transport->position, &transport->config);
}

static ost_status make_comm(ost_transport *transport, ost_error *error)
{
    const char *action = "to make a communicator";
    transport->initialising = true;
    const ncclResult_t result = init(transport);
    transport->initialising = false;
    ost_status status = ost_nccl_check_on(transport, result, action, error);
    if (status == OST_OK)
        status = ost_nccl_await_call(transport, action, error);
    if (status != OST_OK && ost_nccl_saw_duplicate_gpu())
        ost_error_append(error,
                         "; give each rank a GPU of its own or, for testing, pass --share-gpu");
    return status;
}

/* Returns the first error of the three calls. */
static ncclResult_t exchange_nothing(const ost_transport *transport, bool sends, bool receives)
{
    const int peer = 1 - transport->position;
    ncclResult_t result = ost_nccl.ncclGroupStart();
    if (result != OST_NCCL_SUCCESS)
        return result;
    if (sends)
        result = ost_nccl.ncclSend(NULL, 0, OST_NCCL_UINT8, peer, transport->comm,
                                   transport->own_stream);
    if (receives && (result == OST_NCCL_SUCCESS || result == OST_NCCL_IN_PROGRESS))
        result = ost_nccl.ncclRecv(NULL, 0, OST_NCCL_UINT8, peer, transport->comm,
                                   transport->own_stream);
    const ncclResult_t ended = ost_nccl.ncclGroupEnd();
    return result == OST_NCCL_SUCCESS || result == OST_NCCL_IN_PROGRESS ? ended : result;
}

static ost_status await_event(ost_transport *transport, CUevent event, const char *action,
                              ost_error *error)
{
    OST_TRY(OST_CUDA(error, cuEventRecord, event, transport->own_stream));
    for (;; ost_sleep(OST_NCCL_POLL)) {
        const CUresult result = ost_cuda.cuEventQuery(event);
        OST_TRY(ost_nccl_await_call(transport, action, error));
        if (result != OST_CU_ERROR_NOT_READY)
            return ost_cuda_check(result, "cuEventQuery", error);
    }
}

/* NCCL connects a direction at its first use. Between the two ranks of a pair it sends the data of
 * all new directions as one message, and fails if the two differ in them. A first batch could then
 * not face single calls. So both connect here, with an empty send and receive, which serve for
 * every size. A pipeline's link saves the buffers of the direction that it does not carry. */
static ost_status shake_hands(ost_transport *transport, ost_error *error)
{
    const char *action = "to connect to the peer";
    const bool sends = transport->sender != 1 - transport->position;
    const bool receives = transport->sender != transport->position;
    if (transport->closed)
        return ost_fail(error, OST_ERR_BACKEND, "the communicator was closed");
    OST_TRY(
        ost_nccl_check_on(transport, exchange_nothing(transport, sends, receives), action, error));
    OST_TRY(ost_nccl_await_call(transport, action, error));
    ost_nccl_peer *peer = &transport->peers[1 - transport->position];
    peer->connected[0] = sends ? UINT64_MAX : 0;
    peer->connected[1] = receives ? UINT64_MAX : 0;
    /* No request would stand for the kernel, so nothing would abort it if the peer died. */
    CUevent done = NULL;
    OST_TRY(ost_cuda_ensure_event(&done, error));
    const ost_status status = await_event(transport, done, action, error);
    ost_cuda.cuEventDestroy_v2(done);
    return status;
}

static ost_status connect_pair(ost_transport *transport, ost_error *error)
{
    pthread_mutex_lock(&transport->call_lock);
    transport->is_in_handshake = true;
    const ost_status status = shake_hands(transport, error);
    transport->is_in_handshake = false;
    pthread_mutex_unlock(&transport->call_lock);
    return status;
}

static void *connect(void *argument)
{
    ost_transport *transport = argument;
    ost_cuda_enter(transport->context);
    ost_cuda_begin_relaxed();
    ost_status status = ost_cuda_make_priority_stream(&transport->own_stream, &transport->fault);
    if (status == OST_OK && transport->checks)
        status = ost_nccl_comparison_prepare(&transport->fault);
    if (status == OST_OK && transport->size > 1)
        status = make_comm(transport, &transport->fault);
    if (status == OST_OK && transport->size > 1)
        ost_cuda_preload_average();
    /* A joined group that compares no calls may have a member that calls NCCL directly. */
    if (status == OST_OK && transport->size == 2 &&
        (transport->pairwise || (transport->nccl_only && transport->checks)))
        status = connect_pair(transport, &transport->fault);
    transport->outcome = status;
    transport->state = status == OST_OK ? OST_NCCL_READY : OST_NCCL_BROKEN;
    /* This thread aborts, since NCCL may keep the unfinished call's state in it. */
    if (status != OST_OK) {
        transport->faulted = true;
        ost_nccl_end_comm(transport);
    }
    ost_nccl_release(transport);
    return NULL;
}

static ost_status set_up(ost_transport *transport, const ost_transport_params *params,
                         ost_error *error)
{
    transport->size = params->size;
    transport->position = params->position;
    transport->pairwise = params->pairwise;
    transport->sender = params->sender;
    transport->no_shared_memory = params->no_shared_memory;
    transport->checks = params->check && params->size > 1 && !params->pairwise;
    transport->shared = params->area;
    transport->nccl_only = params->no_shared_memory && !params->oob;
    transport->failure_latency = params->oob ? 2 * ost_oob_latency(params->oob) : 0;
    transport->id = transport->shared->id;
    if (params->ids) {
        transport->id_count = params->id_count;
        memcpy(transport->ids, params->ids, (size_t)params->id_count * sizeof *transport->ids);
    }
    transport->references = 2;
    pthread_mutex_init(&transport->call_lock, NULL);
    if (params->options && params->size > 1)
        memcpy(&transport->options, params->options, sizeof transport->options);
    else
        ost_nccl_options_init(&transport->options);
    ost_nccl_options_name(&transport->options, params->name, ost_nccl_version());
    OST_TRY(
        ost_nccl_options_apply(&transport->options, ost_nccl_version(), &transport->config, error));
    OST_TRY(ost_cuda_context(params->device, &transport->context, error));
    return ost_thread_start(NULL, "ost-nccl-init", connect, transport, error);
}

ost_status ost_nccl_open(const ost_transport_params *params, ost_transport **opened,
                         ost_error *error)
{
    ost_transport *transport =
        calloc(1, sizeof *transport + (size_t)params->size * sizeof *transport->peers);
    if (!transport)
        return ost_fail_memory(error);
    const ost_status status = set_up(transport, params, error);
    if (status == OST_OK)
        *opened = transport;
    else
        free(transport);
    return status;
}
