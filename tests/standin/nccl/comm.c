/* The life of a communicator. */
#include "library.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

ncclResult_t comm_find(const char *call, ncclComm_t handle, communicator **found)
{
    if (!(*found = standin_handle_find(STANDIN_COMM, handle)))
        return refuse(ncclInvalidArgument, "%s: %p is not a live communicator", call,
                      (void *)handle);
    return ncclSuccess;
}

/* Older versions keep an unfinished call in its thread's storage until the next real call. */
void comm_leave_call(communicator *comm)
{
    comm->caller = SINCE(27) ? 0 : gettid();
}

static void collect_call(const char *call, communicator *comm)
{
    if (comm->caller && tgkill(getpid(), comm->caller, 0) != 0)
        standin_violation("%s: the thread that made the last non-blocking call has ended", call);
    comm->caller = 0;
}

ncclResult_t comm_check_ready(const char *call, communicator *comm)
{
    collect_call(call, comm);
    if (comm->in_progress || comm->connecting)
        return refuse(ncclInvalidArgument,
                      "%s: an earlier call is in progress; poll ncclCommGetAsyncError first", call);
    return comm->error;
}

void comm_fail(communicator *comm, ncclResult_t error)
{
    if (!comm->error)
        comm->error = error;
    pthread_cond_broadcast(&progress);
}

static void *serve(void *argument)
{
    communicator *comm = argument;
    const ncclResult_t result = bootstrap_connect(comm);
    pthread_mutex_lock(&standin_mutex);
    comm->connecting = false;
    comm_fail(comm, result);
    pthread_mutex_unlock(&standin_mutex);
    if (!result)
        links_serve(comm);
    return NULL;
}

static void shut_sockets(const communicator *comm, int how)
{
    for (int peer = 0; peer < comm->size; peer++)
        if (comm->links[peer].socket >= 0)
            shutdown(comm->links[peer].socket, how);
}

/* Waits for the calls, the kernels and the graphs that still use `comm`, and frees it. */
static void tear_down(communicator *comm)
{
    collect_call("a teardown", comm);
    comm->closing = true;
    standin_handle_drop(comm->handle);
    eventfd_write(comm->wake, 1);
    shut_sockets(comm, SHUT_RDWR);
    pthread_cond_broadcast(&progress);
    if (comm->deferred)
        group_advance(comm->deferred);
    while (comm->users || comm->batches)
        await_progress();
    standin_order_close(&comm->order);
    pthread_mutex_unlock(&standin_mutex);
    pthread_join(comm->thread, NULL);
    pthread_mutex_lock(&standin_mutex);
    registrations_end(comm);
    links_close(comm);
    close(comm->wake);
    standin_count("communicators", -1);
    free(comm);
}

static void stop_using(communicator *comm)
{
    comm->users--;
    pthread_cond_broadcast(&progress);
}

ncclResult_t comm_await_init(communicator *comm)
{
    while (comm->blocking && comm->connecting)
        await_progress();
    const ncclResult_t result = comm->blocking ? comm->error : ncclInProgress;
    stop_using(comm);
    return result;
}

/* NCCL searches the topology recursively on the caller's thread, and crashes with a small stack. */
static bool has_room_on_stack(void)
{
    pthread_attr_t attributes;
    size_t bytes = 0;
    if (gettid() == getpid() || pthread_getattr_np(pthread_self(), &attributes) != 0)
        return true;
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return bytes > (size_t)2 << 20U;
}

static ncclResult_t start_init(const char *call, ncclComm_t *handle, int size,
                               const ncclUniqueId *id, int id_count, int rank,
                               const ncclConfig_t *config)
{
    *handle = NULL;
    STANDIN_TRY(library_enter(call));
    if (standin_current_device() < 0)
        return refuse(ncclUnhandledCudaError,
                      "%s: no context is current, so NCCL would take device 0", call);
    if (size < 1 || size > MAX_RANKS || rank < 0 || rank >= size)
        return refuse(ncclInvalidArgument, "%s: invalid rank %d of %d", call, rank, size);
    if (!has_room_on_stack())
        return refuse(ncclInternalError, "%s: a stack of 2 MiB can overflow", call);
    bool blocking;
    STANDIN_TRY(config_read(config, &blocking));
    if (id_count < 1 || id_count > size)
        return refuse(ncclInvalidArgument, "%s: %d ids for %d ranks", call, id_count, size);
    STANDIN_TRY(bootstrap_claim_id(id));
    uint64_t ids;
    STANDIN_TRY(bootstrap_claim_further_ids(id, id_count, rank, &ids));
    const int wake = eventfd(0, EFD_CLOEXEC);
    if (wake < 0)
        return fail(ncclSystemError, "%s: eventfd: %m", call);

    communicator *comm = standin_alloc(sizeof *comm);
    *comm = (communicator){
        .handle = standin_handle_new(STANDIN_COMM, comm),
        .id = *id,
        .ids = ids,
        .rank = rank,
        .size = size,
        .device = standin_current_device(),
        .blocking = blocking,
        .connecting = true,
        .in_progress = !blocking,
        .users = 1,
        .wake = wake,
        .links = standin_alloc((size_t)size * sizeof(peer_link)),
    };
    for (int peer = 0; peer < size; peer++)
        comm->links[peer] = (peer_link){.socket = -1, .writing = PTHREAD_MUTEX_INITIALIZER};
    standin_count("communicators_made", 1);
    standin_count("communicators", 1);
    /* As in NCCL, the handle is out before the call blocks. */
    *handle = comm->handle;
    comm->thread = standin_spawn(serve, comm);
    if (!blocking)
        comm_leave_call(comm);
    group_add_init(comm);
    return ncclSuccess;
}

static ncclResult_t init(const char *call, ncclComm_t *handle, int size, const ncclUniqueId *id,
                         int id_count, int rank, const ncclConfig_t *config)
{
    STANDIN_LOCKED;
    group_start();
    /* As in NCCL, a failure after the checks leaves a communicator that the caller must abort. */
    return group_end(start_init(call, handle, size, id, id_count, rank, config));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank)
{
    return init(__func__, comm, nranks, &commId, 1, rank, NULL);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    return init(__func__, comm, nranks, &commId, 1, rank, config);
}

#if SINCE(23)
ncclResult_t ncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId *commIds, ncclConfig_t *config)
{
    return init(__func__, newcomm, nranks, commIds, nId, myrank, config);
}
#endif

/* The first poll of a non-blocking call always finds it in progress, and only a later one launches
 * its work. So a caller who does not wait for success is always too early. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    STANDIN_LOCKED;
    communicator *polled;
    STANDIN_TRY(library_enter(__func__));
    STANDIN_TRY(comm_find(__func__, comm, &polled));
    if (polled->in_progress && polled->polled) {
        if (polled->deferred)
            group_advance(polled->deferred);
        polled->in_progress =
            polled->connecting || polled->deferred || (polled->finalized && polled->batches);
    }
    polled->polled = polled->in_progress;
    *asyncError = polled->error                               ? polled->error
                  : polled->in_progress || polled->connecting ? ncclInProgress
                                                              : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    STANDIN_LOCKED;
    communicator *asked;
    STANDIN_TRY(library_enter(__func__));
    STANDIN_TRY(comm_find(__func__, comm, &asked));
    *count = asked->size;
    return comm_check_ready(__func__, asked);
}

/* Graphs count as work. An abort from another thread ends the wait. */
static void await_own_work(const communicator *comm)
{
    while (comm->batches && !comm->aborted)
        await_progress();
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    STANDIN_LOCKED;
    communicator *finalizing;
    STANDIN_TRY(library_enter(__func__));
    if (!comm)
        return ncclSuccess;
    STANDIN_TRY(comm_find(__func__, comm, &finalizing));
    STANDIN_TRY(comm_check_ready(__func__, finalizing));
    if (finalizing->finalized || finalizing->grouped_by)
        return refuse(ncclInvalidArgument, "%s: the communicator is %s", __func__,
                      finalizing->finalized ? "already finalized" : "in an open group");
    finalizing->finalized = true;
    if (!finalizing->blocking) {
        finalizing->in_progress = true;
        return ncclInProgress;
    }
    finalizing->users++;
    await_own_work(finalizing);
    stop_using(finalizing);
    return finalizing->error;
}

static bool neighbours_have_left(const communicator *comm)
{
    for (int peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank && comm->links[peer].same_host && !comm->links[peer].closed)
            return false;
    return true;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    STANDIN_LOCKED;
    communicator *dead;
    STANDIN_TRY(library_enter(__func__));
    if (!comm)
        return ncclSuccess;
    STANDIN_TRY(comm_find(__func__, comm, &dead));
    if (dead->error || dead->in_progress || dead->connecting) {
        group_start(); /* NCCL returns early here, and leaves the thread inside a group */
        return refuse(dead->error ? dead->error : ncclInvalidArgument,
                      "%s: the communicator has failed or is in progress; use ncclCommAbort",
                      __func__);
    }
    if (dead->grouped_by || dead->users)
        return refuse(ncclInvalidUsage,
                      "%s: another call or an open group is using the communicator", __func__);
    dead->finalized = true;
    dead->users++;
    await_own_work(dead);
    shut_sockets(dead, SHUT_WR);
    while (!dead->aborted && !neighbours_have_left(dead))
        await_progress();
    stop_using(dead);
    if (dead->closing)
        return refuse(ncclInvalidUsage,
                      "%s: another thread aborted the communicator, which NCCL would free twice",
                      __func__);
    tear_down(dead);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    STANDIN_LOCKED;
    communicator *dead;
    STANDIN_TRY(library_enter(__func__));
    if (!comm)
        return ncclSuccess;
    STANDIN_TRY(comm_find(__func__, comm, &dead));
    if (dead->grouped_by && !dead->users)
        return refuse(ncclInvalidUsage, "%s: the communicator is in an open group", __func__);
    /* A live graph delays the freeing, and before ncclCommRevoke there is no other way out. */
    if (HAS_REVOKE && dead->blocking && dead->grouped_by && !dead->graphs)
        standin_violation("%s: frees the communicator under a blocking call; revoke it first",
                          __func__);
    if (dead->revoked && dead->graphs)
        standin_violation("%s: after a revoke it does not wait for graphs, which use it later",
                          __func__);
    dead->aborted = true;
    comm_fail(dead, ncclInternalError);
    tear_down(dead);
    return ncclSuccess;
}

#if HAS_REVOKE
/* Ends the kernels and the calls, and frees nothing. It does not wait for those calls to return. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags)
{
    STANDIN_LOCKED;
    communicator *revoked;
    STANDIN_TRY(library_enter(__func__));
    STANDIN_TRY(comm_find(__func__, comm, &revoked));
    if (revokeFlags || revoked->revoked || revoked->finalized)
        return refuse(ncclInvalidArgument, "%s: invalid flags, or revoked or finalized already",
                      __func__);
    revoked->revoked = revoked->aborted = true;
    comm_fail(revoked, ncclInternalError);
    return revoked->blocking ? ncclSuccess : ncclInProgress;
}
#endif
