#include "op/digest.h"

#include "base/hash.h"
#include "op/shape_code.h"

/* In these operations a member knows only the sizes of its own parts, so one member's call may be
 * even and another's uneven. */
static bool has_private_sizes(const ost_op *op)
{
    return op->kind == OST_ALL_TO_ALL || op->kind == OST_GATHER || op->kind == OST_SCATTER;
}

static uint64_t weigh_flow(uint64_t salt, int32_t from, int32_t to, size_t count)
{
    return (ost_hash_mix(salt ^ ((uint64_t)from << 32U | (uint32_t)to)) | 1U) * count;
}

/* What a member sends is added, and what it expects is subtracted. */
static uint64_t balance_flows(const ost_op *op, uint64_t salt)
{
    const int32_t own = op->position;
    const bool sends = ost_op_sends(op, own), receives = ost_op_receives(op, own);
    uint64_t balance = 0;
    for (int32_t member = 0; member < op->size; member++) {
        if (sends && ost_op_receives(op, member))
            balance += weigh_flow(salt, own, member, ost_op_send_part(op, member).count);
        if (receives && ost_op_sends(op, member))
            balance -= weigh_flow(salt, member, own, ost_op_recv_part(op, member).count);
    }
    return balance;
}

/* The weights of the members add up to zero. */
static uint64_t weight_of(const ost_op *op)
{
    if (ost_rules[op->kind].pairwise)
        return op->kind == OST_SEND ? UINT64_MAX : 1;
    return op->position == 0 ? 1 - (uint64_t)op->size : 1;
}

ost_digest ost_digest_of(const ost_op *op, const ost_call *call, uint64_t seed)
{
    const uint64_t salt = ost_hash_mix(seed), weight = weight_of(op);
    const bool by_flows = op->uneven || has_private_sizes(op);
    ost_call common = *call;
    /* Shapes have a word of their own, which leaves room here. */
    common.shape = op->coalesced + 2U * op->premultiplied;
    common.flags &= OST_CALL_ON_DEVICE;
    if (by_flows)
        common.count = 0;
    uint64_t words[sizeof common / sizeof(uint64_t)], hash = salt;
    memcpy(words, &common, sizeof words);
    for (size_t i = 0; i < OST_LENGTH(words); i++)
        hash = ost_hash_mix(hash ^ words[i]);
    return (ost_digest){
        .calls = weight * hash + (by_flows ? balance_flows(op, salt) : 0),
        .shapes = weight * ost_hash_mix(salt ^ call->shape),
        .exemptions = weight * ost_hash_mix(salt ^ ost_shape_code_ndim(call->shape)) +
                      ((call->flags & OST_CALL_IRREGULAR) != 0),
    };
}
