#include "messaging/hierarchical.h"

#include <stdlib.h>

#include "op/copying.h"
#include "op/reduce.h"

/* Smaller chunks would stay in cache, but the members would lose more by waiting for each other. */
static const size_t CHUNK_BYTES = (size_t)2 << 20U;
/* Another leader is worth its messages only if they are this large. */
static const size_t LEAST_MESSAGE = (size_t)32 << 10U;
/* A leader sends to every other host, whereas MPI's own all-reduce takes a logarithmic number of
 * steps. Up to this many hosts the difference is small, so a tensor of any size gains. */
enum { FEW_HOSTS = 8 };
/* With more, a host's members would be waiting for too few leaders. */
enum { MOST_RANKS_PER_LEADER = 8 };
/* Two cache lines, as processors fetch them in pairs. It is a multiple of every element's size. */
enum { ALIGNMENT = 128 };
enum { DEPTH = 2 };

/* The shared memory holds one of these headers for each local rank. Then come DEPTH chunk buffers
 * for the results, and DEPTH for each local rank's staged input. */
typedef struct {
    _Alignas(ALIGNMENT) _Atomic uint64_t staged;
    _Atomic uint64_t reduced;
    ost_call calls[DEPTH]; /* that each staged chunk belongs to */
} rank_header;

enum { RESULTS = -1 }; /* in place of a local rank */

static rank_header *header_of(const ost_msg_hierarchy *hierarchy, int32_t local_rank)
{
    return (rank_header *)hierarchy->node_local.shm_rendezvous.area + local_rank;
}

static char *buffer_of(const ost_msg_hierarchy *hierarchy, int32_t local_rank, uint64_t chunk)
{
    const size_t index = (size_t)(local_rank - RESULTS) * DEPTH + chunk % DEPTH;
    return (char *)header_of(hierarchy, hierarchy->node_local.shm_rendezvous.size) +
           index * CHUNK_BYTES;
}

static size_t shared_bytes(const ost_msg_hierarchy *hierarchy)
{
    const size_t local_size = (size_t)hierarchy->node_local.shm_rendezvous.size;
    return local_size * sizeof(rank_header) + (local_size + 1) * DEPTH * CHUNK_BYTES;
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Returns 0 if not even one leader is worth its messages. */
static int32_t count_leaders(const ost_node_local *node_local, size_t bytes)
{
    const size_t worthwhile =
        smaller(bytes, CHUNK_BYTES) / (size_t)node_local->host_count / LEAST_MESSAGE;
    return worthwhile ? (int32_t)smaller(worthwhile, (size_t)node_local->fewest)
                      : node_local->host_count <= FEW_HOSTS;
}

ost_status ost_msg_hierarchy_init(ost_msg_hierarchy *hierarchy, const ost_transport_params *params,
                                  const uint64_t *hosts, ost_error *error)
{
    const ost_node_local *node_local = &hierarchy->node_local;
    OST_TRY(ost_node_local_find(&hierarchy->node_local, params->shm_rendezvous, hosts, error));
    hierarchy->is_worthwhile =
        node_local->host_count > 1 && node_local->most > 1 &&
        node_local->most <= MOST_RANKS_PER_LEADER * count_leaders(node_local, CHUNK_BYTES);
    hierarchy->inputs = calloc((size_t)node_local->shm_rendezvous.size, sizeof *hierarchy->inputs);
    return hierarchy->inputs ? OST_OK : ost_fail_memory(error);
}

void ost_msg_hierarchy_free(ost_msg_hierarchy *hierarchy)
{
    ost_node_local_free(&hierarchy->node_local);
    free(hierarchy->inputs);
}

static size_t bytes_of(const ost_op *op)
{
    return op->send.count * op->dtype.size;
}

bool ost_msg_hierarchy_suits(const ost_msg_hierarchy *hierarchy, const ost_op *op)
{
    if (!hierarchy->is_worthwhile || op->kind != OST_ALL_REDUCE || bytes_of(op) == 0 ||
        count_leaders(&hierarchy->node_local, bytes_of(op)) == 0)
        return false;
    /* A host's partial result is kept in the tensor's own type. That would round a 16-bit float
     * twice, and could overflow in an average of integers. */
    const ost_type scalar = ost_dtype_scalar(op->dtype).type;
    if (scalar == OST_FLOAT32 || scalar == OST_FLOAT64)
        return true;
    return scalar != OST_FLOAT16 && scalar != OST_BFLOAT16 && op->redop != OST_AVG;
}

static void begin(ost_msg_hierarchy *hierarchy, const ost_op *op)
{
    hierarchy->leaders = count_leaders(&hierarchy->node_local, bytes_of(op));
    hierarchy->first = hierarchy->staged = hierarchy->reduced = hierarchy->collected;
    hierarchy->end = hierarchy->first + (bytes_of(op) + CHUNK_BYTES - 1) / CHUNK_BYTES;
}

typedef struct {
    size_t in_tensor, in_chunk; /* where it starts */
    size_t bytes;
} slice;

static slice slice_of(const ost_msg_hierarchy *hierarchy, const ost_op *op, uint64_t chunk,
                      int32_t leader)
{
    const size_t start = (chunk - hierarchy->first) * CHUNK_BYTES;
    const size_t length = smaller(bytes_of(op) - start, CHUNK_BYTES);
    const size_t row = (size_t)hierarchy->leaders * ALIGNMENT;
    const size_t each = (length + row - 1) / row * ALIGNMENT;
    const size_t offset = smaller((size_t)leader * each, length);
    return (slice){start + offset, offset, smaller(length - offset, each)};
}

/* Other cores have read these lines last, and writing past the caches saves fetching them back. */
static void copy_in(const ost_op *op, char *to, const char *from, size_t bytes)
{
    enum { LEAST_BYTES = 256 << 10 };
    (bytes_of(op) < LEAST_BYTES ? ost_copy : ost_copy_past_caches)(to, from, bytes);
}

/* Outputs that cannot all stay in cache are not fetched just to be overwritten. */
static void copy_out(const ost_msg_hierarchy *hierarchy, const ost_op *op, char *to,
                     const char *from, size_t bytes)
{
    enum { BEYOND_CACHES = 16 << 20 };
    const size_t total = bytes_of(op) * (size_t)hierarchy->node_local.shm_rendezvous.size;
    (total < BEYOND_CACHES ? ost_copy : ost_copy_past_caches)(to, from, bytes);
}

static void wake_local_ranks(const ost_msg_hierarchy *hierarchy, int32_t count)
{
    const ost_shm_rendezvous *shm_rendezvous = &hierarchy->node_local.shm_rendezvous;
    for (int32_t local_rank = 0; local_rank < count; local_rank++)
        if (local_rank != shm_rendezvous->position)
            ost_bell_ring(shm_rendezvous->members[local_rank].bell);
}

/* The buffer is free: this rank has collected the chunk that last used it, so the leaders have
 * finished reading it. */
static void stage(ost_msg_hierarchy *hierarchy, const ost_op *op)
{
    const int32_t own = hierarchy->node_local.shm_rendezvous.position;
    const uint64_t chunk = hierarchy->staged++;
    for (int32_t leader = 0; leader < hierarchy->leaders; leader++) {
        const slice part = slice_of(hierarchy, op, chunk, leader);
        if (leader != own)
            copy_in(op, buffer_of(hierarchy, own, chunk) + part.in_chunk,
                    op->send.data + part.in_tensor, part.bytes);
    }
    header_of(hierarchy, own)->calls[chunk % DEPTH] = ost_call_of(op);
    header_of(hierarchy, own)->staged = hierarchy->staged;
    wake_local_ranks(hierarchy, hierarchy->leaders);
}

static bool can_reduce(const ost_msg_hierarchy *hierarchy)
{
    const ost_shm_rendezvous *shm_rendezvous = &hierarchy->node_local.shm_rendezvous;
    if (hierarchy->is_inter_node || shm_rendezvous->position >= hierarchy->leaders ||
        hierarchy->reduced == hierarchy->staged)
        return false;
    for (int32_t local_rank = 0; local_rank < shm_rendezvous->size; local_rank++)
        if (header_of(hierarchy, local_rank)->staged <= hierarchy->reduced)
            return false;
    return true;
}

/* With check=False nothing else would notice a mismatch: unlike a message, a staged chunk has no
 * length. */
static ost_status compare_staged_calls(const ost_msg_hierarchy *hierarchy, const ost_op *op,
                                       ost_error *error)
{
    const ost_shm_rendezvous *shm_rendezvous = &hierarchy->node_local.shm_rendezvous;
    const ost_call call = ost_call_of(op);
    for (int32_t local_rank = 0; local_rank < shm_rendezvous->size; local_rank++) {
        const ost_call *theirs =
            &header_of(hierarchy, local_rank)->calls[hierarchy->reduced % DEPTH];
        if (ost_call_equal(theirs, &call))
            continue;
        ost_error_set(error, OST_ERR_MISMATCH, OST_MSG_UNCHECKED_MISMATCH);
        ost_error_blame(error, shm_rendezvous->members[shm_rendezvous->position].rank);
        ost_error_blame(error, shm_rendezvous->members[local_rank].rank);
        ost_error_sort_culprits(error);
        ost_error_append_culprits(error);
        ost_error_append(error, " disagree");
        return OST_ERR_MISMATCH;
    }
    return OST_OK;
}

/* Reduces this leader's slice over the host's members into the output, where the inter-node
 * all-reduce then runs in place. */
static void start_inter_node(ost_msg_hierarchy *hierarchy, const ost_op *op)
{
    const ost_node_local *node_local = &hierarchy->node_local;
    const int32_t own = node_local->shm_rendezvous.position;
    const slice part = slice_of(hierarchy, op, hierarchy->reduced, own);
    for (int32_t local_rank = 0; local_rank < node_local->shm_rendezvous.size; local_rank++)
        hierarchy->inputs[local_rank] =
            local_rank == own
                ? op->send.data + part.in_tensor
                : buffer_of(hierarchy, local_rank, hierarchy->reduced) + part.in_chunk;
    const ost_span partial = {op->recv.data + part.in_tensor, part.bytes / op->dtype.size, NULL};
    hierarchy->inter_node_op = (ost_op){.kind = OST_ALL_REDUCE,
                                        .redop = op->redop == OST_AVG ? OST_SUM : op->redop,
                                        .dtype = op->dtype,
                                        .size = node_local->host_count,
                                        .position = node_local->host,
                                        .send = partial,
                                        .recv = partial};
    ost_reduce(&(ost_reduction){.scalar = ost_dtype_scalar(op->dtype).type,
                                .redop = hierarchy->inter_node_op.redop,
                                .input_count = node_local->shm_rendezvous.size,
                                .inputs = hierarchy->inputs,
                                .output = partial.data,
                                .bytes = part.bytes});
    hierarchy->cursor = (ost_msg_cursor){.finished = part.bytes == 0};
    hierarchy->is_inter_node = true;
}

/* The buffer is free: every member staged this chunk only after collecting the one that last used
 * the buffer. */
static void publish_result(ost_msg_hierarchy *hierarchy, const ost_op *op)
{
    const ost_shm_rendezvous *shm_rendezvous = &hierarchy->node_local.shm_rendezvous;
    const slice part = slice_of(hierarchy, op, hierarchy->reduced, shm_rendezvous->position);
    char *result = op->recv.data + part.in_tensor;
    if (op->redop == OST_AVG)
        ost_msg_divide(result, part.bytes, ost_dtype_scalar(op->dtype).type, op->size);
    if (shm_rendezvous->size > 1)
        copy_in(op, buffer_of(hierarchy, RESULTS, hierarchy->reduced) + part.in_chunk, result,
                part.bytes);
    hierarchy->is_inter_node = false;
    header_of(hierarchy, shm_rendezvous->position)->reduced = ++hierarchy->reduced;
    wake_local_ranks(hierarchy, shm_rendezvous->size);
}

static ost_step advance_inter_node(ost_msg_hierarchy *hierarchy, ost_msg_inflight *inflight,
                                   const ost_op *op, ost_error *error)
{
    const ost_msg_algorithm algorithm =
        hierarchy->inter_node_op.size == 2 ? ost_msg_reduce_by_swapping : ost_msg_reduce_in_slices;
    inflight->participants = hierarchy->node_local.cross_ranks;
    const ost_step step =
        ost_msg_run(algorithm, inflight, &hierarchy->inter_node_op, &hierarchy->cursor, error);
    inflight->participants = NULL;
    if (step != OST_STEP_FINISHED)
        return step;
    publish_result(hierarchy, op);
    return OST_STEP_ADVANCED;
}

static bool can_collect(const ost_msg_hierarchy *hierarchy)
{
    for (int32_t leader = 0; leader < hierarchy->leaders; leader++)
        if (header_of(hierarchy, leader)->reduced <= hierarchy->collected)
            return false;
    return true;
}

static void collect(ost_msg_hierarchy *hierarchy, const ost_op *op)
{
    const uint64_t chunk = hierarchy->collected++;
    for (int32_t leader = 0; leader < hierarchy->leaders; leader++) {
        const slice part = slice_of(hierarchy, op, chunk, leader);
        if (leader != hierarchy->node_local.shm_rendezvous.position)
            copy_out(hierarchy, op, op->recv.data + part.in_tensor,
                     buffer_of(hierarchy, RESULTS, chunk) + part.in_chunk, part.bytes);
    }
}

static ost_step take_step(ost_msg_hierarchy *hierarchy, ost_msg_inflight *inflight,
                          const ost_op *op, ost_error *error)
{
    if (!hierarchy->node_local.is_connected) {
        if (ost_node_local_connect(&hierarchy->node_local, shared_bytes(hierarchy), error) !=
            OST_OK)
            return OST_STEP_FAILED;
        return hierarchy->node_local.is_connected ? OST_STEP_ADVANCED : OST_STEP_BLOCKED;
    }
    if (hierarchy->collected == hierarchy->end)
        begin(hierarchy, op);
    if (can_reduce(hierarchy)) {
        if (compare_staged_calls(hierarchy, op, error) != OST_OK)
            return OST_STEP_FAILED;
        start_inter_node(hierarchy, op);
        return advance_inter_node(hierarchy, inflight, op, error);
    }
    if (hierarchy->staged < hierarchy->end && hierarchy->staged < hierarchy->collected + DEPTH) {
        stage(hierarchy, op);
        return OST_STEP_ADVANCED;
    }
    /* The library is polled last, as MPI's poll may yield the CPU. */
    if (!can_collect(hierarchy))
        return hierarchy->is_inter_node ? advance_inter_node(hierarchy, inflight, op, error)
                                        : OST_STEP_BLOCKED;
    collect(hierarchy, op);
    return hierarchy->collected == hierarchy->end ? OST_STEP_FINISHED : OST_STEP_ADVANCED;
}

/* A late member may be waiting for a message from this rank, and MPI makes progress only inside its
 * calls. A short wait skips those calls, as they may yield the CPU. */
ost_step ost_msg_hierarchy_advance(ost_msg_hierarchy *hierarchy, ost_msg_inflight *inflight,
                                   const ost_op *op, ost_error *error)
{
    enum { SHORT_WAIT_POLLS = 256 };
    const ost_step step = take_step(hierarchy, inflight, op, error);
    if (step != OST_STEP_BLOCKED || hierarchy->is_inter_node || !inflight->library->progress)
        hierarchy->idle_polls = 0;
    else if (hierarchy->idle_polls < SHORT_WAIT_POLLS)
        hierarchy->idle_polls++;
    else if (inflight->library->progress(inflight, error) != OST_OK)
        return OST_STEP_FAILED;
    return step;
}
