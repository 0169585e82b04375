/* An in-place all-reduce of tensors that lie in their ranks' arenas. Each member reduces one piece
 * of all the tensors where they are, and writes the result to all of them.
 *
 * A member that gives up must be safe from a peer that was only stopped, so it withdraws the pages
 * that it lent. A page's worth at each end, whose pages may hold other tensors, is therefore not
 * lent but sent. Last comes a round in which each member confirms that it was still lending when
 * all had finished, as a peer could otherwise have read withdrawn pages. */
#include <stdlib.h>
#include <unistd.h>

#include "backends/shm/algorithms.h"

enum { ADDRESS_ROUND, MAPPED_ROUND };
enum { WORTH_IT_PER_MEMBER = 32 << 10, READ_PER_ROUND = 2 << 20, STAYS_IN_CACHE = 8 << 10 };

_Static_assert(sizeof(ost_arena_address) <= OST_SHM_TINY_BYTES, "it travels beside the flag");

static size_t margin_bytes(void)
{
    return (size_t)getpagesize();
}

static size_t tensor_bytes(const ost_op *op)
{
    return op->send.count * op->dtype.size;
}

static size_t lent_bytes(const ost_op *op)
{
    return tensor_bytes(op) - 2 * margin_bytes();
}

static size_t share_out(size_t bytes, const ost_op *op)
{
    return ost_shm_rounds_for(bytes, (size_t)op->size * OST_SHM_ALIGNMENT) * OST_SHM_ALIGNMENT;
}

bool ost_shm_can_lend(ost_shm_rounds *rounds, const ost_op *op)
{
    const size_t bytes = tensor_bytes(op);
    return op->kind == OST_ALL_REDUCE && op->send.data == op->recv.data &&
           bytes >= (size_t)op->size * WORTH_IT_PER_MEMBER && bytes > 2 * margin_bytes() &&
           2 * margin_bytes() <= rounds->slot_bytes &&
           ost_arena_locate(op->send.data, bytes, &rounds->own_address);
}

static ost_arena_address address_from(const ost_shm_rounds *rounds, int32_t member)
{
    ost_arena_address address;
    memcpy(&address, ost_shm_rounds_slot(rounds, member, 0)->tiny, sizeof address);
    return address;
}

void ost_shm_show_lending(const ost_shm_rounds *rounds, bool lends)
{
    const ost_arena_address address = lends ? rounds->own_address : (ost_arena_address){0};
    memcpy(ost_shm_rounds_slot(rounds, rounds->params.position, 0)->tiny, &address, sizeof address);
}

int32_t ost_shm_count_other_lenders(const ost_shm_rounds *rounds)
{
    int32_t count = 0;
    for (int32_t member = 0; member < rounds->params.size; member++)
        count += member != rounds->params.position && address_from(rounds, member).pid != 0;
    return count;
}

static bool map_the_others(ost_shm_rounds *rounds, const ost_op *op)
{
    const size_t members = (size_t)op->size;
    if (!rounds->windows && !(rounds->windows = calloc(members, sizeof *rounds->windows)))
        return false;
    rounds->windows[op->position].tensor = op->recv.data;
    for (int32_t member = 0; member < op->size; member++) {
        const ost_arena_address address = address_from(rounds, member);
        if (member != op->position && !ost_shm_windows_reach(&rounds->windows[member], &address))
            return false;
    }
    return true;
}

static size_t count_rounds(ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    (void)rounds, (void)longest;
    return MAPPED_ROUND + 2 +
           ost_shm_rounds_for(share_out(lent_bytes(op), op), share_out(READ_PER_ROUND, op));
}

static void put(ost_shm_rounds *rounds, const ost_op *op)
{
    if (rounds->round == ADDRESS_ROUND)
        ost_shm_show_lending(rounds, true);
    if (rounds->round + 1 == rounds->rounds)
        rounds->lent = (ost_part){0};
    if (rounds->round != MAPPED_ROUND)
        return;
    ost_shm_show_lending(rounds, rounds->has_mapped);
    const size_t margin = margin_bytes();
    if (rounds->has_mapped)
        rounds->lent = (ost_part){op->recv.data + margin, lent_bytes(op)};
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

static void reduce_everywhere(ost_shm_rounds *rounds, const ost_op *op, size_t offset, size_t bytes)
{
    const ost_shm_windows *all = rounds->windows;
    for (int32_t member = 0; member < op->size; member++)
        rounds->inputs[member] = all[member].tensor + offset;
    ost_shm_reduce(rounds, op, all[0].tensor + offset, all[1].tensor + offset, bytes);
    for (int32_t member = 2; member < op->size; member++)
        ost_copy(all[member].tensor + offset, all[0].tensor + offset, bytes);
}

static void reduce_next_stretch(ost_shm_rounds *rounds, const ost_op *op)
{
    const size_t each = share_out(lent_bytes(op), op), per_round = share_out(READ_PER_ROUND, op);
    const size_t first = (size_t)op->position * each;
    const size_t done = (rounds->round - MAPPED_ROUND) * per_round;
    const size_t bytes =
        ost_shm_chunk_bytes(ost_shm_chunk_bytes(lent_bytes(op), first, each), done, per_round);
    for (size_t at = 0; at < bytes; at += STAYS_IN_CACHE)
        reduce_everywhere(rounds, op, margin_bytes() + first + done + at,
                          ost_shm_chunk_bytes(bytes, at, STAYS_IN_CACHE));
}

static void take(ost_shm_rounds *rounds, const ost_op *op)
{
    if ((rounds->round == MAPPED_ROUND && !rounds->has_mapped) ||
        (rounds->round <= MAPPED_ROUND && ost_shm_count_other_lenders(rounds) < op->size - 1)) {
        rounds->lent = (ost_part){0};
        rounds->successor = &ost_shm_reduction_in_pieces;
        return;
    }
    if (rounds->round == ADDRESS_ROUND) {
        rounds->has_mapped = map_the_others(rounds, op);
        return;
    }
    if (rounds->round == MAPPED_ROUND) {
        reduce_margin(rounds, op, 0, 0);
        reduce_margin(rounds, op, margin_bytes(), tensor_bytes(op) - margin_bytes());
    }
    reduce_next_stretch(rounds, op);
}

const ost_shm_algorithm ost_shm_reduction_by_lending = {count_rounds, put, take};

void ost_shm_end_lending(ost_shm_rounds *rounds)
{
    if (rounds->lent.data)
        ost_arena_withdraw(rounds->lent.data, rounds->lent.count);
    for (int32_t member = 0; rounds->windows && member < rounds->params.size; member++)
        ost_shm_windows_close(&rounds->windows[member]);
    free(rounds->windows);
}
