#include "backends/nccl/comparison.h"

#include "base/hash.h"
#include "device/pinned.h"
#include "device/streams.h"
#include "op/history.h"

_Static_assert(sizeof(ost_digest) <= OST_CUDA_PINNED_BYTES, "a digest must fit in a pinned line");

ost_status ost_nccl_comparison_prepare(ost_error *error)
{
    char *line;
    OST_TRY(ost_cuda_pinned_acquire(&line, error));
    ost_cuda_pinned_release(line);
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
    char *line;
    OST_TRY(ost_cuda_pinned_acquire(&line, error));
    *(ost_digest *)line = work->digest;
    work->comparison = (ost_nccl_call){
        .kind = OST_ALL_REDUCE, .send = line, .recv = line, .bytes = sizeof(ost_digest)};
    return OST_OK;
}

void ost_nccl_comparison_poison(const ost_transport *transport)
{
    for (const ost_nccl_work *each = transport->oldest; each; each = each->next)
        if (each->state == OST_NCCL_WORK_RUNNING && each->comparison.recv)
            ((ost_digest *)each->comparison.recv)->calls = ost_hash_mix(each->digest.calls);
}

ost_agreement ost_nccl_comparison_read(ost_nccl_work *work)
{
    const ost_digest sum = *(const ost_digest *)work->comparison.recv;
    ost_nccl_comparison_drop(work);
    return ost_digest_agreement(sum);
}

void ost_nccl_comparison_drop(ost_nccl_work *work)
{
    if (work->comparison.recv)
        ost_cuda_pinned_release(work->comparison.recv);
    work->comparison.recv = NULL;
}
