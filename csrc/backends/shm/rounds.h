/* Collectives as a series of rounds.
 *
 * In a round, every member fills its own slot, publishes it, waits for all the others and reads
 * their slots. Each member has two slots and alternates between them: once all have published round
 * k, all have finished reading round k - 1, so the slots of that round are free for round k + 1.
 * The first round of an operation also carries each member's call, and no member writes an output
 * unless all calls agree. */
#ifndef OST_BACKENDS_SHM_ROUNDS_H
#define OST_BACKENDS_SHM_ROUNDS_H

#include "backends/shm/copier.h"
#include "backends/shm/peer_mappings.h"
#include "backends/shm/slot.h"
#include "comm/backend.h"

typedef struct ost_shm_algorithm ost_shm_algorithm;

/* What zero_copy.c knows of a member. */
typedef struct {
    ost_shm_peer_mappings mappings;
    char *input, *output;     /* its tensors for this rank, where this rank needs them */
    ost_shm_range written_to; /* of its output, by this rank */
    ost_shm_range written_by; /* of this rank's output, by it */
    ost_part exposed;         /* bytes of this rank's output */
} ost_shm_peer;

typedef struct {
    ost_transport_params params;
    size_t slot_bytes;        /* of a slot's body */
    size_t part_bytes;        /* of each member's share of that body */
    size_t slot_stride;       /* header, body and peer counts */
    size_t inline_part_bytes; /* of each peer's share of the slot's `inline_data` */
    char *pair_buffers;
    const char **inputs;    /* scratch, one per member */
    ost_member_call *calls; /* likewise */

    uint64_t sequence; /* the last round that this rank published, over all operations */
    int32_t arrived;   /* members before this one are known to have published it */
    bool has_polled;   /* for the other members, since this rank published */
    uint64_t swaps;    /* counts the rounds that have used the pair buffers */
    ost_shm_copier copier;

    /* The operation under way; `algorithm` is NULL between operations. */
    const ost_shm_algorithm *algorithm;
    size_t round, rounds;
    size_t output_bytes;       /* on all members */
    bool shares_core;          /* with a peer, as it began */
    ost_shm_chunking chunking; /* of a broadcast */
    bool restarts;             /* it is to start again, with the algorithm for ordinary tensors */

    /* For zero_copy.c. */
    ost_shm_peer *peers; /* one per member */
    bool has_mapped;
    bool is_exposed; /* peers may be reading this rank's input, and writing what is `exposed` */
} ost_shm_rounds;

/* A member's slot of the current round, or with `ahead` 1 of the next. */
static inline ost_shm_slot *ost_shm_rounds_slot(const ost_shm_rounds *rounds, int32_t member,
                                                unsigned ahead)
{
    const size_t index = 2 * (size_t)member + ((rounds->sequence + ahead) & 1U);
    return (ost_shm_slot *)((char *)rounds->params.area + index * rounds->slot_stride);
}

/* The `part_bytes` through which one member sends to another in this round. After the next swap,
 * the same buffer serves the opposite direction. */
static inline char *ost_shm_rounds_pair_buffer(const ost_shm_rounds *rounds, int32_t from,
                                               int32_t to)
{
    const size_t row = (size_t)(rounds->swaps % 2 ? from : to), column = (size_t)(from + to) - row;
    const size_t index = row * (size_t)(rounds->params.size - 1) + column - (column > row);
    return rounds->pair_buffers + index * rounds->part_bytes;
}

size_t ost_shm_rounds_bytes(int32_t size);
OST_CHECKED ost_status ost_shm_rounds_init(ost_shm_rounds *rounds,
                                           const ost_transport_params *params, ost_error *error);
void ost_shm_rounds_free(ost_shm_rounds *rounds);
ost_step ost_shm_rounds_advance(ost_shm_rounds *rounds, const ost_request *request,
                                ost_error *error);
/* Whether `member` has yet to publish the current round. */
bool ost_shm_rounds_awaits(const ost_shm_rounds *rounds, int32_t member);

#endif
