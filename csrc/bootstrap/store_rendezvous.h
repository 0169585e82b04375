/* The rendezvous of ranks on any hosts, over the OOB channel. It never blocks.
 *
 * Each member writes to the first member. Once all have written, the first member answers each with
 * the backend's unique id, such as NCCL's, and with a session id from which the tags of their later
 * messages are made.
 *
 * A member may offer a unique id of its own when it writes. The answer carries those too, so that
 * a library can spread its own rendezvous over several processes. */
#ifndef OST_BOOTSTRAP_STORE_RENDEZVOUS_H
#define OST_BOOTSTRAP_STORE_RENDEZVOUS_H

#include "bootstrap/oob.h"
#include "bootstrap/shm_rendezvous.h"

/* The first member sends every id to every member, so their number is limited. */
enum { OST_UNIQUE_ID_BYTES = 128, OST_MAX_UNIQUE_IDS = 16 };

/* Set the first block of fields and zero the rest. Not thread-safe. */
typedef struct {
    ost_oob *oob;
    uint64_t tag;   /* equal on all members, and in each of their communicators */
    uint64_t epoch; /* of this rank's communicator; one that closed unconnected is not counted */
    uint64_t last_failed; /* the last epoch that is known to have failed; keep it up to date */
    int32_t size, position;
    const ost_member *members;

    uint64_t session_id; /* 0 until the rendezvous is complete */
    bool written;
    /* All unique ids, the first member's first, if any was offered; else NULL. The owner frees it.
     */
    char *ids;
    int32_t id_count;
    int32_t arrivals;
    int64_t peer_left_at; /* when a member was first seen to have shut down, or 0 */
    /* For each lane, the member that has left after the fewest calls in it, plus 1; or 0. */
    int32_t departed[2];
    uint64_t departed_after[2];
} ost_store_rendezvous;

/* Does what can be done now. `offered` is NULL or a unique id, and counts only until `written`. On
 * the first member, true means that all have come and that ost_store_rendezvous_complete is due. On
 * the others, it means that `unique_id` has been filled.
 */
bool ost_store_rendezvous_advance(ost_store_rendezvous *rendezvous, const char *offered,
                                  char unique_id[OST_UNIQUE_ID_BYTES]);
void ost_store_rendezvous_complete(ost_store_rendezvous *rendezvous,
                                   const char unique_id[OST_UNIQUE_ID_BYTES]);

/* Says that this rank has left in good order, after so many calls in each lane. The first member
 * tells all; the others tell the first. */
void ost_store_rendezvous_leave(const ost_store_rendezvous *rendezvous, const uint64_t calls[2]);

/* A member that is known to have left before its call `number` in `lane`, or -1. */
int32_t ost_store_rendezvous_find_departed(ost_store_rendezvous *rendezvous, bool lane,
                                           uint64_t number);

/* The tag of a backend's messages, of which it may have several kinds. */
static inline uint64_t ost_session_tag(uint64_t session_id, unsigned kind)
{
    return session_id + 1 + kind;
}

#endif
