/* The choice of an algorithm, and the algorithms of the operations that reduce nothing. */
#include "messaging/algorithms.h"
#include "op/reduce.h"

static const size_t CHUNK_BYTES = (size_t)16 << 20U;
/* Up to this size, sending fewer messages is worth an extra copy. */
static const size_t SMALL_GATHER = (size_t)256 << 10U;

static ost_status barrier(ost_msg_inflight *inflight, const ost_op *op, ost_msg_cursor *cursor,
                          ost_error *error)
{
    (void)op;
    cursor->finished = true;
    return ost_msg_inflight_add(inflight, &(ost_msg_call){.kind = OST_MSG_BARRIER}, error);
}

static ost_part broadcast_tensor(const ost_op *op)
{
    return op->position == op->root ? ost_op_send_part(op, 0) : ost_op_recv_part(op, 0);
}

static ost_status broadcast(ost_msg_inflight *inflight, const ost_op *op, ost_msg_cursor *cursor,
                            ost_error *error)
{
    const ost_part chunk = ost_msg_chunk(op, broadcast_tensor(op), cursor->offset, CHUNK_BYTES);
    cursor->offset += chunk.count;
    cursor->finished = chunk.count < CHUNK_BYTES;
    const ost_msg_call call = {.kind = OST_MSG_BROADCAST,
                               .output = chunk.data,
                               .count = (int)chunk.count,
                               .peer = op->root};
    return chunk.count ? ost_msg_inflight_add(inflight, &call, error) : OST_OK;
}

/* Down a binary tree. Each step receives one chunk, and passes on the chunk before it. */
static ost_status broadcast_in_tree(ost_msg_inflight *inflight, const ost_op *op,
                                    ost_msg_cursor *cursor, ost_error *error)
{
    const size_t most = (size_t)1 << 20U;
    const int64_t size = op->size, node = (op->position - op->root + size) % size;
    const ost_part whole = broadcast_tensor(op);
    const ost_part next = ost_msg_chunk(op, whole, cursor->offset, most);
    const ost_part held = node == 0       ? next
                          : cursor->steps ? ost_msg_chunk(op, whole, cursor->offset - most, most)
                                          : (ost_part){0};
    cursor->offset += most;
    cursor->finished = next.count == 0;
    if (node > 0 && next.count > 0)
        OST_TRY(ost_msg_inflight_receive(inflight, next.data, next.count,
                                         (int32_t)(((node - 1) / 2 + op->root) % size),
                                         OST_MSG_TAG_DATA, error));
    for (int64_t child = 2 * node + 1; held.count && child <= 2 * node + 2 && child < size; child++)
        OST_TRY(ost_msg_inflight_send(inflight, held.data, held.count,
                                      (int32_t)((child + op->root) % size), OST_MSG_TAG_DATA,
                                      error));
    return OST_OK;
}

/* Gathers into scratch memory, since a member's output may be a list. */
static ost_status gather_small(ost_msg_inflight *inflight, const ost_op *op, ost_msg_cursor *cursor,
                               ost_error *error)
{
    const size_t bytes = op->send.count * op->dtype.size;
    if (cursor->steps == 0) {
        OST_TRY(ost_msg_inflight_reserve(inflight, bytes * (size_t)op->size, error));
        const ost_msg_call call = {.kind = OST_MSG_ALL_GATHER,
                                   .input = op->send.data,
                                   .output = inflight->scratch,
                                   .count = (int)bytes};
        return ost_msg_inflight_add(inflight, &call, error);
    }
    for (int32_t member = 0; member < op->size; member++)
        ost_copy(ost_op_recv_part(op, member).data, inflight->scratch + (size_t)member * bytes,
                 bytes);
    cursor->finished = true;
    return OST_OK;
}

/* The last chunk between two members is never full, and may be empty, so any wrong size is
 * noticed. */
static ost_status transfer_chunk(ost_msg_inflight *inflight, const ost_op *op, bool sends,
                                 int32_t member, ost_msg_cursor *cursor, ost_error *error)
{
    const ost_part whole = sends ? ost_op_send_part(op, member) : ost_op_recv_part(op, member);
    if (whole.count * op->dtype.size < cursor->offset)
        return OST_OK;
    const ost_part chunk = ost_msg_chunk(op, whole, cursor->offset, CHUNK_BYTES);
    cursor->finished &= chunk.count < CHUNK_BYTES;
    return sends ? ost_msg_inflight_send(inflight, chunk.data, chunk.count, member,
                                         OST_MSG_TAG_DATA, error)
                 : ost_msg_inflight_receive(inflight, chunk.data, chunk.count, member,
                                            OST_MSG_TAG_DATA, error);
}

static ost_status transfer(ost_msg_inflight *inflight, const ost_op *op, ost_msg_cursor *cursor,
                           ost_error *error)
{
    cursor->finished = true;
    OST_TRY(transfer_chunk(inflight, op, op->kind == OST_SEND, 1 - inflight->params->position,
                           cursor, error));
    cursor->offset += CHUNK_BYTES;
    return OST_OK;
}

/* Gather, scatter, all-gather and all-to-all. Each member starts with its neighbours, so that no
 * member receives from all the others at once. */
static ost_status exchange(ost_msg_inflight *inflight, const ost_op *op, ost_msg_cursor *cursor,
                           ost_error *error)
{
    const int32_t own = op->position;
    cursor->finished = true;
    for (int32_t distance = 1; distance < op->size; distance++) {
        const int32_t from = (own + op->size - distance) % op->size;
        const int32_t to = (own + distance) % op->size;
        if (ost_op_sends(op, from) && ost_op_receives(op, own))
            OST_TRY(transfer_chunk(inflight, op, false, from, cursor, error));
        if (ost_op_sends(op, own) && ost_op_receives(op, to))
            OST_TRY(transfer_chunk(inflight, op, true, to, cursor, error));
    }
    if (ost_op_sends(op, own) && ost_op_receives(op, own)) {
        const ost_part from =
            ost_msg_chunk(op, ost_op_send_part(op, own), cursor->offset, CHUNK_BYTES);
        const ost_part to =
            ost_msg_chunk(op, ost_op_recv_part(op, own), cursor->offset, CHUNK_BYTES);
        ost_copy(to.data, from.data, from.count);
        cursor->finished &= from.count < CHUNK_BYTES;
    }
    cursor->offset += CHUNK_BYTES;
    return OST_OK;
}

ost_msg_algorithm ost_msg_choose(const ost_msg_library *library, const ost_op *op)
{
    const ost_rule *rule = &ost_rules[op->kind];
    if (rule->reduces)
        return ost_msg_choose_reduction(library, op);
    if (rule->pairwise)
        return transfer;
    if (op->kind == OST_BARRIER)
        return barrier;
    if (op->kind == OST_BROADCAST)
        return library->has_collectives ? broadcast : broadcast_in_tree;
    const size_t total = op->send.count * op->dtype.size * (size_t)op->size;
    const bool is_small = op->size > 2 && !op->uneven && total > 0 && total <= SMALL_GATHER;
    return op->kind == OST_ALL_GATHER && is_small && library->has_collectives ? gather_small
                                                                              : exchange;
}
