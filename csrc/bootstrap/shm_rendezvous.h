/* Brings some ranks of one host together around a piece of shared memory, without ever blocking.
 *
 * The first member makes the memory. Each other member asks for it with a fresh random number and
 * accepts only the answer that repeats that number, so nothing from an earlier attempt gets in.
 * At the front of the memory is a board: who has come, who has left, and the first failure. */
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
    ost_peers *peers;       /* may be NULL for a meeting of one */
    uint64_t tag;           /* equal on all members, and on no other meeting among them */
    uint64_t group, number; /* the communicator that it is for; see epochs.h */
    int32_t size, position;
    ost_member *members; /* bells are filled in by the time all have come */
    size_t area_bytes;

    void *area; /* the members' own memory, zeroed and page-aligned; NULL until it is mapped */
    ost_segment segment;
    ost_control_block *control;
    int descriptor; /* the first member keeps it open until all have come */
    bool inviting;
    uint64_t attempt;         /* the random number, once it is sent */
    int32_t next_turned_away; /* not 0 once the first member has failed to make the memory */
    ost_error shortage;       /* that failure */
} ost_shm_rendezvous;

/* On the first member: makes the memory, so that it can be written to before anyone else sees it.
 * If that fails, `area` stays NULL; call again until the error comes, which is once all know. */
OST_CHECKED ost_status ost_shm_rendezvous_create(ost_shm_rendezvous *shm_rendezvous,
                                                 ost_error *error);

/* Instead of meeting: makes an `area` that is this rank's alone, with no board before it. */
OST_CHECKED ost_status ost_shm_rendezvous_create_private(ost_shm_rendezvous *shm_rendezvous,
                                                         ost_error *error);

/* Does what can be done now, and sets `complete` once all members have come. */
OST_CHECKED ost_status ost_shm_rendezvous_advance(ost_shm_rendezvous *shm_rendezvous,
                                                  bool *complete, ost_error *error);

/* Whether an incomplete meeting is known to be waiting for `member`. */
bool ost_shm_rendezvous_awaits(const ost_shm_rendezvous *shm_rendezvous, int32_t member);
bool ost_shm_rendezvous_was_left_by(const ost_shm_rendezvous *shm_rendezvous, int32_t member);

/* The failure that a member has posted, or NULL; `reporter` is then that member's rank. */
const ost_error *ost_shm_rendezvous_failure(const ost_shm_rendezvous *shm_rendezvous,
                                            int32_t *reporter);

/* Tells the others that this rank has left, and why if `failure` is not NULL. The memory stays
 * mapped until ost_shm_rendezvous_free. */
void ost_shm_rendezvous_leave(ost_shm_rendezvous *shm_rendezvous, const ost_error *failure);
void ost_shm_rendezvous_free(ost_shm_rendezvous *shm_rendezvous);

#endif
