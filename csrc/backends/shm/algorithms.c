/* What each collective puts into its slot and takes from the others', round by round. */
#include "backends/shm/rounds.h"
#include "core/reduce.h"

/* Up to these sizes, one round in which everyone reduces everything beats two. */
enum { DIRECT_BYTES_FOR_TWO = 2 << 10, DIRECT_BYTES_FOR_MORE = 4 << 10 };

typedef struct {
    char *data;
    size_t bytes;
} chunk;

static chunk chunk_at(ost_part part, const ost_op *op, size_t offset, size_t capacity)
{
    const size_t bytes = ost_shm_chunk_bytes(part.count * op->dtype.size, offset, capacity);
    return (chunk){bytes ? part.data + offset : NULL, bytes};
}

static void reduce_inputs(const ost_shm_rounds *rounds, const ost_op *op, char *output,
                          char *second_output, size_t bytes)
{
    ost_reduce(&(ost_reduction){.scalar = ost_dtype_scalar(op->dtype).type,
                                .redop = op->redop,
                                .input_count = op->size,
                                .inputs = rounds->inputs,
                                .output = output,
                                .second_output = second_output,
                                .bytes = bytes});
}

static char *share_of(const ost_shm_rounds *rounds, ost_shm_slot *slot, int32_t member)
{
    return ost_shm_slot_body(slot) + (size_t)member * rounds->part_bytes;
}

static size_t rounds_for(size_t bytes, size_t per_round)
{
    return bytes <= per_round ? 1 : (bytes + per_round - 1) / per_round;
}

/* Direct: each sender's data crosses once, and each receiver copies or reduces it. A sender with
 * one buffer for all fills its whole slot; one with a part for each fills that member's share. */

static size_t direct_capacity(const ost_shm_rounds *rounds, const ost_op *op)
{
    return ost_rules[op->kind].send.parted ? rounds->part_bytes : rounds->slot_bytes;
}

static chunk direct_chunk(const ost_shm_rounds *rounds, const ost_op *op, ost_part part)
{
    const size_t capacity = direct_capacity(rounds, op);
    return chunk_at(part, op, rounds->round * capacity, capacity);
}

static size_t direct_count_rounds(const ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    return rounds_for(longest, direct_capacity(rounds, op));
}

static void direct_put(const ost_shm_rounds *rounds, const ost_op *op)
{
    const ost_side_rule send = ost_rules[op->kind].send, recv = ost_rules[op->kind].recv;
    const bool only_to_itself =
        op->size == 1 || (recv.who == OST_ROOT_ONLY && op->position == op->root);
    if (!ost_op_sends(op, op->position) || only_to_itself)
        return;
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 0);
    if (!send.parted) {
        const chunk sent = direct_chunk(rounds, op, ost_op_sent(op, 0));
        ost_copy(ost_shm_slot_data(slot, sent.bytes), sent.data, sent.bytes);
        return;
    }
    for (int32_t member = 0; member < op->size; member++) {
        const chunk sent = direct_chunk(rounds, op, ost_op_sent(op, member));
        if (member != op->position)
            ost_copy(share_of(rounds, slot, member), sent.data, sent.bytes);
    }
}

/* Where this round's `bytes` from `member` to this rank are. */
static const char *direct_source(const ost_shm_rounds *rounds, const ost_op *op, int32_t member,
                                 size_t bytes)
{
    if (member == op->position)
        return direct_chunk(rounds, op, ost_op_sent(op, member)).data;
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, member, 0);
    return ost_rules[op->kind].send.parted ? share_of(rounds, slot, op->position)
                                           : ost_shm_slot_data(slot, bytes);
}

static void direct_take_copies(const ost_shm_rounds *rounds, const ost_op *op)
{
    if (!ost_op_receives(op, op->position))
        return;
    for (int32_t member = 0; member < op->size; member++) {
        if (!ost_op_sends(op, member))
            continue;
        const chunk received = direct_chunk(rounds, op, ost_op_received(op, member));
        ost_copy(received.data, direct_source(rounds, op, member, received.bytes), received.bytes);
    }
}

static void direct_take_reduction(const ost_shm_rounds *rounds, const ost_op *op)
{
    const chunk received = direct_chunk(rounds, op, ost_op_received(op, 0));
    if (received.bytes == 0)
        return;
    for (int32_t member = 0; member < op->size; member++)
        rounds->inputs[member] = direct_source(rounds, op, member, received.bytes);
    reduce_inputs(rounds, op, received.data, NULL, received.bytes);
}

/* Shared: a reduce-scatter and an all-gather, pipelined. The tensor is cut into blocks, and each
 * block into one piece per member. In round k a member offers each other member its piece of block
 * k, and that member overwrites it with the reduced piece, to be collected two rounds later. So
 * each does only its share of the arithmetic, for one round more.
 *
 * Every cache line is thus written by the core that has just read it. Writing to a line that
 * another core has read since costs a second trip, which made this up to three times slower. */

typedef struct {
    size_t offset, bytes;
} piece;

static piece piece_of(const ost_shm_rounds *rounds, const ost_op *op, size_t block, int32_t member)
{
    const size_t start = block * rounds->slot_bytes;
    const size_t length =
        ost_shm_chunk_bytes(op->send.count * op->dtype.size, start, rounds->slot_bytes);
    const size_t each =
        rounds_for(length, (size_t)op->size * OST_SHM_ALIGNMENT) * OST_SHM_ALIGNMENT;
    const size_t offset = (size_t)member * each;
    return (piece){start + offset, ost_shm_chunk_bytes(length, offset, each)};
}

static size_t shared_count_rounds(const ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    (void)op;
    return rounds_for(longest, rounds->slot_bytes) + 1;
}

static void collect_piece(const ost_shm_rounds *rounds, const ost_op *op, size_t block,
                          ost_shm_slot *slot, int32_t member)
{
    const piece result = piece_of(rounds, op, block, member);
    if (result.bytes && ost_op_receives(op, op->position))
        ost_copy(op->recv.data + result.offset, share_of(rounds, slot, member), result.bytes);
}

static void shared_put(const ost_shm_rounds *rounds, const ost_op *op)
{
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 0);
    for (int32_t member = 0; member < op->size; member++) {
        if (member == op->position)
            continue;
        if (rounds->round >= 2)
            collect_piece(rounds, op, rounds->round - 2, slot, member);
        const piece sent = piece_of(rounds, op, rounds->round, member);
        if (sent.bytes)
            ost_copy(share_of(rounds, slot, member), op->send.data + sent.offset, sent.bytes);
    }
}

static char *offered_by(const ost_shm_rounds *rounds, const ost_op *op, int32_t member)
{
    return share_of(rounds, ost_shm_rounds_slot(rounds, member, 0), op->position);
}

static void reduce_own_piece(const ost_shm_rounds *rounds, const ost_op *op)
{
    const piece own = piece_of(rounds, op, rounds->round, op->position);
    if (own.bytes == 0)
        return;
    for (int32_t member = 0; member < op->size; member++)
        rounds->inputs[member] =
            member == op->position ? op->send.data + own.offset : offered_by(rounds, op, member);
    if (!ost_op_receives(op, op->position)) {
        reduce_inputs(rounds, op, offered_by(rounds, op, op->root), NULL, own.bytes);
        return;
    }
    char *result = op->recv.data + own.offset;
    const int32_t first = op->position == 0;
    reduce_inputs(rounds, op, result,
                  ost_op_receives(op, first) ? offered_by(rounds, op, first) : NULL, own.bytes);
    for (int32_t member = first + 1; member < op->size; member++)
        if (member != op->position && ost_op_receives(op, member))
            ost_copy(offered_by(rounds, op, member), result, own.bytes);
}

static void shared_take(const ost_shm_rounds *rounds, const ost_op *op)
{
    if (rounds->round + 1 < rounds->rounds) {
        reduce_own_piece(rounds, op);
        return;
    }
    /* The last block is in this rank's other slot, which nobody else writes to until it is next
     * published. */
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 1);
    for (int32_t member = 0; member < op->size; member++)
        if (member != op->position)
            collect_piece(rounds, op, rounds->round - 1, slot, member);
}

/* Nothing but the calls. */

static size_t one_round(const ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    (void)rounds, (void)op, (void)longest;
    return 1;
}

static void move_nothing(const ost_shm_rounds *rounds, const ost_op *op)
{
    (void)rounds, (void)op;
}

static const ost_shm_algorithm DIRECT_COPY = {direct_count_rounds, direct_put, direct_take_copies};
static const ost_shm_algorithm DIRECT_REDUCTION = {direct_count_rounds, direct_put,
                                                   direct_take_reduction};
static const ost_shm_algorithm SHARED_REDUCTION = {shared_count_rounds, shared_put, shared_take};
static const ost_shm_algorithm CALLS_ONLY = {one_round, move_nothing, move_nothing};

const ost_shm_algorithm *ost_shm_choose_algorithm(const ost_request *request)
{
    const ost_op *op = &request->op;
    if (request->compare_only || op->kind == OST_BARRIER)
        return &CALLS_ONLY;
    if (!ost_rules[op->kind].reduces || op->size == 1)
        return &DIRECT_COPY;
    const size_t most = op->size == 2 ? DIRECT_BYTES_FOR_TWO : DIRECT_BYTES_FOR_MORE;
    if (op->kind == OST_REDUCE_SCATTER || op->send.count * op->dtype.size <= most)
        return &DIRECT_REDUCTION;
    return &SHARED_REDUCTION;
}
