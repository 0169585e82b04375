#include "backends/mpi/levels.h"

#include <stdlib.h>

#include "op/copying.h"
#include "op/reduce.h"

/* Smaller windows stay in cache, but lose more than that in waiting for each other. */
static const size_t WINDOW = (size_t)2 << 20U;
/* Another carrier is worth its messages only if they are this large. */
static const size_t LEAST_MESSAGE = (size_t)32 << 10U;
/* A carrier writes to every other host, where MPI's own all-reduce takes a logarithm of steps. Up
 * to this many hosts that is never much more, so a tensor of any size gains. */
enum { FEW_HOSTS = 8 };
/* Beyond this, a host's members would stand waiting for too few carriers. */
enum { MOST_SEATS_PER_TRANSPORT = 8 };
/* Two cache lines, as processors fetch them in pairs. It is a multiple of every element's size. */
enum { ALIGNMENT = 128 };
enum { DEPTH = 2 };

/* The shared memory holds one of these for each seat, and then DEPTH windows for the results and
 * for each seat's offers. */
typedef struct {
    _Alignas(ALIGNMENT) _Atomic uint64_t offered;
    _Atomic uint64_t carried;
    ost_call calls[DEPTH]; /* that each offer belongs to */
} notice;

enum { RESULTS = -1 }; /* in place of a seat */

static notice *notice_of(const ost_mpi_levels *levels, int32_t seat)
{
    return (notice *)levels->node_local.shm_rendezvous.area + seat;
}

static char *room_for(const ost_mpi_levels *levels, int32_t seat, uint64_t window)
{
    const size_t index = (size_t)(seat - RESULTS) * DEPTH + window % DEPTH;
    return (char *)notice_of(levels, levels->node_local.shm_rendezvous.size) + index * WINDOW;
}

static size_t shared_bytes(const ost_mpi_levels *levels)
{
    const size_t seats = (size_t)levels->node_local.shm_rendezvous.size;
    return seats * sizeof(notice) + (seats + 1) * DEPTH * WINDOW;
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* 0 if not even one is worth its messages. */
static int32_t count_carriers(const ost_node_local *node_local, size_t bytes)
{
    const size_t worthwhile =
        smaller(bytes, WINDOW) / (size_t)node_local->host_count / LEAST_MESSAGE;
    return worthwhile ? (int32_t)smaller(worthwhile, (size_t)node_local->fewest)
                      : node_local->host_count <= FEW_HOSTS;
}

ost_status ost_mpi_levels_init(ost_mpi_levels *levels, const ost_transport_params *params,
                               ost_error *error)
{
    if (!params->hosts || params->pairwise)
        return OST_OK;
    const ost_node_local *node_local = &levels->node_local;
    OST_TRY(ost_node_local_find(&levels->node_local, params->shm_rendezvous, params->hosts, error));
    levels->are_worthwhile =
        node_local->host_count > 1 && node_local->most > 1 &&
        node_local->most <= MOST_SEATS_PER_TRANSPORT * count_carriers(node_local, WINDOW);
    levels->inputs = calloc((size_t)node_local->shm_rendezvous.size, sizeof *levels->inputs);
    return levels->inputs ? OST_OK : ost_fail_memory(error);
}

void ost_mpi_levels_free(ost_mpi_levels *levels)
{
    ost_node_local_free(&levels->node_local);
    free(levels->inputs);
}

static size_t bytes_of(const ost_op *op)
{
    return op->send.count * op->dtype.size;
}

bool ost_mpi_levels_suit(const ost_mpi_levels *levels, const ost_op *op)
{
    if (!levels->are_worthwhile || op->kind != OST_ALL_REDUCE || bytes_of(op) == 0 ||
        count_carriers(&levels->node_local, bytes_of(op)) == 0)
        return false;
    /* A host's share is kept in the tensor's own type, which would round a 16-bit float twice, and
     * overflow where an average of integers does not. */
    const ost_type scalar = ost_dtype_scalar(op->dtype).type;
    if (scalar == OST_FLOAT32 || scalar == OST_FLOAT64)
        return true;
    return scalar != OST_FLOAT16 && scalar != OST_BFLOAT16 && op->redop != OST_AVG;
}

static void begin(ost_mpi_levels *levels, const ost_op *op)
{
    levels->carriers = count_carriers(&levels->node_local, bytes_of(op));
    levels->first = levels->offered = levels->carried = levels->collected;
    levels->end = levels->first + (bytes_of(op) + WINDOW - 1) / WINDOW;
}

typedef struct {
    size_t in_tensor, in_window; /* where it starts */
    size_t bytes;
} slice;

static slice slice_of(const ost_mpi_levels *levels, const ost_op *op, uint64_t window,
                      int32_t transport)
{
    const size_t start = (window - levels->first) * WINDOW;
    const size_t length = smaller(bytes_of(op) - start, WINDOW);
    const size_t row = (size_t)levels->carriers * ALIGNMENT;
    const size_t each = (length + row - 1) / row * ALIGNMENT;
    const size_t offset = smaller((size_t)transport * each, length);
    return (slice){start + offset, offset, smaller(length - offset, each)};
}

/* Other cores have read these lines last, and writing past the caches saves fetching them back. */
static void copy_in(const ost_op *op, char *to, const char *from, size_t bytes)
{
    enum { LEAST_BYTES = 256 << 10 };
    (bytes_of(op) < LEAST_BYTES ? ost_copy : ost_copy_past_caches)(to, from, bytes);
}

/* Outputs that cannot all stay in cache are not fetched just to be overwritten. */
static void copy_out(const ost_mpi_levels *levels, const ost_op *op, char *to, const char *from,
                     size_t bytes)
{
    enum { BEYOND_CACHES = 16 << 20 };
    const size_t total = bytes_of(op) * (size_t)levels->node_local.shm_rendezvous.size;
    (total < BEYOND_CACHES ? ost_copy : ost_copy_past_caches)(to, from, bytes);
}

static void ring_seats(const ost_mpi_levels *levels, int32_t count)
{
    const ost_shm_rendezvous *shm_rendezvous = &levels->node_local.shm_rendezvous;
    for (int32_t seat = 0; seat < count; seat++)
        if (seat != shm_rendezvous->position)
            ost_bell_ring(shm_rendezvous->members[seat].bell);
}

/* The room is free: this rank has collected the window that had it, so its carriers are done. */
static void offer(ost_mpi_levels *levels, const ost_op *op)
{
    const int32_t own = levels->node_local.shm_rendezvous.position;
    const uint64_t window = levels->offered++;
    for (int32_t transport = 0; transport < levels->carriers; transport++) {
        const slice part = slice_of(levels, op, window, transport);
        if (transport != own)
            copy_in(op, room_for(levels, own, window) + part.in_window,
                    op->send.data + part.in_tensor, part.bytes);
    }
    notice_of(levels, own)->calls[window % DEPTH] = ost_call_of(op);
    notice_of(levels, own)->offered = levels->offered;
    ring_seats(levels, levels->carriers);
}

static bool can_carry(const ost_mpi_levels *levels)
{
    const ost_shm_rendezvous *shm_rendezvous = &levels->node_local.shm_rendezvous;
    if (levels->is_crossing || shm_rendezvous->position >= levels->carriers ||
        levels->carried == levels->offered)
        return false;
    for (int32_t seat = 0; seat < shm_rendezvous->size; seat++)
        if (notice_of(levels, seat)->offered <= levels->carried)
            return false;
    return true;
}

/* With check=False nothing else would notice: an offer has no length, as a message has. */
static ost_status compare_offers(const ost_mpi_levels *levels, const ost_op *op, ost_error *error)
{
    const ost_shm_rendezvous *shm_rendezvous = &levels->node_local.shm_rendezvous;
    const ost_call call = ost_call_of(op);
    for (int32_t seat = 0; seat < shm_rendezvous->size; seat++) {
        const ost_call *theirs = &notice_of(levels, seat)->calls[levels->carried % DEPTH];
        if (ost_call_equal(theirs, &call))
            continue;
        ost_error_set(
            error, OST_ERR_MISMATCH,
            "the members made different calls, and without check=False they would say how: ");
        ost_error_blame(error, shm_rendezvous->members[shm_rendezvous->position].rank);
        ost_error_blame(error, shm_rendezvous->members[seat].rank);
        ost_error_sort_culprits(error);
        ost_error_append_culprits(error);
        ost_error_append(error, " disagree");
        return OST_ERR_MISMATCH;
    }
    return OST_OK;
}

/* Reduces this host's share of the slice into the output, where it then crosses in place. */
static void start_crossing(ost_mpi_levels *levels, const ost_op *op)
{
    const ost_node_local *node_local = &levels->node_local;
    const int32_t own = node_local->shm_rendezvous.position;
    const slice part = slice_of(levels, op, levels->carried, own);
    for (int32_t seat = 0; seat < node_local->shm_rendezvous.size; seat++)
        levels->inputs[seat] = seat == own
                                   ? op->send.data + part.in_tensor
                                   : room_for(levels, seat, levels->carried) + part.in_window;
    const ost_span share = {op->recv.data + part.in_tensor, part.bytes / op->dtype.size, NULL};
    levels->crossing = (ost_op){.kind = OST_ALL_REDUCE,
                                .redop = op->redop == OST_AVG ? OST_SUM : op->redop,
                                .dtype = op->dtype,
                                .size = node_local->host_count,
                                .position = node_local->host,
                                .send = share,
                                .recv = share};
    ost_reduce(&(ost_reduction){.scalar = ost_dtype_scalar(op->dtype).type,
                                .redop = levels->crossing.redop,
                                .input_count = node_local->shm_rendezvous.size,
                                .inputs = levels->inputs,
                                .output = share.data,
                                .bytes = part.bytes});
    levels->cursor = (ost_mpi_cursor){.finished = part.bytes == 0};
    levels->is_crossing = true;
}

/* The room is free: a member offers this window only after collecting the one that had it. */
static void show_result(ost_mpi_levels *levels, const ost_op *op)
{
    const ost_shm_rendezvous *shm_rendezvous = &levels->node_local.shm_rendezvous;
    const slice part = slice_of(levels, op, levels->carried, shm_rendezvous->position);
    char *result = op->recv.data + part.in_tensor;
    if (op->redop == OST_AVG)
        ost_mpi_divide(result, part.bytes, ost_dtype_scalar(op->dtype).type, op->size);
    if (shm_rendezvous->size > 1)
        copy_in(op, room_for(levels, RESULTS, levels->carried) + part.in_window, result,
                part.bytes);
    levels->is_crossing = false;
    notice_of(levels, shm_rendezvous->position)->carried = ++levels->carried;
    ring_seats(levels, shm_rendezvous->size);
}

static ost_step cross(ost_mpi_levels *levels, ost_mpi_flight *flight, const ost_op *op,
                      ost_error *error)
{
    const ost_mpi_algorithm algorithm =
        levels->crossing.size == 2 ? ost_mpi_reduce_by_swapping : ost_mpi_reduce_in_slices;
    flight->team = levels->node_local.cross_ranks;
    const ost_step step = ost_mpi_run(algorithm, flight, &levels->crossing, &levels->cursor, error);
    flight->team = NULL;
    if (step != OST_STEP_FINISHED)
        return step;
    show_result(levels, op);
    return OST_STEP_ADVANCED;
}

static bool can_collect(const ost_mpi_levels *levels)
{
    for (int32_t transport = 0; transport < levels->carriers; transport++)
        if (notice_of(levels, transport)->carried <= levels->collected)
            return false;
    return true;
}

static void collect(ost_mpi_levels *levels, const ost_op *op)
{
    const uint64_t window = levels->collected++;
    for (int32_t transport = 0; transport < levels->carriers; transport++) {
        const slice part = slice_of(levels, op, window, transport);
        if (transport != levels->node_local.shm_rendezvous.position)
            copy_out(levels, op, op->recv.data + part.in_tensor,
                     room_for(levels, RESULTS, window) + part.in_window, part.bytes);
    }
}

static ost_step take_step(ost_mpi_levels *levels, ost_mpi_flight *flight, const ost_op *op,
                          ost_error *error)
{
    if (!levels->node_local.is_connected) {
        if (ost_node_local_connect(&levels->node_local, shared_bytes(levels), error) != OST_OK)
            return OST_STEP_FAILED;
        return levels->node_local.is_connected ? OST_STEP_ADVANCED : OST_STEP_BLOCKED;
    }
    if (levels->collected == levels->end)
        begin(levels, op);
    if (can_carry(levels)) {
        if (compare_offers(levels, op, error) != OST_OK)
            return OST_STEP_FAILED;
        start_crossing(levels, op);
        return cross(levels, flight, op, error);
    }
    if (levels->offered < levels->end && levels->offered < levels->collected + DEPTH) {
        offer(levels, op);
        return OST_STEP_ADVANCED;
    }
    /* MPI is polled last, as its poll may give the core away. */
    if (!can_collect(levels))
        return levels->is_crossing ? cross(levels, flight, op, error) : OST_STEP_BLOCKED;
    collect(levels, op);
    return levels->collected == levels->end ? OST_STEP_FINISHED : OST_STEP_ADVANCED;
}

/* A late member may be held up by a message of this rank's, which moves only inside MPI's calls.
 * A short wait is spared those, as they may give the core away. */
ost_step ost_mpi_levels_advance(ost_mpi_levels *levels, ost_mpi_flight *flight, const ost_op *op,
                                ost_error *error)
{
    enum { SHORT_WAIT_POLLS = 256 };
    const ost_step step = take_step(levels, flight, op, error);
    if (step != OST_STEP_BLOCKED || levels->is_crossing)
        levels->idle_polls = 0;
    else if (levels->idle_polls < SHORT_WAIT_POLLS)
        levels->idle_polls++;
    else if (ost_mpi_check(ost_mpi->nudge(flight->comm, OST_MPI_TAG_UNUSED), "during the operation",
                           error) != OST_OK)
        return OST_STEP_FAILED;
    return step;
}
