/* A communicator's life: its unique id, its initialisation and its teardown.
 *
 * The first member makes the unique id in ost_nccl_prepare, at the start of the transport's area.
 * comm/connect.c gets it to the others, through shared memory or the store rendezvous. A group that
 * the user joins by an id has it already. Each member then gives the id to NCCL in make_comm. */
#include "backends/nccl/transport.h"

#include <stdlib.h>
#include <string.h>

#include "backends/nccl/comparison.h"
#include "backends/nccl/nccl_backend.h"
#include "base/thread.h"
#include "device/average_kernels.h"
#include "device/streams.h"

/* A teardown can wait for peers, or for a live CUDA graph, for ever. */
static const int64_t SETTLE_LIMIT = 3 * OST_SECOND;
/* A thread that stays inside NCCL this long is blocked there, and only an abort frees it. */
static const int64_t CALL_LIMIT = 500 * OST_MILLISECOND;
static const int64_t POLL = 200 * OST_MICROSECOND;

/* The low half counts the teardowns that are worth waiting for. One that has outlasted a wait is
 * not: it belongs to an earlier round, and the high half counts the rounds. */
static _Atomic uint64_t teardowns;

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
            ost_sleep(POLL);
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

static ost_status make_comm(ost_transport *transport, ost_error *error)
{
    const char *action = "to make a communicator";
    transport->initialising = true;
    ncclResult_t result = ost_nccl.ncclCommInitRankConfig(
        &transport->comm, transport->size, transport->id, transport->position, &transport->config);
    transport->initialising = false;
    ost_status status = ost_nccl_check_on(transport, result, action, error);
    if (status == OST_OK)
        status = ost_nccl_await_call(transport, action, error);
    if (status != OST_OK && ost_nccl_saw_duplicate_gpu())
        ost_error_append(error,
                         "; give each rank a GPU of its own or, for testing, pass --share-gpu");
    return status;
}

static void *tear_down(void *argument);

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
    transport->outcome = status;
    transport->state = status == OST_OK ? OST_NCCL_READY : OST_NCCL_BROKEN;
    /* This thread aborts, since NCCL may keep the unfinished call's state in it. */
    if (status != OST_OK && transport->comm)
        ost_nccl.ncclCommAbort(transport->comm);
    return --transport->references == 0 ? tear_down(transport) : NULL;
}

static ost_status set_up(ost_transport *transport, const ost_transport_params *params,
                         ost_error *error)
{
    transport->size = params->size;
    transport->position = params->position;
    transport->pairwise = params->pairwise;
    transport->no_shared_memory = params->no_shared_memory;
    transport->checks = params->check && params->size > 1 && !params->pairwise;
    transport->shared = params->area;
    transport->nccl_only = params->no_shared_memory && !params->oob;
    transport->failure_latency = params->oob ? 2 * ost_oob_latency(params->oob) : 0;
    transport->id = transport->shared->id;
    transport->references = 2;
    pthread_mutex_init(&transport->call_lock, NULL);
    if (params->options && params->size > 1)
        memcpy(&transport->options, params->options, sizeof transport->options);
    else
        ost_nccl_options_init(&transport->options);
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

static void end_comm(ost_transport *transport)
{
    /* An aborted kernel goes on sending, so peers must learn of the failure before they finish. */
    if (transport->must_abort)
        ost_sleep(transport->failure_latency);
    const int64_t give_up = ost_now() + CALL_LIMIT;
    bool locked;
    while (!(locked = pthread_mutex_trylock(&transport->call_lock) == 0) && ost_now() < give_up)
        ost_sleep(POLL);
    /* Destroying a communicator that has failed leaves the thread's NCCL state corrupt. */
    ncclResult_t state = OST_NCCL_IN_PROGRESS;
    if (locked && !transport->must_abort && !transport->faulted)
        ost_nccl.ncclCommGetAsyncError(transport->comm, &state);
    /* Whoever takes the lock next sees `closed` and stays out of NCCL. */
    if (locked)
        pthread_mutex_unlock(&transport->call_lock);
    if (state == OST_NCCL_SUCCESS)
        ost_nccl.ncclCommDestroy(transport->comm);
    else
        ost_nccl.ncclCommAbort(transport->comm);
}

static bool is_in_use(const ost_nccl_work *work)
{
    const ost_nccl_work_state state = work->state;
    return state == OST_NCCL_WORK_ACCEPTED ||
           (state == OST_NCCL_WORK_RUNNING &&
            ost_cuda.cuEventQuery(work->done) == OST_CU_ERROR_NOT_READY);
}

static void free_work_items(ost_nccl_work *work)
{
    for (ost_nccl_work *next; work; work = next) {
        next = work->next;
        if (work->ready)
            ost_cuda.cuEventDestroy_v2(work->ready);
        if (work->done)
            ost_cuda.cuEventDestroy_v2(work->done);
        free(work);
    }
}

static void uncount_teardown(unsigned round)
{
    uint64_t seen = teardowns;
    while (seen >> 32U == round && !atomic_compare_exchange_weak(&teardowns, &seen, seen - 1))
        continue;
}

static void *tear_down(void *argument)
{
    ost_transport *transport = argument;
    ost_cuda_enter(transport->context);
    ost_cuda_begin_relaxed();
    if (transport->comm && transport->state == OST_NCCL_READY)
        end_comm(transport);
    transport->ended = true;
    for (ost_nccl_work *work = transport->oldest; work; work = work->next) {
        while (is_in_use(work))
            ost_sleep(10 * POLL);
        /* After a failed launch, no event shows when the device has finished with a digest. */
        if (work->state == OST_NCCL_WORK_RUNNING)
            ost_nccl_comparison_drop(work);
        ost_request_release(work->request, OST_HELD_BY_BACKEND);
    }
    free_work_items(transport->oldest);
    free_work_items(transport->spare);
    if (transport->own_stream)
        ost_cuda.cuStreamDestroy_v2(transport->own_stream);
    uncount_teardown(transport->teardown_generation);
    free(transport);
    return NULL;
}

void ost_nccl_close(ost_transport *transport, bool abort)
{
    if (abort) {
        transport->shared->of[transport->position].aborted = true;
        transport->shared->any_aborted = true;
    }
    if (abort && transport->nccl_only)
        ost_nccl_comparison_poison(transport);
    transport->shared = NULL;
    transport->must_abort = abort;
    transport->closed = true;
    /* Nobody waits for this teardown: the initialisation may be blocked on a member that never
     * comes. */
    transport->teardown_generation = transport->nccl_only && transport->initialising
                                         ? (unsigned)(teardowns >> 32U) - 1
                                         : (unsigned)(teardowns++ >> 32U);
    if (--transport->references > 0)
        return;
    /* If no thread can be started, leaking the communicator is better than blocking here. */
    ost_error error;
    if (ost_thread_start(NULL, "ost-nccl-close", tear_down, transport, &error) != OST_OK)
        uncount_teardown(transport->teardown_generation);
}

static bool has_settled(void *give_up)
{
    uint64_t seen = teardowns;
    return (uint32_t)seen == 0 ||
           (ost_now() > *(int64_t *)give_up &&
            atomic_compare_exchange_strong(&teardowns, &seen, ((seen >> 32U) + 1) << 32U));
}

bool ost_nccl_await_teardown(ost_waiter *waiter)
{
    return ost_waiter_poll(waiter, has_settled, &(int64_t){ost_now() + SETTLE_LIMIT});
}
