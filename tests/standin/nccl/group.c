/* Groups: every call is in one, and the outermost end does the handshakes and launches. */
#include "library.h"

static _Thread_local struct {
    int depth;
    ncclResult_t error;
    batch *open;
    STANDIN_LIST(communicator *) inits;
} group;

static void batch_finish(standin_work *work)
{
    batch *dead = (batch *)work;
    STANDIN_EACH (comm, dead->comms) {
        (*comm)->graphs -= dead->is_captured;
        if (--(*comm)->batches == 0 && ((*comm)->finalized || (*comm)->closing))
            pthread_cond_broadcast(&progress);
    }
    free(dead->comms.items);
    free(dead->operations.items);
}

/* Drops a batch that was never submitted, and fails its communicators. */
static ncclResult_t batch_drop(batch *dead, ncclResult_t error)
{
    STANDIN_EACH (comm, dead->comms)
        comm_fail(*comm, error);
    STANDIN_EACH (range, dead->work.ranges)
        standin_range_release(range);
    batch_finish(&dead->work);
    free(dead->work.ranges.items);
    free(dead);
    return error;
}

static batch *batch_new(void)
{
    batch *fresh = standin_alloc(sizeof *fresh);
    fresh->work = (standin_work){.run = kernel_run, .finish = batch_finish};
    return fresh;
}

/* Takes over the holds on the operation's memory. */
static void batch_add(batch *open, const operation *op)
{
    STANDIN_PUSH(open->operations, *op);
    STANDIN_PUSH(open->work.ranges, op->input);
    STANDIN_PUSH(open->work.ranges, op->output);
}

static bool clash(const standin_range *one, const standin_range *other)
{
    return one->block && one->block == other->block && one->offset < other->offset + other->size &&
           other->offset < one->offset + one->size;
}

static bool is_self_transfer(const operation *op)
{
    return op->call.kind <= RECV && op->peer == op->comm->rank;
}

/* Nothing orders the operations of a group, so none may touch what another writes. */
static bool independent(const operation *one, const operation *other)
{
    if (is_self_transfer(one) && is_self_transfer(other) &&
        one->input.bytes == other->output.bytes && one->output.bytes == other->input.bytes)
        return true; /* NCCL skips a send to self that would copy nothing */
    return !clash(&one->output, &other->output) && !clash(&one->output, &other->input) &&
           !clash(&one->input, &other->output);
}

ncclResult_t group_add(const operation *op)
{
    const char *name = op_name(op->call.kind);
    communicator *comm = op->comm;
    if (comm->grouped_by && comm->grouped_by != &group)
        return refuse(ncclInvalidUsage, "%s: two threads use one communicator at once", name);
    if (!group.open)
        group.open = batch_new();
    batch *open = group.open;
    STANDIN_EACH (other, open->operations) {
        if (other->comm->blocking != comm->blocking)
            return refuse(ncclInvalidArgument,
                          "%s: a group mixes blocking and non-blocking communicators", name);
        if (!independent(op, other))
            return refuse(ncclInvalidArgument,
                          "%s: its buffers overlap those of %s in the same group", name,
                          op_name(other->call.kind));
    }
    if (!comm->grouped_by) {
        comm->grouped_by = &group;
        comm->batches++;
        STANDIN_PUSH(open->comms, comm);
    }
    operation added = *op;
    STANDIN_EACH (other, open->operations)
        if (other->comm == comm && other->call.kind > RECV && op->call.kind > RECV)
            added.call.traits |= GROUPED;
    batch_add(open, &added);
    standin_range_hold(&op->input);
    standin_range_hold(&op->output);
    return ncclSuccess;
}

void group_add_init(communicator *comm)
{
    STANDIN_PUSH(group.inits, comm);
}

static ncclResult_t check_self_transfers(const batch *closed)
{
    STANDIN_EACH (comm, closed->comms) {
        int unmatched = 0;
        STANDIN_EACH (op, closed->operations)
            if (op->comm == *comm && is_self_transfer(op))
                unmatched += op->call.kind == SEND ? 1 : -1;
        if (unmatched)
            return refuse(ncclInvalidUsage, "a send to self needs its receive in the same group");
    }
    return ncclSuccess;
}

static unsigned bit(op_kind kind)
{
    return 1U << (unsigned)kind;
}

static bool involves(const operation *op, int peer)
{
    return peer != op->comm->rank && (op->call.kind > RECV || peer == op->peer);
}

/* Offers a handshake for each first use. Returns whether there was any. */
static bool offer_handshakes(const batch *closed)
{
    bool any = false;
    STANDIN_EACH (comm, closed->comms) {
        for (int peer = 0; peer < (*comm)->size; peer++) {
            peer_link *link = &(*comm)->links[peer];
            unsigned fresh = 0;
            STANDIN_EACH (op, closed->operations)
                if (op->comm == *comm && involves(op, peer))
                    fresh |= bit(op->call.kind) & ~link->offered;
            if (!fresh)
                continue;
            any = true;
            link->offered |= fresh;
            if (!link->first_offered)
                link->first_offered = fresh & TRANSFER_BITS;
            link_post(link, (header){.kind = HANDSHAKE, .flags = fresh}, NULL);
        }
    }
    return any;
}

static unsigned mirrored(unsigned kinds)
{
    return (kinds & ~TRANSFER_BITS) | (kinds & bit(SEND) ? bit(RECV) : 0) |
           (kinds & bit(RECV) ? bit(SEND) : 0);
}

/* With the rank half-way round the ring, such as the other of a pair, NCCL puts the connection data
 * of both directions in one message (ncclTransportP2pSetup). So the two must be mirror images. */
static bool handshakes_differ(const communicator *comm, int peer)
{
    const peer_link *link = &comm->links[peer];
    return 2 * abs(peer - comm->rank) == comm->size && link->first_offered &&
           link->first_accepted && link->first_accepted != mirrored(link->first_offered);
}

typedef enum { ANSWERED, CONFIRMED } handshake_phase;

static ncclResult_t handshake_state(const operation *op, int peer, handshake_phase phase)
{
    const peer_link *link = &op->comm->links[peer];
    const op_kind kind = op->call.kind;
    if (standin_settings.ignore_mismatches)
        return ncclSuccess;
    if (kind <= RECV && handshakes_differ(op->comm, peer))
        return refuse(ncclInternalError,
                      "Message truncated: ranks %d and %d connect different directions at first",
                      op->comm->rank, peer);
    if ((phase == CONFIRMED && kind <= RECV ? link->peer_confirmed : link->accepted) &
        mirrored(bit(kind)))
        return ncclSuccess;
    const unsigned others = link->accepted & ~link->offered & ~TRANSFER_BITS;
    if (kind > RECV && others)
        return refuse(ncclInvalidUsage, "mismatch: rank %d calls %s, rank %d calls %s",
                      op->comm->rank, op_name(kind), peer, op_name((op_kind)__builtin_ctz(others)));
    if (link->closed)
        link_lost(op->comm, peer);
    return op->comm->error ? op->comm->error : ncclInProgress;
}

/* Each communicator gets its answers by itself, but a group needs all its confirmations. */
static ncclResult_t phase_state(const batch *closed, const communicator *comm,
                                handshake_phase phase)
{
    ncclResult_t state = ncclSuccess;
    STANDIN_EACH (op, closed->operations) {
        if (phase == ANSWERED && op->comm != comm)
            continue;
        STANDIN_TRY(op->comm->error);
        for (int peer = 0; peer < op->comm->size; peer++) {
            const ncclResult_t result =
                involves(op, peer) ? handshake_state(op, peer, phase) : ncclSuccess;
            if (result == ncclInProgress)
                state = result;
            else if (result)
                return result;
        }
    }
    return state;
}

/* Returns whether it has sent anything, and so has dropped the lock. */
static bool confirm_handshakes(communicator *comm)
{
    bool any = false;
    for (peer_link *link = comm->links; link < comm->links + comm->size; link++) {
        const unsigned fresh = link->offered & TRANSFER_BITS & ~link->confirmed;
        link->confirmed |= fresh;
        if (fresh)
            link_post(link, (header){.kind = CONNECTED, .flags = fresh}, NULL);
        any |= fresh != 0;
    }
    return any;
}

/* A call that connects a transfer returns only when its peer has connected all of its own. */
static ncclResult_t handshakes_state(const batch *closed)
{
    for (bool has_sent = true; has_sent;) {
        has_sent = false;
        STANDIN_EACH (comm, closed->comms) {
            const ncclResult_t state = phase_state(closed, *comm, ANSWERED);
            if (state == ncclSuccess)
                has_sent |= confirm_handshakes(*comm);
            else if (state != ncclInProgress)
                return state;
        }
    }
    return phase_state(closed, NULL, CONFIRMED);
}

static ncclResult_t launch_kernel(const batch *closed, communicator *comm)
{
    batch *kernel = batch_new();
    STANDIN_PUSH(kernel->comms, comm);
    STANDIN_PUSH(kernel->work.orders, &comm->order);
    STANDIN_LIST(CUstream) streams = {0};
    STANDIN_EACH (op, closed->operations) {
        if (op->comm == comm) {
            batch_add(kernel, op);
            STANDIN_PUSH(streams, op->stream);
        }
    }
    kernel->is_captured = streams.count && standin_stream_capturing(*streams.items);
    comm->graphs += kernel->is_captured;
    ncclResult_t result = ncclSuccess;
    if (standin_submit("an NCCL launch", streams.items, streams.count, &kernel->work))
        comm_fail(comm, result = fail(ncclUnhandledCudaError, "the launch failed"));
    free(streams.items);
    return result;
}

/* As in NCCL, each communicator gets a kernel of its own, so those on one stream run in turn. */
static ncclResult_t launch(batch *closed)
{
    ncclResult_t result = ncclSuccess;
    STANDIN_EACH (comm, closed->comms) {
        const ncclResult_t launched = launch_kernel(closed, *comm);
        result = result ? result : launched;
    }
    free(closed->comms.items);
    free(closed->operations.items);
    free(closed->work.ranges.items);
    free(closed);
    return result;
}

void group_advance(batch *deferred)
{
    const ncclResult_t state = handshakes_state(deferred);
    if (state == ncclInProgress)
        return;
    STANDIN_EACH (comm, deferred->comms)
        (*comm)->deferred = NULL;
    if (state)
        batch_drop(deferred, state);
    else
        launch(deferred);
}

static ncclResult_t end_communication(batch *closed, ncclResult_t result)
{
    const bool blocking = closed->comms.items[0]->blocking;
    bool first_use = false;
    STANDIN_EACH (comm, closed->comms)
        (*comm)->users++;
    if (!result)
        result = check_self_transfers(closed);
    if (!result) {
        first_use = offer_handshakes(closed);
        if (first_use && standin_stream_capturing(closed->operations.items[0].stream))
            standin_violation("%s: a first use connects during a capture; warm up before it",
                              op_name(closed->operations.items[0].call.kind));
        while ((result = handshakes_state(closed)) == ncclInProgress && blocking)
            await_progress();
    }
    if (!result && !blocking && (first_use || SINCE(23)))
        result = ncclInProgress;
    STANDIN_EACH (comm, closed->comms) {
        (*comm)->users--;
        (*comm)->grouped_by = NULL;
        (*comm)->in_progress = result == ncclInProgress;
        if (result == ncclInProgress)
            comm_leave_call(*comm);
        (*comm)->deferred = result == ncclInProgress ? closed : NULL;
    }
    if (result == ncclInProgress)
        return result;
    return result ? batch_drop(closed, result) : launch(closed);
}

void group_start(void)
{
    group.depth++;
}

ncclResult_t group_end(ncclResult_t result)
{
    if (!group.error)
        group.error = result;
    if (--group.depth)
        return result;
    result = group.error;
    if (group.open && group.inits.count)
        result = refuse(ncclInvalidUsage, "a group mixes init and communication");
    if (group.open)
        result = end_communication(group.open, result);
    STANDIN_EACH (comm, group.inits) {
        const ncclResult_t state = comm_await_init(*comm);
        if (!result)
            result = state;
    }
    free(group.inits.items);
    memset(&group, 0, sizeof group);
    return result;
}

ncclResult_t ncclGroupStart(void)
{
    STANDIN_LOCKED;
    STANDIN_TRY(library_enter(__func__));
    group_start();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    STANDIN_LOCKED;
    const ncclResult_t planted = library_enter(__func__);
    if (!group.depth)
        return refuse(ncclInvalidUsage, "%s: not in a group", __func__);
    return group_end(planted);
}
