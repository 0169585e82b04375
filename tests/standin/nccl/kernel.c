/* Runs a group's operations together when their streams reach them.
 *
 * In a collective every rank sends every other a message, empty if it has no data for it, so each
 * waits for all and can compare their calls. A send ends only when its receiver returns a receipt.
 * An operation that cannot end, like a real kernel, holds its stream until it is aborted. */
#include "library.h"

static size_t part_size(const operation *op)
{
    return op->call.count * type_size(op->call.type);
}

/* What this rank's input holds for `peer`, or NULL. */
static const char *part_for(const operation *op, int peer)
{
    const op_kind kind = op->call.kind;
    if (!op->input.size || ((kind == REDUCE || kind == GATHER) && peer != op->call.root))
        return NULL;
    const bool sliced = kind == REDUCE_SCATTER || kind == ALL_TO_ALL || kind == SCATTER;
    return op->input.bytes + (sliced ? (size_t)peer * part_size(op) : 0);
}

static void post_bytes(const operation *op, const char *bytes, int peer, message_kind kind,
                       bool captured)
{
    const header head = {kind, captured, op->call, bytes ? part_size(op) : 0};
    peer_link *link = &op->comm->links[peer];
    if (peer != op->comm->rank) {
        link_post(link, head, bytes);
        return;
    }
    message *local = standin_alloc(sizeof *local + head.size);
    local->head = head;
    if (bytes)
        memcpy(local->bytes, bytes, head.size);
    inbox_add(kind == TRANSFER ? &link->transfers : &link->collectives, local);
}

static void post(const operation *op, int peer, message_kind kind, bool captured)
{
    const char *bytes = part_for(op, peer);
    char *product =
        bytes && op->call.traits & PREMULTIPLIED ? operator_premultiply(op, bytes) : NULL;
    post_bytes(op, product ? product : bytes, peer, kind, captured);
    free(product);
}

static void begin(operation *op, bool captured)
{
    communicator *comm = op->comm;
    op->is_spoilt = false;
    op->stuck = comm->error != ncclSuccess;
    if (op->stuck)
        return;
    if (op->call.kind == RECV) {
        op->sequence = comm->links[op->peer].transfers.claimed++;
    } else if (op->call.kind == SEND) {
        op->sequence = comm->links[op->peer].sent++;
        post(op, op->peer, TRANSFER, captured);
    } else {
        op->sequence = comm->links[comm->rank].collectives.claimed++;
        for (int peer = 0; peer < comm->size; peer++)
            post(op, peer, COLLECTIVE, captured);
    }
}

static void describe(const signature *call, bool captured, char *text, size_t size)
{
    snprintf(text, size, "%s(count %zu, type %d, op %d, root %d)%s%s%s%s", op_name(call->kind),
             call->count, call->type, call->reduction, call->root, captured ? " from a graph" : "",
             call->traits & PREMULTIPLIED ? " premultiplied" : "",
             call->traits & REGISTERED ? " on a registered buffer" : "",
             call->traits & GROUPED ? " in a group with others" : "");
}

static bool agrees(operation *op, bool captured, int peer, const header *head)
{
    const signature *ours = &op->call, *theirs = &head->call;
    if ((ours->kind == RECV || ours->kind == theirs->kind) && ours->count == theirs->count &&
        ours->type == theirs->type && ours->reduction == theirs->reduction &&
        ours->root == theirs->root && ours->traits == theirs->traits &&
        captured == (head->flags != 0))
        return true;
    if (standin_settings.ignore_mismatches)
        return op->is_spoilt = true;
    char our_text[128], their_text[128];
    describe(ours, captured, our_text, sizeof our_text);
    describe(theirs, head->flags != 0, their_text, sizeof their_text);
    comm_fail(op->comm, refuse(ncclInvalidUsage, "mismatch: rank %d calls %s, rank %d calls %s",
                               op->comm->rank, our_text, peer, their_text));
    op->stuck = true;
    return false;
}

static bool has_arrived(const operation *op, int peer, const inbox *box)
{
    if (!box->first && op->comm->links[peer].closed)
        link_lost(op->comm, peer);
    return box->first && box->taken == op->sequence;
}

static bool try_send(const operation *op)
{
    const peer_link *link = &op->comm->links[op->peer];
    if (link->receipts <= op->sequence && link->closed)
        link_lost(op->comm, op->peer);
    return link->receipts > op->sequence;
}

static bool try_receive(operation *op, bool captured)
{
    peer_link *link = &op->comm->links[op->peer];
    if (!has_arrived(op, op->peer, &link->transfers) ||
        !agrees(op, captured, op->peer, &link->transfers.first->head))
        return false;
    message *arrived = inbox_take(&link->transfers);
    if (op->output.size && op->is_spoilt)
        memset(op->output.bytes, STANDIN_POISON, op->output.size);
    else if (op->output.size)
        memcpy(op->output.bytes, arrived->bytes, op->output.size);
    free(arrived);
    if (op->peer == op->comm->rank)
        link->receipts++;
    else
        link_post(link, (header){.kind = RECEIPT}, NULL);
    return true;
}

static void combine(const operation *op, const char *const *parts, int ranks)
{
    const op_kind kind = op->call.kind;
    const size_t size = part_size(op);
    if (kind == ALL_REDUCE || kind == REDUCE || kind == REDUCE_SCATTER)
        reduce(&op->call, parts, ranks, op->output.bytes);
    else if (kind == BROADCAST || kind == SCATTER)
        memcpy(op->output.bytes, parts[op->call.root],
               size); // NOLINT(clang-analyzer-core.CallAndMessage): the root is a rank
    else
        for (int peer = 0; peer < ranks; peer++)
            memcpy(op->output.bytes + (size_t)peer * size, parts[peer], size);
}

static bool try_collective(operation *op, bool captured)
{
    peer_link *links = op->comm->links;
    const int ranks = op->comm->size;
    bool complete = true;
    for (int peer = 0; peer < ranks; peer++)
        complete &= has_arrived(op, peer, &links[peer].collectives);
    for (int peer = 0; peer < ranks && complete; peer++)
        complete = agrees(op, captured, peer, &links[peer].collectives.first->head);
    if (!complete)
        return false;

    message *arrived[MAX_RANKS];
    const char *parts[MAX_RANKS];
    for (int peer = 0; peer < ranks; peer++) {
        arrived[peer] = inbox_take(&links[peer].collectives);
        parts[peer] = arrived[peer]->bytes;
    }
    pthread_mutex_unlock(&standin_mutex);
    if (op->output.size && op->is_spoilt)
        memset(op->output.bytes, STANDIN_POISON, op->output.size);
    else if (op->output.size)
        combine(op, parts, ranks);
    for (int peer = 0; peer < ranks; peer++)
        free(arrived[peer]);
    pthread_mutex_lock(&standin_mutex);
    return true;
}

/* Keeps the lock unless it succeeds, so that a caller who then waits misses no wake-up. */
static bool try_finish(operation *op, bool captured)
{
    if (op->comm->aborted) {
        if (op->output.size)
            memset(op->output.bytes, STANDIN_POISON, op->output.size);
        return true;
    }
    if (op->stuck)
        return false;
    if (registration_has_ended(op->registered))
        standin_violation("%s: its buffer was deregistered before it ran", op_name(op->call.kind));
    return op->call.kind == SEND   ? try_send(op)
           : op->call.kind == RECV ? try_receive(op, captured)
                                   : try_collective(op, captured);
}

static bool is_transfer_with(const operation *op, const operation *other)
{
    return other->call.kind <= RECV && other->comm == op->comm && other->peer == op->peer;
}

static size_t step_of(const batch *running, const operation *op)
{
    size_t step = 0;
    for (const operation *earlier = running->operations.items; earlier < op; earlier++)
        step += is_transfer_with(op, earlier) && earlier->call.kind == op->call.kind;
    return step;
}

/* NCCL pairs the nth send to a peer with the nth receive from it, and runs those steps in turn. */
static bool may_begin(const batch *running, const operation *op)
{
    if (op->call.kind > RECV || op->comm->aborted)
        return true;
    const size_t step = step_of(running, op);
    STANDIN_EACH (other, running->operations)
        if (is_transfer_with(op, other) && !other->done && step_of(running, other) < step)
            return false;
    return true;
}

void kernel_run(standin_work *work)
{
    STANDIN_LOCKED;
    batch *running = (batch *)work;
    STANDIN_EACH (op, running->operations)
        op->has_begun = op->done = false;
    for (size_t left = running->operations.count; left;) {
        bool has_moved = false;
        STANDIN_EACH (op, running->operations) {
            if (!op->has_begun && may_begin(running, op)) {
                begin(op, work->captured);
                has_moved = op->has_begun = true;
            }
        }
        STANDIN_EACH (op, running->operations) {
            if (op->has_begun && !op->done && try_finish(op, work->captured)) {
                has_moved = op->done = true;
                left--;
            }
        }
        if (!has_moved)
            await_progress();
    }
}
