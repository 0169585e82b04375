/* The one-step algorithm: each sender's data is written once, and each receiver copies or reduces
 * it.
 *
 * A sender with one buffer for all members fills its slot. A sender with a part for each member
 * fills that member's share of the slot. Where data flows both ways between two members, they use
 * their two pair buffers instead, and swap them every round. Each member then writes cache lines
 * that it has just read, and so already holds. */
#include "backends/shm/algorithms.h"

typedef struct {
    char *data;
    size_t bytes;
} chunk;

static bool is_parted(const ost_op *op)
{
    return ost_rules[op->kind].send.parted;
}

static bool uses_pair_buffers(const ost_op *op)
{
    return !ost_rules[op->kind].rooted && (is_parted(op) || op->size == 2);
}

static size_t capacity_for(const ost_shm_rounds *rounds, const ost_op *op)
{
    if (op->kind == OST_BROADCAST)
        return rounds->chunking.bytes;
    return is_parted(op) || uses_pair_buffers(op) ? rounds->part_bytes : rounds->slot_bytes;
}

static chunk chunk_of(const ost_shm_rounds *rounds, const ost_op *op, ost_part part)
{
    const size_t capacity = capacity_for(rounds, op), offset = rounds->round * capacity;
    const size_t bytes = ost_shm_chunk_bytes(part.count * op->dtype.size, offset, capacity);
    return (chunk){bytes ? part.data + offset : NULL, bytes};
}

/* The address of this round's `bytes` from one member to another. */
static inline char *address_of(const ost_shm_rounds *rounds, const ost_op *op, int32_t from,
                               int32_t to, size_t bytes)
{
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, from, 0);
    const size_t capacity = is_parted(op) ? rounds->inline_part_bytes : sizeof slot->inline_data;
    if (bytes <= capacity)
        return slot->inline_data + (is_parted(op) ? (size_t)(to - (to > from)) * capacity : 0);
    if (uses_pair_buffers(op))
        return ost_shm_rounds_pair_buffer(rounds, from, to);
    if (op->kind == OST_BROADCAST && rounds->chunking.is_in_pair_buffer)
        return ost_shm_rounds_pair_buffer(rounds, from, to) +
               rounds->round * rounds->chunking.bytes;
    return ost_shm_share_of(rounds, slot, is_parted(op) ? to : 0);
}

static size_t count_rounds(ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    if (op->kind == OST_BROADCAST && op->position != op->root)
        rounds->chunking = longest > OST_SHM_INLINE_BYTES
                               ? ost_shm_rounds_slot(rounds, op->root, 0)->chunking
                               : (ost_shm_chunking){.bytes = OST_SHM_INLINE_BYTES};
    rounds->output_bytes = ost_shm_output_bytes(op, longest);
    return ost_shm_count_chunks(longest, capacity_for(rounds, op));
}

static inline void put_for(ost_shm_rounds *rounds, const ost_op *op, int32_t member)
{
    const chunk sent = chunk_of(rounds, op, ost_op_send_part(op, member));
    char *place = address_of(rounds, op, op->position, member, sent.bytes);
    if (uses_pair_buffers(op))
        ost_copy(place, sent.data, sent.bytes);
    else
        ost_shm_copy_in(&rounds->copier, place, sent.data, sent.bytes);
}

static void choose_chunking(ost_shm_rounds *rounds, const ost_op *op)
{
    const size_t total = op->send.count * op->dtype.size;
    const bool is_inline = total <= OST_SHM_INLINE_BYTES;
    rounds->chunking = (ost_shm_chunking){
        total > rounds->slot_bytes
            ? rounds->slot_bytes
            : ost_shm_choose_chunk(total, rounds->slot_bytes, rounds->shares_core),
        .is_in_pair_buffer = op->size == 2 && !is_inline && total <= rounds->part_bytes};
    if (!is_inline)
        ost_shm_rounds_slot(rounds, op->position, 0)->chunking = rounds->chunking;
}

static void put(ost_shm_rounds *rounds, const ost_op *op)
{
    if (op->kind == OST_BROADCAST && op->position == op->root && rounds->round == 0)
        choose_chunking(rounds, op);
    const bool only_to_itself = op->size == 1 || (ost_rules[op->kind].recv.who == OST_ROOT_ONLY &&
                                                  op->position == op->root);
    if (!ost_op_sends(op, op->position) || only_to_itself)
        return;
    if (!is_parted(op)) {
        put_for(rounds, op, op->position == 0);
        return;
    }
    for (int32_t member = 0; member < op->size; member++)
        if (member != op->position)
            put_for(rounds, op, member);
}

static inline const char *source_of(const ost_shm_rounds *rounds, const ost_op *op, int32_t member,
                                    size_t bytes)
{
    return member == op->position ? chunk_of(rounds, op, ost_op_send_part(op, member)).data
                                  : address_of(rounds, op, member, op->position, bytes);
}

static void take_copies(ost_shm_rounds *rounds, const ost_op *op)
{
    for (int32_t member = 0; ost_op_receives(op, op->position) && member < op->size; member++) {
        if (!ost_op_sends(op, member))
            continue;
        const chunk received = chunk_of(rounds, op, ost_op_recv_part(op, member));
        ost_shm_copy_out(received.data, source_of(rounds, op, member, received.bytes),
                         received.bytes, rounds->output_bytes);
    }
    rounds->swaps += op->kind == OST_BROADCAST
                         ? rounds->chunking.is_in_pair_buffer && rounds->round + 1 == rounds->rounds
                         : uses_pair_buffers(op);
}

static void take_reduction(ost_shm_rounds *rounds, const ost_op *op)
{
    const chunk received = chunk_of(rounds, op, ost_op_recv_part(op, 0));
    if (received.bytes) {
        for (int32_t member = 0; member < op->size; member++)
            rounds->inputs[member] = source_of(rounds, op, member, received.bytes);
        ost_shm_reduce(rounds, op, received.data, NULL, received.bytes);
    }
    rounds->swaps += uses_pair_buffers(op);
}

const ost_shm_algorithm ost_shm_direct_copy = {count_rounds, put, take_copies};
const ost_shm_algorithm ost_shm_direct_reduction = {count_rounds, put, take_reduction};
