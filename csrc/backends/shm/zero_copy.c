/* A zero-copy, in-place all-reduce of tensors that lie in their ranks' arenas. Each member maps its
 * peers' tensors, reduces one slice of all of them, and writes the result to all of them.
 *
 * A member that gives up must be safe from a peer that was only stopped and later resumes, so it
 * withdraws the pages that it exposed. The first and last pages of a tensor may also hold other
 * tensors, so a margin of one page at each end is copied through the slots, and not exposed. In a
 * last round, each member confirms that its pages were still exposed when all had finished. Without
 * that round, a peer could have read withdrawn pages. */
#include <stdlib.h>
#include <unistd.h>

#include "backends/shm/algorithms.h"
#include "backends/shm/announcement.h"

enum { ADDRESS_ROUND, MAPPED_ROUND };
enum { MIN_BYTES_PER_MEMBER = 32 << 10, READ_PER_ROUND = 2 << 20, CACHE_BLOCK_BYTES = 8 << 10 };

static size_t margin_bytes(void)
{
    return (size_t)getpagesize();
}

static size_t tensor_bytes(const ost_op *op)
{
    return op->send.count * op->dtype.size;
}

static size_t exposed_bytes(const ost_op *op)
{
    return tensor_bytes(op) - 2 * margin_bytes();
}

static size_t slice_bytes(size_t bytes, const ost_op *op)
{
    return ost_shm_count_chunks(bytes, (size_t)op->size * OST_SHM_ALIGNMENT) * OST_SHM_ALIGNMENT;
}

bool ost_shm_zero_copy_suits(ost_shm_rounds *rounds, const ost_op *op)
{
    const size_t bytes = tensor_bytes(op);
    return op->kind == OST_ALL_REDUCE && op->send.data == op->recv.data &&
           bytes >= (size_t)op->size * MIN_BYTES_PER_MEMBER && bytes > 2 * margin_bytes() &&
           2 * margin_bytes() <= rounds->slot_bytes &&
           ost_arena_locate(op->send.data, bytes, &rounds->own_address);
}

static bool map_peers(ost_shm_rounds *rounds, const ost_op *op)
{
    const size_t members = (size_t)op->size;
    if (!rounds->mappings && !(rounds->mappings = calloc(members, sizeof *rounds->mappings)))
        return false;
    rounds->mappings[op->position].tensor = op->recv.data;
    for (int32_t member = 0; member < op->size; member++) {
        const ost_arena_address address = ost_shm_announced_address(rounds, member);
        if (member != op->position &&
            !ost_shm_peer_mappings_map(&rounds->mappings[member], &address))
            return false;
    }
    return true;
}

static size_t count_rounds(ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    (void)rounds, (void)longest;
    return MAPPED_ROUND + 2 +
           ost_shm_count_chunks(slice_bytes(exposed_bytes(op), op),
                                slice_bytes(READ_PER_ROUND, op));
}

static void put(ost_shm_rounds *rounds, const ost_op *op)
{
    if (rounds->round == ADDRESS_ROUND)
        ost_shm_announce_zero_copy(rounds, true);
    if (rounds->round + 1 == rounds->rounds)
        rounds->exposed = (ost_part){0};
    if (rounds->round != MAPPED_ROUND)
        return;
    ost_shm_announce_zero_copy(rounds, rounds->has_mapped);
    const size_t margin = margin_bytes();
    if (rounds->has_mapped)
        rounds->exposed = (ost_part){op->recv.data + margin, exposed_bytes(op)};
    char *body = ost_shm_slot_body(ost_shm_rounds_slot(rounds, op->position, 0));
    ost_copy(body, op->send.data, margin);
    ost_copy(body + margin, op->send.data + tensor_bytes(op) - margin, margin);
}

static void reduce_margin(ost_shm_rounds *rounds, const ost_op *op, size_t sent_at, size_t offset)
{
    for (int32_t member = 0; member < op->size; member++)
        rounds->inputs[member] =
            ost_shm_slot_body(ost_shm_rounds_slot(rounds, member, 0)) + sent_at;
    ost_shm_reduce(rounds, op, op->recv.data + offset, NULL, margin_bytes());
}

static void reduce_into_all(ost_shm_rounds *rounds, const ost_op *op, size_t offset, size_t bytes)
{
    const ost_shm_peer_mappings *all = rounds->mappings;
    for (int32_t member = 0; member < op->size; member++)
        rounds->inputs[member] = all[member].tensor + offset;
    ost_shm_reduce(rounds, op, all[0].tensor + offset, all[1].tensor + offset, bytes);
    for (int32_t member = 2; member < op->size; member++)
        ost_copy(all[member].tensor + offset, all[0].tensor + offset, bytes);
}

static void reduce_next_chunk(ost_shm_rounds *rounds, const ost_op *op)
{
    const size_t each = slice_bytes(exposed_bytes(op), op),
                 per_round = slice_bytes(READ_PER_ROUND, op);
    const size_t first = (size_t)op->position * each;
    const size_t done = (rounds->round - MAPPED_ROUND) * per_round;
    const size_t bytes =
        ost_shm_chunk_bytes(ost_shm_chunk_bytes(exposed_bytes(op), first, each), done, per_round);
    for (size_t at = 0; at < bytes; at += CACHE_BLOCK_BYTES)
        reduce_into_all(rounds, op, margin_bytes() + first + done + at,
                        ost_shm_chunk_bytes(bytes, at, CACHE_BLOCK_BYTES));
}

static void take(ost_shm_rounds *rounds, const ost_op *op)
{
    if ((rounds->round == MAPPED_ROUND && !rounds->has_mapped) ||
        (rounds->round <= MAPPED_ROUND && ost_shm_count_zero_copy_peers(rounds) < op->size - 1)) {
        rounds->exposed = (ost_part){0};
        rounds->restart_with = &ost_shm_pipelined_reduction;
        return;
    }
    if (rounds->round == ADDRESS_ROUND) {
        rounds->has_mapped = map_peers(rounds, op);
        return;
    }
    if (rounds->round == MAPPED_ROUND) {
        reduce_margin(rounds, op, 0, 0);
        reduce_margin(rounds, op, margin_bytes(), tensor_bytes(op) - margin_bytes());
    }
    reduce_next_chunk(rounds, op);
}

const ost_shm_algorithm ost_shm_zero_copy_reduction = {count_rounds, put, take};

void ost_shm_zero_copy_free(ost_shm_rounds *rounds)
{
    if (rounds->exposed.data)
        ost_arena_withdraw(rounds->exposed.data, rounds->exposed.count);
    for (int32_t member = 0; rounds->mappings && member < rounds->params.size; member++)
        ost_shm_peer_mappings_free(&rounds->mappings[member]);
    free(rounds->mappings);
}
