/* Comparing the members' calls, before an operation sends any data. */
#include <stdlib.h>

#include "messaging/algorithms.h"
#include "op/call.h"

static ost_status compare_transfer(ost_msg_inflight *inflight, const ost_op *op,
                                   ost_msg_cursor *cursor, ost_error *error)
{
    const ost_transport_params *params = inflight->params;
    const bool sends = op->kind == OST_SEND;
    const int32_t partner = 1 - params->position;
    OST_TRY(ost_msg_inflight_reserve(inflight, 2 * sizeof(ost_call), error));
    ost_call *calls = (ost_call *)inflight->scratch; /* the receive, then the send */
    if (cursor->steps == 0) {
        calls[sends] = ost_call_of(op);
        OST_TRY(ost_msg_inflight_receive(inflight, &calls[!sends], sizeof *calls, partner,
                                         sends ? OST_MSG_TAG_RECV : OST_MSG_TAG_SEND, error));
        return ost_msg_inflight_send(inflight, &calls[sends], sizeof *calls, partner,
                                     sends ? OST_MSG_TAG_SEND : OST_MSG_TAG_RECV, error);
    }
    cursor->finished = true;
    const int32_t sender = sends ? params->position : partner;
    return ost_transfer_compare(
        (ost_member_call){.rank = params->members[sender].rank, .call = &calls[1]},
        (ost_member_call){.rank = params->members[1 - sender].rank, .call = &calls[0]}, error);
}

/* Scratch holds all members' calls and then, if any is uneven, their flows. */

static ost_status compare_gathered(const ost_msg_inflight *inflight, bool with_flows,
                                   ost_error *error)
{
    const size_t size = (size_t)inflight->params->size;
    const ost_call *calls = (const ost_call *)inflight->scratch;
    const ost_peer_counts *peer_counts = (const ost_peer_counts *)(calls + size);
    ost_member_call *shown = calloc(size, sizeof *shown);
    if (!shown)
        return ost_fail_memory(error);
    for (size_t member = 0; member < size; member++)
        shown[member] =
            (ost_member_call){.rank = inflight->params->members[member].rank,
                              .call = &calls[member],
                              .peer_counts = with_flows ? peer_counts + member * size : NULL};
    uint64_t longest;
    const ost_status status = ost_calls_compare(shown, inflight->params->size, &longest, error);
    free(shown);
    return status;
}

ost_status ost_msg_compare(ost_msg_inflight *inflight, const ost_op *op, ost_msg_cursor *cursor,
                           ost_error *error)
{
    if (inflight->params->pairwise)
        return compare_transfer(inflight, op, cursor, error);
    const size_t size = (size_t)op->size, calls = size * sizeof(ost_call);
    if (cursor->steps == 0) {
        OST_TRY(ost_msg_inflight_reserve(inflight, calls, error));
        ((ost_call *)inflight->scratch)[op->position] = ost_call_of(op);
        return ost_msg_inflight_all_gather(inflight, inflight->scratch, sizeof(ost_call), error);
    }
    bool uneven = false;
    for (size_t member = 0; member < size; member++)
        uneven |= (((const ost_call *)inflight->scratch)[member].flags & OST_CALL_UNEVEN) != 0;
    if (cursor->steps == 1 && uneven) {
        OST_TRY(ost_msg_inflight_reserve(inflight, calls + size * size * sizeof(ost_peer_counts),
                                         error));
        ost_call_list_counts(op, (ost_peer_counts *)(inflight->scratch + calls) +
                                     (size_t)op->position * size);
        return ost_msg_inflight_all_gather(inflight, inflight->scratch + calls,
                                           size * sizeof(ost_peer_counts), error);
    }
    cursor->finished = true;
    return compare_gathered(inflight, uneven, error);
}

ost_op ost_msg_digest_op(const ost_request *request, ost_digest *digest)
{
    const ost_op *op = &request->op;
    *digest = ost_digest_of(op, &request->call, request->number);
    const ost_span all = {.data = (char *)digest, .count = sizeof *digest / sizeof(int64_t)};
    return (ost_op){.kind = OST_ALL_REDUCE,
                    .redop = OST_SUM,
                    .dtype = ost_dtype_of(OST_INT64),
                    .size = op->size,
                    .position = op->position,
                    .device = OST_CPU,
                    .send = all,
                    .recv = all};
}
