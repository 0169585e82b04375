/* The algorithms of the collectives: what a member writes to shared memory and reads from it in
 * each round. */
#ifndef OST_BACKENDS_SHM_ALGORITHMS_H
#define OST_BACKENDS_SHM_ALGORITHMS_H

#include "backends/shm/rounds.h"

struct ost_shm_algorithm {
    /* Returns at least 1. `longest` is the most bytes that any member sends to one other. */
    size_t (*count_rounds)(ost_shm_rounds *rounds, const ost_op *op, size_t longest);
    /* Writes this rank's data for the current round. */
    void (*put)(ost_shm_rounds *rounds, const ost_op *op);
    /* Reads all members' data of the current round. It may write to its own share of their
     * slots. */
    void (*take)(ost_shm_rounds *rounds, const ost_op *op);
};

/* For ordinary tensors. Members that make the same call get the same algorithm. */
const ost_shm_algorithm *ost_shm_choose_algorithm(const ost_request *request);

/* One round, which carries only the calls. */
extern const ost_shm_algorithm ost_shm_calls_only;
/* direct.c: each sender's data is written once, and each receiver copies or reduces it. */
extern const ost_shm_algorithm ost_shm_direct_copy, ost_shm_direct_reduction;
/* pipelined.c: each member reduces one slice of the tensor for all. */
extern const ost_shm_algorithm ost_shm_pipelined_reduction;
/* zero_copy.c: any collective, straight from the members' shared tensors. It restarts the operation
 * unless every member can map them. */
extern const ost_shm_algorithm ost_shm_zero_copy;

/* Withdraws this rank's pages if they are still exposed, and unmaps the peers' pages. */
void ost_shm_zero_copy_free(ost_shm_rounds *rounds);

/* Rounds up, and returns at least 1. */
static inline size_t ost_shm_count_chunks(size_t bytes, size_t per_round)
{
    return bytes <= per_round ? 1 : (bytes + per_round - 1) / per_round;
}

/* Of all members' outputs together, at most. */
static inline size_t ost_shm_output_bytes(const ost_op *op, size_t longest)
{
    const size_t members = (size_t)op->size;
    return longest * (ost_rules[op->kind].recv.parted ? members : 1) *
           (ost_rules[op->kind].recv.who == OST_EVERYONE ? members : 1);
}

static inline char *ost_shm_share_of(const ost_shm_rounds *rounds, ost_shm_slot *slot,
                                     int32_t member)
{
    return ost_shm_slot_body(slot) + (size_t)member * rounds->part_bytes;
}

/* Reduces `rounds->inputs`. */
static inline void ost_shm_reduce(const ost_shm_rounds *rounds, const ost_op *op, char *output,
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

#endif
