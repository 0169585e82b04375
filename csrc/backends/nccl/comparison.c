#include "backends/nccl/comparison.h"

#include "base/hash.h"
#include "op/history.h"

/* A cache line each, so that the host and a device never write to the same one. */
typedef union cell {
    union cell *next;
    ost_digest digest;
    char line[64];
} cell;

enum { CELLS_PER_BLOCK = 1024 };

/* The process's, and never freed: freeing page-locked memory waits for every running kernel. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cell *free_cells;

static void give_back(cell *first, cell *last)
{
    pthread_mutex_lock(&lock);
    last->next = free_cells;
    free_cells = first;
    pthread_mutex_unlock(&lock);
}

static ost_status take(cell **taken, ost_error *error)
{
    pthread_mutex_lock(&lock);
    if ((*taken = free_cells))
        free_cells = free_cells->next;
    pthread_mutex_unlock(&lock);
    if (*taken)
        return OST_OK;
    void *block;
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const ost_status status =
        OST_CUDA(error, cuMemAllocHost_v2, &block, CELLS_PER_BLOCK * sizeof(cell));
    ost_cuda_end_relaxed(mode);
    OST_TRY(status);
    cell *cells = *taken = block;
    for (size_t i = 1; i < CELLS_PER_BLOCK - 1; i++)
        cells[i].next = &cells[i + 1];
    give_back(&cells[1], &cells[CELLS_PER_BLOCK - 1]);
    return OST_OK;
}

ost_status ost_nccl_comparison_prepare(ost_error *error)
{
    cell *taken;
    OST_TRY(take(&taken, error));
    give_back(taken, taken);
    return OST_OK;
}

/* The link numbers sends and collectives in one series, which differs between members. So members
 * that share only NCCL count calls for each peer. */
static ost_digest digest_by_peer(ost_transport *transport, const ost_request *request)
{
    const ost_op *op = &request->op;
    const bool receives = op->kind == OST_RECV;
    const int32_t own = op->position, peer = ost_rules[op->kind].pairwise ? op->root : own;
    const uint64_t from = (uint64_t)(receives ? peer : own), to = (uint64_t)(receives ? own : peer);
    const uint64_t number = ++transport->peers[peer].calls[receives];
    return ost_digest_of(op, &request->call,
                         ost_hash_add(peer == own ? 0 : from << 32U | to, number));
}

ost_status ost_nccl_comparison_schedule(ost_nccl_work *work, ost_error *error)
{
    ost_transport *transport = work->transport;
    const ost_request *request = work->request;
    work->compares = false;
    if (!transport->checks)
        return OST_OK;
    ost_digest_add(&transport->uncompared,
                   transport->nccl_only ? digest_by_peer(transport, request) : request->digest);
    transport->is_due |= transport->nccl_only || ost_is_comparison_due(request->number, false);
    if (!transport->is_due || ost_rules[request->op.kind].pairwise)
        return OST_OK;
    /* A CUDA graph would replay the comparison, so it is put off until the first call after the
     * capture. */
    bool capturing;
    CUcontext previous = ost_cuda_enter(transport->context);
    const ost_status status = ost_cuda_is_capturing(request->stream, &capturing, error);
    ost_cuda_leave(transport->context, previous);
    if (status != OST_OK || capturing)
        return status;
    work->compares = true;
    work->digest = transport->uncompared;
    transport->uncompared = (ost_digest){0};
    transport->is_due = false;
    return OST_OK;
}

ost_status ost_nccl_comparison_begin(ost_nccl_work *work, ost_error *error)
{
    if (!work->compares)
        return OST_OK;
    cell *taken;
    OST_TRY(take(&taken, error));
    taken->digest = work->digest;
    work->comparison = (ost_nccl_call){.kind = OST_ALL_REDUCE,
                                       .send = taken->line,
                                       .recv = taken->line,
                                       .bytes = sizeof(ost_digest)};
    return OST_OK;
}

void ost_nccl_comparison_poison(const ost_transport *transport)
{
    for (const ost_nccl_work *each = transport->oldest; each; each = each->next)
        if (each->state == OST_NCCL_WORK_RUNNING && each->comparison.recv)
            ((cell *)each->comparison.recv)->digest.calls = ost_hash_mix(each->digest.calls);
}

ost_agreement ost_nccl_comparison_read(ost_nccl_work *work)
{
    const ost_digest sum = ((const cell *)work->comparison.recv)->digest;
    ost_nccl_comparison_drop(work);
    return ost_digest_agreement(sum);
}

void ost_nccl_comparison_drop(ost_nccl_work *work)
{
    cell *used = (cell *)work->comparison.recv;
    if (used)
        give_back(used, used);
    work->comparison.recv = NULL;
}
