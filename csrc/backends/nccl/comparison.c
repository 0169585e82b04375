#include "backends/nccl/comparison.h"

#include "core/hash.h"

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

static uint64_t next_due(uint64_t number)
{
    if (number < OST_COMPARISON_INTERVAL)
        return UINT64_C(1) << (64U - (unsigned)__builtin_clzll(number));
    return (number / OST_COMPARISON_INTERVAL + 1) * OST_COMPARISON_INTERVAL;
}

ost_status ost_nccl_comparison_schedule(ost_nccl_ticket *ticket, ost_error *error)
{
    ost_transport *transport = ticket->transport;
    const ost_request *request = ticket->request;
    ticket->compares = false;
    if (!transport->checks)
        return OST_OK;
    ost_nccl_uncompared *lane = &transport->uncompared[request->op.kind == OST_RECV];
    if (transport->unmet)
        *lane = (ost_nccl_uncompared){0};
    ost_digest_add(&lane->digest, request->digest);
    if (request->number < lane->due)
        return OST_OK;
    /* A graph would replay it. It waits for the first call after the capture. */
    bool capturing;
    CUcontext previous = ost_cuda_enter(transport->context);
    const ost_status status = ost_cuda_is_capturing(request->stream, &capturing, error);
    ost_cuda_leave(transport->context, previous);
    if (status != OST_OK || capturing)
        return status;
    ticket->compares = true;
    ticket->digest = lane->digest;
    *lane = (ost_nccl_uncompared){.due = next_due(request->number)};
    return OST_OK;
}

ost_status ost_nccl_comparison_plan(ost_nccl_ticket *ticket, int partner, ost_error *error)
{
    if (!ticket->compares)
        return OST_OK;
    cell *taken;
    OST_TRY(take(&taken, error));
    taken->digest = ticket->digest;
    const ost_kind kind = ticket->request->op.kind;
    ticket->comparison = (ost_nccl_call){.kind = ost_rules[kind].pairwise ? kind : OST_ALL_REDUCE,
                                         .root = partner,
                                         .send = taken->line,
                                         .recv = taken->line,
                                         .bytes = sizeof(ost_digest)};
    return OST_OK;
}

void ost_nccl_comparison_spoil(const ost_transport *transport)
{
    for (const ost_nccl_ticket *each = transport->oldest; each; each = each->next)
        if (each->state == OST_TICKET_RUNNING && each->comparison.recv)
            ((cell *)each->comparison.recv)->digest.calls = ost_hash_mix(each->digest.calls);
}

ost_agreement ost_nccl_comparison_read(ost_nccl_ticket *ticket)
{
    const ost_kind kind = ticket->comparison.kind;
    ost_digest sum = {0};
    if (ticket->comparison.recv && kind != OST_SEND)
        memcpy(&sum, ticket->comparison.recv, sizeof sum);
    if (ticket->comparison.recv && kind == OST_RECV)
        ost_digest_add(&sum, ticket->digest);
    ost_nccl_comparison_drop(ticket);
    return ost_digest_judge(sum);
}

void ost_nccl_comparison_drop(ost_nccl_ticket *ticket)
{
    cell *used = (cell *)ticket->comparison.recv;
    if (used)
        give_back(used, used);
    ticket->comparison.recv = NULL;
}
