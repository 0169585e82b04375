/* Collectives as a series of rounds.
 *
 * In a round every member fills its own slot, publishes it, waits for all the others and reads
 * theirs. Each member has two slots and alternates between them: once all have published round k,
 * all have finished reading round k - 1, so its slots are free for round k + 1. The first round of
 * an operation also carries each member's call, and nobody writes an output unless all agree. */
#ifndef OST_BACKENDS_SHM_ROUNDS_H
#define OST_BACKENDS_SHM_ROUNDS_H

#include "backends/shm/slot.h"
#include "core/backend.h"

typedef struct ost_shm_algorithm ost_shm_algorithm;

typedef struct {
    ost_venue venue;
    size_t slot_bytes;     /* of a slot's body */
    size_t part_bytes;     /* of each member's share of that body */
    size_t slot_stride;    /* header, body and flows */
    const char **inputs;   /* scratch, one per member */
    ost_shown_call *calls; /* likewise */

    uint64_t sequence; /* the last round that this rank published, over all operations */
    int32_t arrived;   /* members before this one are known to have published it */

    /* The operation under way; `algorithm` is NULL between operations. */
    const ost_shm_algorithm *algorithm;
    size_t round, rounds;
} ost_shm_rounds;

/* How one kind of operation moves its data. */
struct ost_shm_algorithm {
    /* `longest` is the most bytes that any member sends to one other. At least 1. */
    size_t (*count_rounds)(const ost_shm_rounds *rounds, const ost_op *op, size_t longest);
    /* Fills this rank's slot for the current round. */
    void (*put)(const ost_shm_rounds *rounds, const ost_op *op);
    /* Reads everyone's slots of the current round. It may write to the share of them that is its
     * own. */
    void (*take)(const ost_shm_rounds *rounds, const ost_op *op);
};

/* Every member that makes the same call gets the same algorithm. */
const ost_shm_algorithm *ost_shm_choose_algorithm(const ost_request *request);

/* A member's slot of the current round, or with `ahead` 1 of the next. */
static inline ost_shm_slot *ost_shm_rounds_slot(const ost_shm_rounds *rounds, int32_t member,
                                                unsigned ahead)
{
    const size_t index = 2 * (size_t)member + ((rounds->sequence + ahead) & 1U);
    return (ost_shm_slot *)((char *)rounds->venue.area + index * rounds->slot_stride);
}

size_t ost_shm_rounds_bytes(int32_t size);
OST_CHECKED ost_status ost_shm_rounds_init(ost_shm_rounds *rounds, const ost_venue *venue,
                                           ost_error *error);
void ost_shm_rounds_free(ost_shm_rounds *rounds);
ost_step ost_shm_rounds_advance(ost_shm_rounds *rounds, const ost_request *request,
                                ost_error *error);
bool ost_shm_rounds_await(const ost_shm_rounds *rounds, int32_t member);

#endif
