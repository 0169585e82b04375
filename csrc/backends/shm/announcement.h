/* How the members of a large reduction agree on zero-copy. Each member announces in its slot of the
 * current round whether its tensor is in its arena, and where. pipelined.c and zero_copy.c both do
 * so in their first round, since members may start with different algorithms. */
#ifndef OST_BACKENDS_SHM_ANNOUNCEMENT_H
#define OST_BACKENDS_SHM_ANNOUNCEMENT_H

#include "backends/shm/rounds.h"

_Static_assert(sizeof(ost_arena_address) <= OST_SHM_INLINE_BYTES,
               "an address must fit in the slot's header");

/* All zero if that member has announced that it cannot use zero-copy. */
static inline ost_arena_address ost_shm_announced_address(const ost_shm_rounds *rounds,
                                                          int32_t member)
{
    ost_arena_address address;
    memcpy(&address, ost_shm_rounds_slot(rounds, member, 0)->inline_data, sizeof address);
    return address;
}

static inline void ost_shm_announce_zero_copy(const ost_shm_rounds *rounds, bool is_zero_copy)
{
    const ost_arena_address address = is_zero_copy ? rounds->own_address : (ost_arena_address){0};
    memcpy(ost_shm_rounds_slot(rounds, rounds->params.position, 0)->inline_data, &address,
           sizeof address);
}

static inline int32_t ost_shm_count_zero_copy_peers(const ost_shm_rounds *rounds)
{
    int32_t count = 0;
    for (int32_t member = 0; member < rounds->params.size; member++)
        count +=
            member != rounds->params.position && ost_shm_announced_address(rounds, member).pid != 0;
    return count;
}

#endif
