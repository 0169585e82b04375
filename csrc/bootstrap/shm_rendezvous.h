/* The rendezvous of node-local ranks, which leaves them with a segment of shared memory. It never
 * blocks.
 *
 * The first member creates the segment. Each other member asks for it with a fresh nonce, and
 * accepts only the answer that repeats the nonce, so no answer to an earlier attempt gets in. The
 * segment begins with a control block, which says who has arrived, who has left, and what the first
 * failure was. */
#ifndef OST_BOOTSTRAP_SHM_RENDEZVOUS_H
#define OST_BOOTSTRAP_SHM_RENDEZVOUS_H

#include "base/segment.h"
#include "bootstrap/peers.h"

typedef struct ost_control_block ost_control_block;

typedef struct {
    int32_t rank;
    ost_bell *bell;
} ost_member;

/* Set the first block of fields and zero the rest. Not thread-safe. */
typedef struct {
    ost_peers *peers;      /* may be NULL if `size` is 1 */
    uint64_t tag;          /* equal on all members, and in no other rendezvous of theirs */
    uint64_t group, epoch; /* of the communicator; see epochs.h */
    int32_t size, position;
    ost_member *members; /* bells are filled in by the time all have come */
    size_t area_bytes;

    void *area; /* the members' own memory, zeroed and page-aligned; NULL until it is mapped */
    ost_segment segment;
    ost_control_block *control;
    int descriptor; /* the first member keeps it open until all have come */
    bool accepting;
    uint64_t nonce;       /* 0 until it has been sent */
    int32_t next_refused; /* not 0 once the first member has failed to make the memory */
    ost_error shortage;   /* that failure */
} ost_shm_rendezvous;

/* On the first member: creates the segment, so that it can be written to before any peer sees it.
 * If that fails, `area` stays NULL. Call again until the error is returned, which is once all
 * members know of it. */
OST_CHECKED ost_status ost_shm_rendezvous_create(ost_shm_rendezvous *rendezvous, ost_error *error);

/* Instead of a rendezvous: makes an `area` that is this rank's alone, with no control block. */
OST_CHECKED ost_status ost_shm_rendezvous_create_private(ost_shm_rendezvous *rendezvous,
                                                         ost_error *error);

/* Does what can be done now, and sets `complete` once all members have come. */
OST_CHECKED ost_status ost_shm_rendezvous_advance(ost_shm_rendezvous *rendezvous, bool *complete,
                                                  ost_error *error);

/* Whether an incomplete rendezvous is known to be waiting for `member`. */
bool ost_shm_rendezvous_awaits(const ost_shm_rendezvous *rendezvous, int32_t member);
bool ost_shm_rendezvous_was_left_by(const ost_shm_rendezvous *rendezvous, int32_t member);

/* The failure that a member has posted, or NULL; `reporter` is then that member's rank. */
const ost_error *ost_shm_rendezvous_failure(const ost_shm_rendezvous *rendezvous,
                                            int32_t *reporter);

/* Tells the others that this rank has left, and why if `failure` is not NULL. The memory stays
 * mapped until ost_shm_rendezvous_free. */
void ost_shm_rendezvous_leave(ost_shm_rendezvous *rendezvous, const ost_error *failure);
void ost_shm_rendezvous_free(ost_shm_rendezvous *rendezvous);

#endif
