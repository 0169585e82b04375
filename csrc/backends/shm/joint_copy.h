/* The one copy of a message whose input lies in its sender's arena. ring.c starts and ends it.
 *
 * The receiver claims chunks from the front. If the output is shared too, the sender claims chunks
 * from the back, so both cores copy, and neither waits for long if the other is busy elsewhere.
 * zero_copy.c says how a rank that gives up is safe from a peer that resumes. */
#ifndef OST_BACKENDS_SHM_JOINT_COPY_H
#define OST_BACKENDS_SHM_JOINT_COPY_H

#include "backends/shm/peer_mappings.h"
#include "backends/shm/slot.h"

/* In shared memory. */
typedef struct {
    _Alignas(OST_SHM_ALIGNMENT) _Atomic uint64_t claims;
    _Atomic bool has_receiver_finished;
    /* The receiver's answer to an offer. */
    bool is_accepted;
    ost_arena_address output; /* all zero if it is not shared */
} ost_shm_joint_state;

/* One rank's side. A zeroed one is idle. */
typedef struct {
    ost_shm_joint_state *shared; /* NULL while it is idle */
    const char *input;
    char *output; /* NULL on a sender that cannot write to it */
    size_t total;
    ost_shm_range chunked;       /* the receiver alone copies the rest */
    size_t chunk_bytes, chunks;  /* of that range */
    size_t copied;               /* chunks, by this rank */
    uint64_t claims_seen;        /* by a sender that cannot write */
    bool is_sender, is_exposed;  /* the latter: the sender may write to this rank's output */
    bool has_claimed_everything; /* one of the ranks, that is */
    ost_shm_peer_mappings mappings;
} ost_shm_joint_copy;

/* On the receiver. Writes the answer, which the caller publishes, and starts if it accepts. */
void ost_shm_joint_copy_answer(ost_shm_joint_copy *copy, ost_shm_joint_state *shared,
                               const ost_arena_address *input, char *output, size_t total);
/* On the sender, once it has seen that the receiver accepts. */
void ost_shm_joint_copy_join(ost_shm_joint_copy *copy, ost_shm_joint_state *shared,
                             const char *input, size_t total);

/* Takes a step. False if this rank has nothing to copy, and sees no progress of the other. */
bool ost_shm_joint_copy_advance(ost_shm_joint_copy *copy);

/* If the copy is under way, takes this rank's tensor back from the peer. */
void ost_shm_joint_copy_free(ost_shm_joint_copy *copy);

#endif
