/* A reduction as a pipelined reduce-scatter and all-gather. The tensor is cut into blocks, and each
 * block into one slice per member. In round k, a member writes each peer's slice of block k to its
 * slot. That peer overwrites it with the reduced slice, which the member collects two rounds later.
 * So each member does only its share of the arithmetic, at the cost of one more round.
 *
 * Every cache line is thus written by the core that has just read it. Writing to a line that
 * another core has read since costs a second trip, and is up to three times slower. */
#include "backends/shm/algorithms.h"

typedef struct {
    size_t offset, bytes;
} slice;

static slice slice_of(const ost_shm_rounds *rounds, const ost_op *op, size_t block, int32_t member)
{
    const size_t start = block * rounds->slot_bytes;
    const size_t length =
        ost_shm_chunk_bytes(op->send.count * op->dtype.size, start, rounds->slot_bytes);
    const size_t each =
        ost_shm_count_chunks(length, (size_t)op->size * OST_SHM_ALIGNMENT) * OST_SHM_ALIGNMENT;
    const size_t offset = (size_t)member * each;
    return (slice){start + offset, ost_shm_chunk_bytes(length, offset, each)};
}

static size_t count_rounds(ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    (void)op;
    return ost_shm_count_chunks(longest, rounds->slot_bytes) + 1;
}

/* That slice of this rank's output. It is empty if this rank receives no result. */
static slice result_of(const ost_shm_rounds *rounds, const ost_op *op, size_t block, int32_t member)
{
    return ost_op_receives(op, op->position) ? slice_of(rounds, op, block, member) : (slice){0};
}

/* Copies `result` out of `share`, and `sent` into it. A member's slice is never longer than its
 * slice of an earlier block. */
static void collect_and_stage(const ost_op *op, char *share, slice result, slice sent)
{
    if (result.bytes == 0 && sent.bytes)
        ost_copy(share, op->send.data + sent.offset, sent.bytes);
    if (result.bytes == 0)
        return;
    char *out = op->recv.data + result.offset;
    if (sent.bytes)
        ost_copy_out_and_in(out, share, op->send.data + sent.offset, sent.bytes);
    ost_copy(out + sent.bytes, share + sent.bytes, result.bytes - sent.bytes);
}

static void put(ost_shm_rounds *rounds, const ost_op *op)
{
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 0);
    for (int32_t member = 0; member < op->size; member++)
        if (member != op->position)
            collect_and_stage(op, ost_shm_share_of(rounds, slot, member),
                              rounds->round >= 2 ? result_of(rounds, op, rounds->round - 2, member)
                                                 : (slice){0},
                              slice_of(rounds, op, rounds->round, member));
}

static char *staged_by(const ost_shm_rounds *rounds, const ost_op *op, int32_t member)
{
    return ost_shm_share_of(rounds, ost_shm_rounds_slot(rounds, member, 0), op->position);
}

static void reduce_own_slice(const ost_shm_rounds *rounds, const ost_op *op)
{
    const slice own = slice_of(rounds, op, rounds->round, op->position);
    if (own.bytes == 0)
        return;
    for (int32_t member = 0; member < op->size; member++)
        rounds->inputs[member] =
            member == op->position ? op->send.data + own.offset : staged_by(rounds, op, member);
    if (!ost_op_receives(op, op->position)) {
        ost_shm_reduce(rounds, op, staged_by(rounds, op, op->root), NULL, own.bytes);
        return;
    }
    char *result = op->recv.data + own.offset;
    const int32_t first = op->position == 0;
    ost_shm_reduce(rounds, op, result,
                   ost_op_receives(op, first) ? staged_by(rounds, op, first) : NULL, own.bytes);
    for (int32_t member = first + 1; member < op->size; member++)
        if (member != op->position && ost_op_receives(op, member))
            ost_copy(staged_by(rounds, op, member), result, own.bytes);
}

static void take(ost_shm_rounds *rounds, const ost_op *op)
{
    if (rounds->round + 1 < rounds->rounds) {
        reduce_own_slice(rounds, op);
        return;
    }
    /* The last block is in this rank's other slot, which nobody else writes to until it is next
     * published. */
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 1);
    for (int32_t member = 0; member < op->size; member++)
        if (member != op->position)
            collect_and_stage(op, ost_shm_share_of(rounds, slot, member),
                              result_of(rounds, op, rounds->round - 1, member), (slice){0});
}

const ost_shm_algorithm ost_shm_pipelined_reduction = {count_rounds, put, take};
